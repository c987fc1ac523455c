"""How a graph's results become scores."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from serrate.core.rows import Array, Column


class NotByRow(ValueError):
    """A result does not have an entry per row."""


@dataclass(frozen=True)
class OutputSpec:
    """Where one output lies among the graph's results."""

    name: str
    values: int
    lengths: int | None = None
    offsets: int | None = None
    columns: tuple[int, int] | None = None
    """A key's start and end in a KeyedTensor."""
    key: tuple[int, int] | None = None
    """A key's position in a KeyedJaggedTensor, and the number of keys."""

    def read(self, results: Sequence[Array], rows: int) -> Column:
        values = results[self.values]
        if self.columns:
            values = values[:, slice(*self.columns)]
        if self.lengths is not None:
            lengths = results[self.lengths].astype(np.int64).ravel()
        elif self.offsets is not None:
            lengths = np.diff(results[self.offsets]).astype(np.int64)
        else:
            if rows == 1 and not values.ndim:
                values = values.reshape(1)
            if values.shape[:1] != (rows,):
                raise NotByRow(f"output {self.name!r} has shape {values.shape} for {rows} rows")
            return Column(values)
        position, keys = self.key or (0, 1)
        if len(lengths) != rows * keys or lengths.sum() > len(values):
            raise NotByRow(f"output {self.name!r} has {len(lengths)} lists in {len(values)} values for {rows} rows")
        start, lengths = lengths[: position * rows].sum(), lengths[position * rows : (position + 1) * rows]
        return Column(values[start : start + lengths.sum()], lengths)
