"""Functions that run in a child process."""
