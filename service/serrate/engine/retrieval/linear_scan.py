"""The pass over the items for linear scores, which the extension makes for all of a batch's users at once."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor, fx

from serrate.core import extension
from serrate.core.items.stored import Items
from serrate.core.ranking import is_one_output
from serrate.core.rows import Array, Ints
from serrate.core.search import Blend
from serrate.engine.retrieval.linear import LinearScore
from serrate.engine.retrieval.scan import Found, Wanted
from serrate.engine.retrieval.values import Block, as_matrices


class Queries(NamedTuple):
    """Some users, as the scan takes them."""

    vectors: Array
    """(users, columns) in float64. A score is the product with an item's values, plus the offset, through the link."""
    offsets: Array
    """(users,)"""
    used: list[bool]
    """For each of an item's values. One that the score does not read may be NaN."""
    link: str


def places_in(scores: Mapping[str, LinearScore]) -> list[int]:
    """Of the item's values that those read."""
    return sorted({term.place for score in scores.values() for term in score.terms if term.place is not None})


class LinearScan:
    def __init__(self, scores: Mapping[str, LinearScore], items: Items, blocks: Sequence[Block]) -> None:
        self._scores, self._places = scores, places_in(scores)
        self._native = extension.native.ItemScan(len(items.alive))
        for block in blocks:
            matrices = as_matrices(block.values or (), self._places)
            is_changed = block.start >= items.starts[1]  # the file's own items lie in their order
            order = items.order_of(block.positions(np.arange(len(block.current)))) if is_changed else None
            self._native.add(matrices, block.sketch, block.current, block.start, block.rows, order)
        edges = list(accumulate((matrix.shape[1] for matrix in matrices), initial=0))
        self._columns = {place: slice(*span) for place, span in zip(self._places, pairwise(edges), strict=True)}
        self._width = edges[-1]

    def takes(self, blend: Blend) -> bool:
        """A weighted sum of sigmoids is not linear."""
        scores = [self._scores.get(name) for name, _ in blend]
        return all(score and (is_one_output(blend) or not score.has_sigmoid) for score in scores)

    def queries(self, blend: Blend, values: Mapping[fx.Node, Tensor], count: int) -> Queries:
        """From the `values` of that many users."""
        vectors, offsets, used = np.zeros((count, self._width)), np.zeros((count, 1)), set[int | None]()
        with np.errstate(all="ignore"):
            for name, weight in blend:
                for place, times, over, number in self._scores[name].terms:
                    factor = np.full((count, 1), weight * number)
                    for nodes, apply in ((times, np.multiply), (over, np.divide)):
                        for node in nodes:
                            factor = apply(factor, np.asarray(values[node]).reshape(count, -1))
                    target = offsets if place is None else vectors[:, self._columns[place]]
                    target += factor
                    used.add(place)
        link = "sigmoid" if self._scores[blend[0][0]].has_sigmoid else "rounding" if is_one_output(blend) else "none"
        return Queries(vectors, offsets[:, 0], [place in used for place in self._places], link)

    def best(self, queries: Queries, chosen: Ints, wanted: Sequence[Wanted], sifts: Sequence[bool]) -> Found:
        """For those of the users. `sifts` says for whom enough items pass for a first pass in 8 bits to pay."""
        vectors, offsets, used, link = queries
        positions, scores, counts, _ = self._native.best(vectors[chosen], offsets[chosen], used, link, wanted, sifts)
        return Found(positions, scores if link == "none" else scores.astype(np.float32), counts)
