"""A model's stored items: their tables, the filters on them, and the way that they join a request's rows."""
