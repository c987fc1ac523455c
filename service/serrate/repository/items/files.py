"""Reads a Parquet or CSV file of items."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice
from pathlib import Path, PurePath
from typing import BinaryIO

import pyarrow as pa

from serrate.core.cache.entries import EntryRef, write_entry
from serrate.core.processes.job_main import Progress
from serrate.core.settings import Settings
from serrate.core.text import open_text
from serrate.datafiles.csv_attributes import typed_attribute
from serrate.datafiles.csv_file import CsvFile, columns_called
from serrate.datafiles.formats import format_of
from serrate.datafiles.parquet import column_names, open_parquet, read_parquet
from serrate.errors import ConfigError
from serrate.repository.items.tables import PART_ROWS, ItemLayout
from serrate.repository.revision import RulesFacts
from serrate.repository.sources import LocalFile
from serrate.wire.wording import nearest


def write_items(
    cache_dir: Path,
    name: str,
    items: LocalFile,
    model: tuple[EntryRef, RulesFacts, Settings],
    only_columns: bool,
    progress: Progress | None,
) -> None:
    """What the preparing process does. With `only_columns`, Parquet's first rows will do. Raises `ConfigError`."""
    layout, path = ItemLayout(*model), items.place
    with items.open() as file:
        is_parquet = file.read(4) == b"PAR1" or format_of(PurePath(path)).kind == "parquet"
        file.seek(0)
        table, delimiter = (
            _read_parquet(file, path, layout, only_columns) if is_parquet else _read_csv(file, path, layout)
        )
    if not len(table):
        raise ConfigError(f"{path} has no rows")
    data = layout.laid_out(table, path, delimiter)
    write_entry(cache_dir, name, b"{}", [data], len(data))


def columns_to_store(
    found: list[tuple[str, str]], path: str, layout: ItemLayout, required: Iterable[str] = ()
) -> dict[str, str]:
    """From each column to read to its stored name. `found` has each column, and the name that it means."""
    names = [column for column, _ in found]
    pairs = [(column, stored) for column, name in found if (stored := layout.column_for(name))]
    columns, counts = dict(pairs), Counter(name for _, name in pairs)
    for name in (name for name in (layout.key, *required) if name not in counts):
        role = "the key" if name == layout.key else "among the attributes"
        raise ConfigError(f"{path} has no column {name!r}, which is {role}{nearest(name, names)}")
    if twice := next((name for name in counts if counts[name] > 1), None):
        raise ConfigError(f"{path} has two columns named {twice!r}")
    if not layout.is_lenient and (other := next((name for name in names if name not in columns), None)):
        known = [*filter(layout.is_feature, layout.signature.features), *layout.attributes]
        raise ConfigError(
            f"{path} has a column {other!r:.80}, which is no feature or attribute{nearest(other, known)} "
            '(to filter by it, add it to `attributes`; to leave such columns out, set unknown_features = "ignore")'
        )
    return columns


def _read_parquet(file: BinaryIO, path: str, layout: ItemLayout, only_start: bool) -> tuple[pa.Table, None]:
    """The columns to store, by their names."""
    parquet = open_parquet(file, path)
    columns = columns_to_store(
        [(name, name) for name in column_names(parquet.schema_arrow)], path, layout, layout.attributes
    )
    parts = read_parquet(parquet, path, PART_ROWS, list(columns))
    return _joined(islice(parts, 1 if only_start else None), columns), None


def _read_csv(file: BinaryIO, path: str, layout: ItemLayout) -> tuple[pa.Table, str]:
    """Likewise, with the features as text, and the delimiter."""
    known = [*layout.signature.features, *layout.attributes]
    with format_of(PurePath(path)).reading(file, path) as plain, open_text(plain, path) as text:
        csv = CsvFile(text, path, known)
        meant = {column: name for name, found in columns_called(known, csv.names).items() for column in found}
        found = [(column, meant.get(column, column)) for column in csv.names]
        columns = columns_to_store(found, path, layout, layout.attributes)
        table = _joined(csv.blocks(PART_ROWS, columns), columns)
    for at, name in enumerate(table.column_names):
        if not layout.is_feature(name):
            is_text = name == layout.key and layout.key_rules.takes_words
            table = table.set_column(at, name, typed_attribute(table[name], csv.delimiter, is_text))
    return table, csv.delimiter


def _joined(tables: Iterable[pa.Table], columns: dict[str, str]) -> pa.Table:
    renamed = [table.select(list(columns)).rename_columns(list(columns.values())) for table in tables]
    return pa.concat_tables(renamed) if renamed else pa.table({})
