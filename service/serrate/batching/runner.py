"""Runs batches on an engine, on the event loop or off it, and keeps their costs current."""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import perf_counter, thread_time
from typing import TYPE_CHECKING, Any, NamedTuple

from serrate.batching.collate import Batch, Flag, collate
from serrate.batching.cost import Costs
from serrate.errors import DeviceLost
from serrate.rows import Rows, Scores
from serrate.signature import Signature

if TYPE_CHECKING:
    from serrate.engine.engine import Engine

OnBatch = Callable[[int, int, int, int, float], None]
"""Hears of each batch that ran: its requests, rows, ids, padding rows and seconds."""


class Ran(NamedTuple):
    scores: list[Scores | Flag]  # one for each part
    collate: float
    run: float


class Runner:
    """Use it from one event loop only. Its methods raise whatever the engine does."""

    def __init__(self, signature: Signature, engine: "Engine", costs: Costs, on_batch: OnBatch) -> None:
        self._signature, self._engine, self._costs, self._on_batch = signature, engine, costs, on_batch
        self._thread = ThreadPoolExecutor(1, "serrate-engine")
        self._ahead = ThreadPoolExecutor(1, "serrate-ahead") if engine.in_flight > 1 else None

    def run_here(self, parts: Iterable[Rows]) -> Ran:
        """Only while no batch is on the thread."""
        batch, ran = self._run(*self._prepare(parts))
        self._count(batch, ran, ran.collate + ran.run)
        return ran

    async def run_on_thread(self, parts: Iterable[Rows], timeout: float) -> Ran:
        """Batches run in the order of the calls. Where the engine overlaps, one is prepared while another runs."""
        prepare: Callable[[], tuple[Batch, Any, float]] = partial(self._prepare, parts)
        if self._ahead:
            prepare = self._ahead.submit(prepare).result

        def run() -> tuple[Batch, Ran, float]:
            start = thread_time()
            return *self._run(*prepare()), thread_time() - start

        loop_start = thread_time()
        try:
            async with asyncio.timeout(timeout) as waiting:
                batch, ran, computing = await asyncio.get_running_loop().run_in_executor(self._thread, run)
        except TimeoutError:
            if waiting.expired():
                raise DeviceLost(f"a batch has run for {timeout:g} seconds") from None
            raise
        # Waiting for a busy loop's GIL is not the batch's cost: counted, it would keep small batches here for good.
        uncontended = ran.collate + ran.run - (thread_time() - loop_start)
        self._count(batch, ran, max(computing, uncontended))
        return ran

    def close(self) -> None:
        """Ends the threads, after the batches that they have."""
        for thread in filter(None, (self._ahead, self._thread)):
            thread.shutdown(wait=False)

    def _prepare(self, parts: Iterable[Rows]) -> tuple[Batch, Any, float]:
        start = perf_counter()
        batch = collate(list(parts), self._signature)
        return batch, self._engine.prepare(batch.rows), perf_counter() - start

    def _run(self, batch: Batch, inputs: Any, preparing: float) -> tuple[Batch, Ran]:
        start = perf_counter()
        scores = batch.outcomes(self._engine, inputs)
        return batch, Ran(scores, preparing, perf_counter() - start)

    def _count(self, batch: Batch, ran: Ran, cost: float) -> None:
        rows, ids = sum(batch.counts), batch.rows.lookups(self._signature) - batch.padding_ids
        self._costs.record(rows, ids, cost)
        self._on_batch(len(batch.counts), rows, ids, batch.padding, ran.collate + ran.run)
