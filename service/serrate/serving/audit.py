"""An audit scores some rows of an answered request again, on the graph as it was exported. `shadow.py` says when."""

import asyncio
import logging
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import thread_time
from typing import TYPE_CHECKING, Literal, NamedTuple

from serrate.core.collate import runs_alone, split
from serrate.core.host import trim_heap
from serrate.core.rows import Ints, Rows, Scores, offsets_of
from serrate.core.signature import Signature
from serrate.serving.telemetry.logs import SELDOM

if TYPE_CHECKING:
    from serrate.engine.auditing import Auditor
    from serrate.graph.tables.overlay import Overlay

log = logging.getLogger(__name__)

EXCERPT_ROWS, MAX_ROWS, MAX_IDS = 32, 1024, 1 << 16
"""The rows that are taken from a request that can be cut, and the largest one that is audited whole where it can't."""
HEAVY_SECONDS = 0.02
"""An audit that takes longer may leave hundreds of megabytes in its thread's heap, which no other thread reuses."""


class Excerpt(NamedTuple):
    """Some rows of a request, the scores that its caller got for them, and the revision that gave those."""

    rows: Rows
    scores: Scores
    revision: str
    columns: Ints | None = None
    """Where the scores are of a next-item model's best items, their columns in its one row."""


class Verdict(NamedTuple):
    outcome: Literal["agreed", "disagreed", "shed", "skipped", "failed"]
    seconds: float = 0.0
    """Of CPU time."""


def excerpt_of(rows: Rows, scores: Scores, revision: str, signature: Signature) -> Excerpt | None:
    """A run of rows from a random place. None where even the least that can be scored is too much."""
    alone = runs_alone(signature)
    if alone and len(rows) > MAX_ROWS:
        return None
    count = len(rows) if alone else min(len(rows), EXCERPT_ROWS)
    start = random.randint(0, len(rows) - count)
    ids = rows.lengths[rows.index[start : start + count]].sum(axis=1)  # (rows,) a shared list counts in each
    ids += sum(rows.dense[at][0].size for at in signature.free_widths)
    fitting = int(offsets_of(ids).searchsorted(MAX_IDS, "right")) - 1
    if fitting == len(rows):
        return Excerpt(rows, scores, revision)
    if alone or not fitting:
        return None
    return Excerpt(rows.take(slice(start, start + fitting)), split(scores, [start, fitting])[1], revision)


class Auditing:
    """Runs one model's audits in turn, on a thread of their own, in the process that has the model.

    `overlays_of` gives a revision's changed rows, or None once it no longer serves. One run may use `threads` cores.
    """

    def __init__(
        self,
        auditor: "Auditor",
        overlays_of: Callable[[str], "list[Overlay] | None"],
        labels: dict[str, str],
        threads: int,
    ) -> None:
        self._auditor, self._overlays_of, self._labels, self._threads = auditor, overlays_of, labels, threads
        self._thread = ThreadPoolExecutor(1, "serrate-audit")

    async def audit(self, excerpt: Excerpt) -> Verdict:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._timed, excerpt)

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _timed(self, excerpt: Excerpt) -> Verdict:
        start = thread_time()
        verdict = self._judge(excerpt)
        if thread_time() - start > HEAVY_SECONDS:
            trim_heap()
        return verdict._replace(seconds=(thread_time() - start) * self._threads)

    def _judge(self, excerpt: Excerpt) -> Verdict:
        """The log gets no feature, no score, and no exception's message, which may quote one."""
        rows, scores, revision, columns = excerpt
        if (overlays := self._overlays_of(revision)) is None:
            return Verdict("skipped")
        fields = {**self._labels, "revision": revision, "rows": len(rows)}
        try:
            if not self._auditor.can_follow(overlays):
                return Verdict("skipped")
            disagreement = self._auditor.check(rows, scores, overlays, columns)
        except Exception as error:
            fields["error"] = type(error).__name__
            log.info("an audit could not run the exported graph", extra={**SELDOM, "fields": fields})
            return Verdict("failed")
        if disagreement is None:
            return Verdict("agreed")
        fields |= {"outputs": disagreement.outputs, "difference": f"{disagreement.largest_difference:.1g}"}
        log.error("an answer disagrees with the exported graph", extra={**SELDOM, "fields": fields})
        return Verdict("disagreed")
