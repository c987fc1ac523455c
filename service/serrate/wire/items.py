"""Finds each row's stored item. Keys are looked up as they were sent, since rules may give two the same id."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from serrate.core.bounds import Feature, id_columns
from serrate.core.items.stored import Items
from serrate.core.rows import Array, Ints, offsets_of
from serrate.core.rules import FeatureRules, OutOfRange
from serrate.core.vocabulary import Word
from serrate.errors import IdOutOfRange, InvalidRequest, RequestError
from serrate.wire.arrays import listed, taken
from serrate.wire.columns import Columns
from serrate.wire.values import Uses, ValueRules
from serrate.wire.wording import shown
from serrate.wire.words import word_of


class RowItems(NamedTuple):
    positions: Ints  # (rows,) the item that each takes features from, or -1 where it gives them all itself
    named: Ints  # (rows,) the item that has its very key, or -1
    unknown: dict[int, Word | None]  # by row, the keys that no item has; None where a row has no one key
    are_whole: bool = True  # whether every row takes all the stored features from its item


class StoredItems(NamedTuple):
    found: RowItems
    gaps: dict[str, Array]  # by stored feature, (rows,) which take it from their item
    has_keys: bool  # whether every row takes its key from its item too, so that the key's own rules need not run


def find_items(columns: Columns, items: Items, key: ValueRules, uses: Uses) -> StoredItems:
    rows, rules, name = columns.rows, columns.spec.rules, key.feature.name
    if columns.retrieves:  # the first item stands in for all
        found = RowItems(np.zeros(rows, np.int64), np.full(rows, -1), {})
        return StoredItems(found, dict.fromkeys(items.features, np.ones(rows, np.bool_)), True)
    sources = {stored: rules[stored].length_of or stored for stored in items.features - {name}}
    gaps = {stored: columns[source].absent[columns[source].cells_of(rows)] for stored, source in sources.items()}
    wanting, column = np.any([np.zeros(rows, np.bool_), *gaps.values()], axis=0), columns[name]
    has_keys, cells = bool(rows and wanting.all()) and column.weights is None, column.cells_of(rows)
    is_wanted = np.bincount(cells[wanting], minlength=len(column.lengths)) > 0
    for cell in np.flatnonzero(is_wanted & (column.lengths != 1)).tolist():
        column.refuse(cell, InvalidRequest(f"give one {name!r} in a row that leaves out a stored feature"))
    named, single, words = np.full(len(column.lengths), -1), np.flatnonzero(column.lengths == 1), dict[int, Word]()
    positions = named.copy()
    sent = listed(taken(column.values, offsets_of(column.lengths)[single]))
    for cell, value in zip(single.tolist(), sent, strict=True):
        try:
            if (at := items.find(word := word_of(value, name, key.rules))) is not None:
                positions[cell] = named[cell] = at
                continue
            words[cell] = value if key.rules.takes_words else word
            positions[cell] = _stand_in(value, items, key) if is_wanted[cell] else -1
        except RequestError as error:
            if is_wanted[cell]:  # or else the key's own rules judge it
                column.refuse(cell, error)
    replaced = (named < 0) & (positions >= 0)
    if has_keys:
        uses[name, key.rules.out_of_range.value] += int(replaced.sum())
    gaps[name] = wanting & ((column.weights is None) | replaced[cells])  # a weight stays with its own key
    unknown = {row: words.get(int(cells[row])) for row in np.flatnonzero(named[cells] < 0).tolist()}
    are_whole = all(gap.all() for gap in gaps.values())
    found = RowItems(np.where(wanting, positions[cells], -1), named[cells], unknown, are_whole)
    return StoredItems(found, gaps, has_keys)


def _stand_in(value: object, items: Items, key: ValueRules) -> int:
    """The item for a key that none has."""
    position = items.stand_in
    if key.rules.out_of_range is OutOfRange.MODULO:
        position = items.find(int(key.convert(value, 0, Counter()) or 0))
    if position is None:
        raise IdOutOfRange(f"there is no stored item whose {key.feature.name!r} is {shown(value)}")
    return position


def fallback_key(feature: Feature, rules: FeatureRules) -> Word:
    """A key, as a request would spell it, that the rules turn into the `fallback_id`."""
    word: Word = (fallback := id_columns(feature, rules)[0].fallback)
    if (words := rules.vocabulary) is not None:
        unknown = next(each for each in range(len(words) + 1) if each not in words) if words.integers else "\n"
        word = words.word(fallback) if 0 <= fallback < len(words) else unknown
    return f"{int(word) % 2**64:x}" if rules.base == 16 else word
