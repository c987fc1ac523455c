"""What every other part shares: settings, a model's Signature, Rows, rules, the cache and child processes."""
