"""Moves a loaded model from one revision to another with no reload: its stored items, and the rows of its tables."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from serrate.core.items import ItemTable
from serrate.core.ranking import Search
from serrate.core.rows import Rows
from serrate.errors import LoadError, ModelError, RequestError
from serrate.graph.tables.overlay import Overlay
from serrate.repository.deltas import open_layer
from serrate.repository.mapping import map_items
from serrate.repository.revision import Revision
from serrate.serving.model import LastDelta, ModelInfo
from serrate.serving.searching import Found

if TYPE_CHECKING:
    from serrate.engine.opening import Opened
    from serrate.engine.retrieval import Retriever

Between = Callable[[Callable[[], None]], None]
"""Makes the call while no request is partly scored, and returns after it."""


@dataclass
class _Items:
    table: ItemTable
    retriever: "Retriever | None"
    overlays: Sequence[Overlay]
    """Those under which the retriever computed its values."""


class Staged(NamedTuple):
    """A revision for which all has been done that can fail."""

    revision: Revision
    overlays: Sequence[Overlay]
    items: _Items | None


class Updates:
    """One thread at a time may `stage` or `commit`, and any may `search`. All block."""

    def __init__(self, opened: "Opened", revision: Revision) -> None:
        """Raises a `SerrateError`."""
        self._opened, self._searching = opened, threading.Lock()
        self._current = Staged(revision, list(map(open_layer, revision.deltas.layers)), None)
        self.commit(self._current, lambda change: change())
        self._current = self.stage(revision)

    @property
    def revision(self) -> Revision:
        return self._current.revision

    def overlays_of(self, revision: str) -> list[Overlay] | None:
        """From any thread. None unless it is the revision that serves."""
        current = self._current
        return list(current.overlays) if current.revision.id == revision else None

    def shown_in(self, info: ModelInfo) -> ModelInfo:
        revision, _, items = self._current
        applied = revision.deltas.applied
        return replace(
            info,
            revision=revision.id,
            items=items.table if items else None,
            searches=bool(items and items.retriever),
            delta=LastDelta(applied[-1].name, len(applied), applied[-1].written_at, revision.deltas.layers)
            if applied
            else None,
        )

    def stage(self, revision: Revision) -> Staged:
        """Raises a `SerrateError`. What serves does not change."""
        current = self._current
        known = dict(zip(current.revision.deltas.layers, current.overlays, strict=True))
        overlays = [known.get(layer) or open_layer(layer) for layer in revision.deltas.layers]
        items = current.items
        if revision.items and (table := map_items(revision.items.entry)) is not (items and items.table):
            items = _Items(table, self._retriever_for(table), self._opened.overlays)
        return Staged(revision, overlays, items)

    def commit(self, staged: Staged, between: Between) -> None:
        with self._opened.switching(staged.overlays) as switch, self._searching:

            def change() -> None:
                switch()
                self._current = staged

            between(change)
            if (items := staged.items) and items.retriever:
                changed, items.overlays = self._opened.rows_changed_since(items.overlays), staged.overlays
                with suppress(Exception):  # the next search meets the same, and says so
                    items.retriever.refresh(items.retriever.readers_of(changed))

    def search(self, row: Rows, search: Search) -> Found:
        """Raises a `RequestError`."""
        with self._searching:
            revision, _, items = self._current
            assert items
            assert items.retriever
            try:
                return Found(*items.retriever.search(row, search), revision.id)
            except RequestError:
                raise
            except Exception as error:
                cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]:.300}"
                raise ModelError(f"the model failed on this request: {cause}") from error

    def _retriever_for(self, table: ItemTable) -> "Retriever | None":
        retriever, before = self._opened.retriever(table), self._current.items and self._current.items.retriever
        if retriever and (retriever.is_two_tower or (before and before.is_ready)):
            try:
                retriever.precompute()
            except RequestError as error:
                if error.status != 413:  # one that is too large can still be ranked by key
                    raise LoadError(f"the model fails on one of its stored items: {error}") from None
        return retriever
