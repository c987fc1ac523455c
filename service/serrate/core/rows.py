"""Requests and answers as flat arrays. Plain data: no torch, no HTTP."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from serrate.core.dense import DenseBlocks
from serrate.core.search import Search
from serrate.core.signature import Signature

Array: TypeAlias = NDArray[Any]
Ints: TypeAlias = NDArray[np.int64]


class WholeItems(NamedTuple):
    """Says that each row has all the stored features of one item, unchanged."""

    names: tuple[str, ...]  # as `Items.names`, which tell one revision's items from another's
    positions: Ints  # (rows,)


@dataclass(slots=True)
class Rows:
    """One request, decoded and fully checked, or several joined.

    Sparse features are a list of bags in any order, and an index that gives each row its bag for each feature.
    A shared feature is one bag that all rows point to. Arrays may be read-only views: never write to them.
    """

    values: Ints  # (ids,) bag after bag
    weights: NDArray[np.float32] | None  # (ids,) present exactly where `Signature.weighted`
    lengths: Ints  # (bags,)
    features: Ints  # (bags,) each bag's position in `Signature.sparse`
    index: Ints  # (rows, features) `index[row, f]` is a bag of feature f
    dense: DenseBlocks
    shared: frozenset[str] = frozenset()  # features that are the same in all the rows of each request
    requests: list[int] | None = field(default=None, kw_only=True)  # how many rows each has; None if there is only one
    search: Search | None = field(default=None, kw_only=True)  # makes its one row the user of a retrieval
    items: WholeItems | None = field(default=None, kw_only=True)  # it only saves work, so it may always be left out

    def __len__(self) -> int:
        return len(self.index)

    def lookups(self, signature: Signature) -> int:
        """How many ids the model will look up. A feature whose width is free costs as lists do, so it counts too."""
        expanded, free = signature.expanded, signature.free_widths
        wide = sum([self.dense[at].size for at in free]) if free else 0
        if expanded is None:
            return len(self.values) + wide
        once = self.lengths[~expanded[self.features]].sum()
        return int(once + self.lengths[self.index[:, expanded]].sum()) + wide

    def widths(self, signature: Signature) -> tuple[int, ...]:
        """Those that are free. Only rows that agree in them can be joined."""
        return tuple([self.dense[at].shape[1] for at in signature.free_widths]) if signature.free_widths else ()

    def positions(self, bags: Ints) -> Ints:
        """Where the ids of `bags` lie in `values`, bag after bag."""
        return ranges(offsets_of(self.lengths)[bags], self.lengths[bags])

    def take(self, rows: slice | Ints) -> "Rows":
        """Some of the rows, with only the bags that they use."""
        chosen = self.index[rows]
        bags, index = np.unique(chosen, return_inverse=True)
        positions = self.positions(bags)
        return Rows(
            self.values[positions],
            None if self.weights is None else self.weights[positions],
            self.lengths[bags],
            self.features[bags],
            index.reshape(chosen.shape),
            self.dense.map(itemgetter(rows)),
            frozenset() if self.requests else self.shared,
            items=self.items and WholeItems(self.items.names, self.items.positions[rows]),
        )

    def counts_of(self, chosen: Sequence[int]) -> list[int]:
        """The numbers of rows of some of the requests that were joined, which are given in order."""
        counts = self.requests or [len(self)]
        return counts if len(chosen) == len(counts) else [counts[at] for at in chosen]

    def take_requests(self, chosen: Sequence[int]) -> "Rows":
        """Some of the requests that were joined, as if only those had been."""
        counts, at = np.array(self.requests or [len(self)]), list(chosen)
        rows = self.take(ranges(offsets_of(counts)[at], counts[at]))
        rows.shared, rows.requests = self.shared, counts[at].tolist() if len(at) > 1 else None
        return rows

    def first_rows(self) -> "Rows":
        """The first row of each request. Unlike `take`, it leaves the other rows' bags in place."""
        firsts = offsets_of(np.array(self.requests))[:-1] if self.requests else slice(1)
        dense = self.dense.map(itemgetter(firsts))
        return Rows(self.values, self.weights, self.lengths, self.features, self.index[firsts], dense)


class Column(NamedTuple):
    """One output: an entry per row or, with `lengths`, a list of entries per row."""

    values: Array  # (rows, *shape), or (sum of lengths, *shape)
    lengths: Ints | None = None  # (rows,)


Scores: TypeAlias = dict[str, Column]


class FlaggedRows(Exception):
    """A batch has run, but some of its rows gave the model an index out of range. The others' scores are right.

    `causes` go by row. One under None could be any row's.
    """

    def __init__(self, scores: Scores, causes: dict[int | None, str]) -> None:
        super().__init__(next(iter(causes.values())))
        self.scores, self.causes = scores, causes


def join(parts: Sequence[Rows]) -> Rows:
    """All the rows of `parts`, in order."""
    first = parts[0]
    if len(parts) == 1:
        return first
    first_bags = offsets_of(np.array([len(part.lengths) for part in parts]))[:-1]
    index = np.concatenate([part.index for part in parts])
    counts = [len(part.index) for part in parts]
    index += first_bags.repeat(counts)[:, None]
    shared = first.shared and first.shared.intersection(*[part.shared for part in parts])
    requests, blocks = list[int](), zip(*[part.dense.blocks for part in parts], strict=True)
    for part, count in zip(parts, counts, strict=True):
        requests += part.requests or (count,)
    return Rows(
        np.concatenate([part.values for part in parts]),
        None if first.weights is None else np.concatenate([p.weights for p in parts if p.weights is not None]),
        np.concatenate([part.lengths for part in parts]),
        np.concatenate([part.features for part in parts]),
        index,
        DenseBlocks([_stacked(own, len(index)) for own in blocks], first.dense.layout),
        shared,
        requests=requests,
        items=first.items and _joined_items(first.items.names, parts),
    )


def _stacked(blocks: Sequence[Array], rows: int) -> Array:
    """Left to itself, NumPy would lay shared features out by column, which is slow to write and to read."""
    return np.concatenate(blocks, out=np.empty((rows, *blocks[0].shape[1:]), blocks[0].dtype))


def _joined_items(names: tuple[str, ...], parts: Sequence[Rows]) -> WholeItems | None:
    positions = [part.items.positions for part in parts if part.items and part.items.names == names]
    return WholeItems(names, np.concatenate(positions)) if len(positions) == len(parts) else None


def with_lengths(signature: Signature, lengths: Ints) -> Rows:
    """Rows with lists of the given `lengths` (rows, features), in which ids and dense values are 0 and weights 1."""
    count, width = lengths.shape
    ids = int(lengths.sum())
    return Rows(
        np.zeros(ids, np.int64),
        np.ones(ids, np.float32) if signature.weighted else None,
        lengths.ravel(),
        np.tile(np.arange(width), count),
        np.arange(count * width).reshape(count, width),
        DenseBlocks.of([np.zeros((count, *feature.shape), feature.array_dtype) for feature in signature.dense]),
    )


def no_scores(signature: Signature) -> Scores:
    """The answer to a request of zero rows."""
    return {
        output.name: Column(
            np.empty((0, *(max(size, 0) for size in output.shape)), output.dtype),
            np.empty(0, np.int64) if output.jagged else None,
        )
        for output in signature.outputs
    }


def offsets_of(lengths: Array) -> Ints:
    """(n,) lengths to (n + 1,) offsets."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=offsets[1:])
    return offsets


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """`arange(start, start + length)` for each pair, end to end."""
    offsets = offsets_of(lengths)
    positions: Ints = np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(lengths)
    return positions
