"""The loop that drives the policy: Rows in, Scores out. This is all that a front asks of an engine."""

import asyncio
import logging
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from time import perf_counter, thread_time
from typing import NamedTuple

from serrate.batching.collate import collate, concatenate
from serrate.batching.cost import Costs, Line
from serrate.batching.pieces import Budget, Piece
from serrate.batching.policy import Queue, Turn
from serrate.config import Settings
from serrate.engine import DeviceLost, Engine
from serrate.errors import DeadlineExceeded, ModelError, NotReady, RequestError, TooLarge
from serrate.rows import Rows, Scores, no_scores
from serrate.signature import Signature

log = logging.getLogger(__name__)

INLINE_CELLS = 50_000
"""A request of more rows times features than this is cut up off the event loop."""

MOST_SLOWDOWN = 8.0

OnBatch = Callable[[int, int, int, int, float], None]
"""Hears of each batch that ran: its requests, rows, ids, padding rows and seconds."""


class Scored(NamedTuple):
    """A request's scores, and its seconds in each stage. A batch's time counts in full for each request in it."""

    scores: Scores
    queue: float
    collate: float
    run: float


@dataclass(slots=True, eq=False)
class _Job:
    done: asyncio.Future[None]
    deadline: float
    pieces: int
    scores: list[Scores] = field(default_factory=list)  # of the pieces that have run
    collate: float = 0.0
    run: float = 0.0


class _Ran(NamedTuple):
    scores: list[Scores]  # one for each piece
    ids: int
    padding: int
    collate: float
    run: float


