"""Large files as the cache needs them: written in huge pages, mapped copy-on-write, checksummed and locked."""

import ctypes
import fcntl
import mmap
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from xxhash import xxh3_64

Chunks = Iterable[bytes | memoryview]

_HUGE_PAGE_BYTES = 2 << 20
_READ_BYTES = 4 * _HUGE_PAGE_BYTES
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13
_MADV_POPULATE_READ = 22


def write_file(path: Path, chunks: Chunks) -> tuple[int, int]:
    """Stream a file to the disk, and return its size and checksum. An empty one gets a zero, so that it maps."""
    digest = xxh3_64()
    with path.open("wb") as file:
        for piece in _in_huge_pages(chunks):
            file.write(piece)
            digest.update(piece)
        if not file.tell():
            file.write(b"\0")
            digest.update(b"\0")
        return file.tell(), digest.intdigest()


def _in_huge_pages(chunks: Chunks) -> Iterator[bytearray]:
    """Regroup the chunks, because Linux holds a file in huge pages only where each was written whole."""
    page = bytearray()
    for chunk in chunks:
        view = memoryview(chunk)
        rest = view.cast("B") if view.nbytes else b""
        while rest:
            room = _HUGE_PAGE_BYTES - len(page)
            page += rest[:room]
            rest = rest[room:]
            if len(page) == _HUGE_PAGE_BYTES:
                yield page
                page = bytearray()
    yield page


def map_file(descriptor: int) -> mmap.mmap:
    """Map a whole file copy-on-write, even one larger than memory. The map keeps the descriptor's lock."""
    return mmap.mmap(descriptor, 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)


def checksum(descriptor: int) -> int:
    """A file's XXH3 hash, computed with only a few megabytes resident.

    A plain read would leave a cold file cached in small pages, so each part is first faulted in through a map. The
    bytes still come from a read, where a bad disk gives an error and not SIGBUS.
    """
    digest, madvise = xxh3_64(), ctypes.CDLL(None).madvise  # mmap's own holds the GIL
    with map_file(descriptor) as memory:
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        for start in range(0, len(memory), _READ_BYTES):
            count = min(_READ_BYTES, len(memory) - start)
            for advice in (_MADV_POPULATE_READ, mmap.MADV_DONTNEED):
                madvise(ctypes.c_void_p(address + start), ctypes.c_size_t(count), advice)
            digest.update(os.pread(descriptor, count, start))
    return digest.intdigest()


@contextmanager
def opened(path: Path, flags: int = os.O_RDONLY) -> Iterator[int]:
    """A descriptor of a file or a folder."""
    descriptor = os.open(path, flags, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def is_at(descriptor: int, path: Path) -> bool:
    """Whether the path still names what was opened."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


@contextmanager
def locked(path: Path, operation: int, flags: int = os.O_RDONLY) -> Iterator[int]:
    """Open and `flock` a file or a folder. If its last holder removed or replaced it, try the path again."""
    while True:
        with opened(path, flags) as descriptor:
            fcntl.flock(descriptor, operation)
            if is_at(descriptor, path):
                yield descriptor
                return
