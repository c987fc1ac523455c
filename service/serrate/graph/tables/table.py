"""An embedding table, and its place in the matrix that holds all the tables of its kind."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import torch

from serrate.graph.tables.formats import FORMATS, Format

Pooling: TypeAlias = Literal["sum", "mean", "max", "none"]
POOLINGS: tuple[Pooling, ...] = ("sum", "mean", "max")  # as `embedding_bag` numbers them


class TableKind(NamedTuple):
    width: int
    dtype: str
    """Of the vectors that a lookup gives."""
    format: Format

    @property
    def held_dtype(self) -> torch.dtype:
        dtype: torch.dtype = FORMATS[self.format].dtype or getattr(torch, self.dtype)
        return dtype

    @property
    def held_columns(self) -> int:
        return FORMATS[self.format].columns(self.width)

    @property
    def row_bytes(self) -> int:
        return self.held_columns * self.held_dtype.itemsize


@dataclass(frozen=True)
class Table:
    name: str
    """A key of `Program.weights`."""
    rows: int
    width: int
    dtype: str
    format: Format = "exact"

    @property
    def kind(self) -> TableKind:
        return TableKind(self.width, self.dtype, self.format)

    @property
    def bytes(self) -> int:
        return self.rows * self.kind.row_bytes


def first_rows(tables: Iterable[Table]) -> dict[str, int]:
    """Where each starts in its matrix, in which the tables of one kind lie end to end."""
    heights, firsts = Counter[TableKind](), {}
    for table in tables:
        firsts[table.name] = heights[table.kind]
        heights[table.kind] += table.rows
    return firsts
