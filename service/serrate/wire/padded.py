"""Dense features that are sent as lists of any length: those with a `pad` rule, and those whose width is free.

The lists are read first, and become tensors once the whole request has shown how wide those are.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from serrate.core.bounds import longest
from serrate.core.rows import Array, Ints, offsets_of, ranges
from serrate.core.rules import NO_RULES, FeatureRules
from serrate.core.signature import DenseFeature, Width
from serrate.errors import InvalidRequest
from serrate.wire.convert import Converter
from serrate.wire.dense import Tensor, flattened, missing, path_within, wrong_shape
from serrate.wire.jagged import read_flat
from serrate.wire.numbers import INT64, Admit, Numbers, is_array, unpack
from serrate.wire.wording import require_known_fields, shown

SPAN_FIELDS = ("values", "lengths", "offsets")
ItemPath = Callable[[int, int | None], str]
"""The path of a row's list, or of an item in it."""


def takes_lists(feature: DenseFeature, rules: FeatureRules) -> bool:
    return feature.width is not None or rules.pad is not None


class PaddedLists:
    """One feature's lists, cut by `keep`. Row i was sent as `sent[i]` of the `items`, which lie end to end."""

    def __init__(
        self, feature: DenseFeature, convert: Converter, items: Numbers, sent: Ints, path: ItemPath, absent: Any = ()
    ) -> None:
        self.feature, self.rules, self._convert = feature, convert.rules.get(feature.name, NO_RULES), convert
        self.sent, self.path = sent, path
        self.absent = np.array(absent, INT64)
        """The rows that get the default."""
        self.given = np.delete(np.arange(len(sent)), self.absent)
        self.lengths = self._cut(sent)  # (rows,)
        self._skipped = (sent - self.lengths) * (self.rules.keep == "last")  # (rows,)
        if cut := len(items) - int(self.lengths.sum()):
            convert.uses[feature.name, "max_length"] += cut
            items = taken(items, ranges(offsets_of(sent)[:-1] + self._skipped, self.lengths))
        self._items = items

    def tensor(self, width: int) -> Tensor:
        """Padded to `width`. It counts a default row's `lengths` too, as its items that are not padding."""
        feature, rows, convert = self.feature, len(self.sent), self._convert
        item_shape, size = feature.shape[1:], math.prod(feature.shape[1:])
        convert.admit(feature, "pad", (len(self.given) * width - len(self._items)) * size)
        convert.admit(feature, "default", len(self.absent) * width * size)
        firsts = (width - self.lengths) * (self.rules.pad == "left")  # (rows,)
        places = ranges(np.arange(rows) * width + firsts, self.lengths)  # (items,) among all rows' items

        def place_path(place: int) -> str:
            row, column = divmod(place, width)
            item = column - int(firsts[row])
            return self.path(row, item + int(self._skipped[row]) if 0 <= item < self.lengths[row] else None)

        def locate(position: int) -> str:
            return path_within(item_shape, place_path, position)

        numbers: Numbers
        if isinstance(self._items, np.ndarray):
            numbers = self._items.ravel()
        else:
            numbers = flattened(self._items, item_shape, feature, lambda item: place_path(int(places[item])))
        positions = (places[:, None] * size + np.arange(size)).ravel()
        given = convert.dense(numbers, feature, lambda at: locate(int(positions[at])), positions)
        values = np.full((rows, width, size), self.rules.pad_id, given.dtype)
        values.ravel()[positions] = given
        if len(self.absent):
            values[self.absent] = default = np.resize(np.array(self.rules.default, given.dtype), (width, size))
            self.lengths[self.absent] = np.count_nonzero((default != self.rules.pad_id).any(axis=1))
        return Tensor(values.ravel(), rows, locate)

    def _cut(self, sent: Ints) -> Ints:
        most = longest(self.feature, self.rules)
        if most is not None and not self.rules.keep and (over := sent > most).any():
            row, rule = int(over.argmax()), "" if self.rules.pad else "`pad` and "
            raise InvalidRequest(
                f"feature {self.feature.name!r} takes at most {most} items in a row, and this one has {sent[row]}; "
                f"send fewer, or have the rule {rule}`keep` say which ones stay",
                self.path(row, None),
            )
        return sent.clip(max=2**62 if most is None else most)


