"""The table store: tables of one kind in one matrix, in a cache file that every process maps."""

import fcntl
import hashlib
import logging
import mmap
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from serrate.engine.matrices import Matrix

log = logging.getLogger(__name__)

_LAYOUT_VERSION = 1
_HUGE_PAGE_BYTES = 2 << 20
MAP_FROM_BYTES = 16 << 20
"""Smaller stores are not worth a file."""


@dataclass(frozen=True)
class Table:
    name: str
    rows: int
    width: int
    dtype: torch.dtype
    kind: Hashable
    """Only tables of the same kind, width and dtype share a matrix."""
    chunks: Callable[[], Iterator[bytes]]
    """Streams its bytes, row after row."""

    @property
    def bytes(self) -> int:
        return self.rows * self.width * self.dtype.itemsize


@dataclass(frozen=True)
class Place:
    matrix: Matrix
    first_row: int
    table: Tensor

    @property
    def rows(self) -> int:
        return len(self.table)


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()) / "serrate"


def by_matrix(tables: Sequence[Table]) -> list[list[Table]]:
    matrices: dict[Hashable, list[Table]] = {}
    for table in tables:
        matrices.setdefault((table.kind, table.width, table.dtype), []).append(table)
    return list(matrices.values())


def store(tables: Sequence[Table], identity: str, cache_dir: Path) -> dict[str, Place]:
    """Each table's place, by name. `identity` must differ wherever the tables' contents do."""
    matrices, starts, size = by_matrix(tables), [], 0
    for members in matrices:
        starts.append(size)
        size += -(-sum(table.bytes for table in members) // mmap.PAGESIZE) * mmap.PAGESIZE
    if not size:
        return {}

    def contents() -> Iterator[bytes]:
        for members in matrices:
            for table in members:
                yield from table.chunks()
            yield bytes(-sum(table.bytes for table in members) % mmap.PAGESIZE)

    def write(target: BinaryIO | mmap.mmap) -> None:
        for piece in _in_huge_pages(contents()):
            target.write(piece)

    memory = None
    if size >= MAP_FROM_BYTES:
        layout = [[(t.name, t.rows, t.width, str(t.dtype)) for t in members] for members in matrices]
        key = hashlib.sha256(repr((_LAYOUT_VERSION, identity, layout)).encode()).hexdigest()[:32]
        try:
            memory = _mapped(cache_dir / "tables" / f"{key}.bin", size, write)
        except OSError as error:
            log.warning("can't cache the tables in %s (%s), so this process keeps its own copy", cache_dir, error)
    if memory is None:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        write(memory)

    places = {}
    for members, start in zip(matrices, starts, strict=True):
        width, first_row = members[0].width, 0
        count = width * sum(table.rows for table in members)
        data = torch.frombuffer(memory, dtype=members[0].dtype, count=count, offset=start).view(-1, width)
        matrix = Matrix(data, width, data.dtype)
        for table in members:
            places[table.name] = Place(matrix, first_row, data[first_row : first_row + table.rows])
            first_row += table.rows
    return places


def _in_huge_pages(chunks: Iterator[bytes]) -> Iterator[bytearray]:
    """Linux holds a file in huge pages only where each was written whole."""
    pending = bytearray()
    for chunk in chunks:
        pending += chunk
        if whole := len(pending) // _HUGE_PAGE_BYTES * _HUGE_PAGE_BYTES:
            rest = pending[whole:]
            del pending[whole:]
            yield pending
            pending = rest
    yield pending


def _mapped(path: Path, size: int, write: Callable[[BinaryIO], None]) -> mmap.mmap:
    """Map the file, after writing it if no process has. The map holds a shared lock on it for as long as it lives."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with (path.parent / "lock").open("w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        if not path.exists() or path.stat().st_size != size:
            _remove_unused(path.parent)
            partial = path.with_suffix(".partial")
            try:
                with partial.open("wb") as file:
                    write(file)
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY)


def _remove_unused(folder: Path) -> None:
    """Without this, a model retrained every hour would fill the disk."""
    for path in (*folder.glob("*.bin"), *folder.glob("*.partial")):
        with suppress(BlockingIOError), path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()
