"""All the items of a revision: the file's table, and over it the tables of what deltas have changed."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from serrate.core.items.table import ColumnKind, ItemTable, NumberedTable
from serrate.core.rows import Array, Ints, offsets_of
from serrate.core.vocabulary import Word


@dataclass(frozen=True)
class Items:
    """An item's position is its row when the tables lie end to end. A changed item moves to a new one."""

    tables: tuple[ItemTable | NumberedTable, ...] = field(compare=False)
    names: tuple[str, ...] = ()
    """One for each table, from its content."""
    outputs: tuple[str, ...] = ()
    """For a next-item model, those that have a column for each item. The first is ranked by default."""
    padding: frozenset[int] = frozenset()
    """The columns that are never returned."""
    is_declared: bool = True
    """False where no `[items]` says so, and a request may only rank the columns of an output."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Items, (self.tables, self.names, self.outputs, self.padding, self.is_declared)

    @property
    def key(self) -> str:
        return self.tables[0].header.key

    @cached_property
    def features(self) -> frozenset[str]:
        header = self.tables[0].header
        return frozenset([*header.sparse, *header.dense])

    @cached_property
    def kinds(self) -> dict[str, ColumnKind]:
        """The columns that a filter may name, but for the key."""
        found = [pair for table in self.tables for pair in table.header.kinds.items()]
        return dict(found) | {name: kind for name, kind in found if kind != "null"}

    @cached_property
    def row_values(self) -> int:
        """How many dense values an item has."""
        return sum(math.prod(shape) for _, shape in self.tables[0].header.columns)

    @property
    def files(self) -> list[ItemTable]:
        """Its tables, unless it has no file."""
        return [table for table in self.tables if isinstance(table, ItemTable)]

    @cached_property
    def starts(self) -> Ints:
        """(tables + 1,) each one's first position."""
        return offsets_of(np.array([table.rows for table in self.tables]))

    @cached_property
    def alive(self) -> Array:
        """(positions,) whether each is an item now."""
        alive = np.ones(self.starts[-1], np.bool_)
        alive[self.tables[0].header.count : self.starts[1]] = False
        for table in self.tables:
            if table.hidden is not None:
                alive[table.hidden] = False
        return alive

    @cached_property
    def ranked(self) -> Array:
        """(positions,) those that a retrieval may return."""
        if not self.outputs:
            return self.alive
        return self.alive & ~np.isin(
            np.concatenate([cast(Ints, table.ids) for table in self.tables]), [-1, *self.padding]
        )

    @cached_property
    def count(self) -> int:
        return int(np.count_nonzero(self.ranked))

    @cached_property
    def stand_in(self) -> int | None:
        """The position for an unknown key, if the key's rule gives one."""
        first = self.tables[0]
        if (row := first.header.stand_in) is None or row >= first.header.count:
            return row
        found = self.find(self.files[0].positions.word(row))
        return row if found is None else found

    def find(self, word: Word) -> int | None:
        for table, start in self._newest_first:
            if (row := table.find(word)) is not None:
                return start + row if self.alive[start + row] else None
        return None

    def positions_of(self, keys: Sequence[Word]) -> Ints:
        """Of those that it has."""
        found = self.tables[0].find_all(keys)
        for table, start in self._newest_first[-2::-1]:
            found = np.where((rows := table.find_all(keys)) < 0, found, start + rows)
        found = found[found >= 0]
        return found[self.alive[found]] if len(self.tables) > 1 else found

    def holds_in_place(self, kept: "Kept") -> Array:
        """(kept,) whether each has the same position here, as most do where two models read one file of items."""
        ours, theirs = self.tables[0].header, kept.items.tables[0].header
        if ours.keys_digest is None or ours.keys_digest != theirs.keys_digest:
            return np.zeros(len(kept.positions), np.bool_)
        in_file: Array = kept.positions < ours.count
        return in_file if len(self.tables) == 1 else in_file & self.alive.take(kept.positions, mode="clip")

    def keys_at(self, positions: Ints) -> list[Word]:
        if len(self.tables) == 1:
            keys = self.tables[0].keys_at(positions)
        else:
            keys = self.gather(positions, lambda table, rows: np.array(table.keys_at(rows), object)).tolist()
        return [int(key) % 2**64 for key in keys] if self.tables[0].header.unsigned else keys

    def order_of(self, positions: Ints) -> Ints:
        """Their places in the file, which those that deltas added follow. Ties go by it."""
        return self.gather(positions, lambda table, rows: rows if table.order is None else table.order[rows])

    def ids_at(self, positions: Ints) -> Ints:
        """Their columns of a next-item model's output."""
        return self.gather(positions, lambda table, rows: rows if isinstance(table, NumberedTable) else table.ids[rows])

    def gather(self, positions: Ints, read: Callable[[Any, Ints], Array]) -> Array:
        """`read` gives an entry for each of some rows of one table."""
        if len(self.tables) == 1:
            return read(self.tables[0], positions)
        places, parts = zip(*((at, read(table, rows)) for table, at, rows in self.split(positions)), strict=True)
        found = np.empty((len(positions), *parts[0].shape[1:]), parts[0].dtype)
        for at, part in zip(places, parts, strict=True):
            found[at] = part
        return found

    def split(self, positions: Ints) -> Iterator[tuple[Any, Ints, Ints]]:
        """The first table, and each other that has any of them: with their places in `positions`, and their rows."""
        owners = self.starts[1:].searchsorted(positions, "right")
        for number, table in enumerate(self.tables):
            if len(at := np.flatnonzero(owners == number)) or not number:
                yield table, at, positions[at] - self.starts[number]

    @cached_property
    def _newest_first(self) -> list[tuple[ItemTable | NumberedTable, int]]:
        return list(zip(self.tables, self.starts.tolist(), strict=False))[::-1]


class Kept(NamedTuple):
    """The items that one stage of a pipeline passes to the next, best first."""

    items: Items
    positions: Ints
