"""The forms in which a matrix of tables can be held and pooled."""

import ctypes
import mmap
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from serrate.errors import LoadError

SUM, MEAN, MAX = range(3)  # as `embedding_bag` numbers them
_CHUNK_BYTES = 16 << 20
_HUGE_PAGES, _PAGE_OUT, _POPULATE_READ = 14, 21, 22  # Linux's numbers for madvise


@dataclass(frozen=True, eq=False)
class Matrix:
    """`data` is (rows, width) in any float dtype. Results have `dtype`, which is what the graph expects."""

    data: Tensor
    width: int
    dtype: torch.dtype

    def to(self, device: torch.device) -> Self:
        return replace(self, data=self.data.to(device))

    def page_in(self) -> None:
        """Or else the first requests to reach each page of a mapped matrix would wait for it."""
        _advise(self.data, _HUGE_PAGES)  # with small ones, finding a row's page takes longer than reading the row
        for rows in self.data.view(-1).split(_CHUNK_BYTES // self.data.itemsize):
            _advise(rows, _POPULATE_READ)

    def pool(self, ids: Tensor, offsets: Tensor, weights: Tensor | None, mode: int) -> Tensor:
        """(bags, width), from (bags + 1,) offsets."""
        weights = None if weights is None else weights.to(self.data.dtype)
        bags = torch.embedding_bag(self.data, ids, offsets, False, mode, False, weights, True)[0]
        return bags if bags.dtype is self.dtype else bags.to(self.dtype)


class Int8Matrix(Matrix):
    """`data` is (rows, width + 8) bytes: a row's values, then its scale and its zero. It can't pool by maximum."""

    def pool(self, ids: Tensor, offsets: Tensor, weights: Tensor | None, mode: int) -> Tensor:
        weights = None if weights is None else weights.float()
        bags: Tensor = torch.ops.quantized.embedding_bag_byte_rowwise_offsets(
            self.data, ids, offsets, per_sample_weights=weights, include_last_offset=True
        )
        if mode == MEAN:  # the operator returns the sum whatever it is asked for
            bags /= offsets.diff().clamp(min=1).unsqueeze(1)
        return bags.to(self.dtype)


def as_int8(data: Tensor) -> Iterator[bytes]:
    for rows in _pieces(data):
        if not rows.isfinite().all():
            raise LoadError("a table holds NaN or infinity, which int8 can't: leave --table-dtype out")
        yield torch.ops.quantized.embedding_bag_byte_prepack(rows.float()).numpy().tobytes()


def as_float16(data: Tensor) -> Iterator[bytes]:
    for rows in _pieces(data):
        halves = rows.half()
        if not torch.equal(halves.isfinite(), rows.isfinite()):
            raise LoadError("a table holds a value beyond float16's range: leave --table-dtype out")
        yield halves.numpy().tobytes()


def _pieces(data: Tensor) -> Iterator[Tensor]:
    """Each piece leaves memory once it has been used, so that the whole is never resident beside its smaller copy."""
    for rows in data.split(max(1, _CHUNK_BYTES // data[0].nbytes)):
        yield rows
        _advise(rows, _PAGE_OUT)


def _advise(data: Tensor, advice: int) -> None:
    if sys.platform == "linux":
        start = data.data_ptr() & -mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(data.nbytes), advice)
