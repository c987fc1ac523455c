"""The loop that drives the policy: Rows in, Scores out. This is all that a front asks of an engine."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

from serrate.batching.collate import Flag, concatenate
from serrate.batching.cost import CostModel, Costs
from serrate.batching.pieces import Budget, Piece
from serrate.batching.policy import Queue, Turn
from serrate.batching.runner import OnBatch, Ran, Runner
from serrate.config import Settings
from serrate.errors import DeadlineExceeded, DeviceLost, ModelError, NotReady, RequestError, TooLarge, drop_traceback
from serrate.rows import Rows, Scores, no_scores
from serrate.signature import Signature

if TYPE_CHECKING:
    from serrate.engine.engine import Engine

log = logging.getLogger(__name__)

INLINE_CELLS = 50_000
"""A request of more rows times features than this is cut up off the event loop."""

MOST_SLOWDOWN = 8.0


class Scored(Struct, gc=False):
    """A request's scores, and its seconds in each stage. A batch's time counts in full for each request in it."""

    scores: Scores
    queue: float
    collate: float
    run: float


Done = Callable[[Scored | RequestError], None]
"""Hears how a request ended: once, on the event loop, and never before `submit` has returned. It must not raise."""


class Ticket(Protocol):
    def cancel(self) -> object:
        """Give up the place in the queue. `Done` is then not called."""


class _Job:
    __slots__ = ("collate", "deadline", "done", "queue", "rows_left", "run", "scores", "start")

    def __init__(self, queue: "Queue[_Job]", rows: int, deadline: float, done: Done) -> None:
        self.queue, self.rows_left, self.deadline = queue, rows, deadline
        self.done: Done | None = done
        self.scores: dict[int, Scores] = {}  # of the pieces that have run, by their first row
        self.start, self.collate, self.run = perf_counter(), 0.0, 0.0

    def cancel(self) -> None:
        self.done = None
        self.queue.withdraw(self)

    def succeed(self, scores: Scores, now: float) -> None:
        """The time that no batch took was spent in the queue. Pieces that overlap may add up to more than all of it."""
        if done := self.done:
            self.done = None
            done(Scored(scores, max(0.0, now - self.start - self.collate - self.run), self.collate, self.run))

    def fail(self, error: RequestError) -> None:
        if done := self.done:
            self.cancel()
            done(error)


class Scheduler:
    """Runs one batch at a time, and on a GPU sends the next meanwhile. Use it from one event loop only.

    Under the GIL a thread hop costs as much as a small batch, so those run on the loop itself. Larger ones run on
    the engine's thread, and the loop goes on reading requests.
    """

    def __init__(
        self, signature: Signature, engine: "Engine", settings: Settings, on_batch: OnBatch, costs: Costs | None = None
    ) -> None:
        self._signature, self._overlaps = signature, engine.in_flight > 1
        self._budget = Budget(signature, settings)
        self._queue: Queue[_Job] = Queue(self._budget, settings.max_queue)
        self._costs, self._line = costs or Costs(), CostModel()
        self._target, self._hang_seconds = settings.target_ms / 1000, settings.hang_seconds
        self._slowdown = 1.0  # how much longer than its cost a batch holds the queue up, with the loop busy too
        self._last: tuple[float, float] | None = None  # when the batch before started, and its cost
        self._refit()
        self._inline_seconds = settings.inline_ms / 1000
        self._runner = Runner(signature, engine, self._costs, on_batch)
        self._step_due = False
        self._running = 0.0  # the seconds that the batches off the loop are expected to take
        self._threaded: set[asyncio.Task[None]] = set()  # one for each batch that is off the loop
        self.fault: str | None = None
        """Why the engine will never run again, once that is so."""

    @property
    def depth(self) -> int:
        return len(self._queue)

    @property
    def cost(self) -> CostModel:
        """What a request adds to the wait of those after it."""
        line, slowdown = self._line, self._slowdown
        return CostModel(line.fixed * slowdown * self._budget.alone, line.per_row * slowdown, line.per_id * slowdown)

    @property
    def wait(self) -> float:
        """The seconds that a request would wait if it came now."""
        line, queue = self._line, self._queue
        seconds = line.per_row * queue.rows + line.per_id * queue.ids + self._running
        return (seconds + line.fixed * len(queue) if self._budget.alone else seconds) * self._slowdown

    def submit(self, rows: Rows, deadline: float, done: Done) -> Ticket:
        """Raises a `RequestError` for rows that it can't queue. `deadline` is by `perf_counter`."""
        if self.fault:
            raise NotReady(self.fault)
        job = _Job(self._queue, len(rows.index), deadline, done)
        if not job.rows_left:
            asyncio.get_running_loop().call_soon(job.succeed, no_scores(self._signature), job.start)
        elif rows.index.size <= INLINE_CELLS:
            self._queue.add(job, self._budget.cut(rows), deadline)
            if not self._step_due:
                self._step_soon()  # not at once: every request read in this turn of the loop joins the batch
        else:
            cutting = asyncio.get_running_loop().run_in_executor(None, self._budget.cut, rows)
            cutting.add_done_callback(partial(self._queue_when_cut, job))
        return job

    def close(self) -> None:
        self._runner.close()

    def _queue_when_cut(self, job: _Job, cutting: asyncio.Future[list[Piece]]) -> None:
        try:
            pieces = cutting.result()
            if job.done:
                self._queue.add(job, pieces, job.deadline)
                self._step_soon()
        except Exception as error:
            drop_traceback(error)
            job.fail(error if isinstance(error, RequestError) else TooLarge("there is no memory to split the request"))

    def _is_fast(self, turn: Turn[_Job]) -> bool:
        """A crowd is judged by the line, since its size may be rare, and that size's own mean stale."""
        rows, ids = turn.rows, turn.ids
        seconds = (len(turn.pieces) > 1 and self._line.seconds(rows, ids)) or self._costs.predict(rows, ids)
        return seconds < self._inline_seconds

    def _step_soon(self) -> None:
        if not self._step_due and (not self._threaded or self._may_send_ahead()):
            self._step_due = True
            asyncio.get_running_loop().call_soon(self._step)

    def _may_send_ahead(self) -> bool:
        """Only a full batch: one that could still grow gains more by waiting."""
        return self._overlaps and len(self._threaded) == 1 and self._queue.fills_a_batch

    def _step(self) -> None:
        self._step_due, now = False, perf_counter()
        turn = self._queue.next_turn(now, self.cost)
        self._time(turn, now)
        for job in turn.expired:
            job.fail(DeadlineExceeded("the request's time ran out while it was queued, or left too little to score it"))
        if self.fault:
            for job in turn.callers:
                job.fail(NotReady(self.fault))
        elif turn.pieces and (self._threaded or not self._is_fast(turn)):
            self._threaded.add(asyncio.create_task(self._run_on_thread(turn)))
        elif turn.pieces:
            self._run_inline(turn)
        self._go_on()

    def _go_on(self) -> None:
        if self._queue:
            self._step_soon()  # sockets get their turn between batches
        elif not self._threaded:
            self._last = None

    def _time(self, turn: Turn[_Job], now: float) -> None:
        if self._last:
            started, cost = self._last
            self._slowdown += 0.1 * (min((now - started) / cost, MOST_SLOWDOWN) - self._slowdown)
        cost = self._line.seconds(turn.rows, turn.ids)
        self._last = (now, cost) if cost and turn.pieces else None
        self._keep_current(now)

    def _keep_current(self, now: float) -> None:
        self._budget.recover(now)
        if self._costs.line is not self._line:
            self._refit()

    def _refit(self) -> None:
        self._line = self._costs.line
        self._budget.aim_for(*self._line.budget(self._target))

    def _run_inline(self, turn: Turn[_Job]) -> None:
        try:
            ran = self._runner.run_here(map(Piece.take, turn.pieces))
        except Exception as error:
            self._blame(turn, error)
        else:
            self._deliver(turn, ran)

    async def _run_on_thread(self, turn: Turn[_Job]) -> None:
        timeout = self._hang_seconds * len(self._threaded)  # it may wait for the batch before it
        self._running += (cost := self._line.seconds(turn.rows, turn.ids))
        try:
            ran = await self._runner.run_on_thread(map(Piece.take, turn.pieces), timeout)
        except Exception as error:
            self._blame(turn, error)
        else:
            self._deliver(turn, ran)
        self._threaded -= {asyncio.current_task()}
        self._running = self._running - cost if self._threaded else 0.0
        self._go_on()

    def _deliver(self, turn: Turn[_Job], ran: Ran) -> None:
        now, (outcomes, collate, run) = perf_counter(), ran
        for job, piece, scores in zip(turn.callers, turn.pieces, outcomes, strict=True):
            if isinstance(scores, Flag):
                job.fail(scores.error(piece.first))
                continue
            job.rows_left -= piece.rows
            job.collate += collate
            job.run += run
            if job.rows_left or job.scores:
                job.scores[piece.first] = scores
            if not job.rows_left:
                job.succeed(concatenate([job.scores[at] for at in sorted(job.scores)]) if job.scores else scores, now)

    def _blame(self, turn: Turn[_Job], error: Exception) -> None:
        """A lost device fails everybody. Otherwise the requests run again apart, and only the culprit fails."""
        drop_traceback(error)
        if isinstance(error, DeviceLost):
            self.fault = f"the engine is lost, and needs a restart: {_first_line(error)}"
            log.error("%s", self.fault)
            for job in turn.callers:
                job.fail(NotReady(self.fault))
        elif isinstance(error, MemoryError):
            self._make_smaller(turn)
        elif len(turn.callers) > 1:
            for job, piece in zip(reversed(turn.callers), reversed(turn.pieces), strict=True):
                self._retry(job, [piece])
        elif isinstance(error, RequestError):
            turn.callers[0].fail(error)
        else:
            cause = f"{type(error).__name__}: {_first_line(error)}"
            log.error("the model failed on %d rows: %s", turn.rows, type(error).__name__)  # its message may hold ids
            turn.callers[0].fail(ModelError(f"the model failed on this request: {cause}"))

    def _make_smaller(self, turn: Turn[_Job]) -> None:
        job = turn.callers[0]
        if turn.rows == 1 or self._budget.alone:
            job.fail(TooLarge("there is no memory to score this, and it can't be split further; send less"))
            return
        self._budget.halve(turn.rows, turn.ids, perf_counter())
        log.warning("no memory for a batch of %d rows, so batches now end at %d", turn.rows, self._budget.rows)
        for job, piece in zip(reversed(turn.callers), reversed(turn.pieces), strict=True):
            try:
                self._retry(job, self._budget.cut(piece.take(), piece.first))
            except RequestError as error:
                job.fail(error)

    def _retry(self, job: _Job, pieces: list[Piece]) -> None:
        """`pieces` take the place of one that failed."""
        if job.done:
            self._queue.retry_alone(job, pieces, job.deadline)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]
