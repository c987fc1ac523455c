"""Lays tensors out in one file of raw bytes, which every process maps, with the tables of each kind in one matrix."""

import math
import mmap
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from serrate.graph.tables.formats import FORMATS
from serrate.graph.tables.table import Table

Chunks: TypeAlias = Callable[[], Iterable[bytes]]
"""Streams a tensor's bytes, row after row."""

_ALIGNMENT = 64
_CHUNK_BYTES = 16 << 20


class Location(NamedTuple):
    """Of a contiguous tensor in the file."""

    start: int
    dtype: str
    shape: tuple[int, ...]

    def view(self, memory: mmap.mmap) -> Tensor:
        dtype, count = getattr(torch, self.dtype), math.prod(self.shape)
        if not count:
            return torch.empty(self.shape, dtype=dtype)
        return torch.frombuffer(memory, dtype=dtype, count=count, offset=self.start).view(self.shape)


class StoreWriter:
    """Nothing is read before `chunks` is, so a table never has to be in memory whole."""

    def __init__(self) -> None:
        self.size = 0
        self._parts: list[Chunks] = []

    def add(self, tensor: Tensor, chunks: Chunks | None = None) -> Location:
        """`chunks` are another way to the tensor's bytes."""
        self._align(_ALIGNMENT)
        return self._append(tensor.dtype, tuple(tensor.shape), chunks or partial(chunks_of, tensor))

    def add_matrix(self, tables: Sequence[tuple[Table, torch.dtype, Chunks]]) -> tuple[Location, list[Location]]:
        """Tables of one kind, each with the dtype that its chunks have. Returns the whole, and each part."""
        self._align(mmap.PAGESIZE)
        kind, parts = tables[0][0].kind, []
        for table, dtype, chunks in tables:
            packed = chunks if dtype is kind.held_dtype else partial(_packed, table, dtype, chunks)
            parts.append(self._append(kind.held_dtype, (table.rows, kind.held_columns), packed))
        return parts[0]._replace(shape=(sum(part.shape[0] for part in parts), kind.held_columns)), parts

    def chunks(self) -> Iterator[bytes]:
        for part in self._parts:
            yield from part()

    def _append(self, dtype: torch.dtype, shape: tuple[int, ...], chunks: Chunks) -> Location:
        location = Location(self.size, str(dtype).removeprefix("torch."), shape)
        self._parts.append(chunks)
        self.size += math.prod(shape) * dtype.itemsize
        return location

    def _align(self, alignment: int) -> None:
        gap = bytes(-self.size % alignment)
        self._append(torch.uint8, (len(gap),), lambda: [gap])


def chunks_of(tensor: Tensor) -> Iterator[bytes]:
    flat = tensor.detach().resolve_conj().contiguous().view(-1)
    for part in flat.split(_CHUNK_BYTES // flat.itemsize) if len(flat) else ():
        yield part.as_strided(part.shape, (1,)).view(torch.uint8).numpy().tobytes()


def _packed(table: Table, dtype: torch.dtype, chunks: Chunks) -> Iterator[bytes]:
    pending, row_bytes = bytearray(), table.width * dtype.itemsize
    for chunk in chunks():
        pending += chunk
        if whole := len(pending) // row_bytes * row_bytes:
            rows = torch.frombuffer(pending[:whole], dtype=dtype).view(-1, table.width)
            yield from chunks_of(FORMATS[table.format].pack(rows))
            del pending[:whole]
