"""An Arrow table as a request. Columns go as arrays where they can, and as lists where they hold gaps or strings."""

import math
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from serrate.core.bounds import Feature
from serrate.core.signature import DenseFeature, SparseFeature
from serrate.errors import InvalidRequest
from serrate.wire.decode import Decoder
from serrate.wire.encode import packed_array
from serrate.wire.request import Encoding, Request


def as_table(frame: Any) -> pa.Table:
    """A pandas index is no column, and its NaN is a missing value."""
    try:
        return pa.Table.from_pandas(frame, preserve_index=False) if hasattr(frame, "iloc") else pa.table(frame)
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise InvalidRequest(f"the table has no Arrow form: {error!s:.300}", "inputs") from None


def decode_table(decoder: Decoder, table: pa.Table, fields: dict[str, Any] | None = None) -> Request:
    """`fields` are the request's others. Raises a `RequestError`."""
    names, features, fields = table.column_names, decoder.signature.features, fields or {}
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InvalidRequest(f"the table has two columns named {twice!r}", "inputs")
    columns = {name: _column(table[name], features.get(name)) for name in names}
    rows = table.num_rows if fields.get("rows") is None else fields["rows"]
    return decode_columns(decoder, fields | {"inputs": columns, "rows": rows})


def decode_columns(decoder: Decoder, document: dict[str, Any]) -> Request:
    """Lists are quicker to pack for the native reader than to read in Python, however long they are."""
    lists = [column for column in document["inputs"].values() if isinstance(column, list)]
    if lists and document.keys() <= {"inputs", "rows"} and all(map(_is_plain, lists)):
        try:
            body = msgspec.msgpack.encode(document, enc_hook=packed_array)
        except (AttributeError, OverflowError, UnicodeError):
            body = b""
        if request := decoder.decode_quickly(body, Encoding.MSGPACK):
            return request
    return decoder.decode_objects(document)


def _is_plain(cells: list[Any]) -> bool:
    """msgspec would make a string of a date or a decimal, which a feature of words would then take."""
    cell = next((each for each in cells if each is not None and each != []), None)
    return _is_plain(cell) if isinstance(cell, list) else cell is None or isinstance(cell, str | int | float)


def _column(chunks: pa.ChunkedArray, feature: Feature | None) -> Any:
    if feature is None:
        return None  # the decoder refuses or ignores it by its name
    column = chunks.combine_chunks()
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    column = column.cast(pa.float64()) if pa.types.is_decimal(column.type) and "float" in feature.dtype else column
    values, lengths = column, list[np.ndarray]()
    while _is_list(values.type) and not values.null_count:
        lengths.append(pc.list_value_length(values).to_numpy())
        values = values.flatten()
    kind = values.type
    if values.null_count or not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        return column.to_pylist()
    array = values.to_numpy(zero_copy_only=False)
    if isinstance(feature, SparseFeature) and len(lengths) < 2:
        return {"values": array, "lengths": lengths[0]} if lengths else array
    if isinstance(feature, DenseFeature) and _has_shape(lengths, feature.shape):
        return array.reshape(len(column), *feature.shape)
    return column.to_pylist()


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _has_shape(lengths: list[np.ndarray], shape: tuple[int, ...]) -> bool:
    if not lengths:
        return len(shape) < 2 and math.prod(shape) == 1
    return len(lengths) == len(shape) and all((own == size).all() for own, size in zip(lengths, shape, strict=True))
