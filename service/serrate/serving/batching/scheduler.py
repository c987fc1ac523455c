"""The loop that drives the policy: Rows in, Scores out. This is all that a front asks of an engine."""

import asyncio
import logging
import math
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING

from serrate.core.chunks import Budget, Chunk
from serrate.core.collate import Flag, concatenate
from serrate.core.rows import Rows, Scores, no_scores
from serrate.core.settings import Settings
from serrate.core.signature import Signature
from serrate.errors import DeadlineExceeded, DeviceLost, ModelError, NotReady, RequestError, TooLarge, drop_traceback
from serrate.serving.batching.cost import CostModel, Costs, SearchCosts
from serrate.serving.batching.jobs import Done, Job, RequestGroup, SomeDone, Ticket
from serrate.serving.batching.pipeline import Pipeline
from serrate.serving.batching.policy import Queue, ScheduledBatch
from serrate.serving.batching.runner import OnBatch, Ran, Runner

if TYPE_CHECKING:
    from serrate.engine.engine import Engine

log = logging.getLogger(__name__)

INLINE_CELLS = 50_000
"""A request of more rows times features than this is cut up off the event loop."""

MOST_SLOWDOWN = 8.0
_NO_SCORES = Flag, RequestError


class Scheduler:
    """Runs one batch at a time on a CPU, and keeps several in flight on a GPU. Use it from one event loop only.

    Under the GIL a thread hop costs as much as a small batch, so a CPU runs those on the loop itself. All others run
    on the engine's threads, and the loop goes on reading requests.
    """

    def __init__(
        self,
        signature: Signature,
        engine: "Engine",
        settings: Settings,
        on_batch: OnBatch,
        costs: Costs | None = None,
        search_costs: SearchCosts | None = None,
    ) -> None:
        self._signature, self._engine = signature, engine
        self._budget = Budget(signature, settings)
        self._queue: Queue[Job] = Queue(self._budget, settings.max_queue)
        self._costs, self._line = costs or Costs(engine.buckets), CostModel()
        self._search_costs, self._search_line = search_costs or SearchCosts(), CostModel()
        self._target, self._hang_seconds = settings.target_ms / 1000, settings.hang_seconds
        self._slowdown = 1.0  # how much longer than its cost a batch holds the queue up, with the loop busy too
        self._last: tuple[float, float] | None = None  # when the batch before started, and its cost
        self._refit()
        self._refit_searches()
        self._inline_seconds = settings.inline_ms / 1000 if engine.in_flight == 1 else 0.0
        self._runner = Runner(signature, engine, self._costs, self._search_costs, on_batch)
        self._step_due: asyncio.Handle | None = None
        self._changes: list[Callable[[], None]] = []
        self._pipeline = Pipeline(engine.in_flight)  # the batches that are off the loop
        self.fault: str | None = None
        """Why the engine will never run again, once that is so."""

    @property
    def depth(self) -> int:
        return self._queue.requests

    @property
    def batch_limits(self) -> tuple[int, int]:
        """The most rows and ids in a batch, for now."""
        return self._budget.rows, self._budget.ids

    @property
    def cost(self) -> CostModel:
        """What a request adds to the wait of those after it."""
        line, slowdown = self._line, self._slowdown
        return CostModel(line.fixed * slowdown * self._budget.alone, line.per_row * slowdown, line.per_id * slowdown)

    @property
    def search_seconds(self) -> float:
        """What a retrieval adds to the wait of those after it, with its share of a full batch's pass."""
        return (self._search_line.per_row + self._search_line.fixed / self._budget.searches) * self._slowdown

    @property
    def wait(self) -> float:
        """The seconds that a request would wait if it came now."""
        line, search, queue = self._line, self._search_line, self._queue
        seconds = line.per_row * queue.rows + line.per_id * queue.ids + self._pipeline.seconds
        if users := len(queue.searching):
            seconds += search.fixed * math.ceil(users / self._budget.searches) + search.per_row * users
        return (seconds + line.fixed * len(queue) if self._budget.alone else seconds) * self._slowdown

    def submit(self, rows: Rows, deadline: float, done: Done) -> Ticket:
        """Raises a `RequestError` for rows that it can't queue. `deadline` is by `perf_counter`."""
        job = Job(self._queue, len(rows.index), deadline, done)
        self._add(job, rows)
        return job

    def submit_joined(self, rows: Rows, deadlines: list[float], done: SomeDone) -> RequestGroup:
        """`submit`, for each of `rows.requests`. One that can't queue is told so through `done`, perhaps at once."""
        group = RequestGroup(self._queue, self._budget, rows, deadlines, done)
        self._add_members(group, group.start())
        return group

    def flush(self) -> None:
        """No more requests will come in this turn of the loop, so an idle engine need not wait for the next."""
        if self._step_due and not self._last:
            self._step_due.cancel()
            self._step()

    def between_requests(self, change: Callable[[], None]) -> None:
        """Calls `change`, which must not raise, as soon as no batch runs and no request is partly scored."""
        self._changes.append(change)
        self._step_soon()

    def close(self) -> None:
        self._runner.close()

    def _add(self, job: Job, rows: Rows) -> None:
        if self.fault:
            raise NotReady(self.fault)
        if not job.rows_left:
            asyncio.get_running_loop().call_soon(job.succeed, no_scores(self._signature), job.start)
        elif rows.index.size <= INLINE_CELLS:
            self._queue.add(job, self._budget.cut(rows), job.deadline)
            if not self._step_due:
                self._step_soon()  # not at once: every request read in this turn of the loop joins the batch
        else:
            cutting = asyncio.get_running_loop().run_in_executor(None, self._budget.cut, rows)
            cutting.add_done_callback(partial(self._queue_when_cut, job))

    def _add_members(self, group: RequestGroup, job: Job) -> None:
        """Requests that don't fit in one batch, or in the queue, are halved until they do."""
        try:
            rows = group.rows_of(job)
            if job.group is None or self.fault:
                self._add(job, rows)
            elif (chunk := self._as_one_chunk(rows)) and not 0 < self._queue.room < chunk.requests:
                self._queue.add(job, [chunk], job.deadline)
                self._step_soon()
            else:
                for half in group.halve(job):
                    self._add_members(group, half)
        except RequestError as error:
            drop_traceback(error)
            job.fail(error)
        except Exception as error:  # unanswered, the callers would wait for ever
            job.fail(ModelError(f"the engine failed on this request: {type(error).__name__}"))

    def _as_one_chunk(self, rows: Rows) -> Chunk | None:
        try:
            chunk = self._budget.whole(rows)
        except RequestError:  # about one of the requests
            return None
        return chunk if self._budget.fits(chunk) else None

    def _queue_when_cut(self, job: Job, cutting: asyncio.Future[list[Chunk]]) -> None:
        try:
            chunks = cutting.result()
            if job.done:
                self._queue.add(job, chunks, job.deadline)
                self._step_soon()
        except Exception as error:
            drop_traceback(error)
            job.fail(error if isinstance(error, RequestError) else TooLarge("there is no memory to split the request"))

    def _is_fast(self, batch: ScheduledBatch[Job]) -> bool:
        """Several requests are estimated by the linear cost model, since their size may be rare, and its mean stale."""
        rows, ids = batch.rows, batch.ids
        if batch.searches:
            return max(self._search_line.seconds(rows, 0), self._search_costs.predict(rows, 0)) < self._inline_seconds
        is_crowd = len(batch.chunks) > 1 or batch.chunks[0].requests > 1
        seconds = (is_crowd and self._line.seconds(rows, ids)) or self._costs.predict(rows, ids)
        return seconds < self._inline_seconds

    def _step_soon(self) -> None:
        pipeline = self._pipeline
        if not self._step_due and (not pipeline or pipeline.has_room(perf_counter(), self._queue.fills_a_batch)):
            self._step_due = asyncio.get_running_loop().call_soon(self._step)

    def _step(self) -> None:
        self._step_due, now = None, perf_counter()
        held = None
        if self._changes and any(job.scores for job in self._queue):
            held = {job for job in self._queue.split if not job.scores}  # or there might always be one
        elif self._changes and self._pipeline:
            return
        elif self._changes:
            while self._changes:
                self._changes.pop(0)()
            now, self._last = perf_counter(), None
        batch = self._queue.next_batch(now, self.cost, self._costs, held)
        cost = self._costs.expect(batch.rows, batch.ids) if batch.chunks else 0.0
        cost = self._search_line.seconds(batch.rows, 0) if batch.searches else cost
        self._time(cost, now)
        self._keep_current(now)
        for job in reversed(batch.expired):
            self._expire(job, now)
        if self.fault:
            for job in batch.callers:
                job.fail(NotReady(self.fault))
        elif batch.chunks and (self._pipeline or not self._is_fast(batch)):
            self._pipeline.launch(now, cost)
            timeout = self._hang_seconds * len(self._pipeline)  # it may wait for the batches before it
            self._runner.run_on_thread(map(Chunk.take, batch.chunks), timeout, partial(self._ran_on_thread, batch))
        elif batch.chunks:
            self._run_inline(batch)
        self._go_on()

    def _expire(self, job: Job, now: float) -> None:
        """Of several requests, those that still have time go first in the next batch."""
        late = DeadlineExceeded("the request's time ran out while it was queued, or left too little to score it")
        if (group := job.group) is None:
            return job.fail(late)
        expired = [member for member in job.members if group.deadlines[member] <= now]
        for part in group.divide(job, [expired, sorted({*job.members}.difference(expired))]):
            if part.deadline <= now:
                part.fail(late)
            else:
                self._queue.put_first(part, [self._budget.whole(group.rows_of(part))], part.deadline)
        return None

    def _go_on(self) -> None:
        if self._queue or self._changes:
            self._step_soon()  # sockets get their turn between batches
        elif not self._pipeline:
            self._last = None

    def _time(self, cost: float, now: float) -> None:
        if self._last:
            started, earlier = self._last
            self._slowdown += 0.1 * (min((now - started) / earlier, MOST_SLOWDOWN) - self._slowdown)
        self._last = (now, cost) if cost else None

    def _keep_current(self, now: float) -> None:
        self._budget.recover(now)
        if (buckets := self._engine.buckets) != self._costs.buckets:
            self._costs.set_buckets(buckets)
        if self._costs.line is not self._line:
            self._refit()

    def _refit(self) -> None:
        self._line = self._costs.line
        rows, ids = self._line.budget(self._target)
        self._budget.aim_for(self._costs.bucket_below(rows), ids)

    def _refit_searches(self) -> None:
        self._search_line = self._search_costs.line
        self._budget.searches = 1 if self._budget.alone else self._search_costs.most_users(self._target)

    def _run_inline(self, batch: ScheduledBatch[Job]) -> None:
        try:
            ran = self._runner.run_here(map(Chunk.take, batch.chunks))
        except Exception as error:
            self._blame(batch, error)
        else:
            self._deliver(batch, ran)

    def _ran_on_thread(self, batch: ScheduledBatch[Job], outcome: Ran | Exception) -> None:
        self._pipeline.finish(perf_counter(), outcome.collate if isinstance(outcome, Ran) else None)
        if isinstance(outcome, Ran):
            self._deliver(batch, outcome)
        else:
            self._blame(batch, outcome)
        self._go_on()

    def _deliver(self, batch: ScheduledBatch[Job], ran: Ran) -> None:
        now, (outcomes, collate, run) = perf_counter(), ran
        if batch.searches:
            self._refit_searches()
        for job, chunk, scores in zip(batch.callers, batch.chunks, outcomes, strict=True):
            if isinstance(scores, _NO_SCORES):
                job.fail(scores.error(chunk.first) if isinstance(scores, Flag) else scores)
                continue
            job.rows_left -= chunk.rows
            job.collate += collate
            job.run += run
            if isinstance(scores, list):
                _deliver_apart(job, scores, now)
                continue
            if job.rows_left or job.scores:
                job.scores[chunk.first] = scores
            if not job.rows_left:
                job.succeed(concatenate([job.scores[at] for at in sorted(job.scores)]) if job.scores else scores, now)

    def _blame(self, batch: ScheduledBatch[Job], error: Exception) -> None:
        """A lost device fails everybody. Otherwise the requests run again apart, and only the culprit fails."""
        drop_traceback(error)
        if isinstance(error, DeviceLost):
            self.fault = f"the engine is lost, and needs a restart: {_first_line(error)}"
            log.error("%s", self.fault)
            for job in batch.callers:
                job.fail(NotReady(self.fault))
        elif isinstance(error, MemoryError) and not (batch.searches and batch.rows > 1):
            self._make_smaller(batch)
        elif len(batch.callers) > 1:
            for job, chunk in zip(reversed(batch.callers), reversed(batch.chunks), strict=True):
                self._retry(job, [chunk])
        elif batch.callers[0].group is not None:
            self._retry_halves(batch.callers[0])
        elif isinstance(error, RequestError):
            batch.callers[0].fail(error)
        else:
            cause = f"{type(error).__name__}: {_first_line(error)}"
            log.error("the model failed on %d rows: %s", batch.rows, type(error).__name__)  # its message may hold ids
            batch.callers[0].fail(ModelError(f"the model failed on this request: {cause}"))

    def _make_smaller(self, batch: ScheduledBatch[Job]) -> None:
        job = batch.callers[0]
        if batch.rows == 1 or self._budget.alone:
            job.fail(TooLarge("there is no memory to score this, and it can't be split further; send less"))
            return
        self._budget.halve(batch.rows, batch.ids, perf_counter())
        log.warning("no memory for a batch of %d rows, so batches now end at %d", batch.rows, self._budget.rows)
        for job, chunk in zip(reversed(batch.callers), reversed(batch.chunks), strict=True):
            try:
                if job.group is None:
                    self._retry(job, self._budget.cut(chunk.take(), chunk.first))
                else:
                    self._retry_halves(job)
            except RequestError as error:
                job.fail(error)

    def _retry(self, job: Job, chunks: list[Chunk]) -> None:
        """`chunks` take the place of one that failed."""
        if job.done:
            self._queue.retry_alone(job, chunks, job.deadline)

    def _retry_halves(self, job: Job) -> None:
        group = job.group
        assert group is not None
        for half in reversed(group.halve(job)):
            self._retry(half, [self._budget.whole(group.rows_of(half))])


def _deliver_apart(job: Job, outcomes: list[Scores | Flag], now: float) -> None:
    """The job is several requests, and the model flagged some."""
    if (group := job.group) is None:  # one caller joined them itself
        return job.fail(next(outcome for outcome in outcomes if isinstance(outcome, Flag)).error())
    by_member = dict(zip(job.members, outcomes, strict=True))
    for own in group.divide(job, [[member] for member in job.members]):
        own.start, own.collate, own.run = job.start, job.collate, job.run
        if isinstance(outcome := by_member[own.members[0]], Flag):
            own.fail(outcome.error())
        else:
            own.succeed(outcome, now)
    return None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]
