"""A matrix of tables, which torch's operators read."""

import ctypes
import mmap
import sys
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from serrate.graph.tables.formats import FORMATS
from serrate.graph.tables.overlay import ChangedRows
from serrate.graph.tables.table import POOLINGS, Pooling, TableKind

_CHUNK_BYTES = 16 << 20
_HUGE_PAGES, _POPULATE_READ = 14, 22  # Linux's numbers for madvise


@dataclass(frozen=True, eq=False)
class Matrix:
    data: Tensor  # (rows, held columns)
    kind: TableKind
    changed: list[ChangedRows] = field(default_factory=list)
    """What deltas have laid over `data`, oldest first. Only the host's matrix has any. Kernels share the list."""

    def held_rows(self, ids: Tensor) -> Tensor:
        """(ids, held columns)."""
        rows = self.data.index_select(0, ids)
        for changed in self.changed if len(ids) else ():
            changed.write_over(rows.view(torch.uint8).numpy(), ids.numpy())
        return rows

    def take(self, ids: Tensor) -> Tensor:
        """(ids, width)."""
        return self._as_result(FORMATS[self.kind.format].decode(self.held_rows(ids)))

    def pool(self, ids: Tensor, offsets: Tensor, weights: Tensor | None, pooling: Pooling) -> Tensor:
        """(bags, width), from (bags + 1,) offsets."""
        if self.changed:
            return Matrix(self.held_rows(ids), self.kind).pool(torch.arange(len(ids)), offsets, weights, pooling)
        data, bag = self.data, FORMATS[self.kind.format].bag
        if bag and data.device.type == "cpu":  # on CUDA that operator takes only some widths
            scales = None if weights is None else weights.float()
            bags: Tensor = bag(data, ids, offsets, per_sample_weights=scales, include_last_offset=True)
            if pooling == "mean":  # the operator returns the sum whatever it is asked for
                bags /= offsets.diff().clamp(min=1).unsqueeze(1)
            return self._as_result(bags)
        if bag:
            data, ids = self.take(ids), torch.arange(len(ids), device=ids.device)
        scales = None if weights is None else weights.to(data.dtype)
        mode = POOLINGS.index(pooling)
        return self._as_result(torch.embedding_bag(data, ids, offsets, False, mode, False, scales, True)[0])

    def product(self, vectors: Tensor, first: int, count: int, bias: Tensor | None) -> Tensor:
        """(..., count) with those of its rows as a linear layer's weight. They are held exactly."""
        device, linear = vectors.device, torch.nn.functional.linear
        vectors, bias = vectors.to(self.data.device), None if bias is None else bias.to(self.data.device)
        found = linear(vectors, self.data[first : first + count], bias)
        for changed in self.changed:
            span = slice(*changed.places.searchsorted([first, first + count]))
            columns, rows = torch.from_numpy(changed.places[span] - first), torch.from_numpy(changed.rows[span])
            if len(columns):
                found[..., columns] = linear(
                    vectors, rows.view(self.data.dtype), None if bias is None else bias[columns]
                )
        return found.to(device)

    def _as_result(self, vectors: Tensor) -> Tensor:
        return vectors if self.kind.format == "exact" else vectors.to(getattr(torch, self.kind.dtype))


def page_in(data: Tensor) -> None:
    """Or else the first requests to reach each page of a mapped tensor would wait for it."""
    _advise(data, _HUGE_PAGES)  # with small ones, finding a row's page takes longer than reading the row
    for rows in data.view(-1).split(_CHUNK_BYTES // data.itemsize):
        _advise(rows, _POPULATE_READ)


def _advise(data: Tensor, advice: int) -> None:
    if sys.platform == "linux":
        start = data.data_ptr() & -mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(data.nbytes), advice)


class TableInMatrix(NamedTuple):
    """One table, with whatever rows deltas have changed."""

    matrix: Matrix
    first_row: int

    def product(self, vectors: Tensor, first: int, count: int, bias: Tensor | None) -> Tensor:
        return self.matrix.product(vectors, self.first_row + first, count, bias)

    def take(self, ids: Tensor) -> Tensor:
        return self.matrix.take((ids + self.first_row).to(self.matrix.data.device)).to(ids.device)
