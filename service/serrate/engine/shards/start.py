"""Plans which bytes of an archive each shard holds, starts the shards, and checks what they have read."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from serrate.engine.shards.backend import Directory, ShardedBackend, Shards
from serrate.engine.shards.checksums import ByteRange, is_damaged
from serrate.engine.shards.placement import Part, place
from serrate.engine.shards.reading import Extent, ShardPlan
from serrate.errors import LoadError
from serrate.graph.pt2.archive import Archive
from serrate.graph.tables.table import Table, TableKind, first_rows


class Started(Shards, Protocol):
    checksums: list[tuple[int, ...]]
    """Each shard's, as it read its extents."""

    def discard(self) -> None:
        """End the shards, so that nobody else finds and uses them."""


StartShards: TypeAlias = Callable[[Sequence[ShardPlan]], Started]
"""Blocks until each has read its part. Raises `LoadError`."""


class Remote(NamedTuple):
    """Where a model's tables lie in its archive."""

    fingerprint: str
    spans: dict[str, tuple[int, ByteRange | None]]
    """Each one's first byte, and the zip entry that it is in, if that has a checksum."""


def locate(archive: Archive, tables: Sequence[Table], is_unchanged: Callable[[str], bool]) -> Remote:
    spans = {}
    for table in tables:
        stored = archive.stored(table.name) if table.name in archive else None
        start = archive.start_of(stored) if stored else 0
        if not stored or not is_unchanged(table.name):
            raise LoadError(
                f"the table {table.name!r} is computed at load, so shards can't read it: leave --shards out"
            )
        entry, first = stored.entry, start - stored.offset * stored.dtype.itemsize
        spans[table.name] = start, ByteRange(first, entry.file_size, entry.CRC) if hasattr(entry, "CRC") else None
    return Remote(archive.fingerprint, spans)


def start_shards(
    path: Path, remote: Remote, tables: Sequence[Table], count: int, start: StartShards
) -> tuple[ShardedBackend, int]:
    """The back end, and the number of shards that hold something."""
    placed, by_name = place(tables, count), {table.name: table for table in tables}
    kinds, firsts = list(dict.fromkeys(table.kind for table in tables)), first_rows(tables)
    plans = [_plan(path.resolve(), remote, parts, by_name, kinds) for parts in placed]
    shards = start(plans)
    read = [
        ByteRange(extent.start, extent.bytes, checksum)
        for plan, checksums in zip(plans, shards.checksums, strict=True)
        for extent, checksum in zip(plan.extents, checksums, strict=True)
    ]
    for entry, name in {entry: name for name, (_, entry) in remote.spans.items() if entry}.items():
        if is_damaged(path, entry, read):
            shards.discard()
            raise LoadError(f"it is damaged ({name!r} fails its checksum): copy it again")
    directories = {kind: _directory(at, placed, plans, firsts) for at, kind in enumerate(kinds)}
    return ShardedBackend(directories, firsts, shards, len(plans)), len(plans)


def _plan(
    path: Path, remote: Remote, parts: Sequence[Part], tables: Mapping[str, Table], kinds: list[TableKind]
) -> ShardPlan:
    matrices: dict[int, tuple[int, TableKind]] = {}
    extents = []
    for part in parts:
        number = kinds.index(kind := tables[part.table].kind)
        first_row = matrices[number][0] if number in matrices else 0
        matrices[number] = first_row + part.rows, kind
        start = remote.spans[part.table][0] + part.first_row * kind.row_bytes
        extents.append(Extent(number, first_row, start, part.bytes))
    return ShardPlan(path, remote.fingerprint, matrices, tuple(extents))


def _directory(
    matrix: int, placed: Sequence[Sequence[Part]], plans: Sequence[ShardPlan], firsts: Mapping[str, int]
) -> Directory:
    entries = sorted(
        (firsts[part.table] + part.first_row, shard, extent.first_row)
        for shard, (parts, plan) in enumerate(zip(placed, plans, strict=True))
        for part, extent in zip(parts, plan.extents, strict=True)
        if extent.matrix == matrix
    )
    starts, shards, own_starts = np.array(entries).T.copy()
    return Directory(matrix, starts, shards, own_starts - starts)
