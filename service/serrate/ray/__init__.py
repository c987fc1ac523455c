"""The entry point for Ray Serve's config files."""
