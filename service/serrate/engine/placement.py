"""Which of a model's tables go on a GPU, and which stay mapped on the host. It needs no torch."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from serrate.core.profile import Profile, Sizes
from serrate.core.report import Report, TableReads

ITEM_VALUES = "the stored items' values"
"""They are placed as a table is."""
_WORTH_OPENING_AGAIN, _WORTH_A_TURN_ON_THE_HOST = 0.05, 0.25  # gains in `Placement.saved`


class Memory(NamedTuple):
    """A GPU's, in bytes."""

    free: float
    total: float

    @property
    def room_for_weights(self) -> float:
        """With less left than this leaves, the batches of the models that already serve would fail."""
        return max(0.0, self.free - min(256e6, self.total / 16))

    def room_for_tables(self, leaving: float = 0) -> float:
        """Once `leaving` bytes have gone, it leaves enough for batches, graphs, the compiler and the next version."""
        soon, least = self.free + leaving, min(1e9, self.total / 8)
        return min(self.free - least, soon - max(least, min(soon / 4, 4e9 + soon / 20)))


class Claims(NamedTuple):
    """What a worker's other models mean for one's placement. Any model's layers come before any model's tables."""

    layer_bytes: int = 0
    """Of those that are not on the GPU yet."""
    table_bytes: int = 0
    """That the tables of all its models hold, and could give up."""
    has_company: bool = False
    """Whether anything else is loaded, loading or being freed, so that a full GPU may come to have room."""

    def reserved(self, memory: Memory, arriving: int = 0) -> int:
        """Nothing, if those layers would not fit beside the `arriving` ones even with no tables there."""
        return self.layer_bytes * (self.layer_bytes + arriving <= memory.room_for_weights + self.table_bytes)


NO_CLAIMS = Claims()


class Demand(NamedTuple):
    name: str
    bytes: int
    lookups: float
    """For each row of a batch."""
    is_read_whole: bool = False
    """By a product with all its rows, which outweighs any lookups."""


@dataclass(frozen=True)
class Placement:
    weight_bytes: int
    """Of the weights that are on the GPU wherever the tables are."""
    demands: tuple[Demand, ...]
    """Those that save the most for their bytes come first."""
    on_gpu: frozenset[str] = frozenset()
    is_waiting: bool = False
    """Whether the whole model runs on the CPU, until the GPU has room for its layers."""
    hoped_for: float = 0.0
    """The most that it has given up its tables to save, so that it does not do so again and again."""

    @classmethod
    def of(cls, report: Report, profile: Profile | None, tables_on_host: bool = False, value_bytes: int = 0) -> Self:
        """With nothing on the GPU yet. While an items file is replaced, there are two sets of values."""
        demands = [_demand(table, profile) for table in report.reads if not tables_on_host]
        demands += [Demand(ITEM_VALUES, 2 * value_bytes, 0.0, True)] if value_bytes else []
        demands.sort(key=lambda each: (not each.is_read_whole, -each.lookups / max(1, each.bytes), each.bytes))
        return cls(report.unfused_bytes, tuple(demands))

    @property
    def on_host(self) -> frozenset[str]:
        return frozenset(each.name for each in self.demands) - self.on_gpu

    @property
    def table_bytes(self) -> int:
        return sum(each.bytes for each in self.demands if each.name in self.on_gpu and each.name != ITEM_VALUES)

    @property
    def held_bytes(self) -> int:
        """What is sure to be freed when the model goes."""
        return 0 if self.is_waiting else self.weight_bytes + self.table_bytes

    @property
    def share_of_lookups(self) -> float:
        """That the GPU does."""
        return _lookups(each for each in self.demands if each.name in self.on_gpu) / (_lookups(self.demands) or 1)

    @property
    def saved(self) -> float:
        return self.share_of_lookups + sum(each.is_read_whole and each.name in self.on_gpu for each in self.demands)

    def within(self, memory: Memory, leaving: float = 0, reserved: float = 0) -> Self:
        room, chosen = memory.room_for_tables(leaving) - reserved - self.weight_bytes, set()
        for each in self.demands:
            if each.bytes <= room:
                room -= each.bytes
                chosen.add(each.name)
        return replace(self, on_gpu=frozenset(chosen), is_waiting=False)

    def first(self, memory: Memory, claims: Claims = NO_CLAIMS) -> Self | None:
        """For a model that is not loaded yet. None if its layers don't fit, and there is nothing to wait for."""
        if self.weight_bytes <= memory.room_for_weights:
            return self.within(memory, reserved=claims.reserved(memory, self.weight_bytes))
        may_fit = claims.has_company and self.weight_bytes <= Memory(memory.total, memory.total).room_for_weights
        return replace(self, on_gpu=frozenset(), is_waiting=True) if may_fit else None

    def improved(self, memory: Memory, claims: Claims = NO_CLAIMS) -> Self | None:
        """For a second copy of a model that has this placement, and goes once the copy serves. None if none is better.

        If its tables are in the way of another model's layers, or of a much better placement of its own, the copy
        has them all on the host. A later copy then takes the room that is left.
        """
        if self.weight_bytes > memory.room_for_weights:
            return None
        reserved = claims.reserved(memory)
        if self.table_bytes and reserved > memory.room_for_weights:
            return replace(self, on_gpu=frozenset(), hoped_for=0.0)
        now = self.within(memory, self.held_bytes, reserved)
        if self.is_waiting or now.saved > self.saved + _WORTH_OPENING_AGAIN or (self.on_host and not now.on_host):
            return now
        best = self.within(memory._replace(free=memory.free + self.held_bytes), reserved=reserved)
        if best.saved > max(self.saved, self.hoped_for) + _WORTH_A_TURN_ON_THE_HOST:
            return replace(self, on_gpu=frozenset(), hoped_for=best.saved)
        return None


def _demand(table: TableReads, profile: Profile | None) -> Demand:
    lookups = sum(_ids_in_a_row(profile, read.feature, read.usual_ids) for read in table.reads)
    return Demand(table.name, table.bytes, lookups, table.is_read_whole)


def _ids_in_a_row(profile: Profile | None, feature: str, usual: float) -> float:
    """For one list or column of ids. What a request's rows share counts once for them all."""
    if not profile or not (rows := sum(_total(kind.rows) for kind in profile.kinds)):
        return usual
    if lists := profile.sparse.get(feature):
        return _total(lists.lengths) / rows
    reads = (sum(kind.rows.values()) if feature in kind.shared else _total(kind.rows) for kind in profile.kinds)
    return usual * sum(reads) / rows


def _total(sizes: Sizes) -> float:
    return sum(size * count for size, count in sizes.items())


def _lookups(demands: Iterable[Demand]) -> float:
    return sum(each.lookups for each in demands)
