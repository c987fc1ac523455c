"""Large vocabularies in the cache, where one process builds each and all of them map it."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from serrate.prepare.cache import building, open_entry, write_entry
from serrate.vocabulary import Vocabulary

log = logging.getLogger(__name__)


class MappedVocabulary(Vocabulary):
    """It is pickled as its place in the cache, so it can only go to another process of this host."""

    def __init__(self, cache_dir: Path, key: str) -> None:
        if (entry := open_entry(cache_dir, key)) is None:
            raise FileNotFoundError(f"there is no {key} in {cache_dir}")
        super().__init__(entry.memory)
        self._place, self._folder = (cache_dir, key), entry.folder

    def __reduce__(self) -> tuple[Any, ...]:
        is_there = self._folder and self._folder.exists()  # a cache may be cleared under a running server
        return (MappedVocabulary, self._place) if is_there else super().__reduce__()


def cached_vocabulary(cache_dir: Path, key: str, build: Callable[[], bytes]) -> Vocabulary:
    try:
        return MappedVocabulary(cache_dir, key)  # even where the cache is read-only
    except FileNotFoundError:
        pass
    try:
        with building(cache_dir, key):
            if open_entry(cache_dir, key) is None:
                table = build()
                write_entry(cache_dir, key, b"{}", [memoryview(table)], len(table))
            return MappedVocabulary(cache_dir, key)
    except OSError as error:
        log.warning("can't write to %s (%s), so this process keeps its own copy of a vocabulary", cache_dir, error)
        return Vocabulary(build())
