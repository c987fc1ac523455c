"""Moves a probed model's fused tables from the mapped archive to shards, for `--shards`."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, fx

from serrate.engine.matrices import Matrix
from serrate.engine.program import Program
from serrate.engine.sharded import Directory, ShardedLookups, Shards
from serrate.engine.tables import Place
from serrate.errors import LoadError
from serrate.host import size
from serrate.loading.archive import Archive, open_archive
from serrate.loading.checksums import Span, is_damaged
from serrate.loading.reading import Draft
from serrate.loading.shard import Extent, ShardPlan
from serrate.report import Report
from serrate.tables.shards.placement import Part, place


class Started(Shards, Protocol):
    checksums: list[tuple[int, ...]]
    """Each shard's, as it read its extents."""

    def discard(self) -> None:
        """End the shards, so that nobody else finds and uses them."""


class Sharding(NamedTuple):
    shards: int
    start: Callable[[Sequence[ShardPlan]], Started]
    """Blocks until each has read its part. Raises `LoadError`."""


def shard(
    path: Path, draft: Draft, program: Program, report: Report, sharding: Sharding
) -> tuple[Program, ShardedLookups, Report]:
    """What it returns no longer refers to the archive."""
    placed = place([table for table in report.tables if table.fused], sharding.shards)
    matrices = list(dict.fromkeys(pool.matrix for pool in program.pools))
    in_graph = {_storage(constant) for constant in program.constants if isinstance(constant, Tensor)}
    kept = [table for table in report.tables if _storage(draft.tables[table.name].table) in in_graph]
    with open_archive(path) as archive:
        if archive.identity != draft.identity:
            raise LoadError("it changed while it was being loaded: try again")
        plans = [_plan(path.resolve(), archive, parts, draft.tables, matrices) for parts in placed]
        shards = sharding.start(plans)
        if damaged := _damaged_table(archive, draft.tables, [table.name for table in kept], plans, shards):
            shards.discard()
            raise LoadError(f"it is damaged ({damaged!r} fails its checksum): copy it again")

    hollow = {matrix: Matrix(matrix.data, matrix.width, matrix.dtype) for matrix in matrices}
    directories = {hollow[matrix]: _directory(at, placed, plans, draft.tables) for at, matrix in enumerate(matrices)}
    mapped = {_storage(each.table) for each in draft.tables.values()}
    constants: list[Tensor | fx.Graph] = [
        each.clone() if isinstance(each, Tensor) and _storage(each) in mapped else each for each in program.constants
    ]
    pools = tuple(replace(pool, matrix=hollow[pool.matrix]) for pool in program.pools)

    moved, stayed = sum(plan.bytes for plan in plans), sum(table.bytes for table in kept)
    warnings = [] if plans else ["--shards changes nothing: it has no fused table"]
    if plans and kept:
        names = ", ".join(table.name for table in kept)
        warnings.append(f"only fused lookups are sharded, so each replica holds {size(stayed)} of tables: {names}")
    report = replace(
        report,
        reason=report.reason + (f"; {size(moved)} of tables sharded {len(plans)} ways" if plans else ""),
        weight_bytes=report.weight_bytes - sum(table.bytes for table in report.tables) + stayed,
        warnings=(*report.warnings, *warnings),
    )
    lookups = ShardedLookups(pools, program.features, directories, shards, len(plans))
    return replace(program, constants=tuple(constants), pools=pools), lookups, report


def _plan(
    path: Path, archive: Archive, parts: Sequence[Part], places: dict[str, Place], matrices: list[Matrix]
) -> ShardPlan:
    shapes: dict[int, tuple[int, int, torch.dtype]] = {}
    extents = []
    for part in parts:
        matrix = places[part.table].matrix
        number = matrices.index(matrix)
        first_row = shapes[number][0] if number in shapes else 0
        shapes[number] = (first_row + part.rows, matrix.width, matrix.dtype)
        start = archive.start_of(archive.stored(part.table)) + part.first_row * matrix.width * matrix.dtype.itemsize
        extents.append(Extent(number, first_row, start, part.bytes))
    return ShardPlan(path, archive.fingerprint, shapes, tuple(extents))


def _directory(
    matrix: int, placed: Sequence[Sequence[Part]], plans: Sequence[ShardPlan], places: dict[str, Place]
) -> Directory:
    entries = sorted(
        (places[part.table].first_row + part.first_row, shard, extent.first_row)
        for shard, (parts, plan) in enumerate(zip(placed, plans, strict=True))
        for part, extent in zip(parts, plan.extents, strict=True)
        if extent.matrix == matrix
    )
    first_rows, shards, own_first_rows = np.array(entries).T.copy()
    return Directory(matrix, first_rows, shards, own_first_rows - first_rows)


def _damaged_table(
    archive: Archive, places: dict[str, Place], kept: Sequence[str], plans: Sequence[ShardPlan], shards: Started
) -> str | None:
    read = [
        Span(extent.start, extent.bytes, checksum)
        for plan, checksums in zip(plans, shards.checksums, strict=True)
        for extent, checksum in zip(plan.extents, checksums, strict=True)
    ]
    for name in kept:
        memory = places[name].table.view(torch.uint8).numpy().data
        read.append(Span(archive.start_of(archive.stored(name)), memory.nbytes, zlib.crc32(memory)))
    for stored in map(archive.stored, places):
        start = archive.start_of(stored) - stored.offset * stored.dtype.itemsize
        if hasattr(stored.entry, "CRC") and is_damaged(Span(start, stored.entry.file_size, stored.entry.CRC), read):
            return stored.name
    return None


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
