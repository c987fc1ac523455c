"""Which items pass a filter. Columns are read where they lie in the cache, as the file has them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from operator import ior
from typing import Any, TypeAlias
from unicodedata import normalize
from weakref import WeakKeyDictionary

import numpy as np

from serrate.core.items.stored import Items
from serrate.core.items.table import ColumnKind, ItemTable, NumberedTable
from serrate.core.rows import Array, Ints, offsets_of, ranges
from serrate.core.search import Condition, Filter
from serrate.core.vocabulary import Word, hex_bits_of, key_of

_Table: TypeAlias = ItemTable | NumberedTable

_KEYS_AT_ONCE = 1 << 16
_FEW = 8  # values, which are quicker to compare with one by one
_RECENT_BYTES, _MOST_RECENT, _SHORT = 1 << 24, 256, 64  # of masks; masks; values in a filter
_ATTRIBUTES: WeakKeyDictionary[ItemTable, dict[str, "_Attribute"]] = WeakKeyDictionary()
_MATCHES: WeakKeyDictionary[_Table, WeakKeyDictionary[_Table, tuple[Ints | slice, Ints | slice]]] = WeakKeyDictionary()


def passing(items: Items, filter: Filter) -> Array:
    """(positions,) the items that a retrieval with that filter ranks."""
    found = items.ranked.copy()
    for condition in filter:
        if condition.column == items.key:
            found &= condition.elsewhere.among(items) if condition.elsewhere else _keys_passing(items, condition)
            continue
        for table, start in zip(items.files, items.starts.tolist(), strict=False):
            found[start : start + table.header.count] &= _attribute(table, condition.column).passing(condition)
    return found


@dataclass(frozen=True)
class OtherItems:
    """Those of a pipeline's later stage that pass its filter. The first stage retrieves only their keys."""

    revision: str
    filter: Filter
    items: Items = field(compare=False)

    def among(self, ours: Items) -> Array:
        """(positions,) which of `ours` have the key of one of them."""
        found, wanted = np.zeros(len(ours.alive), np.bool_), passing(self.items, self.filter)
        for table, start in zip(ours.tables, ours.starts, strict=False):
            for other, other_start in zip(self.items.tables, self.items.starts, strict=False):
                if other not in (known := _MATCHES.setdefault(table, WeakKeyDictionary())):
                    known[other] = _rows_with_same_keys(table, other)
                found[start:][known[other][0]] |= wanted[other_start:][known[other][1]]
        return found


