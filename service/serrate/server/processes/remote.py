"""A front's side of a model: it joins the requests of one turn of the event loop, and divides their scores.

One engine serves many fronts, so its work must be for each message, and not for each request.
"""

import asyncio
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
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
from serrate.serving.batching.jobs import Done, Scored, Ticket
from serrate.serving.batching.scheduler import INLINE_CELLS
from serrate.serving.telemetry.metrics import ModelMetrics

MAX_HOLD_UP_SECONDS = 0.05


class EngineLink(Protocol):
    """What a front's models share of its link to the engine."""

    channel: Channel
    numbers: "itertools.count[int]"
    waiting: dict[int, "Sent"]
    audits: dict[int, asyncio.Future[Verdict]]
    fault: str | None


class _Request:
    """It is a Ticket. Once it has ended, `done` is None."""

    __slots__ = ("count", "deadline", "done", "rows", "seconds", "sent", "start")

    def __init__(self, sent: "Sent", rows: Rows, deadline: float, seconds: float, done: Done) -> None:
        self.sent, self.count, self.deadline, self.start = sent, len(rows.index), deadline, perf_counter()
        self.seconds = seconds  # what it was expected to add to the wait
        self.rows: Rows | None = rows  # until it is sent
        self.done: Done | None = done

    def cancel(self) -> None:
        self.sent.remote.withdraw(self)


@dataclass(slots=True, eq=False)
class Sent:
    """Requests that travel as one Rows."""

    remote: "RemoteScheduler"
    number: int
    members: list[_Request] = field(default_factory=list)
    rows: int = 0
    ids: int = 0
    unanswered: int = 0


class RemoteScheduler:
    """A scheduler in the engine's process, as a front sees it. Each answer brings news of its wait and its costs."""

    depth = 0  # the engine's process counts it

    def __init__(self, link: EngineLink, key: int, signature: Signature, settings: Settings, _: ModelMetrics) -> None:
        self._link, self._key, self._signature = link, key, signature
        self._outstanding, self._own_wait, self._engines_wait = 0, 0.0, 0.0
        self.cost, self._search_seconds = CostModel(), 0.0
        budget = Budget(signature, settings)
        self._limits = budget.rows, budget.ids
        self._most_rows = 0 if budget.alone else INLINE_CELLS // max(1, len(signature.sparse))  # that it joins
        self._unsent: list[Sent] = []
        self._open: dict[object, Sent] = {}  # those of them that may grow, by what their requests have in common
        self._cancelling: set[Sent] = set()
        self._flush_due = False

    @property
    def fault(self) -> str | None:
        return self._link.fault

    @property
    def wait(self) -> float:
        """With nothing outstanding no news would ever come, so the next request finds out."""
        return max(self._own_wait, self._engines_wait) if self._outstanding else 0.0

    def submit(self, rows: Rows, deadline: float, done: Done) -> Ticket:
        if self._link.fault:
            raise NotReady(self._link.fault)
        count, ids = len(rows.index), rows.lookups(self._signature)
        # A retrieval travels alone, since its answer has any number of rows. The engine batches it.
        sent = self._sent_for(
            (rows.shared, rows.widths(self._signature), rows.dense.layout), 0 if rows.search else count, ids
        )
        # Others pass a request that is split, so it holds them up for a moment at most.
        seconds = self._search_seconds if rows.search else min(self.cost.seconds(count, ids), MAX_HOLD_UP_SECONDS)
        request = _Request(sent, rows, deadline, seconds, done)
        sent.members.append(request)
        sent.rows, sent.ids, sent.unanswered = sent.rows + count, sent.ids + ids, sent.unanswered + 1
        self._outstanding += 1
        self._own_wait += request.seconds
        return request

    def on_answer(self, sent: Sent, members: Iterable[int], answer: Any, news: tuple[Any, ...] = ()) -> None:
        if news:
            self._engines_wait, self._limits, self._search_seconds, self.cost = *news[:3], CostModel(*news[3:])
        requests = [sent.members[member] for member in members]
        if isinstance(answer, RequestError):
            for request in requests:
                if done := self._end(request):
                    done(answer)
            return
        now, (columns, collate, run) = perf_counter(), answer
        scores = {name: Column(unpack(values), unpack(lengths)) for name, values, lengths in columns}
        parts = split(scores, [request.count for request in requests]) if len(requests) > 1 else [scores]
        for request, own in zip(requests, parts, strict=True):
            if done := self._end(request):
                done(Scored(own, max(0.0, now - request.start - collate - run), collate, run))

    def withdraw(self, request: _Request) -> None:
        was_sent = request.rows is None
        if self._end(request) and was_sent:
            self._cancelling.add(request.sent)
            self._flush_soon()

    def close(self) -> None:
        self._link.channel.send(("release", self._key))

    def _sent_for(self, kind: object, count: int, ids: int) -> Sent:
        """Requests join while they fit in a batch. Only those that share the same features do, so they stay hoisted."""
        sent, (most_rows, most_ids) = self._open.get(kind), self._limits
        if sent and count and sent.rows + count <= min(most_rows, self._most_rows) and sent.ids + ids <= most_ids:
            return sent
        sent = Sent(self, next(self._link.numbers))
        self._unsent.append(sent)
        if count:
            self._open[kind] = sent
        self._flush_soon()
        return sent

    def _flush_soon(self) -> None:
        if not self._flush_due:
            self._flush_due = True
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        channel, cancelling, unsent = self._link.channel, self._cancelling, self._unsent
        self._flush_due, self._cancelling, self._unsent, self._open = False, set(), [], {}
        for sent in cancelling:
            ended = [at for at, request in enumerate(sent.members) if not request.done] if sent.unanswered else None
            channel.send(("cancel", sent.number, ended))
        for sent in unsent:
            sent.members = [request for request in sent.members if request.done]
            if sent.members:
                self._send(sent)
        channel.flush()

    def _send(self, sent: Sent) -> None:
        link, members = self._link, sent.members
        if link.fault:
            return self.on_answer(sent, range(len(members)), NotReady(link.fault))
        try:
            rows = join([request.rows for request in members if request.rows is not None])
            arrays = rows.values, rows.weights, rows.lengths, rows.features, rows.index, *rows.dense.blocks
            packed = list(map(pack, arrays)), rows.dense.layout.key, rows.shared, rows.requests, rows.search
        except MemoryError:
            return self.on_answer(sent, range(len(members)), Overloaded("there is no memory to pass the request on"))
        for request in members:
            request.rows = None
        link.waiting[sent.number] = sent
        return link.channel.send(("score", sent.number, self._key, [request.deadline for request in members], *packed))

    def _end(self, request: _Request) -> Done | None:
        """Gives whom to tell, unless it had already ended."""
        done, sent = request.done, request.sent
        if done:
            request.done = request.rows = None
            self._outstanding -= 1
            self._own_wait = self._own_wait - request.seconds if self._outstanding else 0.0
            sent.unanswered -= 1
            if not sent.unanswered:
                self._link.waiting.pop(sent.number, None)
                sent.members = []  # they refer to it, and cycles are seldom collected
        return done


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
