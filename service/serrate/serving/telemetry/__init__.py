"""What the server counts and times."""
