"""Gathers the small requests to `/predict` that arrive whole in one turn of the event loop: HTTP's `CallGroup`."""

import asyncio
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Protocol, cast

import httptools

from serrate.core import extension
from serrate.errors import RequestError
from serrate.server.http.exchange import Exchange, first_lines, path_of
from serrate.server.http.predict import TIMEOUT, Endpoint, PredictCall, Respond, route_of, scored_headers, timeout_in
from serrate.server.http.replies import CONTENT_TYPE, Headers, closed, error_reply, id_line
from serrate.serving.admission import UNCOUNTED_BYTES
from serrate.serving.call import REQUEST_ID, ROUTE_KEY, Gateway, printable_id
from serrate.serving.group import CallGroup, GroupJob, Member
from serrate.serving.model import Model
from serrate.serving.telemetry.metrics import Stages
from serrate.wire.media import request_encoding, response_encoding
from serrate.wire.native import Found
from serrate.wire.request import Encoding

_COMMON = b"content-type", b"accept", b"authorization", b"x-api-key", TIMEOUT, b"connection"
"""The headers in which a group's members agree."""
_UNUSUAL = b"content-encoding", b"transfer-encoding", b"expect", b"upgrade", b"proxy-connection"


class Caller(Protocol):
    """A connection, whose first unanswered request is in a group."""

    def send_whole(self, answer: bytes) -> bool: ...
    def respond(self, status: int, headers: Headers, body: bytes) -> None: ...
    def advance(self) -> None: ...


class Head(NamedTuple):
    route: Endpoint
    headers: dict[bytes, bytes]
    timeout: float
    sent_as: Encoding
    answer_as: Encoding


class WholeExchange(Exchange):
    """A request that the extension has read, in place of httptools. It is a `Member` until it leaves."""

    method = b"POST"
    keep_alive = complete = submitted = True
    job: GroupJob | None = None
    _model: Model | None = None
    _outcome: Found | RequestError | None = None

    def __init__(self, caller: Caller, message: bytes, parts: tuple[Any, ...], arrived: float) -> None:
        self.caller, self._message, self._arrived = caller, message, arrived
        self._head, self.body, self.sent_id, self.route_key = parts

    @property
    def request_id(self) -> bytes | None:
        return self.sent_id and printable_id(self.sent_id)

    @property
    def size(self) -> int:
        return len(self.body)

    def leave(self, model: Model | None = None, outcome: Found | RequestError | None = None) -> None:
        self._model, self._outcome = model, outcome
        self.headers = _headers_in(self._message.partition(b"\r\n\r\n")[0])
        self.chunks, self.submitted = [self.body], False
        self.caller.advance()

    def begin(self, gateway: Gateway, respond: Respond) -> bool:
        head, model, outcome = _head_of(self._head), self._model, self._outcome
        assert head
        self.call = call = PredictCall(gateway, self.headers, self._arrived)
        if model and isinstance(outcome, tuple):
            call.found = model.decoder, outcome
        call.start(head.route, self.method, respond, model, outcome if isinstance(outcome, RequestError) else None)
        return True

    def abandon(self) -> None:
        if self.job:
            self.job.withdraw(self)
        else:
            super().abandon()


class _PredictGroup(CallGroup):
    def __init__(self, gateway: Gateway, head: Head) -> None:
        super().__init__(gateway, head.timeout, head.sent_as, head.answer_as)
        self.head = head

    def answer(self, members: Sequence[Member], bodies: list[bytes], stages: Stages, revision: str) -> None:
        headers = scored_headers(CONTENT_TYPE[self.answer_as], stages, revision)
        start = first_lines(200) + headers
        for member, body in zip(cast(Sequence[WholeExchange], members), bodies, strict=True):
            own = start + id_line(member.request_id) if member.sent_id else start
            if not member.caller.send_whole(b"%bcontent-length: %d\r\n\r\n%b" % (own, len(body), body)):
                member.caller.respond(200, closed(headers, body, member.request_id), body)

    def refuse(self, members: Sequence[Member], error: RequestError) -> None:
        status, headers, body = error_reply(error, self.head.headers.get(b"accept"))
        for member in cast(Sequence[WholeExchange], members):
            member.caller.respond(status, closed(headers, body, member.request_id), body)


class Gatherer:
    def __init__(self, gateway: Gateway) -> None:
        settings, self._gateway = gateway.settings, gateway
        self._groups: dict[bytes, _PredictGroup] = {}
        self._split: Callable[[bytes], tuple[Any, ...] | None] = lambda _: None
        if settings.native and not extension.MISSING and not settings.access_log:
            most = min(UNCOUNTED_BYTES, settings.max_body_bytes)
            self._split = extension.native.Splitter((*_COMMON, *_UNUSUAL), (REQUEST_ID, ROUTE_KEY), most).split

    def take(self, caller: Caller, message: bytes) -> Exchange | None:
        """None unless `message` is exactly one request that may join a group. It is submitted after this turn."""
        if (parts := self._split(message)) is None:
            return None
        if (group := self._groups.get(parts[0])) is None:
            if (head := _head_of(parts[0])) is None or self._gateway.tracer:
                return None
            if not self._groups:
                asyncio.get_running_loop().call_soon(self._submit)
            group = self._groups[parts[0]] = _PredictGroup(self._gateway, head)
        group.members.append(exchange := WholeExchange(caller, message, parts, group.arrived))
        return exchange

    def _submit(self) -> None:
        groups, self._groups, models = self._groups.values(), {}, set[Model]()
        for group in groups:
            route = group.head.route
            models.update(group.submit(route.name, route.version, group.head.headers))
        for model in models:
            model.scheduler.flush()


@lru_cache(maxsize=256)
def _head_of(common: bytes) -> Head | None:
    """`common` is the URL and the headers that a group shares. None where such a request needs a call of its own."""
    headers = _headers_in(common)
    if headers.keys() & _UNUSUAL or headers.get(b"connection", b"keep-alive").lower() != b"keep-alive":
        return None
    try:
        route = route_of(path_of(common.partition(b"\r\n")[0]))
        sent_as, timeout = request_encoding(headers.get(b"content-type"), b"{"), timeout_in(headers)
    except (RequestError, httptools.HttpParserError):
        return None
    if not route or route.call is not PredictCall or common.count(b"\r\n") != 1 + len(headers):  # one is repeated
        return None
    return Head(route, headers, timeout, sent_as, response_encoding(headers.get(b"accept"), sent_as))


def _headers_in(head: bytes) -> dict[bytes, bytes]:
    """The extension has checked its lines."""
    return {name.lower(): value for name, _, value in [line.partition(b": ") for line in head.splitlines()[1:]]}
