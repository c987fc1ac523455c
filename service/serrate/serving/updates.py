"""What changes in a loaded version with no reload: its stored items, and the rows of its tables."""

import hashlib
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from xxhash import xxh3_64_intdigest

from serrate.core.items import ItemTable
from serrate.core.ranking import Search
from serrate.core.rows import Rows, Scores
from serrate.core.rules import UnknownFeatures
from serrate.core.vocabulary import Word
from serrate.errors import ConfigError, LoadError, ModelError, RequestError, SerrateError
from serrate.repository.sharing import shared_table
from serrate.serving.contents import Contents, deltas_folder
from serrate.serving.model import AppliedDelta, ModelInfo
from serrate.wire.arrow import require_arrow

if TYPE_CHECKING:
    from serrate.engine.opening import Opened
    from serrate.engine.retrieval import Retriever

Between = Callable[[Callable[[], None]], None]
"""Makes the call while no request is partly scored, and returns after it."""


class FileStamp(NamedTuple):
    name: str
    size: int
    modified_ns: int
    inode: int

    @classmethod
    def of(cls, path: Path) -> "FileStamp":
        found = path.stat()
        return cls(path.name, found.st_size, found.st_mtime_ns, found.st_ino)


class Updates:
    """One thread at a time may `follow`, and any may `search`. Both block."""

    def __init__(self, info: ModelInfo, contents: Contents, opened: "Opened", last_items: ItemTable | None) -> None:
        """It catches up with the files. Raises `ConfigError` where there are no items to start with."""
        self._info, self._opened, self._folder = info, opened, deltas_folder(contents.archive)
        self._key = contents.config.item_key(info.signature)
        self._items_file = contents.config.items and contents.archive.parent / contents.config.items.file
        self._items: ItemTable | None = None
        self._retriever: Retriever | None = None
        self._searching = threading.Lock()
        self._read: FileStamp | None = None  # the items' file, when it was last tried
        self._applied: list[FileStamp] = []
        self._refused: FileStamp | None = None
        self._errors: dict[str, str] = {}
        self._rewritten = False
        self.problems: list[str] = []
        """Those that were there twice in a row, and so are no copy in progress."""
        self.is_stale = False
        """Whether the deltas that it applied are no longer the folder's first, so that only a reload helps."""
        self._follow_deltas(lambda write: write())
        self._follow_items()
        if self._items_file and self._items is None:
            if last_items is None:
                raise ConfigError(self._errors["items"])
            self._take(last_items)
        self.problems = list(self._errors.values())

    def shown_in(self, info: ModelInfo) -> ModelInfo:
        last = self._applied[-1] if self._applied else None
        delta = last and AppliedDelta(last.name, len(self._applied), last.modified_ns / 1e9)
        if info.items is self._items and info.delta == delta:
            return info
        return replace(info, items=self._items, searches=self._retriever is not None, delta=delta)

    def follow(self, between: Between) -> None:
        before = set(self._errors.values())
        self._follow_deltas(between)
        self._follow_items()
        self.problems = [error for error in self._errors.values() if error in before]

    def search(self, row: Rows, search: Search) -> tuple[Scores, list[Word]]:
        """Raises a `RequestError`."""
        with self._searching:
            assert self._retriever
            try:
                return self._retriever.search(row, search)
            except RequestError:
                raise
            except Exception as error:
                cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]:.300}"
                raise ModelError(f"the model failed on this request: {cause}") from error

    def _follow_deltas(self, between: Between) -> None:
        try:
            paths = sorted(path for path in self._folder.iterdir() if _is_delta(path)) if self._folder.is_dir() else []
            found = list(map(FileStamp.of, paths))
        except OSError as error:
            self._errors["deltas"] = f"can't read {error.filename}: {error.strerror}"
            return
        rewritten = [each[:3] for each in found[: len(self._applied)]] != [each[:3] for each in self._applied]
        self.is_stale, self._rewritten = rewritten and self._rewritten, rewritten
        for stamp in [] if rewritten else found[len(self._applied) :]:
            if stamp == self._refused:
                return
            try:
                self._apply(self._folder / stamp.name, between)
            except Exception as error:  # whatever a delta holds, the model goes on serving
                self._refused = stamp
                self._errors["deltas"] = f"can't apply {self._folder / stamp.name}, so later ones wait: {_cause(error)}"
                return
            self._applied.append(stamp)
        self._errors.pop("deltas", None)

    def _apply(self, path: Path, between: Between) -> None:
        from serrate.graph.tables.deltas import read_delta

        delta, retriever = read_delta(path), self._retriever
        with self._opened.patching(delta) as write, self._searching:
            stale = retriever.readers_of({name: own.ids for name, own in delta.items()}) if retriever else None
            between(write)
            if retriever and stale is not None:
                with suppress(Exception):  # the next search meets the same, and says so
                    retriever.refresh(stale)

    def _follow_items(self) -> None:
        if not (path := self._items_file):
            return
        try:
            if (stamp := FileStamp.of(path)) != self._read:
                self._read = stamp
                self._take(self._read_items(path))
                self._errors.pop("items", None)
        except OSError as error:
            self._read, self._errors["items"] = None, f"can't read {path}: {error.strerror}"
        except Exception as error:
            self._errors["items"] = _cause(error)

    def _read_items(self, path: Path) -> ItemTable:
        require_arrow("[items]")
        from serrate.repository.items import read_items

        info, job, key = self._info, self._opened.job, self._key
        assert key
        lenient = info.unknown_features is UnknownFeatures.IGNORE
        rules = [
            (name, replace(own, vocabulary=None), own.vocabulary and xxh3_64_intdigest(own.vocabulary.table))
            for name, own in info.rules.items()
        ]
        with path.open("rb") as file:  # once, as it may be replaced at any time
            digest = hashlib.file_digest(file, "sha256")
            digest.update(repr((key, info.signature, rules, lenient, job.code)).encode())
            build = partial(read_items, file, path, key, info.signature, info.rules, lenient)
            return shared_table(ItemTable, job.cache_dir, f"items-{digest.hexdigest()[:32]}", build)

    def _take(self, table: ItemTable) -> None:
        if table is self._items:
            return
        retriever, before = self._opened.retriever(table), self._retriever
        if retriever and (retriever.is_two_tower or (before and before.is_ready)):
            try:
                retriever.precompute()
            except RequestError as error:
                if error.status != 413:  # one that is too large can still be ranked by key
                    raise LoadError(f"the model fails on an item in {self._items_file}: {error}") from None
        self._items, self._retriever = table, retriever


def require_no_problem(updates: Updates | None) -> None:
    """Where there is no server to list it."""
    if updates and updates.problems:
        raise LoadError(updates.problems[0])


def _is_delta(path: Path) -> bool:
    """Hidden names and these endings are for copies in progress."""
    return path.name[0] not in "._" and path.name.isprintable() and path.suffix not in (".tmp", ".part")


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, SerrateError) else f"{error!r:.200}"
