"""One feature's lists on their way to the model: which of their items stay, and how wide they are padded."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from serrate.core.rows import Array, Ints, offsets_of, ranges
from serrate.core.signature import DenseFeature, Width
from serrate.errors import InvalidRequest, RequestError
from serrate.wire.arrays import Values, taken
from serrate.wire.columns import HERE, RawColumn
from serrate.wire.forms import holds_lists, item_shape, wrong_shape
from serrate.wire.values import Uses, ValueRules
from serrate.wire.wording import shown


class Lists:
    """The cells in `skipped` are a stored item's to fill, and are left empty."""

    def __init__(self, column: RawColumn, values: ValueRules, skipped: Array, uses: Uses) -> None:
        self.column, self.values, self.skipped, self._uses = column, values, skipped, uses
        self.feature, self.rules = values.feature, values.rules
        self.size = math.prod(item_shape(self.feature))
        self.given = ~skipped  # (cells,)
        self.given[column.nulls] = False
        self.lengths: Ints = column.lengths  # (cells,) of the items that stay
        self.items = np.arange(len(column.values))  # where those lie in the column
        self.numbers: Array | None = None  # (items, size) once they are converted
        self.undropped: Array | None = None  # (items as sent,) where the policy may drop some
        if np.count_nonzero(skipped):
            self.keep(self.given.repeat(self.lengths))

    @cached_property
    def _offsets(self) -> Ints:
        return offsets_of(self.column.lengths)

    def keep(self, kept: Array) -> None:
        """`kept` has an entry for each item that has stayed so far."""
        self.items, self.lengths = self.items[kept], np.diff(offsets_of(kept)[offsets_of(self.lengths)])
        self.numbers = None if self.numbers is None else self.numbers[kept]

    def refuse(self, wrong: Array, cause: Callable[[int], RequestError]) -> None:
        """Empties the cells that are `wrong`. `cause` makes the error for a cell."""
        if np.count_nonzero(wrong):
            for cell in np.flatnonzero(wrong).tolist():
                self.column.refuse(cell, cause(cell))
            self.keep((~wrong).repeat(self.lengths))

    def convert(self, firsts: Ints | None = None) -> Array:
        """`firsts` (cells,) is where each list will start in its row. Returns the numbers of the items that stay."""
        if self.numbers is not None:
            return self.numbers
        places = np.zeros(len(self.items), np.int64) if firsts is None else ranges(firsts, self.lengths)
        places = places if self.size == 1 else (places[:, None] * self.size + np.arange(self.size)).ravel()

        def refuse_item(item: int, cause: RequestError) -> None:
            offsets = self._offsets
            cell = int(offsets.searchsorted(self.items[item], "right")) - 1
            self.column.refuse(
                cell, cause, int(self.items[item] - offsets[cell]) if holds_lists(self.feature) else None
            )

        def refuse_value(at: int, cause: RequestError) -> None:
            cause.path = HERE + "".join(f"[{i}]" for i in np.unravel_index(at % self.size, item_shape(self.feature)))
            refuse_item(at // self.size, cause)

        values = self.column.values
        values = values if len(values) == len(self.items) else taken(values, self.items)
        if isinstance(values, np.ndarray):
            values = values.ravel()
        elif isinstance(self.feature, DenseFeature) and item_shape(self.feature):
            values = _flattened(values, self.feature, refuse_item)
        numbers, dropped = self.values.convert_all(values, places, self._uses, refuse_value)
        self.numbers = numbers.reshape(len(self.items), self.size)
        if len(dropped):
            kept = np.bincount(dropped // self.size, minlength=len(self.items)) == 0
            self.undropped = np.ones(len(self.column.values), np.bool_)
            self.undropped[self.items[~kept]] = False
            self.keep(kept)
        assert self.numbers is not None
        return self.numbers

    def follow(self, leader: "Lists") -> None:
        """Its lists must be as long as those of `leader`, and lose the items whose counterparts were dropped."""
        aligned, sent = f"{self.feature.name!r} is aligned with {leader.feature.name!r}", leader.column.lengths
        if leader.column.shared != self.column.shared:
            wrong = self.given | (self.skipped & leader.given.any())
            return self.refuse(wrong, lambda _: InvalidRequest(f"{aligned}, so give both in 'shared' or neither"))
        self.refuse(
            self.skipped != leader.skipped,
            lambda _: InvalidRequest(f"{aligned}, so give both, or leave both to the stored item"),
        )
        self.refuse(
            self.given & (self.lengths != sent),
            lambda at: InvalidRequest(f"{aligned}, which has {sent[at]} items here, not {self.column.lengths[at]}"),
        )
        if leader.undropped is not None:
            self.keep(leader.undropped[(self.lengths == sent).repeat(sent)])
        return None

    def cut(self, most: int) -> None:
        """To that many items, from the end that `keep` names."""
        lengths = self.lengths.clip(max=most)
        if excess := len(self.items) - int(lengths.sum()):
            self._uses[self.feature.name, "max_length"] += excess
            starts = offsets_of(self.lengths)[:-1] + (self.lengths - lengths) * (self.rules.keep == "last")
            self.keep(np.bincount(ranges(starts, lengths), minlength=len(self.items)) > 0)


def _flattened(items: Values, feature: DenseFeature, refuse: Callable[[int, RequestError], None]) -> list[Any]:
    """The values in items that are nested lists. A bare value may stand for a list of one."""

    def values_in(item: Any, shape: tuple[int, ...], path: str) -> list[Any]:
        parts = item if isinstance(item, list | tuple) else (item,)
        if len(parts) != shape[0]:
            raise wrong_shape(feature, shown(item), path)
        if len(shape) == 1:
            return list(parts)
        return [value for at, part in enumerate(parts) for value in values_in(part, shape[1:], f"{path}[{at}]")]

    values = []
    for at, item in enumerate(items):
        try:
            values += values_in(item, feature.shape[1:], HERE)
        except RequestError as error:
            refuse(at, error)
            values += [None] * math.prod(feature.shape[1:])
    return values


def widths_of(features: Sequence[Lists]) -> dict[str, int]:
    """For each feature whose width is free, the least that holds its lists and those that the export ties to it."""
    free = [(lists, lists.feature.width) for lists in features if isinstance(lists.feature, DenseFeature)]
    longest: dict[str, tuple[int, str]] = {}  # by symbol: the steps above its least width, and what asks for them
    for lists, width in free:
        if width and lists.given.any():
            cell = int(np.where(lists.given, lists.lengths, -1).argmax())
            if (steps := width.steps_to(int(lists.lengths[cell]))) > longest.get(width.symbol, (-1,))[0]:
                longest[width.symbol] = steps, f"{lists.column.spell(cell, None)} has {lists.lengths[cell]}"
    widths = {}
    for lists, width in free:
        if width and width.symbol in longest:
            steps, cause = longest[width.symbol]
            widths[lists.feature.name] = width.after(steps)
            if not lists.rules.pad:
                _require_width(lists, width, width.after(steps), cause)
    return widths


def _require_width(lists: Lists, width: Width, size: int, cause: str) -> None:
    """Padding can change a score, so only a rule adds it."""

    def error(cell: int) -> InvalidRequest:
        takes, found = f"needs {size} items in every row, since {cause}", int(lists.lengths[cell])
        if found < width.min:
            takes = f"takes at least {width.min} items in a row"
        elif width.after(width.steps_to(found)) != found:
            takes = f"takes {width.min} items in a row, or more in steps of {width.step}"
        name = lists.feature.name
        return InvalidRequest(f"feature {name!r} {takes}, and this one has {found}; pad it, or give it a `pad` rule")

    lists.refuse(lists.given & (lists.lengths != size), error)
