"""`serrate.export_delta`."""

import os
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from serrate.core.rows import Array
from serrate.errors import LoadError
from serrate.exporting import ExportError
from serrate.graph.tables.deltas import TableRows, delta_bytes


def export_delta(path: str | os.PathLike[str], tables: Mapping[str, tuple[Any, Any]]) -> Path:
    """Write new values for some rows of a model's embedding tables, and return the path.

    `tables` goes from a table's name, as `serrate inspect` shows it, to its row ids and those rows, as tensors or
    arrays. A server applies the files in a version's `deltas` folder in the order of their names. Raises `ExportError`.
    """
    target = Path(path)
    try:
        data = delta_bytes(
            {name: TableRows(_ids(_array(ids)), _rows(_array(rows))) for name, (ids, rows) in tables.items()}
        )
    except (LoadError, TypeError, ValueError) as error:
        raise ExportError(f"can't write this delta, of (row_ids, rows) for each table: {error}") from None
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".exporting-", dir=target.parent) as folder:  # so that one rename publishes it
        with (draft := Path(folder, "delta")).open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    return target


def _array(given: Any) -> Array:
    if isinstance(given, torch.Tensor):
        given = (given.float() if given.dtype is torch.bfloat16 else given).numpy(force=True)
    return np.ascontiguousarray(given)


def _ids(ids: Array) -> Array:
    return ids.astype(np.int64) if ids.dtype.kind in "iu" or not ids.size else ids


def _rows(rows: Array) -> Array:
    return rows.astype(np.float64) if rows.dtype.kind in "iu" and rows.itemsize > 1 else rows  # bytes may be quantised
