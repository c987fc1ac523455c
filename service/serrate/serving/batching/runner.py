"""Runs batches on an engine, on the event loop or off it, and keeps their costs current."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import perf_counter, thread_time
from typing import TYPE_CHECKING, NamedTuple

from serrate.core.collate import Batch, Outcome, collate
from serrate.core.rows import Rows
from serrate.core.search import Search
from serrate.core.signature import Signature
from serrate.errors import DeviceLost, RequestError
from serrate.serving.batching.cost import Costs, SearchCosts

if TYPE_CHECKING:
    from serrate.engine.engine import Engine, Staged

OnBatch = Callable[[int, int, int, int, float, float], None]
"""Hears of each batch that ran: its requests, rows, ids, padding rows, seconds, and seconds on the device."""

MOST_GROWTH = 4.0
"""A launch that takes this many times its size's cost did something once, such as capturing a graph."""


class Ran(NamedTuple):
    outcomes: Sequence[Outcome | RequestError]  # one for each part
    collate: float
    run: float


class _Launched(NamedTuple):
    batch: Batch
    staged: "Staged | list[Search]"  # a batch of retrievals has nothing to launch
    seconds: float
    computing: float = 0.0  # how many of them its thread worked, where that is a thread of its own


def overlapped_cost(launching: float, running: float, staged: "Staged") -> float:
    """Where one batch is launched while another runs, the slower of the two sets the pace."""
    return max(launching, staged.device_seconds or running)


class Runner:
    """Use it from one event loop only. It passes on whatever the engine raises."""

    def __init__(
        self, signature: Signature, engine: "Engine", costs: Costs, search_costs: SearchCosts, on_batch: OnBatch
    ) -> None:
        self._signature, self._engine, self._on_batch = signature, engine, on_batch
        self._costs, self._search_costs = costs, search_costs
        self._thread = ThreadPoolExecutor(1, "serrate-engine")
        self._launcher = ThreadPoolExecutor(1, "serrate-launch") if engine.in_flight > 1 else None

    def run_here(self, parts: Iterable[Rows]) -> Ran:
        """Only on a CPU, and while no batch is on the thread."""
        ran = self._run(launched := self._prepare(parts))
        self._count(launched, ran, ran.collate + ran.run)
        return ran

    def run_on_thread(self, parts: Iterable[Rows], timeout: float, done: Callable[[Ran | Exception], None]) -> None:
        """Batches run in the order of the calls. On a GPU one thread launches them, and another waits for them.

        `done` is called once, on the loop. A task and its futures would cost more than launching a batch does.
        """
        loop, loop_start = asyncio.get_running_loop(), thread_time()
        prepare = self._launcher.submit(self._launch, parts).result if self._launcher else partial(self._prepare, parts)

        def run() -> None:
            try:
                start, launched = thread_time(), prepare()
                loop.call_soon_threadsafe(finish, launched, self._run(launched), thread_time() - start)
            except Exception as error:
                loop.call_soon_threadsafe(end, error)

        def finish(launched: _Launched, ran: Ran, computing: float) -> None:
            # Waiting for a busy loop's GIL is not the batch's cost: counted, it would keep small batches here for good.
            uncontended = ran.collate + ran.run - (thread_time() - loop_start)
            self._count(launched, ran, max(computing, uncontended))
            end(ran)

        def end(outcome: Ran | Exception) -> None:
            if timers:
                timers.pop().cancel()
                done(outcome)

        timers = [loop.call_later(timeout, end, DeviceLost(f"a batch has run for {timeout:g} seconds"))]
        self._thread.submit(run)

    def close(self) -> None:
        """Ends the threads, after the batches that they have."""
        for thread in filter(None, (self._launcher, self._thread)):
            thread.shutdown(wait=False)

    def _prepare(self, parts: Iterable[Rows]) -> _Launched:
        start = perf_counter()
        batch = collate(parts := list(parts), self._signature)
        searches = parts[0].search and [part.search for part in parts if part.search]
        return _Launched(batch, searches or self._engine.prepare(batch.rows), perf_counter() - start)

    def _launch(self, parts: Iterable[Rows]) -> _Launched:
        start = thread_time()
        return self._prepare(parts)._replace(computing=thread_time() - start)

    def _run(self, launched: _Launched) -> Ran:
        """It begins once the batch before has ended, so the wait for that one is no part of its time."""
        start = perf_counter()
        if isinstance(launched.staged, list):
            found = self._engine.search(launched.batch.rows, launched.staged)
            return Ran(found, launched.seconds, perf_counter() - start)
        outcomes = launched.batch.outcomes(self._engine, launched.staged)
        return Ran(outcomes, launched.seconds, max(perf_counter() - start, launched.staged.device_seconds))

    def _count(self, launched: _Launched, ran: Ran, serial_cost: float) -> None:
        batch, staged, _, launching = launched
        rows, ids = sum(batch.counts), batch.rows.lookups(self._signature) - batch.padding_ids
        cost, busy = serial_cost, ran.collate + ran.run
        if isinstance(staged, list):
            self._search_costs.record(rows, ids, busy if self._launcher else cost)
            self._on_batch(rows, rows, ids, batch.padding, busy, ran.run if self._launcher else 0.0)
            return
        if self._launcher:
            launching = min(launching, MOST_GROWTH * self._costs.expect(rows, ids) or launching)
            cost, busy = overlapped_cost(launching, ran.run, staged), max(ran.collate, ran.run)
        self._costs.record(rows, ids, cost)
        requests = sum([len(own) if own else 1 for own in batch.requests])
        self._on_batch(requests, rows, ids, batch.padding + staged.padding, busy, staged.device_seconds)
