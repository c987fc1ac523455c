"""When a worker's models may move to a better placement on its GPU, and what each must leave to the others."""

import asyncio
from collections.abc import Callable, Iterable, Mapping

from serrate.core.host import release_memory
from serrate.engine.placement import Claims, Placement
from serrate.repository.revision import Revision

RETRY_PAUSES = 10.0, 60.0, 300.0
"""Memory may come back late, or from another process, and a move may fail."""


def claims_on(
    revision: Revision, wanted: Iterable[Revision], placed: Mapping[str, Placement], has_company: bool
) -> Claims:
    """`placed` is by model key. A model needs room for the layers of only one of its versions."""
    others = [each for each in wanted if each.name != revision.name]
    settled = {each.name for each in others if (own := placed.get(each.model_key)) and not own.is_waiting}
    needs = {each.name: each.unfused_bytes for each in others if each.name not in settled}
    return Claims(sum(needs.values()), sum(own.table_bytes for own in placed.values()), has_company)


class Moves:
    """Keeps the keys of the models that are due to look for a better placement, and calls `wake` when some may be."""

    def __init__(self, placed: Callable[[], Mapping[str, Placement]], wake: Callable[[], None]) -> None:
        self._placed, self._wake = placed, wake
        self._due: set[str] = set()
        self._offering: asyncio.Task[None] | None = None

    def offer_room(self) -> None:
        """Something has come or gone."""
        if self._offering:
            self._offering.cancel()
        self._make_due()
        self._offering = asyncio.create_task(self._keep_offering()) if self._due else None
        self._wake()

    def take(self, ready: Iterable[str]) -> str | None:
        """The next of those that is due. A model that waits on the CPU comes first."""
        placed = self._placed()
        key = max(self._due & placed.keys() & set(ready), key=lambda key: (placed[key].is_waiting, key), default=None)
        self._due.discard(key or "")
        return key

    async def _keep_offering(self) -> None:
        for pause in RETRY_PAUSES:
            await asyncio.sleep(pause)
            await asyncio.to_thread(release_memory)
            self._make_due()
            self._wake()

    def _make_due(self) -> None:
        """A model that is wholly on the GPU moves only to make room for one that waits."""
        placed = self._placed()
        anyone_waits = any(own.is_waiting for own in placed.values())
        self._due = {key for key, own in placed.items() if own.on_host or anyone_waits}
