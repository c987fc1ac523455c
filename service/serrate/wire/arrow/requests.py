"""An Arrow table as a request. Columns go as arrays where they can, and as lists where they hold gaps."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from serrate.core.bounds import Feature
from serrate.core.signature import DenseFeature
from serrate.errors import InvalidRequest
from serrate.wire.decode import Decoder
from serrate.wire.forms import takes_flat_form
from serrate.wire.request import Request
from serrate.wire.spec import InputSpec

_PLAIN_TYPES = (
    pa.types.is_integer,
    pa.types.is_floating,
    pa.types.is_boolean,
    pa.types.is_string,
    pa.types.is_large_string,
)


def as_table(frame: Any) -> pa.Table:
    """A pandas index is no column, and its NaN is a missing value."""
    try:
        return pa.Table.from_pandas(frame, preserve_index=False) if hasattr(frame, "iloc") else pa.table(frame)
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise InvalidRequest(f"the table has no Arrow form: {error!s:.300}", "inputs") from None


def decode_table(decoder: Decoder, table: pa.Table, fields: dict[str, Any] | None = None) -> Request:
    """`fields` are the request's others. Raises a `RequestError`."""
    given = {name: value for name, value in (fields or {}).items() if value is not None}
    return decoder.decode_objects(document_of(table, decoder.spec) | given)


def document_of(table: pa.Table, spec: InputSpec) -> dict[str, Any]:
    names = table.column_names
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InvalidRequest(f"the table has two columns named {twice!r}", "inputs")
    # The decoder refuses or ignores a column that is no feature by its name.
    columns = {name: spec.features.get(name) and _column(table[name], spec.features[name], spec) for name in names}
    return {"inputs": columns, "rows": table.num_rows}


def _column(chunks: pa.ChunkedArray, feature: Feature, spec: InputSpec) -> Any:
    column = chunks.combine_chunks()
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    column = without_decimals(column, feature, spec)
    values, lengths = column, list[np.ndarray]()
    while _is_list(values.type) and not values.null_count:
        lengths.append(pc.list_value_length(values).to_numpy())
        values = values.flatten()
    if not any(is_plain(values.type) for is_plain in _PLAIN_TYPES) or (lengths and values.null_count):
        return column.to_pylist()
    if values.null_count:  # many times quicker than `to_pylist`
        cells = np.full(len(values), None, object)
        cells[values.is_valid().to_numpy(zero_copy_only=False)] = values.drop_null().to_numpy(zero_copy_only=False)
        return cells.tolist()
    array = values.to_numpy(zero_copy_only=False)
    if len(lengths) == 1 and takes_flat_form(feature, feature.name in spec.listed):
        return {"values": array, "lengths": lengths[0]}
    if not lengths and not isinstance(feature, DenseFeature):
        return array
    if isinstance(feature, DenseFeature) and _has_shape(lengths, feature.shape):
        return array.reshape(len(column), *feature.shape)
    return column.to_pylist()


def without_decimals(column: Any, feature: Feature, spec: InputSpec) -> Any:
    """Warehouses write ids and prices as decimals. Those that fit no type stay, for the decoder to refuse."""
    leaf, depth = column.type, 0
    while _is_list(leaf):
        leaf, depth = leaf.value_type, depth + 1
    if pa.types.is_decimal(leaf) and not spec.rules[feature.name].takes_words:
        for kind in [pa.float64()] if "float" in feature.dtype else [pa.int64(), pa.uint64()]:
            for _ in range(depth):
                kind = pa.large_list(kind)
            with suppress(pa.ArrowInvalid):
                return column.cast(kind)
    return column


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _has_shape(lengths: list[np.ndarray], shape: tuple[int, ...]) -> bool:
    if not lengths:
        return len(shape) < 2 and math.prod(shape) == 1
    return len(lengths) == len(shape) and all((own == size).all() for own, size in zip(lengths, shape, strict=True))
