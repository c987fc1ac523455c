"""A checked cache of prepared models. Each key has a folder that holds a document, a data file, and notes."""

import errno
import fcntl
import logging
import mmap
import os
import re
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from serrate.core.cache import files, folders
from serrate.core.cache.folders import DATA

log = logging.getLogger(__name__)

DOCUMENT, CHECKSUMS, STAMP = "document.json", "checksums", "stamp"
ALWAYS_CHECK_BYTES = 256 << 20
"""Larger data is read in full only when its stamp has changed."""


class Entry:
    """A prepared model. Its folder is not evicted while `memory`, or any view of it, lives."""

    def __init__(self, document: bytes, memory: mmap.mmap, folder: Path | None = None, checksums: bytes = b"") -> None:
        self.document = document
        self.memory = memory
        """The whole data file. Writes to it stay in this process."""
        self.folder = folder
        self._checksums = checksums
        self._notes: dict[str, bytes] = {}

    def read_note(self, name: str) -> bytes | None:
        """A small side file, or None if it is missing or damaged."""
        if self.folder is None:
            return self._notes.get(name)
        try:
            stored = (self.folder / f"{_plain(name)}.note").read_bytes()
        except OSError:
            return None
        return stored[4:] if stored[:4] == self._seal(stored[4:]) else None

    def write_note(self, name: str, data: bytes) -> None:
        """Add or replace a side file, if the cache can be written."""
        if self.folder is None:
            self._notes[name] = data
        else:
            _try_to_write(self.folder / f"{_plain(name)}.note", self._seal(data) + data)

    def note(self, name: str, make: Callable[[], bytes]) -> bytes:
        """The side file, which is made first if need be."""
        if (data := self.read_note(name)) is None:
            self.write_note(name, data := make())
        return data

    def _seal(self, data: bytes) -> bytes:
        """A note's checksum. It covers the entry's own, so a note on a replaced entry is not read for the new one."""
        return zlib.crc32(data, zlib.crc32(self._checksums)).to_bytes(4)


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()) / "serrate"


def open_entry(cache_dir: Path, key: str, just_checked: bool = False) -> Entry | None:
    """Check and map an entry. None if it is missing, unreadable, or damaged, in which case it is removed.

    Data that was `just_checked`, or just written, is read again only if its stamp has changed since.
    """
    folder = _folder(cache_dir, key)
    while True:
        try:
            with files.opened(folder) as descriptor:
                entry = _checked(folder, 0 if just_checked else ALWAYS_CHECK_BYTES)
                if not files.is_at(descriptor, folder):
                    continue  # it was replaced or evicted meanwhile, so what was read says nothing
                if entry is None:
                    log.warning("the cache entry %s is damaged, so the model will be prepared again", folder)
                with suppress(OSError):  # the cache may be read-only
                    if entry is None:
                        folders.remove(folder, descriptor)
                    else:
                        os.utime(descriptor)  # eviction goes by this
                return entry
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            log.warning("can't read the cache entry %s: %s", folder, error)
            return None


def write_entry(cache_dir: Path, key: str, document: bytes, chunks: files.Chunks, size: int = 0) -> None:
    """Make room for `size` bytes, and publish an entry whole or not at all. Raises `OSError`."""
    folder = _folder(cache_dir, key)
    folder.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    folders.remove_leftovers(cache_dir)
    folders.evict(folder.parent, size + len(document))
    with folders.publishing(folder) as scratch:
        written, crc = files.write_file(scratch / DATA, chunks)
        with files.opened(scratch / DATA) as data:
            (scratch / STAMP).write_bytes(files.stamp(data))
        # These need no fsync: they are checked at every start, so a power cut costs only a rebuild.
        (scratch / DOCUMENT).write_bytes(document)
        (scratch / CHECKSUMS).write_bytes(_checksums(document, written, crc))


def in_memory(document: bytes, size: int, chunks: files.Chunks) -> Entry:
    """An entry with no folder, for when the cache can't be written."""
    memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    for chunk in chunks:
        memory.write(chunk)
    memory.seek(0)
    return Entry(document, memory)


@contextmanager
def building(cache_dir: Path, key: str) -> Iterator[None]:
    """Wait to be the only one who prepares this key, and keep its folder from eviction. Raises `OSError`."""
    folder = _folder(cache_dir, key)
    folder.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with folders.key_lock(folder):
        yield


def _checked(folder: Path, always_check_bytes: int) -> Entry | None:
    """The folder's entry, or None if it is damaged. An error that is not the folder's fault is raised."""
    try:
        with files.locked(folder / DATA, fcntl.LOCK_SH) as data:
            document, checksums = (folder / DOCUMENT).read_bytes(), (folder / CHECKSUMS).read_bytes()
            stamp, size, crc = files.stamp(data), os.fstat(data).st_size, int(checksums[:8], 16)
            if checksums != _checksums(document, size, crc):
                return None
            changed = stamp != (folder / STAMP).read_bytes()
            if (changed or size <= always_check_bytes) and files.checksum(data) != crc:
                return None
            if changed:
                _try_to_write(folder / STAMP, stamp)
            return Entry(document, files.map_file(data), folder, checksums)
    except ValueError:
        return None
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EIO, errno.EBADMSG):
            return None
        raise


def _checksums(document: bytes, size: int, crc: int) -> bytes:
    """The data's checksum, then one of the document and of the data's size and checksum."""
    return b"%08x %08x\n" % (crc, zlib.crc32(b"%d %d %s" % (crc, size, document)))


def _try_to_write(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex}")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    except OSError:
        with suppress(OSError):
            partial.unlink()


def _folder(cache_dir: Path, key: str) -> Path:
    return cache_dir.absolute() / "models" / _plain(key)


def _plain(name: str) -> str:
    if not re.fullmatch(r"[^./][^/]*", name):
        raise ValueError(f"{name!r} can't name a file in the cache: it is empty, starts with a dot, or has a slash")
    return name
