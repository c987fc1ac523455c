"""The file of a delta: safetensors with `NAME:ids` and `NAME:rows` for each table that it changes, and any items."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Literal, NamedTuple

import msgspec
import numpy as np
from safetensors.numpy import save
from xxhash import xxh3_64

from serrate.core.rows import Array
from serrate.errors import LoadError

FORMAT = 2
FORMAT_KEY, CHECKSUM_KEY = "format", "checksum"
"""Tensors of one uint64. The checksum shows up a file that has its full size, but is still being filled."""
BASE_KEY = "base"
"""Two uint64: the digest of the weights that the delta is for. Format 1 has none."""
ITEMS_KEY, REMOVE_KEY = "items", "remove"
"""Bytes: an Arrow stream of the items that it adds or changes, and a JSON list of the keys that it removes."""
FOLDER = "deltas"


class TableRows(NamedTuple):
    ids: Array  # (rows,) distinct, from 0 up
    rows: Array  # (rows, width) finite floats


class Delta(NamedTuple):
    base: str | None
    tables: dict[str, TableRows]
    items: bytes = b""
    remove: tuple[str | int, ...] = ()


class _Entry(msgspec.Struct):
    dtype: Literal["U8", "I64", "U64", "F16", "F32", "F64"]
    shape: list[int]
    data_offsets: tuple[int, int]


def folder_beside(archive: str) -> str:
    """The name of an archive's folder of deltas. Only a `model.pt2` has its own folder to itself."""
    return FOLDER if archive == "model.pt2" else f"{PurePath(archive).stem}.{FOLDER}"


def archive_beside(folder: str) -> str:
    """The reverse of `folder_beside`."""
    return f"{folder.removesuffix(f'.{FOLDER}')}.pt2" if folder.endswith(f".{FOLDER}") else "model.pt2"


def delta_bytes(
    base: str, tables: Mapping[str, TableRows], items: bytes = b"", remove: Sequence[str | int] = ()
) -> bytes:
    """Raises `LoadError` for what no model would take."""
    for name, own in tables.items():
        _check(name, own)
    tensors = {f"{name}:{part}": array for name, own in tables.items() for part, array in own._asdict().items()}
    tensors[BASE_KEY] = np.frombuffer(bytes.fromhex(base), np.uint64)
    parts = {ITEMS_KEY: items, REMOVE_KEY: msgspec.json.encode(remove) if remove else b""}
    tensors |= {key: np.frombuffer(data, np.uint8) for key, data in parts.items() if data}
    numbers = {FORMAT_KEY: FORMAT, CHECKSUM_KEY: _checksum(tensors)}
    return save(tensors | {key: np.array([number], np.uint64) for key, number in numbers.items()})


def parse_delta(data: bytes) -> Delta:
    """Raises `LoadError`."""
    try:
        tensors = _tensors_in(data)
    except (msgspec.DecodeError, ValueError, OverflowError) as error:
        raise LoadError(f"it is cut short, or is no safetensors file ({error!s:.200})") from None
    found, checksum = (tensors.pop(key, np.zeros(0)).ravel().tolist() for key in (FORMAT_KEY, CHECKSUM_KEY))
    if len(found) != 1 or found[0] < 1:
        raise LoadError("it has no format version: write it with serrate.export_delta")
    if found[0] > FORMAT:
        raise LoadError(f"it is in format {found[0]}, and this serrate reads up to {FORMAT}; upgrade serrate")
    tables = {}
    for name in dict.fromkeys(
        key.rpartition(":")[0] for key in sorted(tensors.keys() - {BASE_KEY, ITEMS_KEY, REMOVE_KEY})
    ):
        if not all(f"{name}:{part}" in tensors for part in TableRows._fields):
            raise LoadError(f"it lacks the ids or the rows of {name!r:.200}")
        tables[name] = TableRows(tensors[f"{name}:ids"], tensors[f"{name}:rows"])
        _check(name, tables[name])
    if checksum and checksum != [_checksum(tensors)]:
        raise LoadError("it is damaged, or is still being written: its checksum is wrong")
    if found[0] > 1 and BASE_KEY not in tensors:
        raise LoadError("it does not name the weights that it is for: write it with serrate.export_delta")
    base, items, keys = (tensors.get(key, np.zeros(0)).tobytes() for key in (BASE_KEY, ITEMS_KEY, REMOVE_KEY))
    try:
        return Delta(base.hex() or None, tables, items, msgspec.json.decode(keys or b"[]", type=tuple[str | int, ...]))
    except msgspec.DecodeError as error:
        raise LoadError(f"the keys that it removes are no JSON list of strings or integers: {error}") from None


def _tensors_in(data: bytes) -> dict[str, Array]:
    """As views. The library's reader copies them under the GIL, which holds up every request for as long."""
    start, tensors = 8 + int.from_bytes(data[:8], "little"), {}
    for name, text in msgspec.json.decode(data[8:start], type=dict[str, msgspec.Raw]).items():
        if name != "__metadata__":
            entry = msgspec.json.decode(text, type=_Entry)
            own, dtype = memoryview(data)[start:][slice(*entry.data_offsets)], entry.dtype
            tensors[name] = np.frombuffer(own, f"<{dtype[0].lower()}{int(dtype[1:]) // 8}").reshape(entry.shape)
    return tensors


def _check(name: str, table: TableRows) -> None:
    ids, rows = table
    if ids.ndim != 1 or ids.dtype != np.int64 or rows.ndim != 2 or len(rows) != len(ids) or rows.dtype.kind != "f":
        found = " and ".join(f"{each.dtype} of shape {list(each.shape)}" for each in table)
        raise LoadError(f"table {name!r:.200} needs integer ids (rows,) and floats (rows, width), not {found}")
    ordered = np.sort(ids)
    if len(ids) and ordered[0] < 0:
        raise LoadError(f"table {name!r:.200} has no row {ordered[0]}")
    if len(twice := ordered[1:][ordered[1:] == ordered[:-1]]):
        raise LoadError(f"row {twice[0]} of table {name!r:.200} is given twice")
    if not (finite := np.isfinite(rows).all(axis=1)).all():
        raise LoadError(f"row {ids[finite.argmin()]} of table {name!r:.200} holds NaN or infinity")


def _checksum(tensors: Mapping[str, Array]) -> int:
    digest = xxh3_64()
    for key in sorted(tensors):
        digest.update(tensors[key].ravel().view(np.uint8).data)
    return digest.intdigest()
