"""A front's side of a model: it joins the requests of one turn of the event loop, and divides their scores.

One engine serves many fronts, so its work must be for each message, and not for each request.
"""

import asyncio
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any, Protocol

from serrate.core.chunks import Budget
from serrate.core.collate import split
from serrate.core.processes.channel import Channel, pack, unpack
from serrate.core.rows import Column, Rows, join
from serrate.core.settings import Settings
from serrate.core.signature import Signature
from serrate.errors import NotReady, Overloaded, RequestError
from serrate.serving.audit import Excerpt, Verdict
from serrate.serving.batching.cost import CostModel
from serrate.serving.batching.jobs import Done, Scored, SomeDone, Ticket
from serrate.serving.batching.scheduler import INLINE_CELLS
from serrate.serving.telemetry.metrics import ModelMetrics

MAX_HOLD_UP_SECONDS = 0.05
NO_MEMORY = "there is no memory to pass the request on"


class EngineLink(Protocol):
    """What a front's models share of its link to the engine."""

    channel: Channel
    numbers: "itertools.count[int]"
    waiting: dict[int, "Sent"]
    audits: dict[int, asyncio.Future[Verdict]]
    fault: str | None


class Sent:
    """Requests that travel as one Rows, and wait as one `RequestGroup` in the engine's process. It is their ticket."""

    def __init__(self, remote: "RemoteScheduler", number: int, count: int, seconds: float, done: SomeDone) -> None:
        self.remote, self.number, self.done, self.start = remote, number, done, perf_counter()
        self.unanswered = set(range(count))
        self.seconds = seconds / count
        """What each was expected to add to the wait."""

    def cancel(self, members: Collection[int] | None = None) -> None:
        self.remote.withdraw(self, list(self.unanswered if members is None else self.unanswered.intersection(members)))


class _Request:
    """One that was submitted alone, and is joined to others. It is a Ticket. Once it has ended, `done` is None."""

    __slots__ = ("count", "deadline", "done", "place", "rows")

    def __init__(self, rows: Rows, deadline: float, done: Done) -> None:
        self.count, self.deadline = len(rows.index), deadline
        self.rows: Rows | None = rows  # until it is sent
        self.done: Done | None = done
        self.place: tuple[Sent, int] | None = None  # once it is

    def cancel(self) -> None:
        place, self.done, self.rows, self.place = self.place, None, None, None
        if place:
            place[0].cancel([place[1]])


@dataclass(slots=True)
class _Joining:
    members: list[_Request] = field(default_factory=list)
    rows: int = 0
    ids: int = 0


