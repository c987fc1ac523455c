"""Gets entries from the cache, and has those built that are missing or damaged."""

import logging
import os
import stat
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from serrate.core.cache.entries import Entry, EntryMissing, EntryRef, building, open_entry
from serrate.core.settings import Settings
from serrate.errors import LoadError

log = logging.getLogger(__name__)

_SHARED_MEMORY = "/dev/shm"


def cache_dir_of(settings: Settings) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()) / "serrate"
    return (settings.cache_dir or default).absolute()


def cache_dirs(preferred: Path) -> Iterator[Path]:
    """The cache, and then the temporary folders that stand in where it is read-only or full."""
    yield preferred
    for parent in (tempfile.gettempdir, lambda: _SHARED_MEMORY):
        with suppress(OSError):
            (spare := Path(parent(), f"serrate-{os.getuid()}")).mkdir(mode=0o700, exist_ok=True)
            found = spare.lstat()
            if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077:
                yield spare


class Cache:
    """Each entry that it gives has been checked in full, and is kept from eviction for as long as `entries` has it.

    Those in `checked` are not read again.
    """

    def __init__(self, folder: Path, checked: Mapping[EntryRef, Entry] | None = None) -> None:
        self._folder, self._checked = folder, dict(checked or {})
        self.entries: dict[EntryRef, Entry] = {}

    def get(self, key: str, build: Callable[[Path], object]) -> Entry:
        """`build` writes the entry to the cache that it is given, and raises `OSError` only where it can't.

        Of several processes that ask at once, one builds and the others wait. Raises `LoadError`.
        """
        for folder in cache_dirs(self._folder):
            try:
                return self._find(folder, key) or self._build(folder, key, build)
            except OSError as error:
                _warn_once(folder, cause := error.strerror or str(error))
        raise LoadError(f"can't write to the cache {self._folder} ({cause}), or to a temporary folder: set --cache-dir")

    def open(self, ref: EntryRef) -> Entry:
        """Raises `EntryMissing`."""
        if entry := self._find(Path(ref.cache_dir), ref.key):
            return entry
        raise EntryMissing(f"its files in the cache {ref.cache_dir} have been removed or damaged")

    def _build(self, folder: Path, key: str, build: Callable[[Path], object]) -> Entry:
        with building(folder, key):
            if entry := self._find(folder, key):
                return entry
            build(folder)
            if entry := open_entry(folder, key, check=False):
                return self._keep(entry)
        raise LoadError(f"what was written to {folder} can't be read back: use another --cache-dir")

    def _find(self, folder: Path, key: str) -> Entry | None:
        found = open_entry(folder, key, check=False)
        entry = found and (self._checked.get(found.ref) or open_entry(folder, key))
        return entry and self._keep(entry)

    def _keep(self, entry: Entry) -> Entry:
        self.entries[entry.ref] = self._checked[entry.ref] = entry
        return entry


@cache
def _warn_once(folder: Path, cause: str) -> None:
    log.warning("can't write to %s (%s), so a temporary folder stands in for it", folder, cause)
