"""Rows as the literal tensors that a graph's arguments hold."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from serrate.core.dense import ColumnPicker
from serrate.core.rows import Array, Rows, offsets_of

Part = Literal[
    "dense", "columns", "values", "weights", "lengths", "offsets", "starts", "strides", "inverse", "rows", "owners"
]


@dataclass(frozen=True)
class InputSpec:
    """One input of a graph. A KJT is laid out key by key, and a variable-batch one with a list for every row."""

    part: Part
    """`starts` are offsets without the last entry. `rows` is (rows,) zeros, and `owners` is each row's request."""
    features: tuple[int, ...]
    """Positions in `Signature.sparse`, in key order; for `dense` one in `Signature.dense`, and for `columns` many."""
    dtype: str
    """As it travels, so a NumPy name."""
    ranks: int = 1
    """The second dimension of `strides`."""
    per_request: bool = False
    """Whether it is made from the first row of each request alone."""
    columns: tuple[int, ...] = ()
    """For each of the `features` of a matrix of `columns`, a position in its flattened row."""

    @cached_property
    def picker(self) -> ColumnPicker:
        return ColumnPicker(list(zip(self.features, self.columns, strict=True)))


def lay_out(spec: InputSpec, rows: Rows) -> Array:
    """A fresh, contiguous array, which the graph is free to overwrite."""
    return np.array(_part(spec, rows), spec.dtype, order="C")


def _part(spec: InputSpec, rows: Rows) -> Array:
    match spec.part:
        case "dense":
            return rows.dense[spec.features[0]]
        case "columns":
            runs = spec.picker(rows.dense)
            return runs[0] if len(runs) == 1 else np.concatenate(runs, 1)
        case "rows":
            return np.zeros(len(rows), np.uint8)
        case "owners":
            sizes = rows.requests or [len(rows)]
            return np.arange(len(sizes)).repeat(sizes)
        case "inverse":
            return np.tile(np.arange(len(rows)), (len(spec.features), 1))
        case "strides":
            return np.tile([len(rows)] + [0] * (spec.ranks - 1), (len(spec.features), 1))
    bags = rows.index[:, spec.features].T.ravel()
    if spec.part == "lengths":
        return rows.lengths[bags]
    if spec.part in ("offsets", "starts"):
        return offsets_of(rows.lengths[bags])[: len(bags) + (spec.part == "offsets")]
    source = rows.values if spec.part == "values" else rows.weights
    assert source is not None
    return source[rows.positions(bags)]