def _rows_with_same_keys(table: _Table, other: _Table) -> tuple[Ints | slice, Ints | slice]:
    count = table.header.count
    if table.header.keys_digest and table.header.keys_digest == other.header.keys_digest:
        return slice(count), slice(count)
    if other.header.count < count and table.is_hexadecimal == other.is_hexadecimal:
        return _rows_with_same_keys(other, table)[::-1]  # a delta's few keys are looked up, and not the file's
    found = np.full(count, -1)
    for rows in np.array_split(np.arange(count), count // _KEYS_AT_ONCE + 1):
        keys = table.keys_at(rows)
        if other.is_hexadecimal:
            numbers = [hex_bits_of(str(key)) for key in keys]
            rows, keys = rows[[each is not None for each in numbers]], [each for each in numbers if each is not None]
        found[rows] = other.find_all(keys)
    return (rows := np.flatnonzero(found >= 0)), found[rows]


class RecentMasks:
    """Keeps what passes the latest short filters, since most requests repeat a few: a country, a category, in stock."""

    def __init__(self, items: Items) -> None:
        self._items, self._most = items, min(_MOST_RECENT, max(1, _RECENT_BYTES // max(1, len(items.alive))))
        self._recent: dict[Filter, tuple[Array, int]] = {}

    def of(self, filter: Filter) -> tuple[Array, int]:
        """As `passing`, and how many those are. Nobody may change the mask."""
        others = [condition.elsewhere for condition in filter if condition.elsewhere]
        conditions = [*filter, *(condition for other in others for condition in other.filter)]
        # A key that held another model's items would keep them mapped after they were replaced.
        key = tuple(
            c._replace(elsewhere=(c.elsewhere.revision, c.elsewhere.filter)) if c.elsewhere else c for c in filter
        )
        found = self._recent.pop(key, None) or ((mask := passing(self._items, filter)), int(np.count_nonzero(mask)))
        if sum(len(condition.any_of or ()) + len(condition.none_of) for condition in conditions) <= _SHORT:
            self._recent[key] = found
            if len(self._recent) > self._most:
                del self._recent[next(iter(self._recent))]
        return found


def candidates_passing(items: Items, filter: Filter, positions: Ints, unknown: dict[int, Word | None]) -> Array:
    """(rows,) for a request's items. The `unknown` rows have only a key, if that, and nulls in every other column."""
    found, known = np.ones(len(positions), np.bool_), np.flatnonzero(positions >= 0)
    for condition in filter:
        if condition.column == items.key:
            found[known] &= _keys_passing(items, condition, positions[known])
            found[list(unknown)] &= _words_passing(items, condition, list(unknown.values()))
        else:
            found[known] &= items.gather(positions[known], partial(_rows_passing, condition))
            found[list(unknown)] &= not condition.needs_a_value
    return found


def kind_of_column(kind: Any) -> ColumnKind | None:
    """From its Arrow type. None where no filter can read it."""
    from pyarrow import types

    kind = kind.value_type if _is_list(kind) else kind
    kind = kind.value_type if types.is_dictionary(kind) else kind
    tests: dict[ColumnKind, tuple[Any, ...]] = {
        "number": (types.is_integer, types.is_floating, types.is_decimal),
        "boolean": (types.is_boolean,),
        "text": (types.is_string, types.is_large_string),
        "time": (types.is_timestamp, types.is_date),
        "null": (types.is_null,),
    }
    return next((name for name, own in tests.items() if any(test(kind) for test in own)), None)


def _is_list(kind: Any) -> bool:
    from pyarrow import types

    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _attribute(table: ItemTable, name: str) -> "_Attribute":
    read = _ATTRIBUTES.setdefault(table, {})
    if name not in read:
        read[name] = _Attribute(table.as_in_the_file[name])
    return read[name]


def _rows_passing(condition: Condition, table: ItemTable, rows: Ints) -> Array:
    return _attribute(table, condition.column).passing(condition, rows)


class _Attribute:
    """One column's entries as NumPy's numbers, which compare several times as quickly as Arrow's."""

    def __init__(self, column: Any) -> None:
        import pyarrow as pa
        import pyarrow.compute as pc

        array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        self._offsets, self._words, kind = None, None, kind_of_column(column.type)
        if _is_list(array.type):
            self._offsets, array = offsets_of(pc.list_value_length(array).fill_null(0).to_numpy()), array.flatten()
        array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
        if kind == "text":
            self._words, array = (encoded := array.dictionary_encode()).dictionary, encoded.indices
            array = array.cast(pa.from_numpy_dtype(np.min_scalar_type(len(self._words))))
        elif kind == "time":
            array = array.cast(pa.timestamp("us", getattr(array.type, "tz", None)), safe=False).cast(pa.int64())
        elif kind != "number" or pa.types.is_decimal(array.type):
            array = array.cast(pa.string()).cast(pa.float64()) if kind == "number" else array.cast(pa.uint8())
        self._is_null = kind == "null"
        self._valid = array.is_valid().to_numpy(zero_copy_only=False) if array.null_count else None
        self._entries = (array.fill_null(0) if array.null_count else array).to_numpy()

    def passing(self, condition: Condition, rows: Ints | None = None) -> Array:
        """(rows,) by default of all. A list passes where any entry is wanted, and none is unwanted."""
        at, owners, count = rows, None, len(self._entries) if rows is None else len(rows)
        if self._offsets is not None and rows is None:
            owners, count = self._owners, len(self._offsets) - 1
        elif self._offsets is not None and rows is not None:
            lengths = self._offsets[rows + 1] - self._offsets[rows]
            at, owners = ranges(self._offsets[rows], lengths), np.arange(len(rows)).repeat(lengths)
        entries = self._entries if at is None else self._entries[at]

        def by_row(hits: Array) -> Array:
            if self._valid is not None:
                hits &= self._valid if at is None else self._valid[at]
            if owners is None:
                return hits
            found = np.zeros(count, np.bool_)
            found[owners[np.flatnonzero(hits)]] = True
            return found

        if self._is_null:
            return np.full(count, not condition.needs_a_value)
        wanted = condition.any_of and self._as_entries(condition.any_of)
        found = by_row(_within(entries, condition._replace(any_of=wanted))) if condition.needs_a_value else None
        if not condition.none_of:
            return np.ones(count, np.bool_) if found is None else found
        allowed = ~by_row(_among(entries, self._as_entries(condition.none_of)))
        return allowed if found is None else found & allowed

    @cached_property
    def _owners(self) -> Array:
        assert self._offsets is not None
        return np.arange(len(self._offsets) - 1, dtype=np.int32).repeat(np.diff(self._offsets))

    def _as_entries(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        if self._words is None:
            return values
        import pyarrow as pa
        import pyarrow.compute as pc

        accented = [value for value in values if not value.isascii()]  # systems differ in how they encode an accent
        forms = [*values, *(normalize(form, value) for value in accented for form in ("NFC", "NFD"))]
        return tuple(pc.indices_nonzero(pc.is_in(self._words, pa.array(forms, self._words.type))).to_pylist())


def _within(entries: Array, condition: Condition) -> Array:
    """Which are among its `any_of` and between its ends."""
    tests = [] if condition.any_of is None else [_among(entries, condition.any_of)]
    for end, compare, to_integer in (
        (condition.min, np.greater_equal, math.ceil),
        (condition.max, np.less_equal, math.floor),
    ):
        if end is not None and entries.dtype.kind == "f":
            tests.append(compare(entries, _as_floats([end], entries.dtype)[0]))
        elif end is not None:
            limits, end = np.iinfo(entries.dtype), to_integer(end)
            inside = limits.min <= end <= limits.max
            tests.append(
                compare(entries, entries.dtype.type(end))
                if inside
                else np.full(len(entries), compare(0, end / abs(end)))
            )
    return reduce(np.logical_and, tests)


def _among(entries: Array, values: Sequence[Any]) -> Array:
    if entries.dtype.kind == "f":
        wanted = _as_floats(values, entries.dtype)
    else:
        limits = np.iinfo(entries.dtype)
        wanted = np.array([int(v) for v in values if v == int(v) and limits.min <= v <= limits.max], entries.dtype)
    if len(wanted) > _FEW:
        return np.isin(entries, wanted)
    return reduce(ior, (entries == value for value in wanted)) if len(wanted) else np.zeros(len(entries), np.bool_)


def _as_floats(values: Sequence[Any], dtype: np.dtype[Any]) -> Array:
    """Rounded as the column's own were, so that 19.99 is at least 19.99."""
    with np.errstate(over="ignore"):
        return np.array(values, np.float64).astype(dtype)


def _keys_passing(items: Items, condition: Condition, positions: Ints | None = None) -> Array:
    def among(words: Sequence[Word]) -> Array:
        if positions is not None:
            return np.isin(positions, items.positions_of(words))
        found = np.zeros(len(items.alive), np.bool_)
        found[items.positions_of(words)] = True
        return found

    found = ~among(condition.none_of) if condition.any_of is None else among(condition.any_of)
    if condition.min is not None or condition.max is not None:
        at = np.flatnonzero(items.alive) if positions is None else positions
        keys = items.gather(at, lambda table, rows: table.integer_keys[rows])
        found[at if positions is None else slice(None)] &= _within(
            _signed(items, keys), condition._replace(any_of=None)
        )
    return found


def _words_passing(items: Items, condition: Condition, words: Sequence[Word | None]) -> Array:
    wanted, unwanted = (set(map(key_of, own or ())) for own in (condition.any_of, condition.none_of))

    def passes(word: Word) -> bool:
        if key_of(word) in unwanted or (condition.any_of is not None and key_of(word) not in wanted):
            return False
        has_ends = condition.min is not None or condition.max is not None
        ends = condition._replace(any_of=None)
        return not has_ends or bool(_within(_signed(items, np.frombuffer(key_of(word), np.int64)), ends)[0])

    return np.array([not condition.needs_a_value if word is None else passes(word) for word in words], np.bool_)


def _signed(items: Items, keys: Ints) -> Array:
    """With the sign that the file gives them."""
    return keys.view(np.uint64) if items.tables[0].header.unsigned else keys
