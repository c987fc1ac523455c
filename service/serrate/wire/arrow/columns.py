"""Scores, and features as they were sent, as Arrow columns."""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from serrate.core.bounds import Feature
from serrate.core.rows import Column, offsets_of
from serrate.core.rules import FeatureRules
from serrate.core.signature import SparseFeature
from serrate.wire.numbers import is_array, unpack

ID_TYPES = (pa.int64(), pa.uint64(), pa.string())
"""A column of integers has the first that holds them all."""


def score_column(column: Column) -> pa.Array:
    values, lengths = column
    array = pa.array(np.ravel(values.astype(np.float32) if values.dtype == np.float16 else values))
    for dim in reversed(range(1, values.ndim)):
        array = _lists(np.full(int(np.prod(values.shape[:dim])), values.shape[dim]), array)
    return array if lengths is None else _lists(lengths, array)


def feature_column(cells: list[Any], feature: Feature, rules: FeatureRules, id_type: pa.DataType) -> pa.Array:
    """A cell that was left out is null. Raises `OverflowError` where `id_type` does not hold the integers."""
    leaf, read = _leaf(feature, rules, id_type)
    shape: tuple[int, ...] = (-1,) if isinstance(feature, SparseFeature) else feature.shape
    kind = leaf
    for _ in shape:
        kind = pa.list_(kind)
    if isinstance(feature, SparseFeature) and feature.weighted:
        kind = pa.struct({"values": kind, "weights": pa.list_(pa.float32())})
        return pa.array([_weighted(cell, read) for cell in cells], kind)
    if shape:
        cells = [[cell] if isinstance(cell, int | float | str) else cell for cell in cells]
    if len(shape) < 2 and not any(isinstance(cell, dict) for cell in cells):
        with suppress(pa.ArrowException, OverflowError):  # most are spelled as Arrow takes them
            return pa.array(cells, kind)
    return pa.array([_nested(cell, shape, read) for cell in cells], kind)


def _lists(lengths: np.ndarray, items: pa.Array) -> pa.Array:
    return pa.ListArray.from_arrays(offsets_of(lengths).astype(np.int32), items)


def _leaf(feature: Feature, rules: FeatureRules, id_type: pa.DataType) -> tuple[pa.DataType, Any]:
    if rules.takes_words:
        return pa.string(), str
    if "int" in feature.dtype:
        return id_type, (lambda number: str(int(number))) if id_type == pa.string() else int
    return (pa.bool_(), lambda number: bool(int(number))) if feature.dtype == "bool" else (pa.float64(), float)


def _weighted(cell: Any, read: Any) -> dict[str, Any] | None:
    weights = cell.get("weights") if isinstance(cell, dict) else None
    return None if cell is None else {"values": _nested(cell, (-1,), read), "weights": _nested(weights, (-1,), float)}


def _nested(cell: Any, shape: tuple[int, ...], read: Any) -> Any:
    if is_array(cell):
        cell = unpack(cell, "").reshape((-1, *shape[1:]) if shape else ()).tolist()
    elif isinstance(cell, dict):
        return _nested(cell["values"], shape, read)
    if cell is None or not shape:
        return None if cell is None else read(cell)
    return [_nested(item, shape[1:], read) for item in (cell if isinstance(cell, list | tuple) else [cell])]
