"""Operators on quantised rows. torch's own can't take a mean, or give a vector for each id."""

from typing import Literal

from torch import Tensor

from serrate.graph.tables.formats import FORMATS, Format
from serrate.graph.tables.matrices import Matrix
from serrate.graph.tables.table import POOLINGS, TableKind


def dequantise(rows: Tensor, format: Format) -> Tensor:
    """(rows, width) as float32."""
    return FORMATS[format].decode(rows)


def quantised_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    mode: int,
    per_sample_weights: Tensor | None,
    format: Format,
    include_last_offset: Literal[True] = True,
) -> Tensor:
    """As `embedding_bag`, whose parameters it has so that the passes can treat both alike."""
    kind = TableKind(dequantise(weight[:1], format).shape[1], "float32", format)
    return Matrix(weight, kind).pool(indices, offsets, per_sample_weights, POOLINGS[mode])
