"""What fits in a batch, and how a request that does not fit is cut into pieces that do."""

from dataclasses import dataclass, field
from operator import le
from typing import NamedTuple

import numpy as np

from serrate.batching.collate import require_exact_fit, row_capacity
from serrate.errors import InvalidRequest
from serrate.rows import Ints, Rows, offsets_of, ranges
from serrate.signature import IdCount, Signature


@dataclass(slots=True)
class Piece:
    """A request, or a run of its rows. Nothing is copied until `take`."""

    source: Rows
    span: slice | None  # None for the whole request
    rows: int
    ids: int  # lookups, at most
    bounded: tuple[int, ...]  # what it uses of each of `Budget.ceilings`

    def take(self) -> Rows:
        return self.source if self.span is None else self.source.take(self.span)


class Budget:
    """The most work in one batch: the settings' rows and ids, within the shapes that the model takes."""

    def __init__(self, signature: Signature, rows: int, ids: int) -> None:
        capacity = row_capacity(signature)
        self.signature = signature
        self.alone = not signature.shapes.rows_independent or capacity == 0
        """Whether each request runs by itself, as it is."""
        self.rows = min(rows, capacity or rows)
        self.ids = ids
        self._bounds = _ceilings(signature)
        self.ceilings = tuple(ceiling.most for ceiling in self._bounds)

    def cut(self, rows: Rows) -> list[Piece]:
        """`rows` (one or more) as pieces that each fit in a batch. A row above the id budget is a piece by itself."""
        count, ids = len(rows), rows.lookups(self.signature)
        if self.alone:
            require_exact_fit(rows, self.signature)
            return [Piece(rows, None, count, ids, ())]
        loads = [ceiling.loads(rows) for ceiling in self._bounds]
        bounded = tuple([int(load.sum()) for load in loads])
        if count == 1 or (count <= self.rows and ids <= self.ids and all(map(le, bounded, self.ceilings))):
            return [Piece(rows, None, count, ids, bounded)]
        return self._split(rows, loads)

    def _split(self, rows: Rows, loads: list[Ints]) -> list[Piece]:
        own, common = self._lookups_by_row(rows)
        # Every piece pools the common bags again, so where they fill the budget, cutting finer only adds work.
        limits = (max(self.ids - common, self.ids // 2), *self.ceilings)
        totals = [offsets_of(load) for load in (own, *loads)]  # (rows + 1,) each
        stops = np.minimum(np.arange(len(rows)) + self.rows, len(rows))  # (rows,) where a piece from each row ends
        for total, limit in zip(totals, limits, strict=True):
            stops = np.minimum(stops, total.searchsorted(total[:-1] + min(limit, int(total[-1])), "right") - 1)
        source, pieces, start = _Source.of(rows), [], 0
        while start < len(rows):
            stop = max(int(stops[start]), start + 1)
            ids, *bounded = [int(total[stop] - total[start]) for total in totals]
            pieces.append(Piece(source, slice(start, stop), stop - start, ids + common, tuple(bounded)))
            start = stop
        return pieces

    def _lookups_by_row(self, rows: Rows) -> tuple[Ints, int]:
        """Each row's own lookups (rows,), and those of the bags that are pooled once for several rows."""
        common = np.bincount(rows.index.ravel(), minlength=len(rows.lengths)) > 1  # (bags,)
        if self.signature.expanded is not None:
            common &= ~self.signature.expanded[rows.features]
        return np.where(common, 0, rows.lengths)[rows.index].sum(axis=1), int(rows.lengths[common].sum())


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
    """Each `IdCount.most`, less what padding may add where padding rows can't be empty."""
    shapes, ceilings = signature.shapes, []
    spare_rows = any(bound.least for bound in shapes.id_counts)
    for bound in shapes.id_counts:
        if bound.most is not None:
            per_row = sum(signature.sparse[feature].min_length for feature in bound.features)
            ceilings.append(_Ceiling(bound, 0, bound.most - spare_rows * per_row))
            if per_row:
                ceilings.append(_Ceiling(bound, per_row, bound.most - shapes.min_rows * per_row))
    return ceilings


@dataclass(slots=True)
class _Source(Rows):
    """Rows that remember where their bags start, so that taking a piece costs the piece's size, not the request's."""

    starts: Ints = field(kw_only=True)  # (bags + 1,)

    @classmethod
    def of(cls, rows: Rows) -> "_Source":
        arrays = rows.values, rows.weights, rows.lengths, rows.features, rows.index, rows.dense
        return cls(*arrays, rows.shared, starts=offsets_of(rows.lengths))

    def positions(self, bags: Ints) -> Ints:
        return ranges(self.starts[bags], self.lengths[bags])
