"""The table store: how tables are held and pooled, in one process or on shards."""
