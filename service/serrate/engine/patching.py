"""Writes a delta's rows into the tables, where every route reads them: the host's private map, or the device's copy."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from serrate.core.rows import Array
from serrate.engine.device import CPU, upload
from serrate.errors import LoadError
from serrate.graph.tables.deltas import TableRows
from serrate.graph.tables.formats import FORMATS
from serrate.graph.tables.table import Table, TableKind, first_rows

_TOUCHED_AT_ONCE = 4096


class Patch(NamedTuple):
    matrix: Tensor
    places: Tensor  # (rows,)
    rows: Tensor  # (rows, held columns)


def patches_for(
    delta: Mapping[str, TableRows], tables: Sequence[Table], matrix_of: Callable[[TableKind], Tensor]
) -> list[Patch]:
    """All that can fail or take long, and no change. Raises `LoadError`."""
    by_name, firsts, patches = {table.name: table for table in tables}, first_rows(tables), []
    for name, (ids, given) in delta.items():
        table = by_name[name]
        if given.shape[1] != table.width:
            raise LoadError(f"table {name!r} has width {table.width}, and these rows have {given.shape[1]}")
        if not len(ids):
            continue
        if ids.max() >= table.rows:
            raise LoadError(f"table {name!r} has rows 0 to {table.rows - 1}, and no row {ids.max()}")
        order = ids.argsort()  # memory is written fastest in order
        if not (rows := torch.from_numpy(given[order]).to(getattr(torch, table.dtype))).isfinite().all():
            raise LoadError(f"table {name!r} holds {table.dtype}, and a value is beyond its range")
        matrix, places = matrix_of(table.kind), torch.from_numpy(ids[order] + firsts[name])
        patches.append(
            Patch(matrix, *(upload(each, matrix.device) for each in (places, FORMATS[table.format].pack(rows))))
        )
    for matrix, places, _ in patches:
        # The first write to a mapped page copies it. Done here, with the same bytes, that holds up no batch.
        for some in places.split(_TOUCHED_AT_ONCE) if matrix.device == CPU else ():
            matrix.index_copy_(0, some, matrix.index_select(0, some))
    return patches


def write(patches: Sequence[Patch]) -> None:
    """Only while no batch runs."""
    for matrix, places, rows in patches:
        if matrix.device == CPU:
            _whole_rows(matrix)[places.numpy()] = _whole_rows(rows)
            continue
        api = torch.get_device_module(matrix.device)
        with api.device(matrix.device), api.stream(stream := api.default_stream(matrix.device)):
            matrix.index_copy_(0, places, rows)
            stream.synchronize()


def _whole_rows(matrix: Tensor) -> Array:
    """With each row as one element, which NumPy copies in one move."""
    data = matrix.view(torch.uint8).numpy()
    return data.view(f"V{data.shape[1]}")[:, 0]
