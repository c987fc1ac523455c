"""Compares two ways to the same scores."""

import numpy as np

from serrate.core.rows import Scores

TOLERANCE, HALF_TOLERANCE = 5e-5, 2e-2
"""The rounding that may separate them, relative to an output's largest score: in single and in half precision."""


def agree(expected: Scores, found: Scores, tolerance: float) -> bool:
    for name, (values, lengths) in expected.items():
        other = found[name]
        if values.shape != other.values.shape or np.any(lengths != other.lengths):
            return False
        if values.dtype.kind != "f":
            if not np.array_equal(values, other.values):
                return False
            continue
        largest = np.abs(values[np.isfinite(values)]).astype(np.float64).max(initial=0.1)
        if not np.allclose(values, other.values, rtol=0, atol=tolerance * largest, equal_nan=True):
            return False
    return True


def largest_difference(expected: Scores, found: Scores) -> float:
    pairs = [(a.values, found[name].values) for name, a in expected.items() if a.values.dtype.kind == "f"]
    with np.errstate(invalid="ignore"):
        gaps = [np.abs(a - b) for a, b in pairs if a.shape == b.shape]
    return max((float(gap[np.isfinite(gap)].max(initial=0)) for gap in gaps), default=0.0)
