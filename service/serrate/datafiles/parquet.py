"""Parquet files, and folders of them as Spark, Hive and `pyarrow.dataset` leave them, read a part at a time."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from serrate.errors import ConfigError
from serrate.wire.arrow.log_files import FORMAT, FORMAT_KEY

_BUFFER_BYTES = 1 << 20
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_TABLE_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}
"""Only such a log knows which of the files beside it are current."""


def parquet_files(source: Path) -> list[Path]:
    """Of a folder, in the order of their paths. Whatever is not hidden counts, since Hive's files have no suffix."""
    files = sorted(_visible_files(source)) if source.is_dir() else [source]
    if not files:
        raise ConfigError(f"{source} holds no Parquet file")
    return files


def partition_of(path: Path) -> dict[str, str | None]:
    """The columns that the folders above a file give it, as in `country=fr/part-0.parquet`."""
    pairs = (name.split("=", 1) for name in path.parent.parts if "=" in name)
    return {unquote(key): None if value == _NULL_PARTITION else unquote(value) for key, value in pairs}


def open_parquet(file: Path | IO[bytes], place: object) -> pq.ParquetFile:
    try:
        parquet = pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True)
    except (OSError, pa.ArrowException) as error:
        raise ConfigError(f"can't read {place} as Parquet: {error!s:.300}") from None
    if (found := int((parquet.schema_arrow.metadata or {}).get(FORMAT_KEY, 0))) > FORMAT:
        raise ConfigError(f"{place} is a prediction log in format {found}, and this serrate reads up to {FORMAT}")
    return parquet


def column_names(schema: pa.Schema) -> list[str]:
    """Without the index that pandas writes."""
    return [name for name in schema.names if not name.startswith("__index_level_")]


def refuse_range_index(schema: pa.Schema, place: object, features: Collection[str]) -> None:
    """pandas writes an index of evenly spaced integers as a note, which other tools copy on to other rows."""
    for index in (schema.pandas_metadata or {}).get("index_columns", []):
        if isinstance(index, dict) and (name := index.get("name")) in features and name not in schema.names:
            raise ConfigError(f"{place} has {name!r} only as a pandas index; call reset_index() before to_parquet()")


def read_parquet(parquet: pq.ParquetFile, place: object, rows: int, columns: list[str] | None) -> Iterator[pa.Table]:
    try:
        yield from map(pa.table, parquet.iter_batches(rows, columns=columns, use_threads=False))
    except (OSError, pa.ArrowException) as error:
        raise ConfigError(f"{place} is damaged: {error!s:.300}") from None


def _visible_files(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.name in _TABLE_LOGS:
            kind = _TABLE_LOGS[path.name]
            raise ConfigError(f"{folder} is a {kind} table, whose files may hold deleted rows; write it out as Parquet")
        if path.name.startswith(".") or (path.name.startswith("_") and "=" not in path.name):
            continue
        if path.is_dir():
            yield from _visible_files(path)
        elif not path.name.endswith("_$folder$"):  # Hadoop's mark of a folder in a bucket
            yield path
