"""fbgemm's inference tables, in which TorchRec holds a quantised model's rows, repacked for torch's operators.

A quantised row there is its scale and its zero as float16, then its values, then padding. Repacking changes no number.
"""

import enum

import torch
from torch import Tensor

from serrate.errors import LoadError
from serrate.graph.tables.formats import Format

SUM, MEAN, UNPOOLED = 0, 1, 2  # as fbgemm numbers them; `embedding_bag` agrees on the first two
PRUNED = "a quantised table has pruned rows, whose ids serrate does not remap: export it without pruning"

_HEAD_BYTES = 4
_CHUNK_ROWS = 1 << 16


class SparseType(enum.IntEnum):
    """As fbgemm numbers the types of rows and of results."""

    FP32 = 0
    FP16 = 1
    INT8 = 2
    INT4 = 3
    INT2 = 4
    BF16 = 5
    FP8 = 6
    MX4 = 7
    NFP8 = 8


_FLOATS = {SparseType.FP32: torch.float32, SparseType.FP16: torch.float16, SparseType.BF16: torch.bfloat16}
_BITS = {SparseType.FP32: 32, SparseType.FP16: 16, SparseType.INT8: 8, SparseType.INT4: 4, SparseType.INT2: 2}
_FORMATS: dict[SparseType, Format] = {SparseType.INT8: "int8", SparseType.INT4: "int4", SparseType.INT2: "int4"}


def result_dtype(kind: SparseType) -> torch.dtype:
    if kind not in _FLOATS:
        raise LoadError(f"its quantised tables give {kind.name} vectors: quantise them with a float `output_dtype`")
    return _FLOATS[kind]


def format_of(kind: SparseType) -> Format:
    """Of such rows once they are repacked."""
    return _FORMATS.get(kind, "exact")


def row_bytes(kind: SparseType, width: int) -> int:
    """Without the padding."""
    if kind not in _BITS:
        raise LoadError(f"it has a table of {kind.name} rows, which serrate does not read: quantise it to int8")
    return width * _BITS[kind] // 8 + _HEAD_BYTES * (kind in _FORMATS)


def repacked(rows: Tensor, kind: SparseType, width: int) -> Tensor:
    """From (rows, padded bytes). It needs little memory beyond the result's."""
    rows = rows[:, : row_bytes(kind, width)]
    like = _repacked(rows[:1], kind)
    result = like.new_empty(len(rows), like.shape[1])
    for target, source in zip(result.split(_CHUNK_ROWS), rows.split(_CHUNK_ROWS), strict=True):
        target.copy_(_repacked(source, kind))
    return result


def _repacked(rows: Tensor, kind: SparseType) -> Tensor:
    if kind in _FLOATS:
        return _viewed(rows, _FLOATS[kind])
    head, values = rows[:, :_HEAD_BYTES], rows[:, _HEAD_BYTES:]
    if kind is SparseType.INT8:
        head = _viewed(head, torch.float16).float().view(torch.uint8)
    elif kind is SparseType.INT2:  # each value gets half a byte
        pairs = torch.stack([values & 15, values >> 4], 2).flatten(1)
        values = (pairs & 3) | (pairs >> 2 << 4)
    return torch.cat([values, head], 1)


def _viewed(columns: Tensor, dtype: torch.dtype) -> Tensor:
    return columns.clone(memory_format=torch.contiguous_format).view(dtype)
