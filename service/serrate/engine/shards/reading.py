"""One shard: the bytes of the archive that are its own, and reading them."""

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from serrate.errors import LoadError
from serrate.graph.pt2.archive import open_archive
from serrate.graph.tables.matrices import Matrix
from serrate.graph.tables.table import TableKind


class Extent(NamedTuple):
    """Rows that lie together in the file, and in one of the shard's matrices."""

    matrix: int
    first_row: int  # in the shard's matrix
    start: int  # in the file
    bytes: int


@dataclass(frozen=True)
class ShardPlan:
    """All that a process on another host needs to become the shard. Equal plans give equal shards."""

    archive: Path
    fingerprint: str
    matrices: dict[int, tuple[int, TableKind]]  # each one's rows and kind
    extents: tuple[Extent, ...]

    @property
    def bytes(self) -> int:
        return sum(extent.bytes for extent in self.extents)


class Shard(NamedTuple):
    matrices: dict[int, Matrix]
    checksums: tuple[int, ...]  # each extent's CRC-32


def read_shard(plan: ShardPlan) -> Shard:
    """Copies the rows into memory, so that no later change to the file reaches them. Raises `LoadError`."""
    with open_archive(plan.archive) as archive:
        if archive.fingerprint != plan.fingerprint:
            raise LoadError("it is not the file that was planned: every node needs the same archive at that path")
        matrices = {
            at: Matrix(torch.empty(rows, kind.held_columns, dtype=kind.held_dtype), kind)
            for at, (rows, kind) in plan.matrices.items()
        }
        checksums = []
        for extent in plan.extents:
            rows = matrices[extent.matrix].data[extent.first_row :]
            memory = rows.view(torch.uint8).view(-1)[: extent.bytes].numpy().data
            archive.read_into(memory, extent.start)
            checksums.append(zlib.crc32(memory))
    return Shard(matrices, tuple(checksums))
