"""The `serrate` command."""
