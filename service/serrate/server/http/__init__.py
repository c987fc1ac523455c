"""The HTTP server: routes, statuses and headers."""
