"""Who waits, and who goes in the next batch. Pure logic: no I/O, and no clock of its own."""

import math
import sys
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from operator import add, gt
from typing import Generic, TypeVar

from serrate.core.chunks import Budget, Chunk
from serrate.errors import Overloaded
from serrate.serving.batching.cost import CostModel, Costs

Caller = TypeVar("Caller", bound=Hashable)
PIECES_AHEAD = 4
TIME_TO_SPARE = 1.5
"""A split request that keeps another waiting starts only if it has this much more time left than it needs."""
_FREE = CostModel()


@dataclass(slots=True)
class ScheduledBatch(Generic[Caller]):
    """One batch: `chunks[i]` belongs to `callers[i]`."""

    callers: list[Caller] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    rows: int = 0
    ids: int = 0
    searches: bool = False  # whether its rows are the users of retrievals
    expired: list[Caller] = field(default_factory=list)  # dropped from the queue on the way


class Queue(Generic[Caller]):
    """First come, first served, but a split request goes to the back after each chunk, so that others get through.

    It yields to an older split request that has no more left: taking turns, a crowd of them would all end late.
    """

    def __init__(self, budget: Budget, capacity: int) -> None:
        self._budget = budget
        self._capacity = capacity
        self._waiting: OrderedDict[Caller, tuple[list[Chunk], float, int, int, int]] = OrderedDict()
        """Each one's chunks (the next is last), deadline, and share of `rows`, `ids` and `requests`."""
        self.requests = 0
        """How many are waiting. A caller may stand for several."""
        self.rows = self.ids = 0
        """The work ahead of a newcomer. Of a split request only the first few chunks count, since others pass it."""
        self.searching: set[Caller] = set()
        """Those that wait for a retrieval, which costs far more than its one row."""
        self._split: dict[Caller, int] = {}  # those with several chunks left, and how many; the oldest first
        self._suspects: set[Caller] = set()  # their next chunk runs by itself

    def __len__(self) -> int:
        return len(self._waiting)

    def __contains__(self, caller: Caller) -> bool:
        return caller in self._waiting

    def __iter__(self) -> Iterator[Caller]:
        return iter(self._waiting)

    @property
    def split(self) -> Collection[Caller]:
        """Those that have several chunks left."""
        return self._split.keys()

    @property
    def room(self) -> int:
        """How many more requests may wait."""
        return self._capacity - self.requests

    @property
    def fills_a_batch(self) -> bool:
        """Whether more requests could not make the next batch larger."""
        budget = self._budget
        return bool(self._waiting) and (budget.alone or self.rows >= budget.rows or self.ids >= budget.ids)

    def add(self, caller: Caller, chunks: list[Chunk], deadline: float) -> None:
        if self.requests + chunks[0].requests > self._capacity:
            raise Overloaded(f"the queue is full, with {self._capacity} requests waiting; try again shortly")
        self._enter(caller, chunks[::-1], deadline)

    def withdraw(self, caller: Caller) -> None:
        """Forget whatever `caller` still has waiting."""
        self._leave(caller)
        self._suspects.discard(caller)
        self._split.pop(caller, None)
        self.searching.discard(caller)

    def replace(self, caller: Caller, chunk: Chunk, deadline: float) -> None:
        """A caller that is waiting keeps its place, with this in place of what it had."""
        self._uncount(*self._waiting[caller][2:])
        self._enter(caller, [chunk], deadline)

    def put_first(self, caller: Caller, chunks: list[Chunk], deadline: float) -> None:
        """For a caller that has had its turn, and did not get through."""
        self._enter(caller, self._leave(caller) + chunks[::-1], deadline)
        self._waiting.move_to_end(caller, last=False)

    def retry_alone(self, caller: Caller, chunks: list[Chunk], deadline: float) -> None:
        """Put a caller's part of a failed batch back at the front. Its first chunk runs by itself."""
        self.put_first(caller, chunks, deadline)
        self._suspects.add(caller)

    def next_batch(
        self, now: float, cost: CostModel = _FREE, costs: Costs | None = None, held: Collection[Caller] | None = None
    ) -> ScheduledBatch[Caller]:
        """As much as fits of what is waiting, a chunk per caller at most. It never holds out for more.

        A batch is of retrievals or of rows, as its first chunk is, and the other kind keeps its place for a later one.
        So does a chunk of other widths, since padding can change a score, and so do the callers that are `held`.
        """
        budget, waiting = self._budget, self._waiting
        yielding = held if held is not None else self._yielding() if self._split else ()
        batch: ScheduledBatch[Caller] = ScheduledBatch()
        bounded: tuple[int, ...] = (0,) * len(budget.ceilings)
        searching, most_rows = self.searching, budget.rows
        for caller, (chunks, deadline, _, _, _) in waiting.items():
            if deadline <= now or (yielding and not chunks[-1].first and _is_hopeless(chunks, deadline - now, cost)):
                batch.expired.append(caller)
                continue
            chunk, alone = chunks[-1], budget.alone or caller in self._suspects
            if caller in yielding or (chunk.widths and batch.chunks and chunk.widths != batch.chunks[0].widths):
                continue
            if searching and (caller in searching) != batch.searches:
                if batch.chunks:
                    continue
                batch.searches, most_rows = True, min(budget.rows, budget.searches)
            rows, ids = batch.rows + chunk.rows, batch.ids + chunk.ids
            if bounded:
                bounded = tuple(map(add, bounded, chunk.bounded))
            full = rows > most_rows or ids > budget.ids or (bounded and any(map(gt, bounded, budget.ceilings)))
            if batch.chunks and (alone or full):
                if costs and costs.buckets and not batch.searches:
                    self._trim(batch, costs)
                break
            batch.callers.append(caller)
            batch.chunks.append(chunks.pop())
            batch.rows, batch.ids = rows, ids
            if alone:
                self._suspects.discard(caller)
                break
        for caller in batch.expired:
            self.withdraw(caller)
        for caller in batch.callers:
            chunks, deadline, rows, ids, requests = waiting.pop(caller)
            self.rows, self.ids, self.requests = self.rows - rows, self.ids - ids, self.requests - requests
            if chunks:
                self._enter(caller, chunks, deadline)
        if batch.searches:
            searching.difference_update(batch.callers)
        return batch

    def _trim(self, batch: ScheduledBatch[Caller], costs: Costs) -> None:
        """Another batch will follow. Leave to it what spills over a bucket, if each row is then cheaper."""
        bucket, rows, ids, count = costs.bucket_below(batch.rows), batch.rows, batch.ids, len(batch.chunks)
        while count and rows > bucket:
            count -= 1
            rows, ids = rows - batch.chunks[count].rows, ids - batch.chunks[count].ids
        if count and costs.expect(rows, ids) * batch.rows < costs.expect(batch.rows, batch.ids) * rows:
            while len(batch.chunks) > count:
                self._waiting[batch.callers.pop()][0].append(batch.chunks.pop())
            batch.rows, batch.ids = rows, ids

    def _yielding(self) -> set[Caller]:
        least = accumulate(self._split.values(), min, initial=sys.maxsize)
        return {caller for (caller, left), older in zip(self._split.items(), least, strict=False) if left >= older}

    def _enter(self, caller: Caller, chunks: list[Chunk], deadline: float) -> None:
        if len(chunks) > 1:
            self._split[caller] = len(chunks)
        elif self._split:
            self._split.pop(caller, None)
        rows = ids = 0
        for chunk in chunks[-PIECES_AHEAD:]:
            rows, ids = rows + chunk.rows, ids + chunk.ids
        requests = chunks[-1].requests
        if chunks[-1].source.search:
            self.searching.add(caller)
        self._waiting[caller] = chunks, deadline, rows, ids, requests
        self.rows, self.ids, self.requests = self.rows + rows, self.ids + ids, self.requests + requests

    def _leave(self, caller: Caller) -> list[Chunk]:
        chunks, _, rows, ids, requests = self._waiting.pop(caller, None) or ([], 0, 0, 0, 0)
        self._uncount(rows, ids, requests)
        return chunks

    def _uncount(self, rows: int, ids: int, requests: int) -> None:
        self.rows, self.ids, self.requests = self.rows - rows, self.ids - ids, self.requests - requests


def _is_hopeless(chunks: list[Chunk], seconds: float, cost: CostModel) -> bool:
    if len(chunks) == 1 or seconds == math.inf:
        return False
    return TIME_TO_SPARE * sum(cost.seconds(chunk.rows, chunk.ids) for chunk in chunks) > seconds
