"""Finds each row's stored item. Keys are looked up as they were sent, since rules may give two the same id."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from serrate.core.bounds import Feature, id_columns
from serrate.core.items import ItemTable
from serrate.core.rows import Array, Ints, offsets_of
from serrate.core.rules import FeatureRules, OutOfRange
from serrate.core.vocabulary import Word
from serrate.errors import IdOutOfRange, InvalidRequest, RequestError
from serrate.wire.arrays import listed, taken
from serrate.wire.columns import Columns
from serrate.wire.values import Uses, ValueRules
from serrate.wire.wording import shown
from serrate.wire.words import look_up, word_of


class StoredItems(NamedTuple):
    positions: Ints  # (rows,) in the table, or -1 where a row gives every stored feature itself
    gaps: dict[str, Array]  # by stored feature, (rows,) which take it from their item
    has_keys: bool  # whether every row takes its key from its item too, so that the key's own rules need not run


def find_items(columns: Columns, table: ItemTable, key: ValueRules, uses: Uses) -> StoredItems:
    rows, rules, name = columns.rows, columns.spec.rules, key.feature.name
    if columns.retrieves:  # the first item stands in for all
        return StoredItems(np.zeros(rows, np.int64), dict.fromkeys(table.features, np.ones(rows, np.bool_)), True)
    sources = {stored: rules[stored].length_of or stored for stored in table.features - {name}}
    gaps = {stored: columns[source].absent[columns[source].cells_of(rows)] for stored, source in sources.items()}
    wanting, column = np.any([np.zeros(rows, np.bool_), *gaps.values()], axis=0), columns[name]
    has_keys, cells = bool(rows and wanting.all()) and column.weights is None, column.cells_of(rows)
    positions, replaced = np.full(len(column.lengths), -1), np.zeros(len(column.lengths), np.bool_)
    wanted = np.unique(cells[wanting])
    for cell in wanted[column.lengths[wanted] != 1].tolist():
        column.refuse(cell, InvalidRequest(f"give one {name!r} in a row that leaves out a stored feature"))
    wanted = wanted[column.lengths[wanted] == 1]
    sent = listed(taken(column.values, offsets_of(column.lengths)[wanted]))
    for cell, value in zip(wanted.tolist(), sent, strict=True):
        try:
            found = look_up(word_of(value, name, key.rules), table.positions)
            positions[cell], replaced[cell] = _stand_in(value, table, key) if found is None else found, found is None
        except RequestError as error:
            column.refuse(cell, error)
    if has_keys:
        uses[name, key.rules.out_of_range.value] += int(replaced.sum())
    gaps[name] = wanting & (has_keys | replaced[cells])
    return StoredItems(np.where(wanting, positions[cells], -1), gaps, has_keys)


def _stand_in(value: object, table: ItemTable, key: ValueRules) -> int:
    """The item for a key that the table lacks."""
    position = table.header.stand_in
    if key.rules.out_of_range is OutOfRange.MODULO:
        position = table.positions.find(int(key.convert(value, 0, Counter()) or 0))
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
