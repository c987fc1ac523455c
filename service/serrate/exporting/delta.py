"""`serrate.export_delta`."""

import os
from collections.abc import Iterable, Mapping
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
from serrate.wire.arrow import require_arrow


def export_delta(
    path: str | os.PathLike[str],
    tables: Mapping[str, tuple[Any, Any]] | None = None,
    *,
    items: Any = None,
    remove: Iterable[str | int] | None = None,
    base: str | os.PathLike[str] | None = None,
) -> Path:
    """Write changes to a model's embedding rows and stored items, which a server applies together. Returns the path.

    `tables` goes from a table's name, as `serrate inspect` shows it, to its row ids and those rows, as tensors or
    arrays. `items` is a DataFrame or an Arrow table with the key's column. An item that is stored already needs only
    the columns that change. `remove` has the keys of items to take out. `base` is the archive that they are for, by
    default the one beside the delta's folder. A server applies the delta to those weights only. Raises `ExportError`.
    """
    target = Path(path)
    weights = _weights_of(_archive_for(target) if base is None else Path(base))
    changed, removed = b"" if items is None else _arrow_stream(items), [] if remove is None else _keys(remove)
    try:
        given = {
            name: TableRows(_ids(_array(ids)), _rows(_array(rows))) for name, (ids, rows) in (tables or {}).items()
        }
        data = delta_bytes(weights, given, changed, removed)
    except (LoadError, TypeError, ValueError, AttributeError) as error:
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


def _arrow_stream(items: Any) -> bytes:
    """Empty for no rows. A DataFrame's index is a column if it has a name."""
    require_arrow("items in a delta")
    import pyarrow as pa

    from serrate.wire.arrow.streams import as_stream

    try:
        is_frame = hasattr(items, "iloc")
        table = pa.Table.from_pandas(items, preserve_index=any(items.index.names)) if is_frame else pa.table(items)
    except (pa.ArrowException, ValueError, TypeError, OverflowError, AttributeError) as error:
        raise ExportError(f"items must be a DataFrame or an Arrow table: {error!s:.300}") from None
    return bytes(as_stream(table)) if len(table) else b""


def _keys(given: Iterable[Any]) -> list[str | int]:
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise ExportError(f"remove must be a list of keys, not {given!r:.80}")
    keys = [key.item() if hasattr(key, "item") else key.as_py() if hasattr(key, "as_py") else key for key in given]
    for key in (key for key in keys if type(key) not in (str, int)):
        raise ExportError(f"remove must hold strings or integers, and has {key!r:.80}")
    return keys


def _array(given: Any) -> Array:
    if isinstance(given, torch.Tensor):
        given = (given.float() if given.dtype is torch.bfloat16 else given).numpy(force=True)
    return np.ascontiguousarray(given)


def _ids(ids: Array) -> Array:
    return ids.astype(np.int64) if ids.dtype.kind in "iu" or not ids.size else ids


def _rows(rows: Array) -> Array:
    return rows.astype(np.float64) if rows.dtype.kind in "iu" and rows.itemsize > 1 else rows  # bytes may be quantised
