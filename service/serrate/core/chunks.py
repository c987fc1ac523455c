"""What fits in a batch, and how a request that does not fit is cut into chunks that do."""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from operator import le
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from serrate.core.collate import require_exact_fit, require_within_limits, row_capacity, runs_alone
from serrate.core.rows import Ints, Rows, offsets_of, ranges
from serrate.core.settings import Settings
from serrate.core.signature import IdCount, Signature
from serrate.errors import InvalidRequest, TooLarge

# Below these, a smaller batch is no quicker, whatever a noisy measurement says.
LEAST_ROWS, LEAST_IDS = 16, 4096
RECOVER_SECONDS = 60.0


class Chunk(Struct, gc=False):
    """A request, a run of its rows, or several whole requests. Nothing is copied until `take`."""

    source: Rows
    span: slice | None  # None for the whole request
    rows: int
    ids: int  # lookups
    bounded: tuple[int, ...]  # what it uses of each of `Budget.ceilings`
    first: int = 0  # where its rows begin in the request
    widths: tuple[int, ...] = ()  # those that the export leaves free
    requests: int = 1

    def take(self) -> Rows:
        return self.source if self.span is None else self.source.take(self.span)


class Budget:
    """The most work in one batch: the settings' rows and ids, within the shapes that the model takes."""

    def __init__(self, signature: Signature, settings: Settings) -> None:
        capacity = row_capacity(signature)
        self.signature = signature
        self.alone = runs_alone(signature)
        self.rows = min(settings.batch_rows, capacity or settings.batch_rows)
        self.ids = settings.batch_ids
        self.searches = 1
        """The most users in a batch of retrievals."""
        self._most = self.rows, self.ids
        self._in_time = self._in_memory = math.inf, math.inf
        self._short_of_memory_at = math.inf
        self._max_ids = settings.max_ids
        self._bounds = _ceilings(signature)
        self.ceilings = tuple(ceiling.most for ceiling in self._bounds)

    def aim_for(self, rows: float, ids: float) -> None:
        """Set what the latency target allows."""
        self._in_time = max(rows, LEAST_ROWS), max(ids, LEAST_IDS)
        self._settle()

    def halve(self, rows: int, ids: int, now: float) -> None:
        """A batch of that size found no memory."""
        most_rows, most_ids = self._in_memory  # a chunk that was cut before may be larger than these
        self._in_memory = min(most_rows, max(1, rows // 2)), min(most_ids, max(LEAST_IDS, ids // 2))
        self._short_of_memory_at = now
        self._settle()

    def recover(self, now: float) -> None:
        """Memory is often short only for a while, as when two versions are loaded."""
        if now - self._short_of_memory_at > RECOVER_SECONDS:
            self._in_memory, self._short_of_memory_at = (math.inf, math.inf), math.inf
            self._settle()

    def _settle(self) -> None:
        self.rows, self.ids = map(int, map(min, self._most, self._in_time, self._in_memory))

    def whole(self, rows: Rows) -> Chunk:
        """`rows`, which may be several requests, as one chunk, whether or not that fits."""
        require_within_limits(rows, self.signature)
        bounded = tuple([int(ceiling.loads(rows).sum()) for ceiling in self._bounds])
        ids, widths = rows.lookups(self.signature), rows.widths(self.signature)
        return Chunk(rows, None, len(rows.index), ids, bounded, 0, widths, len(rows.requests or ()) or 1)

    def fits(self, chunk: Chunk) -> bool:
        """Whether a chunk of several requests may be in one batch."""
        within = chunk.rows <= self.rows and chunk.ids <= self.ids
        return within and not self.alone and all(map(le, chunk.bounded, self.ceilings))

    def cut(self, rows: Rows, first: int = 0) -> list[Chunk]:
        """`rows` (one or more) as chunks that each fit in a batch. A row above the id budget is a chunk by itself.

        `first` is where they begin in their request.
        """
        require_within_limits(rows, self.signature)
        count, ids, widths = len(rows.index), rows.lookups(self.signature), rows.widths(self.signature)
        if self.alone and count > 1 == self.signature.shapes.max_rows:
            return self._row_by_row(rows, first)
        fits = count == 1 or (count <= self.rows and ids <= self.ids)
        if self.alone:
            require_exact_fit(rows, self.signature)
        if self.alone or (fits and not self._bounds):
            return [Chunk(rows, None, count, ids, (), first, widths)]
        loads = [ceiling.loads(rows) for ceiling in self._bounds]
        bounded = tuple([int(load.sum()) for load in loads])
        if fits and (count == 1 or all(map(le, bounded, self.ceilings))):
            return [Chunk(rows, None, count, ids, bounded, first, widths)]
        return self._split(rows, loads, first)

    def _row_by_row(self, rows: Rows, first: int) -> list[Chunk]:
        """An export that is fixed at one row has no other rows to mix a row with."""
        source, widths = _Source.of(rows), rows.widths(self.signature)
        for bound in self.signature.shapes.id_counts:
            counts = rows.lengths[rows.index[:, bound.features]].sum(axis=1)
            for row in (int(counts.argmin()), int(counts.argmax())):
                require_exact_fit(source.take(slice(row, row + 1)), self.signature)
        lookups = rows.lengths[rows.index].sum(axis=1).tolist()
        if sum(lookups) > self._max_ids:
            raise TooLarge(
                f"the request runs row by row, in {sum(lookups)} lookups, over the limit of {self._max_ids}; "
                "send fewer rows or shorter lists"
            )
        return [Chunk(source, slice(at, at + 1), 1, ids, (), first + at, widths) for at, ids in enumerate(lookups)]

    def _split(self, rows: Rows, loads: list[Ints], first: int) -> list[Chunk]:
        # A common bag is one that is pooled once for several rows.
        common = np.bincount(rows.index.ravel(), minlength=len(rows.lengths)) > 1  # (bags,)
        if self.signature.expanded is not None:
            common &= ~self.signature.expanded[rows.features]
        own = np.where(common, 0, rows.lengths)[rows.index].sum(axis=1)  # (rows,) lookups
        own += sum(rows.dense[at][0].size for at in self.signature.free_widths)
        # Every chunk pools its common bags again, so where they fill the budget, cutting finer only adds work.
        room = max(self.ids - int(rows.lengths[common].sum()), self.ids // 2)
        totals = [offsets_of(load) for load in (own, *loads)]  # (rows + 1,) each
        edges = _edges(totals, (room, *self.ceilings), self.rows)  # (chunks + 1,)
        used = np.diff(np.array(totals)[:, edges])  # (1 + ceilings, chunks)
        used[0] += _common_lookups(rows, common, edges)
        if used[0].sum() > self._max_ids:
            raise TooLarge(
                f"the request runs in {len(edges) - 1} batches, each of which looks up its shared ids again: "
                f"{used[0].sum()} lookups, over the limit of {self._max_ids}; send fewer rows or shorter lists"
            )
        source, widths = _Source.of(rows), rows.widths(self.signature)
        return [
            Chunk(source, slice(start, stop), stop - start, ids, tuple(bounded), first + start, widths)
            for (start, stop), (ids, *bounded) in zip(pairwise(edges), used.T.tolist(), strict=True)
        ]


def _edges(totals: list[Ints], limits: tuple[int, ...], most_rows: int) -> list[int]:
    """Where to cut, so that no chunk of several rows adds more than its limit to any of the running totals."""
    count = len(totals[0]) - 1
    stops = np.minimum(np.arange(count) + min(most_rows, count), count)  # (rows,) where a chunk from each row ends
    for total, limit in zip(totals, limits, strict=True):
        stops = np.minimum(stops, total.searchsorted(total[:-1] + min(limit, int(total[-1])), "right") - 1)
    edges = [0]
    while (start := edges[-1]) < count:
        edges.append(max(int(stops[start]), start + 1))
    return edges


def _common_lookups(rows: Rows, common: NDArray[np.bool_], edges: list[int]) -> Ints:
    """(chunks,) the ids in the `common` bags that each chunk uses."""
    chunks, bags = len(edges) - 1, len(common)
    pairs = np.arange(chunks).repeat(np.diff(edges))[:, None] * bags + rows.index  # (rows, features) chunk and bag
    chunk, bag = np.divmod(np.unique(pairs[common[rows.index]]), max(bags, 1))
    return np.bincount(chunk, rows.lengths[bag], chunks).astype(np.int64)


class _Ceiling(NamedTuple):
    """Over a batch, the rows' ids in `bound`, less `free` for each row, add up to `most` at most."""

    bound: IdCount
    free: int
    most: int

    def loads(self, rows: Rows) -> Ints:
        """(rows,) what each row uses. Refuses a row that no batch can hold."""
        loads: Ints = rows.lengths[rows.index[:, self.bound.features]].sum(axis=1) - self.free
        row = int(loads.argmax())
        if loads[row] > self.most:
            raise InvalidRequest(
                f"row {row} has {loads[row] + self.free} ids in {self.bound.argument!r}, "
                f"and this model takes at most {self.most + self.free} in a row"
            )
        return loads


def _ceilings(signature: Signature) -> list[_Ceiling]:
    """Each `IdCount.max`, less what padding may add where padding rows can't be empty."""
    shapes, ceilings = signature.shapes, []
    spare_rows = any(bound.min for bound in shapes.id_counts)
    for bound in shapes.id_counts:
        if bound.max is not None:
            per_row = sum(signature.sparse[feature].min_length for feature in bound.features)
            ceilings.append(_Ceiling(bound, 0, bound.max - spare_rows * per_row))
            if per_row:
                ceilings.append(_Ceiling(bound, per_row, bound.max - shapes.min_rows * per_row))
    return ceilings


@dataclass(slots=True)
class _Source(Rows):
    """Rows that remember where their bags start, so that taking a chunk costs the chunk's size, not the request's."""

    starts: Ints = field(kw_only=True)  # (bags + 1,)

    @classmethod
    def of(cls, rows: Rows) -> "_Source":
        arrays = rows.values, rows.weights, rows.lengths, rows.features, rows.index, rows.dense
        return cls(*arrays, rows.shared, starts=offsets_of(rows.lengths), items=rows.items)

    def positions(self, bags: Ints) -> Ints:
        return ranges(self.starts[bags], self.lengths[bags])
