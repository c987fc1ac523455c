"""Tables used where they lie in the archive, so that a model can be probed without its tables being read."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor

from serrate.engine.matrices import Matrix
from serrate.engine.tables import Place, Table, by_matrix
from serrate.loading.archive import Archive


@dataclass(frozen=True, eq=False)
class ScatteredMatrix(Matrix):
    """Its `data` has only a shape, and its rows are those of `tables`, end to end. It is slow, and stays on the CPU."""

    tables: tuple[Tensor, ...]

    def to(self, device: torch.device) -> Self:
        return self

    def pool(self, ids: Tensor, offsets: Tensor, weights: Tensor | None, mode: int) -> Tensor:
        rows, first_row = torch.empty(len(ids), self.width, dtype=self.dtype), 0
        for table in self.tables:
            inside = (ids >= first_row) & (ids < first_row + len(table))
            rows[inside] = table[ids[inside] - first_row]
            first_row += len(table)
        return Matrix(rows, self.width, self.dtype).pool(torch.arange(len(ids)), offsets, weights, mode)


def map_tables(tables: Sequence[Table], archive: Archive) -> dict[str, Place]:
    """The same places as the store would give."""
    memory, places = archive.map(), {}
    for members in by_matrix(tables):
        width, dtype = members[0].width, members[0].dtype
        views = tuple(
            torch.frombuffer(
                memory, dtype=dtype, count=table.rows * width, offset=archive.start_of(archive.stored(table.name))
            ).view(-1, width)
            for table in members
        )
        *first_rows, rows = accumulate(map(len, views), initial=0)
        matrix = ScatteredMatrix(torch.empty(rows, width, dtype=dtype, device="meta"), width, dtype, views)
        for table, first_row, view in zip(members, first_rows, views, strict=True):
            places[table.name] = Place(matrix, first_row, view)
    return places
