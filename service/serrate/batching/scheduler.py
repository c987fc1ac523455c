"""The loop that drives the policy: Rows in, Scores out. This is all that a front asks of an engine."""

import asyncio
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple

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


class Scored(NamedTuple):
    """A request's scores, and its seconds in each stage. A batch's time counts in full for each request in it."""

    scores: Scores
    queue: float
    collate: float
    run: float

    @classmethod
    def since(cls, start: float, scores: Scores, collate: float, run: float) -> "Scored":
        """The rest of the time was spent in the queue. Pieces that overlap may add up to more than all of it."""
        return cls(scores, max(0.0, perf_counter() - start - collate - run), collate, run)


@dataclass(slots=True, eq=False)
class _Job:
    done: asyncio.Future[None]
    deadline: float
    rows_left: int
    scores: dict[int, Scores] = field(default_factory=dict)  # of the pieces that have run, by their first row
    collate: float = 0.0
    run: float = 0.0


class Scheduler:
    """Runs one batch at a time, and on a GPU sends the next meanwhile. Use it from one event loop only.

    Under the GIL a thread hop costs as much as a small batch, so those run on the loop itself. Larger ones run on
    the engine's thread, and the loop goes on reading requests.
    """

    def __init__(
        self, signature: Signature, engine: "Engine", settings: Settings, on_batch: OnBatch, costs: Costs | None = None
    ) -> None:
        self._signature, self._overlaps = signature, engine.overlaps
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
        self._threaded: set[asyncio.Task[None]] = set()  # one for each batch that is off the loop
        self.fault: str | None = None
        """Why the engine will never run again, once that is so."""

    @property
    def depth(self) -> int:
        return len(self._queue)

    @property
    def wait(self) -> float:
        """The seconds that a request would wait if it came now."""
        return (self._line.per_row * self._queue.rows + self._line.per_id * self._queue.ids) * self._slowdown

    @property
    def free(self) -> bool:
        """Whether `score_now` may run anything: the engine is idle, and only rows and ids bound a batch."""
        return not (self._step_due or self._threaded or self.fault or self._budget.alone or self._budget.ceilings)

    def score_now(self, requests: Sequence[Rows]) -> Ran | None:
        """Runs as many of the first `requests` as make one quick batch. None if it can't; `score` then says why."""
        if not self.free:
            return None
        self._keep_current(perf_counter())
        rows = list(accumulate([len(each.index) for each in requests]))
        ids = list(accumulate([each.lookups(self._signature) for each in requests]))
        count = len(requests)
        if self._signature.free_widths:
            widths = [each.widths(self._signature) for each in requests]
            count = next((at for at, own in enumerate(widths) if own != widths[0]), count)
        while count and not self._is_quick(rows[count - 1], ids[count - 1], count):
            count //= 2
        try:
            return self._runner.run_here(requests[:count]) if count else None
        except Exception:
            return None

    async def score(self, rows: Rows, deadline: float = math.inf) -> Scored:
        """Raises a `RequestError`. `deadline` is by `perf_counter`. Cancelling gives up the place in the queue."""
        if self.fault:
            raise NotReady(self.fault)
        if not len(rows):
            return Scored(no_scores(self._signature), 0.0, 0.0, 0.0)
        start, loop, cut = perf_counter(), asyncio.get_running_loop(), self._budget.cut
        pieces = cut(rows) if rows.index.size <= INLINE_CELLS else await asyncio.to_thread(cut, rows)
        job = _Job(loop.create_future(), deadline, len(rows))
        self._queue.add(job, pieces, deadline)
        self._step_soon()  # not at once: every request read in this turn of the loop joins the batch
        try:
            await job.done
        except asyncio.CancelledError:
            self._queue.withdraw(job)
            raise
        scores = concatenate([job.scores[first] for first in sorted(job.scores)])
        return Scored.since(start, scores, job.collate, job.run)

    def close(self) -> None:
        self._runner.close()

    def _is_quick(self, rows: int, ids: int, requests: int) -> bool:
        """A crowd is judged by the line. Its size's own mean, once too high, would never get a run to correct it."""
        seconds = (requests > 1 and self._line.seconds(rows, ids)) or self._costs.predict(rows, ids)
        return seconds < self._inline_seconds and rows <= self._budget.rows and ids <= self._budget.ids

    def _step_soon(self) -> None:
        if not self._step_due and (not self._threaded or self._may_send_ahead()):
            self._step_due = True
            asyncio.get_running_loop().call_soon(self._step)

    def _may_send_ahead(self) -> bool:
        """Only a full batch: one that could still grow gains more by waiting."""
        return self._overlaps and len(self._threaded) == 1 and self._queue.fills_a_batch

    def _step(self) -> None:
        self._step_due, now = False, perf_counter()
        turn = self._queue.next_turn(now)
        self._time(turn, now)
        for job in turn.expired:
            self._fail(job, DeadlineExceeded("the request's time ran out while it was queued"))
        if self.fault:
            for job in turn.callers:
                self._fail(job, NotReady(self.fault))
        elif turn.pieces and (self._threaded or self._costs.predict(turn.rows, turn.ids) >= self._inline_seconds):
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
        try:
            ran = await self._runner.run_on_thread(map(Piece.take, turn.pieces), timeout)
        except Exception as error:
            self._blame(turn, error)
        else:
            self._deliver(turn, ran)
        self._threaded -= {asyncio.current_task()}
        self._go_on()

    def _deliver(self, turn: Turn[_Job], ran: Ran) -> None:
        for job, piece, scores in zip(turn.callers, turn.pieces, ran.scores, strict=True):
            if isinstance(scores, Flag):
                self._fail(job, scores.error(piece.first))
                continue
            job.scores[piece.first] = scores
            job.rows_left -= piece.rows
            job.collate += ran.collate
            job.run += ran.run
            if not job.rows_left and not job.done.done():
                job.done.set_result(None)

    def _blame(self, turn: Turn[_Job], error: Exception) -> None:
        """A lost device fails everybody. Otherwise the requests run again apart, and only the culprit fails."""
        drop_traceback(error)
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
                self._retry(job, self._budget.cut(piece.take(), piece.first))
            except RequestError as error:
                self._fail(job, error)

    def _retry(self, job: _Job, pieces: list[Piece]) -> None:
        """`pieces` take the place of one that failed."""
        if not job.done.done():
            self._queue.retry_alone(job, pieces, job.deadline)

    def _fail(self, job: _Job, error: RequestError) -> None:
        self._queue.withdraw(job)
        if not job.done.done():
            job.done.set_exception(error)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]
