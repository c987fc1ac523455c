"""The formats in which a table's rows can be held."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from serrate.errors import LoadError

Format: TypeAlias = Literal["exact", "fp16", "int8", "int4"]
quantized = torch.ops.quantized


@dataclass(frozen=True)
class RowFormat:
    dtype: torch.dtype | None
    """As held. None is the table's own."""
    columns: Callable[[int], int]
    """As held, for a table of that width."""
    encode: Callable[[Tensor], Tensor]
    decode: Callable[[Tensor], Tensor]
    bag: Any = None
    """torch's operator that sums bags of such rows, where `embedding_bag` can't."""

    def pack(self, rows: Tensor) -> Tensor:
        """An archive may hold rows that are packed already."""
        return rows if self.dtype in (None, rows.dtype) else self.encode(rows)

    def as_held(self, rows: Tensor) -> Tensor:
        """The numbers that `rows` have once they are held in this format."""
        return self.decode(self.pack(rows))


def _halves(rows: Tensor) -> Tensor:
    halves = rows.half()
    if not torch.equal(halves.isfinite(), rows.isfinite()):
        raise LoadError("a table holds a value beyond float16's range: leave --table-dtype out")
    return halves


def _bytes(rows: Tensor) -> Tensor:
    """A row's values, then its scale and its zero as float32."""
    if not rows.isfinite().all():
        raise LoadError("a table holds NaN or infinity, which int8 can't: leave --table-dtype out")
    packed: Tensor = quantized.embedding_bag_byte_prepack(rows.float().contiguous())
    return packed


def _nibbles(rows: Tensor) -> Tensor:
    """A row's values, two to a byte with the first in the low half, then its scale and its zero as float16."""
    if not (2 * rows).half().isfinite().all():
        raise LoadError("a table holds NaN or a value beyond what int4 can scale to: leave --table-dtype out")
    packed: Tensor = quantized.embedding_bag_4bit_prepack(rows.float().contiguous())
    return packed


def _from_bytes(rows: Tensor) -> Tensor:
    return _scaled(rows[:, :-8], rows[:, -8:], torch.float32)


def _from_nibbles(rows: Tensor) -> Tensor:
    return _scaled(torch.stack([rows[:, :-4] & 15, rows[:, :-4] >> 4], 2).flatten(1), rows[:, -4:], torch.float16)


def _scaled(levels: Tensor, tail: Tensor, dtype: torch.dtype) -> Tensor:
    scale, zero = tail.flatten().clone().view(dtype).view(-1, 2).float().split(1, 1)
    return torch.addcmul(zero, levels.float(), scale)


def _same(rows: Any) -> Any:
    return rows


FORMATS: dict[Format, RowFormat] = {
    "exact": RowFormat(None, _same, _same, _same),
    "fp16": RowFormat(torch.float16, _same, _halves, _same),
    "int8": RowFormat(
        torch.uint8, lambda width: width + 8, _bytes, _from_bytes, quantized.embedding_bag_byte_rowwise_offsets
    ),
    "int4": RowFormat(
        torch.uint8, lambda width: width // 2 + 4, _nibbles, _from_nibbles, quantized.embedding_bag_4bit_rowwise_offsets
    ),
}
