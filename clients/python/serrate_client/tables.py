"""pandas' and Arrow's columns as NumPy arrays and flat forms or, where those can't hold them, as lists.

A null stays a null and a NaN a NaN. Both libraries would turn integers into floats to make room for a null.
"""

import sys
from collections import Counter
from typing import Any

import numpy as np

from serrate_client.errors import InvalidRequest
from serrate_client.foreign import is_a


def named_columns(table: Any) -> tuple[dict[str, Any], int]:
    """A DataFrame's or Arrow table's columns, and its number of rows."""
    is_frame = is_a(table, "pandas", "DataFrame")
    columns = list(table.items() if is_frame else zip(table.schema.names, table.columns, strict=True))
    for name, count in Counter(name for name, _ in columns).items():
        if count > 1:
            raise InvalidRequest(f"{count} columns are called {name!r}", path=f"inputs.{name}")
    return dict(columns), len(table)


def from_frame(frame: Any) -> Any:
    """Several columns as one feature, of shape (rows, columns)."""
    dtypes = set(frame.dtypes)
    if len(dtypes) == 1 and isinstance(dtypes.pop(), np.dtype):
        return frame.to_numpy()
    columns = [from_series(column) for _, column in frame.items()]
    if any(isinstance(column, dict) for column in columns):
        raise TypeError("a column of lists can't be part of another feature")
    return list(zip(*columns, strict=True))


def from_series(series: Any) -> Any:
    """Takes an Index or an extension array too."""
    array = getattr(series, "array", series)
    if isinstance(series.dtype, np.dtype) or is_a(series.dtype, "pandas", "SparseDtype"):
        return series.to_numpy()
    if is_a(series.dtype, "pandas", "ArrowDtype"):
        return from_arrow(array.__arrow_array__())
    if not array.isna().any():
        return array.to_numpy()
    if is_a(series.dtype, "pandas", "CategoricalDtype"):
        categories = array.categories.tolist()
        return [None if code < 0 else categories[code] for code in array.codes]
    return array.to_numpy(dtype=object, na_value=None)


def from_arrow(array: Any) -> Any:
    types = sys.modules["pyarrow"].types
    if is_a(array, "pyarrow", "ChunkedArray"):
        array = array.combine_chunks()
    if types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if types.is_list(array.type) or types.is_large_list(array.type) or types.is_fixed_size_list(array.type):
        return _from_lists(array)
    if not array.null_count and (types.is_integer(array.type) or types.is_floating(array.type)):
        return array.to_numpy()
    return array.to_pylist()


def _from_lists(array: Any) -> Any:
    """Lists of one length may be a dense feature's rows, so they take a form that suits either kind."""
    values = from_arrow(array.flatten())  # which heeds a slice, and skips what lies under a null
    lengths = array.value_lengths()
    widths = lengths.drop_null().unique().to_pylist()
    if isinstance(values, np.ndarray):
        if len(widths) > 1 and values.ndim == 1:
            return {"values": values, "lengths": lengths.fill_null(0).to_numpy()}
        if len(widths) == 1 and widths[0] and not array.null_count:
            return values.reshape(len(array), widths[0], *values.shape[1:])
    return array.to_pylist()
