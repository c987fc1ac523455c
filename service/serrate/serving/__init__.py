"""Loaded models, and `predict` without HTTP."""
