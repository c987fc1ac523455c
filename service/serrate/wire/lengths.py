"""Features with a `length_of` rule: each is filled from a padded feature's lists, whether or not it is sent too."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from serrate.core.rows import Array
from serrate.core.signature import DenseFeature
from serrate.errors import InvalidRequest
from serrate.wire.convert import Converter
from serrate.wire.dense import Tensor, read_dense_cells, read_dense_column
from serrate.wire.numbers import Admit
from serrate.wire.padded import PaddedLists

AS_SENT = Converter({}, lambda _: None)  # with no rules it counts nothing, so threads may share it


@dataclass(slots=True)
class Claims:
    """The lengths that a caller sent."""

    tensor: Tensor  # of int64
    absent: Array  # (rows,) where it sent none


def read_claim_cells(cells: Sequence[Any], feature: DenseFeature, cell_path: Callable[[int], str]) -> Claims:
    numbers = [0 if cell is None else cell for cell in cells]
    tensor = read_dense_cells(numbers, DenseFeature(feature.name, feature.shape, "int64"), cell_path, AS_SENT)
    return Claims(tensor, np.array([cell is None for cell in cells], np.bool_))


def read_claim_column(column: object, feature: DenseFeature, path: str, admit_rows: Admit) -> Claims:
    if isinstance(column, list | tuple):
        admit_rows(len(column))
        return read_claim_cells(column, feature, lambda row: f"{path}[{row}]")
    tensor = read_dense_column(column, DenseFeature(feature.name, feature.shape, "int64"), path, AS_SENT, admit_rows)
    return Claims(tensor, np.zeros(tensor.rows, np.bool_))


def lengths_of(
    lists: PaddedLists, width: int, feature: DenseFeature, claims: Claims | None, convert: Converter
) -> Tensor:
    """The length after cutting. But a caller that fills the whole width may have padded, so its own length stands."""
    lengths = lists.lengths
    if claims:
        lengths, sent, claimed, absent = np.broadcast_arrays(lengths, lists.sent, claims.tensor.values, claims.absent)
        padded = ~absent & (sent == width) & (lengths == width) & (claimed >= 0) & (claimed <= width)
        if (wrong := ~(absent | padded | (claimed == sent) | (claimed == lengths))).any():
            row = int(wrong.argmax())
            raise InvalidRequest(
                f"feature {feature.name!r} is the length of {lists.feature.name!r}, which has {sent[row]} items here, "
                f"not {claimed[row]}; leave it out, and it is filled in",
                claims.tensor.locate(row % claims.tensor.rows),
            )
        lengths = np.where(padded, claimed, lengths)

    def locate(row: int) -> str | None:
        if claims and not claims.absent[row % claims.tensor.rows]:
            return claims.tensor.locate(row % claims.tensor.rows)
        return lists.path(row % len(lists.sent), None)

    return Tensor(convert.dense(lengths, feature, locate), len(lengths), locate)
