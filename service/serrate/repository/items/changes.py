"""Turns the items in some deltas into one table, which lies over the earlier ones. Its cost follows the change."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from serrate.core.cache.entries import EntryRef, write_entry
from serrate.core.items.filters import kind_of_column
from serrate.core.items.stored import Items
from serrate.core.items.table import ItemTable
from serrate.core.processes.job_main import Progress
from serrate.core.rows import Ints
from serrate.core.settings import Settings
from serrate.errors import ConfigError, RequestError
from serrate.graph.tables.deltas import Delta
from serrate.repository.deltas import read_applied
from serrate.repository.items.files import columns_to_store
from serrate.repository.items.tables import ItemLayout
from serrate.repository.mapping import map_items
from serrate.repository.revision import AppliedDelta, RulesFacts
from serrate.repository.sources import LocalFile
from serrate.wire.words import word_of

_PATH = "its table of items"


def write_changes(
    cache_dir: Path,
    key: str,
    model: tuple[EntryRef, RulesFacts, Settings],
    kept: Sequence[EntryRef],
    merged: Sequence[EntryRef],
    files: Sequence[tuple[AppliedDelta, LocalFile]],
    progress: Progress | None,
) -> tuple[int, str] | None:
    """What the preparing process does. The new table goes over those that are `kept`, and takes in the `merged`.

    Where one of the deltas can't be applied, it writes nothing, and gives that one's place and the cause.
    """
    layout, tables = ItemLayout(*model), list(map(map_items, (*kept, *merged)))
    for at, (applied, local) in enumerate(files):
        try:
            tables.append(_table_of(read_applied(applied, local), Items(tuple(tables)), layout))
            while len(tables) > len(kept) + 1 and (at == len(files) - 1 or _size(tables[-2]) <= 2 * _size(tables[-1])):
                tables[-2:] = [_last_two_as_one(Items(tuple(tables)), layout)]
        except (ConfigError, pa.ArrowException) as error:
            return at, f"{error!s:.600}"
    write_entry(cache_dir, key, b"{}", [tables[-1].table], len(tables[-1].table))
    return None


def _size(table: ItemTable) -> int:
    return table.rows + len(() if table.hidden is None else table.hidden)


def _table_of(delta: Delta, items: Items, layout: ItemLayout) -> ItemTable:
    stored = _stored_schema(items)
    given = _given(delta.items, stored, layout) if delta.items else stored.empty_table()
    words, spelled = layout.keys(given, _PATH)
    positions = np.array([-1 if at is None else at for at in map(items.find, words)], np.int64)
    is_new, lacking = positions < 0, [name for name in stored.names if name not in given.column_names]
    if lacking and is_new.any():
        row = int(is_new.argmax())
        raise ConfigError(
            f"{_PATH}, row {row + 1}: no item has the key {spelled[row]!r:.80}, and a new one needs every column, "
            f"also {', '.join(map(repr, lacking))}"
        )
    before = _rows_at(items, positions) if lacking else given
    table = pa.table({name: (before if name in lacking else given)[name] for name in stored.names})
    try:
        removed = [word_of(key, layout.key, layout.key_rules) for key in delta.remove]
    except RequestError as error:
        raise ConfigError(f"among the keys that it removes: {error}") from None
    first_new = items.files[-1].header.next_order or items.files[0].rows
    order = np.where(is_new, first_new + is_new.cumsum() - 1, items.order_of(positions.clip(0)))
    hidden = np.concatenate([positions[~is_new], items.positions_of(removed)])
    found = ItemTable(layout.laid_out(table, _PATH, None, first_new + int(is_new.sum()), hidden=hidden, order=order))
    for key in (key for key, word in zip(delta.remove, removed, strict=True) if found.find(word) is not None):
        raise ConfigError(f"it both changes and removes the item {key!r:.80}")
    return found


def _stored_schema(items: Items) -> pa.Schema:
    """The file's. A column that has only nulls there has the type that a delta first gave it."""
    file, *changes = (table.as_in_the_file.schema for table in items.files)
    choices = ([field, *(schema.field(field.name) for schema in changes)] for field in file)
    return pa.schema([next((each for each in own if kind_of_column(each.type) != "null"), own[0]) for own in choices])


