"""The best rows of a request, or the best items of a catalogue. Plain data: no torch, no HTTP."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, pairwise
from operator import add, mul
from typing import Any, TypeVar, cast

import numpy as np

from serrate.core import extension
from serrate.core.rows import Array, Column, Ints, Scores, offsets_of, ranges
from serrate.core.search import Blend
from serrate.core.signature import Signature

_FEW_SCORES = 2048  # NumPy's calls cost more than ranking these does


@dataclass(slots=True)
class Ranking:
    top_k: int
    rank_by: Blend
    keys: Callable[[Ints], list[Any]] | None = None
    """Where the rows are items, gives their keys."""
    places: Ints | None = None
    """Where the rows are not those that were sent, (rows,) the one in the request that each comes from."""
    retrieves: bool = False
    """The request had only a user, and the rows are stored items."""

    def pick(self, scores: Scores) -> tuple[Ints, dict[str, list[Any]]]:
        """The best rows, and the answer's fields that say which they are."""
        rows, which = best(blended(scores, self.rank_by), self.top_k), dict[str, list[Any]]()
        if not self.retrieves:
            which["indices"] = (rows if self.places is None else self.places[rows]).tolist()
        if self.keys:
            which["items"] = self.keys(rows)
        return rows, which

    def pick_each(self, scores: Scores, counts: list[int], firsts: Ints) -> tuple[Ints, dict[str, list[Any]]]:
        """`pick` for joined requests, end to end. They have `counts` rows each, which were sent from `firsts` on."""
        ranked, starts = blended(scores, self.rank_by), list(accumulate(counts, initial=0))
        each = [best(ranked[start:end], self.top_k) for start, end in pairwise(starts)]
        indices, kept = np.concatenate(each), list(map(len, each))
        which = {"indices": indices.tolist()}
        if self.keys:
            which["items"] = self.keys(indices + firsts.repeat(kept))
        return indices + np.repeat(starts[:-1], kept), which


_Numbers = TypeVar("_Numbers")


def blended(scores: Scores, blend: Blend) -> Array:
    """(rows,) what they are ranked by."""
    if is_one_output(blend):
        return scores[blend[0][0]].values.ravel()
    with np.errstate(invalid="ignore", over="ignore"):
        return weighted_sum([scores[name].values.ravel().astype(np.float64) for name, _ in blend], blend)


def weighted_sum(outputs: Sequence[_Numbers], blend: Blend) -> _Numbers:
    """Of arrays or tensors in float64, one for each of the blend's outputs."""
    return cast(_Numbers, reduce(add, map(mul, outputs, (weight for _, weight in blend))))


def is_one_output(blend: Blend) -> bool:
    return len(blend) == 1 and blend[0][1] == 1


def take_scores(scores: Scores, rows: Ints) -> Scores:
    return {name: _take(column, rows) for name, column in scores.items()}


def rankable_outputs(signature: Signature) -> list[str]:
    """Those with one number in a row."""
    return [each.name for each in signature.outputs if not each.jagged and all(size == 1 for size in each.shape)]


def column_counts(signature: Signature) -> dict[str, int]:
    """The outputs that may have a score for every item, as a next-item model's does, and their numbers of columns."""
    vectors = (each for each in signature.outputs if not each.jagged and len(each.shape) == 1)
    return {each.name: each.shape[0] for each in vectors if each.shape[0] > 1}


def best(scores: Array, count: int, ties: Ints | None = None) -> Ints:
    """The positions of the highest, best first, with NaN last. Ties go to the earlier, or to the lowest in `ties`."""
    if ties is None and len(scores) <= _FEW_SCORES and scores.dtype == np.float32 and not extension.MISSING:
        return extension.native.best(scores, count)
    positions = None
    for stride in (math.isqrt(len(scores) // count), 1):  # a sample's best give a floor, which few scores reach
        sample = _reversed(scores[:: max(stride, 1)])
        if len(sample) > 4 * count and (floor := _reversed(np.partition(sample, count - 1)[count - 1])) == floor:
            kept = np.flatnonzero(scores >= floor)
            scores, positions = scores[kept], kept if positions is None else positions[kept]
    if ties is None:
        order: Ints = _reversed(scores).argsort(kind="stable")[:count]
    else:
        order = np.lexsort((ties if positions is None else ties[positions], _reversed(scores)))[:count]
    return order if positions is None else positions[order]


def _reversed(numbers: Any) -> Any:
    """In the opposite order, but for NaN, which NumPy sorts last."""
    return -numbers if numbers.dtype.kind == "f" else ~numbers


def _take(column: Column, rows: Ints) -> Column:
    values, lengths = column
    if lengths is None:
        return Column(values[rows])
    return Column(values[ranges(offsets_of(lengths)[rows], lengths[rows])], lengths[rows])
