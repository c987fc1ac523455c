"""A histogram for each output. Scores wait and are counted in bulk, since one NumPy call costs a tenth of a request."""

from collections.abc import Iterator

import numpy as np

from serrate.core.rows import Array, Scores

MAX_WAITING_REQUESTS, MAX_WAITING_VALUES = 512, 16_384
MAX_SORTED = 65_536
"""Of more values than this at once, a sample stands for all."""


class Distributions:
    """Outputs of whole numbers are ids or classes, and are left out."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds = np.array([*bounds, np.inf])
        self._waiting: dict[str, list[Array]] = {}
        self._requests = self._values = 0
        self._numbers: dict[str, Array] = {}  # each bucket by itself, then those above, then the sum
        self._nonfinite: dict[str, int] = {}

    def observe(self, scores: Scores) -> None:
        """It keeps the arrays for a while, so nobody may write to them."""
        for name, (values, _) in scores.items():
            self._values += values.size
            try:
                self._waiting[name].append(values)
            except KeyError:
                self._waiting[name] = [values]
        self._requests += 1
        if self._requests > MAX_WAITING_REQUESTS or self._values > MAX_WAITING_VALUES:
            self._count()

    def totals(self) -> Iterator[tuple[str, list[float], int]]:
        """Each output's name, its histogram of finite values, and how many were not."""
        self._count()
        return ((name, numbers.tolist(), self._nonfinite[name]) for name, numbers in self._numbers.items())

    def _count(self) -> None:
        waiting, self._waiting, self._requests, self._values = self._waiting, {}, 0, 0
        for name, arrays in waiting.items():
            if arrays[0].dtype.kind == "f":
                self._add(name, np.concatenate(arrays, axis=None))

    def _add(self, name: str, values: Array) -> None:
        numbers = self._numbers.setdefault(name, np.zeros(len(self._bounds) + 1))
        finite = np.isfinite(values)
        count = int(np.count_nonzero(finite))
        self._nonfinite[name] = self._nonfinite.get(name, 0) + len(values) - count
        if not count:
            return
        values = values if count == len(values) else values[finite]
        if count > MAX_SORTED:  # at random, as a stride could keep to one column
            values = values[np.random.default_rng(count).integers(count, size=MAX_SORTED)]
        dtype = np.promote_types(values.dtype, np.float32)
        below = np.sort(values.astype(dtype, copy=False)).searchsorted(self._bounds.astype(dtype), "right")
        numbers[:-1] += np.diff(below * count // len(values), prepend=0)
        with np.errstate(over="ignore"):
            numbers[-1] += values.sum(dtype=np.float64) * (count / len(values))
