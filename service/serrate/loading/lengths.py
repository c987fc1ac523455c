"""Finds, by trying, which list lengths a graph takes."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from serrate.engine import Engine
from serrate.errors import IdOutOfRange, LoadError
from serrate.loading.samples import fitted, row_count, sample_lengths, sample_rows
from serrate.rows import Ints
from serrate.signature import Signature

_LONGEST_TRIED = 1 << 16
_MOST_COMBINED = 6


def with_length_limits(engine: Engine, signature: Signature, position_tables: Sequence[int]) -> Signature:
    """`position_tables` are the sizes of whatever the graph indexes by position in a list."""
    trials = _Trials(engine, signature)
    if failure := trials.failure(trials.varied([])):
        raise LoadError(f"it fails on made-up rows with one id per feature: {str(failure).splitlines()[0]}")
    if sizes := sorted({size for size in position_tables if size <= _LONGEST_TRIED}):
        for feature in range(len(signature.sparse)):
            trials.change([feature], max_length=trials.longest(feature, sizes))
    everyone = range(len(signature.sparse))
    if trials.may_vary(everyone):
        return trials.signature

    # Either some features stand for one id per row, or their lengths are tied to each other.
    rigid = [feature for feature in everyone if not trials.may_vary([feature])]
    counts = range(2, len(rigid) + 1) if len(rigid) <= _MOST_COMBINED else [len(rigid)]
    if not any(trials.may_vary(group, together=True) for n in counts for group in combinations(rigid, n)):
        before = trials.signature
        trials.change(rigid, min_length=1, max_length=1)
        if trials.may_vary(everyone):
            return trials.signature
        trials.signature = before
    raise TiedLengths(trials.signature)


class TiedLengths(Exception):
    """The graph takes some lengths and not others, by a rule that a signature can't state."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature


class _Trials:
    def __init__(self, engine: Engine, signature: Signature) -> None:
        self._engine, self.signature, self._rng = engine, signature, np.random.default_rng(0)

    def change(self, features: Sequence[int], **fields: Any) -> None:
        sparse = tuple(replace(f, **fields) if at in features else f for at, f in enumerate(self.signature.sparse))
        self.signature = replace(self.signature, sparse=sparse)

    def failure(self, lengths: Ints) -> Exception | None:
        rows = sample_rows(self.signature, self._rng, fitted(self.signature, self._rng, lengths), positive=True)
        try:
            self._engine.run(self._engine.prepare(rows))
        except Exception as error:
            return error
        return None

    def varied(self, features: Iterable[int], together: bool = False) -> Ints:
        """Random lengths for `features`, and one id for the others."""
        lengths = np.ones((row_count(self.signature, 7), len(self.signature.sparse)), np.int64)
        if chosen := list(features):
            random = sample_lengths(self.signature, self._rng, 7)
            lengths[:, chosen] = random[:, chosen[:1] if together else chosen]
        return lengths

    def may_vary(self, features: Iterable[int], together: bool = False) -> bool:
        return not any(self.failure(self.varied(features, together)) for _ in range(4))

    def longest(self, feature: int, sizes: Sequence[int]) -> int | None:
        def overruns(length: int) -> bool:
            lengths = self.varied([])
            lengths[0, feature] = length
            return isinstance(self.failure(lengths), IdOutOfRange)

        if not overruns(sizes[-1] + 1):
            return None
        likely = sizes[bisect_left(sizes, True, key=lambda size: overruns(size + 1))]
        return bisect_left(range(likely), True, key=overruns) - 1 if overruns(likely) else likely
