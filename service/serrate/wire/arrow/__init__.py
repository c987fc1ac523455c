"""Tables in and out, through pyarrow. That is an extra, so only the modules in this package import it."""

from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from serrate.errors import ConfigError

Format = Literal["parquet", "csv", "jsonl"]


def require_arrow(use: str) -> None:
    if find_spec("pyarrow") is None:
        raise ConfigError(f"{use} needs pyarrow: in serrate's folder, run pip install '.[arrow]'")


def format_of(path: Path) -> Format:
    """By its name. A folder holds Parquet files."""
    name = path.name.lower()
    if name.endswith((".parquet", ".pq")) or path.is_dir():
        return "parquet"
    return "csv" if name.endswith((".csv", ".tsv", ".csv.gz", ".tsv.gz")) else "jsonl"
