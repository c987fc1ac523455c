"""Finds, by trying, which list lengths a graph takes."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from serrate.engine import Engine
from serrate.engine.program import Program
from serrate.errors import IdOutOfRange, LoadError
from serrate.loading.guards import checked_positions
from serrate.rows import Ints
from serrate.signature import Signature
from serrate.traffic.samples import fitted, sample_lengths, sample_rows

_LONGEST_TRIED = 1 << 16
_MOST_COMBINED = 6


class Limits(NamedTuple):
    signature: Signature
    tied: bool = False
    """The graph takes some lengths and not others, by a rule that a signature can't state."""


def length_limits(engine: Engine, signature: Signature, position_tables: Sequence[int]) -> Limits:
    """`position_tables` are the sizes of whatever the graph indexes by position in a list."""
    trials = _Trials(engine, signature)
    if signature.shapes.id_counts and trials.failure(trials.varied([])):
        # A fixed number of ids leaves some over, which a feature that stands for one id per row can't take.
        trials.change(trials.without_room(), min_length=1, max_length=1)
    if failure := trials.failure(trials.varied([])):
        raise LoadError(f"it fails on made-up rows with one id per feature: {str(failure).splitlines()[0]}")
    if sizes := sorted({size for size in position_tables if size <= _LONGEST_TRIED}):
        for at, feature in enumerate(trials.signature.sparse):
            trials.change([at], max_length=feature.max_length or trials.longest(at, sizes))
    everyone = range(len(signature.sparse))
    if trials.may_vary(everyone):
        return Limits(trials.signature)

    # Either some features stand for one id per row, or their lengths are tied to each other.
    rigid = [feature for feature in everyone if not trials.may_vary([feature])]
    counts = range(2, len(rigid) + 1) if len(rigid) <= _MOST_COMBINED else [len(rigid)]
    tied = Limits(trials.signature, tied=True)
    if not any(trials.may_vary(group, together=True) for n in counts for group in combinations(rigid, n)):
        trials.change(rigid, min_length=1, max_length=1)
        if trials.may_vary(everyone):
            return Limits(trials.signature)
    return tied


def with_pool_limits(signature: Signature, program: Program) -> Signature:
    """Where pools hold all the position weights, they give the exact limits. Trials may have found lower ones."""
    if any(node.target is checked_positions for node in program.graph.nodes):
        return signature
    slots = [slot for pool in program.pools for slot in pool.slots]
    sizes = [(len(slot.position_weights), slot.feature) for slot in slots if slot.position_weights is not None]
    longest = {feature: size for size, feature in sorted(sizes, reverse=True)}
    sparse = tuple(
        replace(feature, max_length=longest[at]) if at in longest and not feature.min_length else feature
        for at, feature in enumerate(signature.sparse)
    )
    return replace(signature, sparse=sparse)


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
        lengths = np.ones((self.signature.shapes.nearest(7), len(self.signature.sparse)), np.int64)
        if chosen := list(features):
            random = sample_lengths(self.signature, self._rng, 7)
            lengths[:, chosen] = random[:, chosen[:1] if together else chosen]
        return lengths

    def may_vary(self, features: Iterable[int], together: bool = False) -> bool:
        return not any(self.failure(self.varied(features, together)) for _ in range(4))

    def without_room(self) -> list[int]:
        """The features that can't take all the ids which are left when the others have one per row."""
        everyone, rigid = range(len(self.signature.sparse)), []
        for feature in everyone:
            trial = _Trials(self._engine, self.signature)
            trial.change([other for other in everyone if other != feature], min_length=1, max_length=1)
            failure = trial.failure(trial.varied([]))
            if failure and not isinstance(failure, IdOutOfRange):
                rigid.append(feature)
        return rigid if len(rigid) < len(everyone) else []

    def longest(self, feature: int, sizes: Sequence[int]) -> int | None:
        def overruns(length: int) -> bool:
            lengths = self.varied([])
            lengths[0, feature] = length
            return isinstance(self.failure(lengths), IdOutOfRange)

        if not overruns(sizes[-1] + 1):
            return None
        likely = sizes[bisect_left(sizes, True, key=lambda size: overruns(size + 1))]
        return bisect_left(range(likely), True, key=overruns) - 1 if overruns(likely) else likely
