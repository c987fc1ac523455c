"""Moves a loaded model from one revision to another with no reload: its stored items, and the rows of its tables."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple

from serrate.core.cache.entries import EntryRef
from serrate.core.items.stored import Items
from serrate.graph.tables.overlay import Overlay
from serrate.repository.deltas import open_layer
from serrate.repository.revision import DeltaLog, Revision
from serrate.serving.model import LastDelta, ModelInfo

if TYPE_CHECKING:
    from serrate.compiler.load import Loaded
    from serrate.engine.retrieval.retriever import Retriever

Between = Callable[[Callable[[], None]], None]
"""Makes the call while no request is partly scored, and returns after it."""


class Staged(NamedTuple):
    """A revision for which all has been done that can fail."""

    revision: Revision
    overlays: Sequence[Overlay]
    items: Items | None
    retriever: "Callable[[], Retriever | None]"


class Updates:
    """One thread at a time may `stage` or `commit`. Both block."""

    def __init__(
        self, loaded: "Loaded", revision: Revision, items_in: Callable[[Sequence[EntryRef]], Items | None]
    ) -> None:
        """`items_in` maps a revision's tables of items. Raises a `SerrateError`."""
        self._opened, self._engine, self._items_in = loaded.opened, loaded.engine, items_in
        self._retrievers = loaded.opened.retrievers(loaded.engine.plan)
        self._current = Staged(replace(revision, deltas=DeltaLog()), [], None, lambda: None)
        self.commit(self.stage(revision), lambda change: change())

    @property
    def revision(self) -> Revision:
        return self._current.revision

    def overlays_of(self, revision: str) -> list[Overlay] | None:
        """From any thread. None unless it is the revision that serves."""
        current = self._current
        return list(current.overlays) if current.revision.id == revision else None

    def shown_in(self, info: ModelInfo) -> ModelInfo:
        revision, _, items, retriever = self._current
        applied = revision.deltas.applied
        return replace(
            info,
            revision=revision.id,
            items=items,
            searches=bool(items and (retriever() if items.is_declared else not self._opened.job.settings.shards)),
            delta=LastDelta(applied[-1].name, len(applied), applied[-1].written_at) if applied else None,
            layers=revision.deltas.layers,
        )

    def stage(self, revision: Revision) -> Staged:
        """Raises a `SerrateError`. What serves does not change."""
        current, log = self._current, revision.deltas
        known = dict(zip(current.revision.deltas.layers, current.overlays, strict=True))
        overlays = [known.get(layer) or open_layer(layer) for layer in log.layers]
        items = self._items_in(revision.item_entries)
        if not items:
            return Staged(revision, overlays, None, lambda: None)
        named = [(layer.entry.key, overlay) for layer, overlay in zip(log.layers, overlays, strict=True)]
        retriever = cache(partial(self._retrievers.of, items, named))
        if items.is_declared:  # most models with a wide output are never asked to rank its columns
            retriever()
        return Staged(revision, overlays, items, retriever)

    def commit(self, staged: Staged, between: Between) -> None:
        with self._opened.switching(staged.overlays) as switch:

            def change() -> None:
                switch()
                self._current, self._engine.retriever = staged, staged.retriever

            between(change)
