"""The best rows of a request, or the best items of a catalogue. Plain data: no torch, no HTTP."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from serrate.core.rows import Array, Column, Ints, Scores, offsets_of, ranges
from serrate.core.signature import Signature
from serrate.core.vocabulary import Word


class Search(NamedTuple):
    """Asks an engine for the best stored items, for the one row that comes with it."""

    top_k: int
    rank_by: str
    outputs: tuple[str, ...]
    exclude: list[Word]
    stored: frozenset[str]
    """The features for which that row has only stand-ins."""


@dataclass(slots=True)
class Ranking:
    top_k: int
    rank_by: str
    search: Search | None = None
    keys: Callable[[Ints], list[Word]] | None = None
    """Where the rows are stored items, gives their keys."""

    @property
    def retrieves(self) -> bool:
        return bool(self.search or self.keys)

    def found(self, keys: list[Word]) -> None:
        """The search has ended, and its scores are those of these items."""
        self.keys = lambda rows: [keys[row] for row in rows.tolist()]

    def apply(self, scores: Scores) -> tuple[Scores, dict[str, list[Any]]]:
        """The best rows' scores, and the answer's field that says which they are."""
        rows = best(scores[self.rank_by].values.ravel(), self.top_k)
        which = {"items": self.keys(rows)} if self.keys else {"indices": rows.tolist()}
        return {name: _take(column, rows) for name, column in scores.items()}, which


def rankable_outputs(signature: Signature) -> list[str]:
    """Those with one number in a row."""
    return [each.name for each in signature.outputs if not each.jagged and all(size == 1 for size in each.shape)]


def best(scores: Array, count: int) -> Ints:
    """The positions of the highest, best first. Ties go to the earlier, and NaN comes last."""
    positions = None
    for stride in (math.isqrt(len(scores) // count), 1):  # a sample's best give a floor, which few scores reach
        sample = _reversed(scores[:: max(stride, 1)])
        if len(sample) > 4 * count and (floor := _reversed(np.partition(sample, count - 1)[count - 1])) == floor:
            kept = np.flatnonzero(scores >= floor)
            scores, positions = scores[kept], kept if positions is None else positions[kept]
    order: Ints = _reversed(scores).argsort(kind="stable")[:count]
    return order if positions is None else positions[order]


def _reversed(numbers: Any) -> Any:
    """In the opposite order, but for NaN, which NumPy sorts last."""
    return -numbers if numbers.dtype.kind == "f" else ~numbers


def _take(column: Column, rows: Ints) -> Column:
    values, lengths = column
    if lengths is None:
        return Column(values[rows])
    return Column(values[ranges(offsets_of(lengths)[rows], lengths[rows])], lengths[rows])
