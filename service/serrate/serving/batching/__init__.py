"""Joins requests into batches that the model takes, and decides when they run."""
