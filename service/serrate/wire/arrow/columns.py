"""Scores, and features as they were sent, as Arrow columns."""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from serrate.core.bounds import Feature
from serrate.core.rows import Column, offsets_of
from serrate.core.rules import FeatureRules
from serrate.core.signature import SparseFeature
from serrate.core.vocabulary import integer_of

ID_TYPES = (pa.int64(), pa.uint64(), pa.string())
"""A column of integers has the first that holds them all."""


def score_column(column: Column) -> pa.Array:
    values, lengths = column
    array = pa.array(np.ravel(values.astype(np.float32) if values.dtype == np.float16 else values))
    for dim in reversed(range(1, values.ndim)):
        array = _lists(np.full(int(np.prod(values.shape[:dim])), values.shape[dim]), array)
    return array if lengths is None else _lists(lengths, array)


def feature_column(cells: list[Any], feature: Feature, rules: FeatureRules, id_type: pa.DataType) -> pa.Array:
    """A cell that was left out is null, as is a value that nothing read and that does not fit the feature.

    Raises `OverflowError` where `id_type` does not hold the integers.
    """
    kind, read = _leaf(feature, rules, id_type)
    depth = 1 if isinstance(feature, SparseFeature) else len(feature.shape)
    for _ in range(depth):
        kind = pa.list_(kind)
    if isinstance(feature, SparseFeature) and feature.weighted:
        kind = pa.struct({"values": kind, "weights": pa.list_(pa.float32())})
        return pa.array([_weighted(cell, read) for cell in cells], kind)
    if not depth:
        cells = [cell[0] if isinstance(cell, list) else cell for cell in cells]
    if depth < 2 and not (depth and any(isinstance(cell, str) for cell in cells)):
        with suppress(pa.ArrowException, OverflowError, UnicodeError):  # most are spelled as Arrow takes them
            return pa.array(cells, kind)
    return pa.array([_nested(cell, depth, read) for cell in cells], kind)


def _lists(lengths: np.ndarray, items: pa.Array) -> pa.Array:
    return pa.ListArray.from_arrays(offsets_of(lengths).astype(np.int32), items)


def _leaf(feature: Feature, rules: FeatureRules, id_type: pa.DataType) -> tuple[pa.DataType, Any]:
    if rules.takes_words:
        return pa.string(), lambda word: word.encode().decode()
    if feature.dtype == "bool":
        return pa.bool_(), lambda number: bool(int(number))
    if "int" not in feature.dtype:
        return pa.float64(), float
    return id_type, lambda sent: str(id) if (id := integer_of(sent)) is not None and id_type == pa.string() else id


def _weighted(cell: Any, read: Any) -> dict[str, Any] | None:
    weights = cell.get("weights") if isinstance(cell, dict) else None
    return None if cell is None else {"values": _nested(cell, 1, read), "weights": weights}


def _nested(cell: Any, depth: int, read: Any) -> Any:
    if depth and cell is not None:
        items = cell.get("values") if isinstance(cell, dict) else cell
        return [_nested(item, depth - 1, read) for item in (items if isinstance(items, list | tuple) else [items])]
    with suppress(AttributeError, TypeError, ValueError, OverflowError):
        return read(cell)
    return None
