"""Tables spread over several processes, for `--shards`."""