class RemoteScheduler:
    """A scheduler in the engine's process, as a front sees it. Each answer brings news of its wait and its costs."""

    depth = 0  # the engine's process counts it

    def __init__(self, link: EngineLink, key: int, signature: Signature, settings: Settings, _: ModelMetrics) -> None:
        self._link, self._key, self._signature = link, key, signature
        self._outstanding, self._sent_wait, self._unsent_wait, self._engines_wait = 0, 0.0, 0.0, 0.0
        self.cost, self._search_seconds = CostModel(), 0.0
        budget = Budget(signature, settings)
        self.batch_limits = budget.rows, budget.ids
        self._most_rows = 0 if budget.alone else INLINE_CELLS // max(1, len(signature.sparse))  # that it joins
        self._unsent: list[_Joining] = []
        self._open: dict[object, _Joining] = {}  # those of them that may grow, by what their requests have in common

    @property
    def fault(self) -> str | None:
        return self._link.fault

    @property
    def wait(self) -> float:
        """With nothing outstanding no news would ever come, so the next request finds out."""
        if not self._outstanding and not self._unsent:
            return 0.0
        return max(self._sent_wait + self._unsent_wait, self._engines_wait)

    def submit(self, rows: Rows, deadline: float, done: Done) -> Ticket:
        if self._link.fault:
            raise NotReady(self._link.fault)
        count, ids = len(rows.index), rows.lookups(self._signature)
        # A retrieval travels alone, since its answer has any number of rows. The engine batches it.
        kind = rows.shared, rows.widths(self._signature), rows.dense.layout
        joining = self._joining(kind, 0 if rows.search else count, ids)
        joining.members.append(request := _Request(rows, deadline, done))
        joining.rows, joining.ids = joining.rows + count, joining.ids + ids
        self._unsent_wait += self._seconds(rows, ids, 1)
        return request

    def submit_joined(self, rows: Rows, deadlines: list[float], done: SomeDone) -> Sent:
        link, count = self._link, len(deadlines)
        seconds = self._seconds(rows, rows.lookups(self._signature), count)
        number = next(link.numbers)
        sent = link.waiting[number] = Sent(self, number, count, seconds, done)
        self._outstanding, self._sent_wait = self._outstanding + count, self._sent_wait + seconds
        try:
            if link.fault:
                raise NotReady(link.fault)
            arrays = rows.values, rows.weights, rows.lengths, rows.features, rows.index, *rows.dense.blocks
            packed = list(map(pack, arrays)), rows.dense.layout.key, rows.shared, rows.requests, rows.search
            items = rows.items and (rows.items.names, pack(rows.items.positions))
            link.channel.send(("score", number, self._key, deadlines, *packed, items))
        except (NotReady, MemoryError) as error:
            self.on_answer(sent, range(count), error if isinstance(error, NotReady) else Overloaded(NO_MEMORY))
        return sent

    def flush(self) -> None:
        unsent, self._unsent, self._open, self._unsent_wait = self._unsent, [], {}, 0.0
        for joining in unsent:
            if members := [request for request in joining.members if request.done]:
                self._send(members)
        self._link.channel.flush()

    def on_answer(self, sent: Sent, members: Sequence[int], answer: Any, news: tuple[Any, ...] = ()) -> None:
        if news:
            self._engines_wait, self.batch_limits, self._search_seconds, self.cost = *news[:3], CostModel(*news[3:])
        if not isinstance(answer, RequestError):
            columns, collate, run = answer
            scores = {name: Column(unpack(values), unpack(lengths)) for name, values, lengths in columns}
            answer = Scored(scores, max(0.0, perf_counter() - sent.start - collate - run), collate, run)
        self._end(sent, members)
        sent.done(members, answer)

    def withdraw(self, sent: Sent, members: list[int]) -> None:
        if members:
            self._end(sent, members)
            self._link.channel.send(("cancel", sent.number, members if sent.unanswered else None))

    def close(self) -> None:
        self._link.channel.send(("release", self._key))

    def _seconds(self, rows: Rows, ids: int, requests: int) -> float:
        """Others pass a request that is split, so it holds them up for a moment at most."""
        if rows.search:
            return self._search_seconds
        return min(self.cost.seconds(len(rows.index), ids), MAX_HOLD_UP_SECONDS * requests)

    def _joining(self, kind: object, count: int, ids: int) -> _Joining:
        """Requests join while they fit in a batch. Only those that share the same features do, so they stay hoisted."""
        found, (most_rows, most_ids) = self._open.get(kind), self.batch_limits
        if found and count and found.rows + count <= min(most_rows, self._most_rows) and found.ids + ids <= most_ids:
            return found
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self.flush)
        self._unsent.append(found := _Joining())
        if count:
            self._open[kind] = found
        return found

    def _send(self, members: list[_Request]) -> None:
        try:
            rows = join([request.rows for request in members if request.rows is not None])
        except MemoryError:
            return _divide(members, range(len(members)), Overloaded(NO_MEMORY))
        sent = self.submit_joined(rows, [request.deadline for request in members], partial(_divide, members))
        for at, request in enumerate(members):
            request.rows, request.place = None, (sent, at) if request.done else None
        return None

    def _end(self, sent: Sent, members: Sequence[int]) -> None:
        before = len(sent.unanswered)
        sent.unanswered.difference_update(members)
        self._outstanding -= (ended := before - len(sent.unanswered))
        self._sent_wait = self._sent_wait - ended * sent.seconds if self._outstanding else 0.0
        if not sent.unanswered:
            self._link.waiting.pop(sent.number, None)


def _divide(joined: list[_Request], members: Sequence[int], outcome: Scored | RequestError) -> None:
    requests = [joined[member] for member in members]
    outcomes: Sequence[Scored | RequestError] = [outcome] * len(requests)
    if isinstance(outcome, Scored) and len(requests) > 1:
        parts = split(outcome.scores, [request.count for request in requests])
        outcomes = [Scored(part, outcome.queue, outcome.collate, outcome.run) for part in parts]
    for request, own in zip(requests, outcomes, strict=True):
        done, request.done, request.place = request.done, None, None
        if done:
            done(own)


class RemoteAudits:
    """The engine's `Auditing`, as a front sees it."""

    def __init__(self, link: EngineLink, key: int) -> None:
        self._link, self._key = link, key

    async def audit(self, excerpt: Excerpt) -> Verdict:
        link, number = self._link, next(self._link.numbers)
        if link.fault:
            return Verdict("skipped")
        link.audits[number] = asyncio.get_running_loop().create_future()
        link.channel.send(("audit", number, self._key, excerpt))
        return await link.audits[number]

    def close(self) -> None:
        """Its scheduler releases the model."""
