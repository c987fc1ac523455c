"""Prepares a model once for all workers, in a process of its own, and keeps the result in a cache."""
