"""The cache's entries. Each key has a folder that holds a document, a data file, their checksums, and notes."""

import errno
import fcntl
import logging
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from serrate.core.cache import files, folders
from serrate.core.cache.folders import DATA
from serrate.core.writing import replacing
from serrate.errors import LoadError

log = logging.getLogger(__name__)

DOCUMENT, CHECKSUMS = "document.json", "checksums"
_DAMAGE = errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EIO, errno.EBADMSG


class EntryMissing(LoadError):
    """An entry that a revision is made of has been removed or damaged."""


class EntryRef(NamedTuple):
    """What another process of this host needs to open an entry."""

    cache_dir: str
    key: str
    serial: str
    """Differs once the entry has been built again."""

    def open(self, check: bool = False) -> "Entry":
        if entry := open_entry(Path(self.cache_dir), self.key, check):
            return entry
        raise EntryMissing(f"its files in the cache {self.cache_dir} have been removed or damaged")


class Entry:
    """An open entry. Its folder is not evicted while `memory`, or any view of it, lives."""

    def __init__(self, folder: Path, document: bytes, checksums: bytes, data: int) -> None:
        self.folder, self.document, self._checksums = folder, document, checksums
        self.memory = files.map_file(data)
        """The whole data file. Writes to it stay in this process."""
        self.ref = EntryRef(str(folder.parents[1]), folder.name, _serial(os.fstat(data)))

    @property
    def is_in_cache(self) -> bool:
        with suppress(OSError):
            return _serial((self.folder / DATA).stat()) == self.ref.serial
        return False

    def read_note(self, name: str) -> bytes | None:
        """A small side file, or None if it is missing or damaged."""
        try:
            stored = (self.folder / f"{_plain(name)}.note").read_bytes()
        except OSError:
            return None
        return stored[4:] if stored[:4] == self._seal(stored[4:]) else None

    def write_note(self, name: str, data: bytes) -> None:
        """Add or replace a side file, if the cache can be written."""
        if self.is_in_cache:
            with suppress(OSError), replacing(self.folder / f"{_plain(name)}.note") as draft:
                draft.write_bytes(self._seal(data) + data)

    def note(self, name: str, make: Callable[[], bytes]) -> bytes:
        """The side file, which is made first if need be."""
        if (data := self.read_note(name)) is None:
            self.write_note(name, data := make())
        return data

    def _seal(self, data: bytes) -> bytes:
        """A note's checksum. It covers the entry's own, so a note on a replaced entry is not read for the new one."""
        return zlib.crc32(data, zlib.crc32(self._checksums)).to_bytes(4)


def open_entry(cache_dir: Path, key: str, check: bool = True) -> Entry | None:
    """Map an entry. None if it is missing, unreadable, or damaged, in which case it is removed.

    Without `check`, only the document and the data's size are held to their checksums.
    """
    folder = _folder(cache_dir, key)
    while True:
        try:
            with files.opened(folder) as descriptor:
                entry = _opened(folder, check)
                if not files.is_at(descriptor, folder):
                    continue  # it was replaced or evicted meanwhile, so what was read says nothing
                if entry is None:
                    _discard(folder, descriptor)
                else:
                    with suppress(OSError):  # the cache may be read-only
                        os.utime(descriptor)  # eviction goes by this
                return entry
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            log.warning("can't read the cache entry %s: %s", folder, error)
            return None


def write_entry(cache_dir: Path, key: str, document: bytes, chunks: files.Chunks, size: int = 0) -> None:
    """Make room for `size` bytes, and publish an entry whole or not at all. Raises `OSError`.

    Nothing is synced to the disk: all is checked at every start, so a power cut costs only a rebuild.
    """
    folder = _folder(cache_dir, key)
    folder.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    folders.remove_leftovers(cache_dir)
    folders.evict(folder.parent, size + len(document))
    with folders.publishing(folder) as scratch:
        written, checksum = files.write_file(scratch / DATA, chunks)
        (scratch / DOCUMENT).write_bytes(document)
        (scratch / CHECKSUMS).write_bytes(_checksums(document, written, checksum))


@contextmanager
def building(cache_dir: Path, key: str) -> Iterator[None]:
    """Wait to be the only one who prepares this key, and keep its folder from eviction. Raises `OSError`."""
    folder = _folder(cache_dir, key)
    folder.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with folders.key_lock(folder):
        yield


def _opened(folder: Path, check: bool) -> Entry | None:
    """The folder's entry, or None if it is damaged. An error that is not the folder's fault is raised."""
    try:
        with files.locked(folder / DATA, fcntl.LOCK_SH) as data:
            document, checksums = (folder / DOCUMENT).read_bytes(), (folder / CHECKSUMS).read_bytes()
            if checksums != _checksums(document, os.fstat(data).st_size, checksum := int(checksums[:16], 16)):
                return None
            return Entry(folder, document, checksums, data) if not check or files.checksum(data) == checksum else None
    except ValueError:
        return None
    except OSError as error:
        if error.errno in _DAMAGE:
            return None
        raise


def _discard(folder: Path, descriptor: int) -> None:
    log.warning("the cache entry %s is damaged, so it will be built again", folder)
    with suppress(OSError):  # the cache may be read-only
        folders.remove(folder, descriptor)


def _checksums(document: bytes, size: int, checksum: int) -> bytes:
    """The data's checksum, then one of the document and of the data's size and checksum."""
    return b"%016x %08x\n" % (checksum, zlib.crc32(b"%d %d %s" % (checksum, size, document)))


def _serial(data: os.stat_result) -> str:
    return f"{data.st_ino}-{data.st_mtime_ns}"


def _folder(cache_dir: Path, key: str) -> Path:
    return cache_dir.absolute() / "models" / _plain(key)


def _plain(name: str) -> str:
    if not re.fullmatch(r"[^./][^/]*", name):
        raise ValueError(f"{name!r} can't name a file in the cache: it is empty, starts with a dot, or has a slash")
    return name
