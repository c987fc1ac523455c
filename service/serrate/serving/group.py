"""The small requests of one turn of the event loop, which take a `Call`'s steps together.

Python then runs once for a batch, and not once for each request. A request that needs steps of its own, such as a
filter, a retrieval or an explanation of its mistake, leaves the group and goes on as a `Call` of its own.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Sequence
from time import perf_counter
from typing import Protocol

from serrate.core.collate import split
from serrate.core.rows import Scores
from serrate.errors import CallerLeft, Overloaded, RequestError, drop_traceback
from serrate.serving.answered import Answered, internal_error, tell
from serrate.serving.batching.jobs import GroupTicket, Scored
from serrate.serving.call import ENDLESS_SECONDS, Gateway, out_of_time
from serrate.serving.model import Model
from serrate.serving.telemetry.metrics import Stages
from serrate.wire.columns import Columns
from serrate.wire.decode import Alone, Joined
from serrate.wire.encode import encode_each
from serrate.wire.native import Found
from serrate.wire.request import Encoding, Request

MOST_MEMBERS = 128
"""In one job. A larger crowd is admitted in parts, so that each part meets the queue that those before it made."""


class Member(Protocol):
    body: bytes
    route_key: bytes | None
    job: "GroupJob | None"
    """Set while it waits for its scores."""

    @property
    def request_id(self) -> bytes | None: ...

    def leave(self, model: Model | None = None, outcome: Found | RequestError | None = None) -> None:
        """Go on alone: with that version if one has been drawn, and with its body as read or an error to end in."""


class CallGroup(ABC):
    """Requests with the same route and headers. A protocol fills `members`, and then calls `submit`."""

    def __init__(self, gateway: Gateway, timeout: float, sent_as: Encoding, answer_as: Encoding) -> None:
        self.gateway, self.timeout, self.sent_as, self.answer_as = gateway, timeout, sent_as, answer_as
        self.arrived = perf_counter()
        self.members: list[Member] = []

    @abstractmethod
    def answer(self, members: Sequence[Member], bodies: list[bytes], stages: Stages, revision: str) -> None: ...

    @abstractmethod
    def refuse(self, members: Sequence[Member], error: RequestError) -> None: ...

    def submit(self, name: str | None, version: str | None, headers: dict[bytes, bytes]) -> list[Model]:
        """Checks the key, finds the model, and admits, decodes and queues the requests. Gives the models."""
        members, self.members = self.members, []
        try:
            if self.gateway.keys:
                self.gateway.keys.require(headers)
            by_model = self._route(members, name, version)
        except Exception:
            by_model = {}
            for member in members:
                member.leave()
        for model, own in by_model.items():
            for first in range(0, len(own), MOST_MEMBERS):
                self._admit(model, own[first : first + MOST_MEMBERS])
        return list(by_model)

    def fail(self, model: Model, members: Sequence[Member], error: RequestError) -> None:
        drop_traceback(error)
        if error.status == 500:  # each is logged, with its own request id
            for member in members:
                member.leave(model, error)
        elif members:
            model.metrics.record_request(error.status, perf_counter() - self.arrived, error.code, len(members))
            self.refuse(members, error)

    def decode(self, model: Model, body: bytes) -> Request:
        return model.decoder.decode(body, self.sent_as)

    def columns(self, model: Model, body: bytes) -> Columns:
        return model.decoder.columns(body, self.sent_as)

    def _route(self, members: list[Member], name: str | None, version: str | None) -> dict[Model, list[Member]]:
        catalogue = self.gateway.catalogue
        model = catalogue.resolve(name, version)
        if version is not None or not catalogue.splits_traffic(model.name):
            return {model: members}
        by_model = defaultdict[Model, list[Member]](list)
        for member in members:
            by_model[catalogue.resolve(name, None, member.route_key)].append(member)
        return by_model

    def _admit(self, model: Model, members: list[Member]) -> None:
        try:
            self.gateway.admission.admit(model, 0, self.timeout, self.arrived)
        except RequestError as error:
            return self.fail(model, members, error)
        start, (joined, alone) = perf_counter(), self._read(model, members)
        if len(members) > 1:
            room = self.gateway.admission.room(model, _seconds(model, joined, alone, len(members)), self.timeout)
            if room < len(members):
                self.fail(model, members[room:], Overloaded("the model has no time for the request; try again shortly"))
                joined, alone = self._read(model, members := members[:room])
        decoding = perf_counter() - start
        for at, found in alone:  # first, since each is admitted again, and the others would have taken its room
            members[at].leave(model, found)
        for positions, request in joined:
            own = members if len(positions) == len(members) else [members[at] for at in positions]
            GroupJob(self, model, own, request, decoding)
        return None

    def _read(self, model: Model, members: list[Member]) -> tuple[Joined, Alone]:
        try:
            return model.decoder.decode_group([member.body for member in members], self.sent_as, model.join_limits)
        except Exception as error:  # only the request that is the cause meets it again
            internal_error(error)
            return [], [(at, None) for at in range(len(members))]


def _seconds(model: Model, joined: Joined, alone: Alone, count: int) -> list[float]:
    """What each request would add to the wait, where that is known."""
    seconds, cost = [0.0] * count, model.scheduler.cost
    parts = [(positions, request.rows) for positions, request in joined]
    for positions, rows in parts + [([at], found[0].rows) for at, found in alone if found]:
        each = cost.seconds(len(rows), rows.lookups(model.signature)) / len(positions)
        if len(positions) == count:
            return [each] * count
        for at in positions:
            seconds[at] = each
    return seconds


class GroupJob:
    """Members whose rows were joined, from the queue to their answers. It holds the model until the last has ended."""

    def __init__(
        self, group: CallGroup, model: Model, members: list[Member], request: Request, decoding: float
    ) -> None:
        self._group, self._model, self._members, self._request = group, model, members, request
        self._decoding, self._decoded_for, self._decoder = decoding, model.info, model.decoder
        self._waiting = len(members)
        self._deadline = group.arrived + group.timeout if group.timeout < ENDLESS_SECONDS else math.inf
        for member in members:
            member.job = self
        model.users += len(members)
        if self._deadline != math.inf:
            group.gateway.deadlines.add(self._deadline, self._run_out_of_time)
        self._ticket: GroupTicket | None = None
        try:
            ticket = model.submit_joined(request, [self._deadline] * len(members), self._ended)
        except Exception as error:  # unanswered, the callers would wait for ever
            self._ended(range(len(members)), internal_error(error))
        else:
            self._ticket = ticket if self._waiting else None

    def withdraw(self, member: Member) -> None:
        """Its caller has left."""
        self._cancel([self._members.index(member)], CallerLeft("the caller left"))

    def _run_out_of_time(self) -> None:
        self._cancel(range(len(self._members)), out_of_time(self._group.timeout))

    def _cancel(self, positions: Sequence[int], error: RequestError) -> None:
        if self._ticket:
            self._ticket.cancel(positions)
            self._ended(positions, error)

    def _ended(self, positions: Sequence[int], outcome: Scored | RequestError) -> None:
        """Scores are of all those positions, even of one that was withdrawn while it ran."""
        group, model = self._group, self._model
        members = [member for at in positions if (member := self._members[at]).job]
        self._release(members)
        if isinstance(outcome, RequestError):
            group.fail(model, members, outcome)
        elif (revision := model.revision_of(self._request, self._decoded_for)) is None:
            for member in members:
                member.leave(model)
        elif members:
            self._answer(positions, members, outcome, revision)

    def _release(self, members: list[Member]) -> None:
        for member in members:
            member.job = None
        self._model.users -= len(members)
        self._waiting -= len(members)
        if not self._waiting:
            self._ticket = None  # it refers to this, and cycles are seldom collected
            if self._deadline != math.inf:
                self._group.gateway.deadlines.discard(self._deadline, self._run_out_of_time)

    def _alone(self, member: Member) -> Request:
        return self._decoder.decode(member.body, self._group.sent_as)

    def _answer(self, positions: Sequence[int], members: list[Member], scored: Scored, revision: str) -> None:
        group, model, request, start = self._group, self._model, self._request, perf_counter()
        places: Sequence[int] = range(len(members))  # of each member among `positions`
        try:
            bodies = encode_each(model.name, model.version, scored.scores, request, positions, group.answer_as)
        except Exception as error:
            return group.fail(model, members, internal_error(error))
        if len(members) < len(positions):
            places = [place for place, at in enumerate(positions) if self._members[at] in members]
            bodies = [bodies[place] for place in places]
        stages = Stages(self._decoding, scored.queue, scored.collate, scored.run, (now := perf_counter()) - start)
        group.answer(members, bodies, stages, revision)
        model.metrics.record_request(200, now - group.arrived, None, len(members))
        if (uses := request.rule_uses) and len(members) < len(self._members):
            uses = sum((Counter(self._alone(member).rule_uses) for member in members), Counter())
        model.metrics.record_answer(stages, uses, request.had_unknown, len(members))
        model.metrics.record_scores(scored.scores)
        each = list[Scores]()
        for listener in group.gateway.after_answer:
            for at in listener.sample(model, len(members)):
                each, member = each or split(scored.scores, request.rows.counts_of(positions)), members[at]
                sent = revision, member.request_id, member.body, self._alone(member)
                tell(listener, Answered(model, *sent, each[places[at]], stages, group.decode, group.columns))
        return None
