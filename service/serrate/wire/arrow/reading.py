"""Files of rows, read a part at a time."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from serrate.errors import ConfigError
from serrate.wire.arrow.log_files import FORMAT, FORMAT_KEY

_BUFFER_BYTES = 1 << 20


def parquet_files(source: Path) -> list[Path]:
    """Of a folder, in the order of their names. Those that are hidden are still being written."""
    files = [source] if not source.is_dir() else sorted(source.rglob("[!._]*.parquet"))
    if not files:
        raise ConfigError(f"{source} holds no .parquet file")
    return files


def open_parquet(path: Path) -> pq.ParquetFile:
    try:
        file = pq.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    except (OSError, pa.ArrowException) as error:
        raise ConfigError(f"can't read {path} as Parquet: {error!s:.300}") from None
    if (found := int((file.schema_arrow.metadata or {}).get(FORMAT_KEY, 0))) > FORMAT:
        raise ConfigError(f"{path} is a prediction log in format {found}, and this serrate reads up to {FORMAT}")
    return file


def column_names(schema: pa.Schema) -> list[str]:
    """Without the index that pandas writes."""
    return [name for name in schema.names if not name.startswith("__index_level_")]


def read_parquet(path: Path, rows: int, columns: list[str] | None = None) -> Iterator[pa.Table]:
    with open_parquet(path) as file:
        try:
            yield from map(pa.table, file.iter_batches(rows, columns=columns, use_threads=False))
        except (OSError, pa.ArrowException) as error:
            raise ConfigError(f"{path} is damaged: {error!s:.300}") from None
