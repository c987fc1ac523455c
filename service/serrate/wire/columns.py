"""What a request sent, in any format, as flat runs of values. No rule has been applied to them."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from serrate.core.rows import Array, Ints, offsets_of, ranges
from serrate.core.signature import SparseFeature
from serrate.errors import InvalidRequest, RequestError, TooLarge
from serrate.wire.arrays import Values, listed, taken
from serrate.wire.spec import HARMLESS_CELLS, InputSpec

Spelling: TypeAlias = Callable[[int, int | None], str]
"""A protocol's path for a cell, or for an item in it."""

HERE = "$"
"""Starts the path of an error within an item or a cell, before it is known how a protocol spells that."""
NO_INTS = np.empty(0, np.int64)


class Fault(NamedTuple):
    """Why one row can't be scored."""

    feature: str
    row: int
    item: int | None
    """The position in the row's list."""
    cause: RequestError

    @property
    def place(self) -> str:
        """Within the row, as in `history[3]`."""
        return self.feature + ("" if self.item is None else f"[{self.item}]") + _within(self.cause)


@dataclass(slots=True)
class RawColumn:
    """One feature's cells. A cell is a row's value, read as a list of items; a bare value is a list of one."""

    name: str
    spell: Spelling
    faults: list[tuple["RawColumn", Fault]] | None
    """Those of all the request's columns, each with a cell as its row. None where the first one is raised."""
    values: Values = ()  # (items, *item's shape) cell after cell
    lengths: Ints = field(default_factory=NO_INTS.copy)  # (cells,)
    nulls: Ints = field(default_factory=NO_INTS.copy)  # the cells that were null or left out
    weights: Array | None = None  # (items,) float32
    index: Ints | None = None  # (rows,) each row's cell; None where row i has cell i, or all share the only one
    shared: bool = False

    @property
    def absent(self) -> Array:
        """(cells,) the `nulls` as a mask."""
        return np.bincount(self.nulls, minlength=len(self.lengths)) > 0

    def cells_of(self, rows: int) -> Ints:
        """(rows,) each row's cell."""
        if self.index is not None:
            return self.index
        return np.zeros(rows, np.int64) if self.shared else np.arange(rows)

    def refuse(self, cell: int, cause: RequestError, item: int | None = None) -> None:
        """Raises `cause` with its path or, where faults are collected, notes it."""
        if self.faults is None:
            cause.path = self.spell(cell, item) + _within(cause)
            raise cause
        self.faults.append((self, Fault(self.name, cell, item, cause.with_traceback(None))))

    def as_lists(self, rows: int) -> list[Any]:
        """Each row's items, as `instances` would spell them, or None."""
        values, spans = list(listed(self.values)), list(pairwise(accumulate(self.lengths.tolist(), initial=0)))
        cells: list[Any] = [values[start:end] for start, end in spans]
        if self.weights is not None:
            weights = self.weights.tolist()
            cells = [{"values": values[start:end], "weights": weights[start:end]} for start, end in spans]
        for cell in self.nulls.tolist():
            cells[cell] = None
        return cells if self.index is None and not self.shared else [cells[at] for at in self.cells_of(rows).tolist()]


class Columns:
    """A parser fills it in, and it holds the counts to their limits as they grow."""

    def __init__(self, spec: InputSpec, collects_faults: bool = False) -> None:
        self.spec = spec
        self._faults: list[tuple[RawColumn, Fault]] | None = [] if collects_faults else None
        self.by_name: dict[str, RawColumn] = {}
        self.rows, self.counted_in, self._ids, self._repeats = 0, "", 0, 0
        self.had_unknown = self.retrieves = False
        self.container = "inputs."
        """Starts the path of a feature that was left out."""

    def new(self, name: str, spell: Spelling) -> RawColumn:
        return RawColumn(name, spell, self._faults)

    def add(self, name: str, spell: Spelling) -> RawColumn:
        self.by_name[name] = column = self.new(name, spell)
        return column

    def __getitem__(self, name: str) -> RawColumn:
        """One that was left out has a null for every row."""
        if name not in self.by_name:
            column, cells = self.add(name, lambda *_: self.container + name), self.rows
            if isinstance(self.spec.features[name], SparseFeature):
                column.index, cells = np.broadcast_to(np.int64(0), self.rows), min(self.rows, 1)
            column.lengths, column.nulls = np.broadcast_to(np.int64(0), cells), np.arange(cells)
        return self.by_name[name]

    def count_rows(self, rows: int, path: str) -> None:
        if not self.counted_in:
            self.spec.admit_rows(rows)
            self.rows, self.counted_in = rows, path
        elif rows != self.rows and self.retrieves:
            raise InvalidRequest(f"{path} has {rows} rows, and a retrieval or a feed takes one, the user's", path)
        elif rows != self.rows:
            raise InvalidRequest(f"{path} has {rows} rows, but {self.counted_in!r} gives {self.rows}", path)

    def count_ids(self, ids: int) -> None:
        self._ids += max(0, ids)
        self.spec.admit_ids(self._ids)

    def count_repeats(self, size: int, path: str) -> None:
        """Of the bytes of strings that overlapping rows read again, since a word costs its length each time."""
        self._repeats += max(0, size)
        if self._repeats > HARMLESS_CELLS:
            raise TooLarge(
                f"rows overlap in over {HARMLESS_CELLS} bytes of strings; put what they share in 'shared'", path
            )

    def take(self, rows: Ints) -> "Columns":
        """Only those rows, with no faults yet."""
        part = Columns(self.spec, collects_faults=True)
        part.rows = len(rows)
        for name, column in self.by_name.items():
            cells, own = column.cells_of(self.rows)[rows], part.add(name, column.spell)
            items = ranges(offsets_of(column.lengths)[cells], column.lengths[cells])
            own.values, own.lengths = taken(column.values, items), column.lengths[cells]
            own.nulls = np.flatnonzero(column.absent[cells])
            own.weights = None if column.weights is None else column.weights[items]
        return part

    def faults(self) -> dict[int, Fault]:
        """The first fault of each row that has one."""
        found, rows_by_cell = dict[int, Fault](), dict[str, dict[int, list[int]]]()
        for column, fault in self._faults or ():
            if (column.shared or column.index is not None) and column.name not in rows_by_cell:
                rows_by_cell[column.name] = defaultdict(list)
                for row, cell in enumerate(column.cells_of(self.rows).tolist()):
                    rows_by_cell[column.name][cell].append(row)
            for row in rows_by_cell[column.name][fault.row] if column.name in rows_by_cell else [fault.row]:
                if row not in found:
                    found[row] = fault._replace(row=row)
        return found


def _within(cause: RequestError) -> str:
    return (cause.path or "").removeprefix(HERE)
