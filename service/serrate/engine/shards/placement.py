"""Which rows of which table go to which shard. Pure logic."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from serrate.core.host import size
from serrate.errors import ConfigError

MOST_SHARDS = 1024
SLACK = 1.1
"""A shard may hold this much more than an even share, where that keeps a table whole."""
NODE_SHARE = 0.6
"""Of a node's memory, what tables may take. Ray keeps 30% for its object store, and processes need the rest."""


class Sized(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def rows(self) -> int: ...
    @property
    def bytes(self) -> int: ...


class Part(NamedTuple):
    table: str
    first_row: int
    rows: int
    bytes: int


def place(tables: Sequence[Sized], shards: int) -> list[list[Part]]:
    """Each shard's parts, with the largest table placed first. A shard that would be empty is left out."""
    share = -(-sum(table.bytes for table in tables) // shards)
    placed: list[list[Part]] = [[] for _ in range(shards)]
    held = [0] * shards
    for table in sorted(tables, key=lambda table: (-table.bytes, table.name)):
        row_bytes, first_row = table.bytes // table.rows, 0
        while rows := table.rows - first_row:
            emptiest = held.index(min(held))
            if held[emptiest] + rows * row_bytes > share * SLACK:
                rows = -(-(share - held[emptiest]) // row_bytes)
            placed[emptiest].append(Part(table.name, first_row, rows, rows * row_bytes))
            held[emptiest] += rows * row_bytes
            first_row += rows
    return [parts for parts in placed if parts]


def place_on_nodes(tables: Sequence[Sized], node_memory: int) -> list[list[Part]]:
    """The placement with the fewest shards at which each fits a node of that many bytes."""
    room = max(1, int(node_memory * NODE_SHARE))
    for shards in range(max(1, -(-sum(table.bytes for table in tables) // room)), MOST_SHARDS + 1):
        placed = place(tables, shards)
        if all(bytes_of(parts) <= room for parts in placed):
            return placed
    raise ConfigError(f"not even {MOST_SHARDS} nodes of {size(node_memory)} would hold the tables: use larger ones")


def bytes_of(parts: Sequence[Part]) -> int:
    return sum(part.bytes for part in parts)