def read_list_cells(
    cells: Sequence[Any], feature: DenseFeature, cell_path: Callable[[int], str], convert: Converter, admit_ids: Admit
) -> PaddedLists:
    """A list from each cell."""
    items: list[Any] = []
    lengths, absent = [], []
    for row, cell in enumerate(cells):
        if cell is None:
            if not convert.has_default(feature):
                raise missing(feature, cell_path(row))
            absent.append(row)
            cell = ()
        elif is_array(cell):
            array = unpack(cell, cell_path(row))
            admit_ids(max(0, array.size - math.prod(feature.shape)))
            cell = items_in(array, feature, cell_path(row))
        elif not isinstance(cell, list | tuple):
            cell = (cell,)
        items += cell
        lengths.append(len(cell))
    return PaddedLists(feature, convert, items, np.array(lengths, INT64), indexed(cell_path), absent)


def items_in(array: Array, feature: DenseFeature, path: str) -> Any:
    item_shape, size = feature.shape[1:], math.prod(feature.shape[1:])
    if not size or (array.shape[1:] != item_shape and (array.ndim > 1 or array.size % size)):
        raise wrong_shape(feature, f"shape {list(array.shape)}", path)
    return array.reshape(-1, *item_shape).tolist()


def read_list_column(
    column: Any,
    feature: DenseFeature,
    path: str,
    convert: Converter,
    admit_rows: Admit,
    admit_ids: Admit,
) -> PaddedLists:
    def cell_path(row: int) -> str:
        return f"{path}[{row}]"

    if isinstance(column, list | tuple):
        admit_rows(len(column))
        return read_list_cells(column, feature, cell_path, convert, admit_ids)
    if is_array(column):
        array, size = unpack(column, path), math.prod(feature.shape)
        if array.ndim == 1 and size and len(array) % size == 0:  # only the feature's own shape tells the rows apart
            array = array.reshape(-1, *feature.shape)
        if array.ndim < 2 or array.shape[2:] != feature.shape[1:]:
            raise wrong_shape(feature, f"a column of shape {list(array.shape)}", path)
        rows, width = array.shape[:2]
        admit_rows(rows)
        admit_ids(max(0, array.size - rows * size))
        items = array.reshape(rows * width, *feature.shape[1:])
        return PaddedLists(feature, convert, items, np.full(rows, width), indexed(cell_path))
    if not isinstance(column, dict) or len(feature.shape) > 1:
        raise InvalidRequest(f"expected a list with a value per row or a packed array, found {shown(column)}", path)
    require_known_fields(column, SPAN_FIELDS, path)
    flat = read_flat(column, [], path, admit_ids)
    admit_rows(len(flat.lengths))
    values = flat.sent if flat.positions is None else taken(flat.sent, flat.positions)
    return PaddedLists(feature, convert, values, flat.lengths, flat.path)


def indexed(cell_path: Callable[[int], str]) -> ItemPath:
    return lambda row, item: cell_path(row) + ("" if item is None else f"[{item}]")


def taken(items: Numbers, positions: Ints) -> Numbers:
    return items[positions] if isinstance(items, np.ndarray) else [items[at] for at in positions.tolist()]


def widths_of(features: Sequence[PaddedLists]) -> list[int]:
    """For each feature, the least width that holds its lists, and those of all that the export ties to it."""
    longest: dict[str, tuple[int, str]] = {}  # by symbol: the steps above its least width, and what asks for them
    for lists in features:
        if (width := lists.feature.width) and len(lists.given):
            row = int(lists.given[lists.lengths[lists.given].argmax()])
            if (steps := width.steps_to(int(lists.lengths[row]))) > longest.get(width.symbol, (-1,))[0]:
                longest[width.symbol] = steps, f"{lists.path(row, None)} has {lists.lengths[row]}"
    widths = []
    for lists in features:
        width, size = lists.feature.width, lists.feature.shape[0]
        if width and width.symbol in longest:
            steps, cause = longest[width.symbol]
            size = width.after(steps)
            if not lists.rules.pad:
                require_width(lists, width, size, cause)
        widths.append(size)
    return widths


def require_width(lists: PaddedLists, width: Width, size: int, cause: str) -> None:
    """Padding can change a score, so only a rule adds it."""
    if not len(wrong := lists.given[lists.lengths[lists.given] != size]):
        return
    row, name = int(wrong[0]), lists.feature.name
    found = int(lists.lengths[row])
    if found < width.min:
        takes = f"takes at least {width.min} items in a row"
    elif width.after(width.steps_to(found)) != found:
        takes = f"takes {width.min} items in a row, or more in steps of {width.step}"
    else:
        takes = f"needs {size} items in every row, since {cause}"
    message = f"feature {name!r} {takes}, and this one has {found}; pad it, or give it a `pad` rule"
    raise InvalidRequest(message, lists.path(row, None))
