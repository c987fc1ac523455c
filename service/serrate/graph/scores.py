"""Compares two ways to the same scores."""

from collections.abc import Callable, Mapping

import numpy as np

from serrate.core.rows import Array, Scores

TOLERANCE, HALF_TOLERANCE = 5e-5, 2e-2
"""The rounding that may separate them, relative to a score's size: in single and in half precision."""
_LEAST_SIZE = 0.1
_ORDINARY = 1000  # times the lower quartile; a score beyond that is a sentinel, and excuses no other
_SUBNORMAL = 1e-30


def agree(expected: Scores, found: Scores, tolerance: float) -> bool:
    """A small score may be a difference of terms that are as large as its output's ordinary scores."""

    def is_close(name: str, values: Array, other: Array) -> bool:
        sizes = np.abs(values[np.isfinite(values)]).astype(np.float64).clip(_LEAST_SIZE)
        ordinary = sizes[sizes <= _ORDINARY * np.quantile(sizes, 0.25, method="lower")].max() if sizes.size else 0
        with np.errstate(invalid="ignore"):
            close = np.abs(values - other.astype(np.float64)) <= tolerance * np.maximum(np.abs(values), ordinary)
        same = (values == other) | (np.isnan(values) & np.isnan(other))
        return bool(np.where(np.isfinite(values), close, same).all())

    return _all_close(expected, found, is_close)


def within(expected: Scores, found: Scores, slack: Mapping[str, Array]) -> bool:
    """Whether each score is as close as rounding explains. `rounding.py` finds the `slack`."""

    def is_close(name: str, values: Array, other: Array) -> bool:
        with np.errstate(invalid="ignore", over="ignore"):
            return bool((np.isinf(slack[name]) | (np.abs(values - other) <= slack[name] + _SUBNORMAL)).all())

    return _all_close(expected, found, is_close)


def _all_close(expected: Scores, found: Scores, is_close: Callable[[str, Array, Array], bool]) -> bool:
    for name, (values, lengths) in expected.items():
        other = found[name]
        if values.shape != other.values.shape or np.any(lengths != other.lengths):
            return False
        if not (is_close(name, values, other.values) if values.dtype.kind == "f" else (values == other.values).all()):
            return False
    return True


def largest_difference(expected: Scores, found: Scores) -> float:
    pairs = [(a.values, found[name].values) for name, a in expected.items() if a.values.dtype.kind == "f"]
    with np.errstate(invalid="ignore"):
        gaps = [np.abs(a - b) for a, b in pairs if a.shape == b.shape]
    return max((float(gap[np.isfinite(gap)].max(initial=0)) for gap in gaps), default=0.0)
