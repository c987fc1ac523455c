"""What waits in the queue: a request, or several small ones that came joined."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from time import perf_counter
from typing import Protocol

from msgspec import Struct

from serrate.core.chunks import Budget
from serrate.core.rows import Rows, Scores
from serrate.errors import RequestError
from serrate.serving.batching.policy import Queue


class Scored(Struct, gc=False):
    """A request's scores, and its seconds in each stage. A batch's time counts in full for each request in it."""

    scores: Scores
    queue: float
    collate: float
    run: float


Done = Callable[[Scored | RequestError], None]
"""Hears how a request ended: once, on the event loop, and never before `submit` has returned. It must not raise."""

SomeDone = Callable[[Sequence[int], Scored | RequestError], None]
"""Hears how some members of a group ended: all with one error, or with their scores end to end. It must not raise."""


class Ticket(Protocol):
    def cancel(self) -> object:
        """Give up the place in the queue. `Done` is then not called."""


class GroupTicket(Protocol):
    def cancel(self, members: Collection[int] | None = None) -> None:
        """Some members, or all, give up their place. One that is already running may still be answered."""


class Job:
    __slots__ = ("collate", "deadline", "done", "group", "members", "queue", "rows_left", "run", "scores", "start")

    def __init__(self, queue: "Queue[Job]", rows: int, deadline: float, done: Done | None) -> None:
        self.queue, self.rows_left, self.deadline, self.done = queue, rows, deadline, done
        self.scores: dict[int, Scores] = {}  # of the chunks that have run, by their first row
        self.start, self.collate, self.run = perf_counter(), 0.0, 0.0
        self.group: RequestGroup | None = None
        """Set while the job is several requests. They are then one chunk, and go separate ways on any trouble."""
        self.members: Sequence[int] = ()
        """Its requests' positions, where they came in a group."""

    def cancel(self) -> None:
        self.done = None
        self.queue.withdraw(self)

    def succeed(self, scores: Scores, now: float) -> None:
        """The time that no batch took was spent in the queue. chunks that overlap may add up to more than all of it."""
        if done := self.done:
            self.done = None
            done(Scored(scores, max(0.0, now - self.start - self.collate - self.run), self.collate, self.run))

    def fail(self, error: RequestError) -> None:
        if done := self.done:
            self.cancel()
            done(error)


class RequestGroup:
    """Requests that came as one Rows. While all goes well they are one job, so nothing is done for each of them."""

    def __init__(self, queue: Queue[Job], budget: Budget, rows: Rows, deadlines: list[float], done: SomeDone) -> None:
        self._queue, self._budget, self._done = queue, budget, done
        self._rows, self._counts = rows, rows.requests or [len(rows)]
        self.deadlines = deadlines
        self._jobs: set[Job] = set()
        self._cancelled: set[int] = set()

    @property
    def ended(self) -> bool:
        """Whether every member is answered or cancelled."""
        return not self._jobs

    def start(self) -> Job:
        return self._job(range(len(self._counts)))

    def rows_of(self, job: Job) -> Rows:
        return self._rows if len(job.members) == len(self._counts) else self._rows.take_requests(job.members)

    def divide(self, job: Job, groups: Sequence[Sequence[int]]) -> list[Job]:
        """Replaces a job that is not in the queue with one for each group of its members, less the cancelled."""
        job.done = None
        self._jobs.discard(job)
        wanted = [[member for member in group if member not in self._cancelled] for group in groups]
        return [self._job(members) for members in wanted if members]

    def halve(self, job: Job) -> list[Job]:
        middle = len(job.members) // 2
        return self.divide(job, [job.members[:middle], job.members[middle:]])

    def cancel(self, members: Collection[int] | None = None) -> None:
        self._cancelled.update(range(len(self._counts)) if members is None else members)
        for job in list(self._jobs):
            left = [member for member in job.members if member not in self._cancelled]
            if not left:
                job.cancel()
                self._jobs.remove(job)
            elif len(left) < len(job.members) and job in self._queue:
                self._assign(job, left)
                self._queue.replace(job, self._budget.whole(self.rows_of(job)), job.deadline)

    def _job(self, members: Sequence[int]) -> Job:
        job = Job(self._queue, 0, 0.0, None)
        job.done = partial(self._end, job)
        self._assign(job, members)
        self._jobs.add(job)
        return job

    def _assign(self, job: Job, members: Sequence[int]) -> None:
        job.members, job.group = members, self if len(members) > 1 else None
        job.rows_left = sum(map(self._counts.__getitem__, members))
        job.deadline = min(map(self.deadlines.__getitem__, members))

    def _end(self, job: Job, outcome: Scored | RequestError) -> None:
        self._jobs.remove(job)
        self._done(job.members, outcome)
