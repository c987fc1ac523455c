"""`serrate.export_delta`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from serrate.core.rows import Array
from serrate.core.writing import replacing
from serrate.errors import LoadError
from serrate.exporting import ExportError
from serrate.graph.pt2.container import open_zip, weights_digest
from serrate.graph.tables.deltas import TableRows, archive_beside, delta_bytes


def export_delta(
    path: str | os.PathLike[str], tables: Mapping[str, tuple[Any, Any]], *, base: str | os.PathLike[str] | None = None
) -> Path:
    """Write new values for some rows of a model's embedding tables, and return the path.

    `tables` goes from a table's name, as `serrate inspect` shows it, to its row ids and those rows, as tensors or
    arrays. `base` is the archive whose weights they update, by default the one beside the delta's folder. A server
    applies the delta to those weights only. Raises `ExportError`.
    """
    target = Path(path)
    weights = _weights_of(_archive_for(target) if base is None else Path(base))
    try:
        given = {name: TableRows(_ids(_array(ids)), _rows(_array(rows))) for name, (ids, rows) in tables.items()}
        data = delta_bytes(weights, given)
    except (LoadError, TypeError, ValueError) as error:
        raise ExportError(f"can't write this delta, of (row_ids, rows) for each table: {error}") from None
    target.parent.mkdir(parents=True, exist_ok=True)
    with replacing(target) as draft:
        draft.write_bytes(data)
    return target


def _archive_for(delta: Path) -> Path:
    folder = delta.absolute().parent
    if not (archive := folder.parent / archive_beside(folder.name)).is_file():
        raise ExportError(f"a delta names the weights that it is for, and there is no {archive}: give base=ARCHIVE")
    return archive


def _weights_of(archive: Path) -> str:
    try:
        with open_zip(archive) as (_, zipped):
            return weights_digest(zipped)
    except LoadError as error:
        raise ExportError(f"can't use {archive} as the delta's base: {error}") from None


def _array(given: Any) -> Array:
    if isinstance(given, torch.Tensor):
        given = (given.float() if given.dtype is torch.bfloat16 else given).numpy(force=True)
    return np.ascontiguousarray(given)


def _ids(ids: Array) -> Array:
    return ids.astype(np.int64) if ids.dtype.kind in "iu" or not ids.size else ids


def _rows(rows: Array) -> Array:
    return rows.astype(np.float64) if rows.dtype.kind in "iu" and rows.itemsize > 1 else rows  # bytes may be quantised
