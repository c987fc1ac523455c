"""A caller's inputs into a msgpack body. Numbers keep their type and value: it is the server that judges them."""

from collections.abc import Mapping, Sequence, Set
from datetime import date
from typing import Any, Protocol, TypeAlias

import msgpack
import numpy as np

from serrate_client.errors import InvalidRequest
from serrate_client.foreign import is_a
from serrate_client.tables import from_arrow, from_frame, from_series, named_columns
from serrate_client.tensors import from_jagged_tensor, from_kjt, from_nested, from_tensor

UNSENDABLE = (TypeError, ValueError, OverflowError)
DEEPEST_PATH = 8  # a list may hold itself


class Table(Protocol):
    """A pandas DataFrame, or an Arrow Table or RecordBatch."""

    @property
    def columns(self) -> Any: ...


Inputs: TypeAlias = Sequence[Mapping[str, Any]] | Mapping[str, Any] | Table


def encode_body(
    inputs: Inputs | None,
    shared: Mapping[str, Any] | None,
    rows: int | None,
    outputs: Sequence[str] | None,
    **ranking: Any,
) -> bytes:
    document: dict[str, Any] = {"packed": True, "shared": shared, "rows": rows, **ranking}
    document["outputs"] = [outputs] if isinstance(outputs, str) else outputs
    document["filter"] = _filter(ranking.get("filter"))
    if isinstance(inputs, list | tuple):
        document["instances"] = inputs
    elif isinstance(inputs, Mapping):
        document["inputs"] = _columns(inputs)
    elif is_a(inputs, "pandas", "DataFrame") or is_a(inputs, "pyarrow", "Table", "RecordBatch"):
        columns, height = named_columns(inputs)
        document |= {"inputs": _columns(columns), "rows": height if rows is None else rows}
    elif inputs is not None or all(field is None for field in (shared, *ranking.values())):
        forms = "a list of rows, a dict of columns, a DataFrame or an Arrow table"
        raise InvalidRequest(
            f"expected {forms}, found {type(inputs).__name__}; a tensor or KJT needs a name", path="inputs"
        )
    document = {field: value for field, value in document.items() if value is not None}
    try:
        return _pack(document)
    except UNSENDABLE as error:
        raise InvalidRequest(str(error), path=_place_of_fault(document)) from None


def _filter(value: Any, depth: int = 0) -> Any:
    """In a filter, a set may stand for a list, and a date or a datetime for its ISO text."""
    if depth < DEEPEST_PATH and isinstance(value, Mapping):
        return {name: _filter(part, depth + 1) for name, part in value.items()}
    if depth < DEEPEST_PATH and isinstance(value, list | tuple | Set):
        return [_filter(part, depth + 1) for part in value]
    return value.isoformat() if isinstance(value, date) else value


def _columns(columns: Mapping[str, Any]) -> dict[str, Any]:
    forms = {}
    for name, column in columns.items():
        try:
            forms[name] = _column(column)
        except UNSENDABLE as error:
            raise InvalidRequest(str(error), path=f"inputs.{name}") from None
    return forms


def _column(column: Any) -> Any:
    """Arrays of numbers are packed, and anything else is left as a value per row."""
    column = _native(column)
    if isinstance(column, Mapping):
        return {field: _column(part) for field, part in column.items()}
    if isinstance(column, np.ndarray) and column.ndim and _holds_numbers(column) and not np.ma.is_masked(column):
        data = np.asarray(column, column.dtype.newbyteorder("<")).tobytes()
        return {"dtype": column.dtype.name, "shape": column.shape, "data": data}
    return column


def _native(value: Any) -> Any:
    """Another library's column as a NumPy array, a list, or a dict of those. Anything else as it is."""
    if isinstance(value, list | dict | np.ndarray):
        return value
    if is_a(value, "torch", "Tensor"):
        return from_nested(value) if value.is_nested else from_tensor(value)
    if is_a(value, "torchrec.sparse.jagged_tensor", "KeyedJaggedTensor"):
        return from_kjt(value)
    if is_a(value, "torchrec.sparse.jagged_tensor", "JaggedTensor"):
        return from_jagged_tensor(value)
    if is_a(value, "pandas", "Series", "Index") or is_a(value, "pandas.api.extensions", "ExtensionArray"):
        return from_series(value)
    if is_a(value, "pandas", "DataFrame"):
        return from_frame(value)
    if is_a(value, "pyarrow", "Array", "ChunkedArray"):
        return from_arrow(value)
    return value


def _holds_numbers(array: Any) -> bool:
    return bool(array.dtype.kind in "biuf" and array.dtype.itemsize <= 8)


def _pack(value: object) -> bytes:
    packed: bytes = msgpack.packb(value, default=_plain)
    return packed


def _plain(value: Any) -> Any:
    """What msgpack does not know, within a row, as what it does."""
    if isinstance(value, np.ndarray | np.generic):
        if not _holds_numbers(value) and value.dtype.kind not in "OUT":  # a date would pass for an integer
            raise TypeError(f"can't send values of dtype {value.dtype}; convert them to numbers or strings")
        return value.tolist()
    if isinstance(value, int):
        raise OverflowError("this integer does not fit in 64 bits")
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence):
        return list(value)
    if is_a(value, "pyarrow", "Scalar"):
        return value.as_py()
    if is_a(value, "pandas._libs.missing", "NAType"):
        return None
    native = _native(value)
    if isinstance(native, dict):
        raise TypeError(f"this {type(value).__name__} holds a list per row, so it must be a whole column of inputs")
    if native is value:
        raise TypeError(f"can't send a value of type {type(value).__name__}")
    return native if isinstance(native, list) else _plain(native)


def _place_of_fault(document: dict[str, Any]) -> str:
    """msgpack does not say where it stopped, so this follows the parts that can't be packed."""
    path, value = "", document
    for _ in range(DEEPEST_PATH):
        parts: dict[str, Any] = {}
        if isinstance(value, Mapping):
            parts = {f".{key}": part for key, part in value.items()}
        elif isinstance(value, list | tuple) or (
            isinstance(value, np.ndarray) and value.dtype == object and value.ndim
        ):
            parts = {f"[{position}]": part for position, part in enumerate(value)}
        step = next((step for step, part in parts.items() if not _packs(part)), None)
        if step is None:
            break
        path, value = path + step, parts[step]
    return path.removeprefix(".")


def _packs(value: object) -> bool:
    try:
        _pack(value)
    except UNSENDABLE:
        return False
    return True
