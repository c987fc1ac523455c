"""Recognises another library's values without importing it."""

import sys


def is_a(value: object, module: str, *classes: str) -> bool:
    """Nobody holds a value of a library that has not been imported."""
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for name in classes)