def _given(stream: bytes, stored: pa.Schema, layout: ItemLayout) -> pa.Table:
    """The columns that it gives, by their stored names, and in the stored types as far as those hold its values."""
    try:
        (table := pa.ipc.open_stream(stream).read_all()).validate(full=True)
    except (pa.ArrowException, OSError) as error:
        raise ConfigError(f"its items are no Arrow stream ({error!s:.200})") from None
    names = columns_to_store([(name, name) for name in table.column_names], _PATH, layout)
    for name in (name for name in names.values() if name not in stored.names):
        raise ConfigError(f"{_PATH} has a column {name!r}, which the items file lacks")
    return pa.table({name: _as_stored(table[column], stored.field(name), layout) for column, name in names.items()})


def _as_stored(column: pa.ChunkedArray, field: pa.Field, layout: ItemLayout) -> pa.ChunkedArray:
    kinds = kind_of_column(column.type), kind_of_column(field.type)
    has_lists, takes_lists = pa.types.is_nested(column.type), pa.types.is_nested(field.type)
    if column.null_count == len(column):
        return pa.chunked_array([pa.nulls(len(column), field.type)])
    if kinds[0] != kinds[1] and "null" not in kinds:
        raise ConfigError(f"{_PATH}: column {field.name!r} holds {column.type}, and the file's holds {field.type}")
    if takes_lists and not has_lists and kinds[0]:  # one value is a list of one, as it is in a request
        values = column.combine_chunks()
        column = pa.chunked_array([pa.ListArray.from_arrays(np.arange(len(values) + 1), values, mask=values.is_null())])
    elif has_lists and not takes_lists and not pa.types.is_null(field.type):
        raise ConfigError(f"{_PATH}: column {field.name!r} holds lists, and the file's holds {field.type}")
    if kinds[0] == "time":  # the file's may be whole days
        return column.cast(_plain(column.type), safe=False)
    try:
        return column.cast(field.type)
    except pa.ArrowException:  # as with a price of 9.99 among whole ones, or a category that is new
        return column


def _rows_at(items: Items, positions: Ints) -> pa.Table:
    places, parts = zip(
        *((at, table.as_in_the_file.take(rows)) for table, at, rows in items.split(positions)), strict=True
    )
    parts = tuple(part for part in parts if len(part)) or parts
    return _joined(parts).take(np.concatenate(places).argsort())


def _joined(parts: Sequence[pa.Table]) -> pa.Table:
    plain = [part.cast(pa.schema([(f.name, _plain(f.type)) for f in part.schema]), safe=False) for part in parts]
    return pa.concat_tables(plain, promote_options="permissive")


def _plain(kind: pa.DataType) -> pa.DataType:
    """Arrow joins no dictionary with plain values, no dates with times, and no times in different zones."""
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return (pa.list_ if pa.types.is_list(kind) else pa.large_list)(_plain(kind.value_type))
    if pa.types.is_dictionary(kind):
        return _plain(kind.value_type)
    return pa.timestamp("us", "UTC") if pa.types.is_timestamp(kind) or pa.types.is_date(kind) else kind


def _last_two_as_one(items: Items, layout: ItemLayout) -> ItemTable:
    start, pair = int(items.starts[-3]), items.files[-2:]
    positions = start + np.flatnonzero(items.alive[start:])
    hidden = np.concatenate([table.hidden for table in pair if table.hidden is not None])
    changes = {"hidden": hidden[hidden < start], "order": items.order_of(positions)}
    return ItemTable(layout.laid_out(_rows_at(items, positions), _PATH, None, pair[1].header.next_order, **changes))
