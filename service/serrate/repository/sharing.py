"""Vocabularies and item tables in the cache, where one process builds each and all of them map it."""

import logging
import mmap
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar, cast
from weakref import WeakValueDictionary

from serrate.core.cache.entries import building, open_entry, write_entry
from serrate.core.flat import FlatTable

log = logging.getLogger(__name__)

T = TypeVar("T", bound=FlatTable)

_MAPPED: WeakValueDictionary[tuple[Path, str], FlatTable] = WeakValueDictionary()


def shared_table(kind: type[T], cache_dir: Path, key: str, build: Callable[[], bytes]) -> T:
    """It calls `build` only if no process has."""
    if (table := _mapped(kind, cache_dir, key)) is not None:  # even where the cache is read-only
        return table
    try:
        with building(cache_dir, key):
            if (table := _mapped(kind, cache_dir, key)) is not None:
                return table
            data = build()
            write_entry(cache_dir, key, b"{}", [memoryview(data)], len(data))
            return _reopened(kind, cache_dir, key)
    except OSError as error:
        log.warning("can't write to %s (%s), so this process keeps its own copy of a table", cache_dir, error)
        return kind(build())


def _reopened(kind: type[T], cache_dir: Path, key: str) -> T:
    """One that another process has checked."""
    if (table := _mapped(kind, cache_dir, key, just_checked=True)) is None:
        raise FileNotFoundError(f"there is no {key} in {cache_dir}")
    return table


def _mapped(kind: type[T], cache_dir: Path, key: str, just_checked: bool = False) -> T | None:
    if (known := _MAPPED.get((cache_dir, key))) is not None:
        return cast(T, known)
    if (entry := open_entry(cache_dir, key, just_checked)) is None:
        return None
    with suppress(OSError):  # with small pages, finding a random entry's page takes longer than reading it
        entry.memory.madvise(mmap.MADV_HUGEPAGE)
    table, folder = kind(entry.memory), entry.folder
    # A cache may be cleared under a running server.
    table.reopening = lambda: (_reopened, (kind, cache_dir, key)) if folder and folder.exists() else None
    _MAPPED[cache_dir, key] = table
    return table
