"""Makes tables of stored items from a version's file, and from its deltas. It runs under the preparing limits."""
