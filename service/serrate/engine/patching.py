"""Moves a model's tables from one revision's overlays to another's: on the host, and in a device's copy."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from serrate.core.rows import Ints
from serrate.engine.device import upload
from serrate.graph.tables.matrices import Matrix
from serrate.graph.tables.overlay import ChangedRows, Overlay, TablePlace


class Patch(NamedTuple):
    """Rows for a matrix on a device, which are there already."""

    matrix: Tensor
    places: Tensor  # (rows,)
    rows: Tensor  # (rows, held columns)

    def write(self) -> None:
        """Only while no batch runs."""
        api, device = torch.get_device_module(self.matrix.device), self.matrix.device
        with api.device(device), api.stream(stream := api.default_stream(device)):
            self.matrix.index_copy_(0, self.places, self.rows)
            stream.synchronize()


def changes_to(matrix: int, overlays: Sequence[Overlay]) -> list[ChangedRows]:
    return [overlay[matrix] for overlay in overlays if matrix in overlay]


def differing_places(before: Sequence[Overlay], after: Sequence[Overlay]) -> dict[int, Ints]:
    """By matrix, all the places whose rows may differ. Overlays that both start with count for nothing."""
    pairs = zip(before, after, strict=False)
    common = next((at for at, (old, new) in enumerate(pairs) if old is not new), min(len(before), len(after)))
    others = [*before[common:], *after[common:]]
    matrices = {matrix for overlay in others for matrix in overlay}
    return {at: _united([changed.places for changed in changes_to(at, others)]) for at in matrices}


def _united(places: Sequence[Ints]) -> Ints:
    """`np.unique` hashes them, which holds up the event loop for a tenth of a second where this takes milliseconds."""
    ordered = np.sort(np.concatenate(places))
    return ordered[np.diff(ordered, prepend=-1) > 0]


def rows_by_table(places: Mapping[int, Ints], tables: Sequence[TablePlace]) -> dict[str, Ints]:
    found = {}
    for table in (table for table in tables if table.matrix in places):
        start, end = places[table.matrix].searchsorted([table.first_row, table.first_row + table.rows])
        if start < end:
            found[table.name] = places[table.matrix][start:end] - table.first_row
    return found


def patch_for(copy: Tensor, host: Matrix, places: Ints) -> Patch:
    """Gives those places of a device's `copy` the rows that the host's matrix has."""
    index = torch.from_numpy(places)
    return Patch(copy, upload(index, copy.device), upload(host.held_rows(index), copy.device))
