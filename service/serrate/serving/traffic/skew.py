"""Ids with a Zipf distribution, in which the id of rank k comes up in proportion to about `k ** -exponent`."""

from collections.abc import Callable, Sequence

import numpy as np

from serrate.core.rows import Ints

MOST_RANKS = 2**62
# Popular ids lie all over a real table. The prime maps the ranks of any smaller table one to one.
PRIME, LARGE_ODD = 4_294_967_291, 0x9E3779B97F4A7C15


def solve(rising: Callable[[float], float], target: float, low: float, high: float) -> float:
    """Where `rising` meets `target`, or the nearer end."""
    for _ in range(20):
        middle = (low + high) / 2
        low, high = (middle, high) if rising(middle) < target else (low, middle)
    return low


def exponent_for(match_chance: float, size: int) -> float:
    """At which two draws among `size` ids are equal with that chance. 0 is uniform."""
    edges = np.unique(np.geomspace(1, min(size, MOST_RANKS) + 1.0, 200).round())

    def chance(exponent: float) -> float:
        below = edges ** (1 - exponent) - 1
        return float((np.diff(below / below[-1]) ** 2 / np.diff(edges)).sum())

    return solve(chance, match_chance, 0, 7)  # halving 7 never gives 1, where the formula has a hole


class SkewedIds:
    def __init__(self, features: Sequence[tuple[int, int, float]]) -> None:
        """Each feature has its smallest id, its largest, and the chance that two are equal."""
        sizes = [min(largest - smallest + 1, 2**64 - 1) for smallest, largest, _ in features]
        # Each array is (features,).
        self._smallest = np.array([smallest for smallest, _, _ in features], np.int64)
        self._sizes = np.array(sizes, np.uint64)
        self._steps = np.array([PRIME if size < PRIME else LARGE_ODD for size in sizes], np.uint64)
        self._powers = np.array([1 - exponent_for(f[2], size) for f, size in zip(features, sizes, strict=True)])
        self._spans = np.array([min(size, MOST_RANKS) + 1.0 for size in sizes]) ** self._powers - 1

    def draw(self, rng: np.random.Generator, features: Ints) -> Ints:
        """An id for each entry of `features`."""
        ranks = (1 + rng.random(len(features)) * self._spans[features]) ** (1 / self._powers[features]) - 1
        places = ranks.astype(np.uint64) * self._steps[features] % self._sizes[features]
        ids: Ints = places.view(np.int64) + self._smallest[features]
        return ids
