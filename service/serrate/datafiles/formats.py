"""What a file's name says about its format and its compression."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import IO, Any, Literal, NamedTuple

from serrate.errors import ConfigError

Kind = Literal["parquet", "csv", "tsv", "jsonl"]

_KINDS: dict[str, Kind] = {
    ".parquet": "parquet",
    ".parq": "parquet",
    ".pq": "parquet",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
}
_COMPRESSORS: dict[str, Callable[[IO[bytes], str], Any]] = {
    ".gz": lambda file, mode: gzip.GzipFile("", mode, 6, file),
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_FOREIGN = {
    *(".7z", ".br", ".gzip", ".lz4", ".lzma", ".snappy", ".tar", ".tgz", ".z", ".zip", ".zst", ".zstd"),
    *(".arrow", ".avro", ".db", ".feather", ".h5", ".hdf5", ".ipc", ".msgpack", ".orc", ".psv", ".sqlite"),
    *(".npy", ".npz", ".pickle", ".pkl", ".pt", ".pt2", ".safetensors"),
    *(".html", ".ods", ".toml", ".xls", ".xlsb", ".xlsm", ".xlsx", ".xml", ".yaml", ".yml"),
}
"""A file with such a name would not be what the name promises."""


class FileFormat(NamedTuple):
    kind: Kind | None
    """None where the name does not tell."""
    compression: str = ""

    @contextmanager
    def reading(self, file: IO[bytes], place: object) -> Iterator[IO[bytes]]:
        """`file`, decompressed."""
        if not self.compression:
            yield file
            return
        try:
            with _COMPRESSORS[self.compression](file, "rb") as plain:
                yield plain
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise ConfigError(f"can't read {place} as {self.compression}: {error!s:.200}") from None

    def writing(self, file: IO[bytes]) -> IO[bytes]:
        """What compresses into `file`. It is complete once it is closed."""
        return _COMPRESSORS[self.compression](file, "wb") if self.compression else file


def format_of(path: PurePath) -> FileFormat:
    """Raises `ConfigError` for a name that promises a format which serrate does not have."""
    name = PurePath(path.name.lower())
    compression = name.suffix if name.suffix in _COMPRESSORS else ""
    suffix = PurePath(name.stem).suffix if compression else name.suffix
    if suffix in _FOREIGN or (compression and _KINDS.get(suffix) == "parquet"):
        raise ConfigError(
            f"{path}: serrate has no {suffix}{compression} format; use .parquet, "
            f"or .csv, .tsv or .jsonl with or without one of {', '.join(_COMPRESSORS)}"
        )
    return FileFormat(_KINDS.get(suffix), compression)