class Scheduler:
    """Runs one batch at a time. Use it from one event loop only.

    Under the GIL a thread hop costs as much as a small batch, so those run on the loop itself. Larger ones run on
    the engine's thread, and the loop goes on reading requests.
    """

    def __init__(
        self, signature: Signature, engine: Engine, settings: Settings, on_batch: OnBatch, costs: Costs | None = None
    ) -> None:
        self._signature, self._engine, self._on_batch = signature, engine, on_batch
        self._budget = Budget(signature, settings)
        self._queue: Queue[_Job] = Queue(self._budget, settings.max_queue)
        self._costs, self._line = costs or Costs(), Line()
        self._target, self._hang_seconds = settings.target_ms / 1000, settings.hang_seconds
        self._slowdown = 1.0  # how much longer than its cost a batch holds the queue up, with the loop busy too
        self._last: tuple[float, float] | None = None  # when the batch before started, and its cost
        self._refit()
        self._inline_seconds = settings.inline_ms / 1000
        self._thread = ThreadPoolExecutor(1, "serrate-engine")
        self._busy = False  # a step is due, or a batch is on the thread
        self._threaded: asyncio.Task[None] | None = None  # the loop holds its tasks only weakly
        self.fault: str | None = None
        """Why the engine will never run again, once that is so."""

    @property
    def depth(self) -> int:
        return len(self._queue)

    @property
    def wait(self) -> float:
        """The seconds that a request would wait if it came now."""
        return (self._line.per_row * self._queue.rows + self._line.per_id * self._queue.ids) * self._slowdown

    async def score(self, rows: Rows, deadline: float = math.inf) -> Scored:
        """Raises a `RequestError`. `deadline` is by `perf_counter`. Cancelling gives up the place in the queue."""
        if self.fault:
            raise NotReady(self.fault)
        if not len(rows):
            return Scored(no_scores(self._signature), 0.0, 0.0, 0.0)
        start, loop, cut = perf_counter(), asyncio.get_running_loop(), self._budget.cut
        pieces = cut(rows) if rows.index.size <= INLINE_CELLS else await asyncio.to_thread(cut, rows)
        job = _Job(loop.create_future(), deadline, len(pieces))
        self._queue.add(job, pieces, deadline)
        if not self._busy:
            self._busy = True
            loop.call_soon(self._step)  # not at once: every request read in this turn of the loop joins the batch
        try:
            await job.done
        except asyncio.CancelledError:
            self._queue.withdraw(job)
            raise
        return Scored(concatenate(job.scores), perf_counter() - start - job.collate - job.run, job.collate, job.run)

    def close(self) -> None:
        """Ends the engine's thread, after the batch that it is running."""
        self._thread.shutdown(wait=False)

    def _step(self) -> None:
        now = perf_counter()
        turn = self._queue.next_turn(now)
        self._time(turn, now)
        for job in turn.expired:
            self._fail(job, DeadlineExceeded("the request's time ran out while it was queued"))
        if self.fault:
            for job in turn.callers:
                self._fail(job, NotReady(self.fault))
        elif turn.pieces:
            if self._costs.predict(turn.rows, turn.ids) >= self._inline_seconds:
                self._threaded = asyncio.create_task(self._run_on_thread(turn))
                return
            self._run_inline(turn)
        if self._queue:
            asyncio.get_running_loop().call_soon(self._step)  # sockets get their turn between batches
        else:
            self._busy, self._last = False, None

    def _time(self, turn: Turn[_Job], now: float) -> None:
        if self._last:
            started, cost = self._last
            self._slowdown += 0.1 * (min((now - started) / cost, MOST_SLOWDOWN) - self._slowdown)
        cost = self._line.fixed + self._line.per_row * turn.rows + self._line.per_id * turn.ids
        self._last = (now, cost) if cost and turn.pieces else None
        self._budget.recover(now)
        if self._costs.line is not self._line:
            self._refit()

    def _refit(self) -> None:
        self._line = self._costs.line
        self._budget.aim_for(*self._line.budget(self._target))

    def _run_inline(self, turn: Turn[_Job]) -> None:
        try:
            ran = self._run(turn.pieces)
        except Exception as error:
            self._blame(turn, error)
        else:
            self._costs.record(turn.rows, turn.ids, ran.collate + ran.run)
            self._deliver(turn, ran)

    async def _run_on_thread(self, turn: Turn[_Job]) -> None:
        def run() -> tuple[_Ran, float]:
            start = thread_time()
            return self._run(turn.pieces), thread_time() - start

        loop, loop_start = asyncio.get_running_loop(), thread_time()
        try:
            async with asyncio.timeout(self._hang_seconds) as patience:
                ran, computing = await loop.run_in_executor(self._thread, run)
        except Exception as error:
            hung = DeviceLost(f"a batch has run for {self._hang_seconds:g} seconds")
            self._blame(turn, hung if patience.expired() else error)
        else:
            # Waiting for a busy loop's GIL is not the batch's cost: counted, it would keep small batches here for good.
            uncontended = ran.collate + ran.run - (thread_time() - loop_start)
            self._costs.record(turn.rows, turn.ids, max(computing, uncontended))
            self._deliver(turn, ran)
        self._threaded = None
        loop.call_soon(self._step)

    def _run(self, pieces: list[Piece]) -> _Ran:
        """Runs on either thread, so it touches nothing of the scheduler's but the engine."""
        start = perf_counter()
        batch = collate([piece.take() for piece in pieces], self._signature)
        inputs = self._engine.prepare(batch.rows)
        prepared = perf_counter()
        scores = batch.split(self._engine.run(inputs))
        ids = batch.rows.lookups(self._signature)
        return _Ran(scores, ids, batch.padding, prepared - start, perf_counter() - prepared)

    def _deliver(self, turn: Turn[_Job], ran: _Ran) -> None:
        for job, scores in zip(turn.callers, ran.scores, strict=True):
            job.scores.append(scores)
            job.collate += ran.collate
            job.run += ran.run
            if len(job.scores) == job.pieces and not job.done.done():
                job.done.set_result(None)
        self._on_batch(len(turn.callers), turn.rows, ran.ids, ran.padding, ran.collate + ran.run)

    def _blame(self, turn: Turn[_Job], error: Exception) -> None:
        """A lost device fails everybody. Otherwise the requests run again apart, and only the culprit fails."""
        if isinstance(error, DeviceLost):
            self.fault = f"the engine is lost, and needs a restart: {_first_line(error)}"
            log.error("%s", self.fault)
            for job in turn.callers:
                self._fail(job, NotReady(self.fault))
        elif isinstance(error, MemoryError):
            self._make_smaller(turn)
        elif len(turn.callers) > 1:
            for job, piece in zip(reversed(turn.callers), reversed(turn.pieces), strict=True):
                self._retry(job, [piece])
        elif isinstance(error, RequestError):
            self._fail(turn.callers[0], error)
        else:
            cause = f"{type(error).__name__}: {_first_line(error)}"
            log.error("the model failed on %d rows: %s", turn.rows, type(error).__name__)  # its message may hold ids
            self._fail(turn.callers[0], ModelError(f"the model failed on this request: {cause}"))

    def _make_smaller(self, turn: Turn[_Job]) -> None:
        job = turn.callers[0]
        if turn.rows == 1 or self._budget.alone:
            self._fail(job, TooLarge("there is no memory to score this, and it can't be split further; send less"))
            return
        self._budget.halve(turn.rows, turn.ids, perf_counter())
        log.warning("no memory for a batch of %d rows, so batches now end at %d", turn.rows, self._budget.rows)
        for job, piece in zip(reversed(turn.callers), reversed(turn.pieces), strict=True):
            try:
                self._retry(job, self._budget.cut(piece.take()))
            except RequestError as error:
                self._fail(job, error)

    def _retry(self, job: _Job, pieces: list[Piece]) -> None:
        """`pieces` take the place of one that failed."""
        if not job.done.done():
            job.pieces += len(pieces) - 1
            self._queue.retry_alone(job, pieces, job.deadline)

    def _fail(self, job: _Job, error: RequestError) -> None:
        self._queue.withdraw(job)
        if not job.done.done():
            job.done.set_exception(error)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]
