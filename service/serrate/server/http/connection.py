"""One HTTP/1.1 connection, in place of uvicorn's own protocol.

uvicorn's own spends more on a request than a small model does, writes each answer in two system calls, and waits for
ever on a stalled upload. This one answers in one write, bounds every wait, and cancels a request whose caller has left.
"""

import asyncio
import math
import socket
from collections import deque
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, cast

import httptools
from starlette.types import ASGIApp
from uvicorn.server import ServerState

from serrate.errors import MalformedBody, Overloaded, RequestError, TooLarge, UploadTimeout
from serrate.server.http.backoff import Backoff
from serrate.server.http.exchange import Exchange, first_lines
from serrate.server.http.groups import Gatherer
from serrate.server.http.replies import Headers, closed, error_reply
from serrate.serving.call import Gateway

KEEP_ALIVE_SECONDS = 75  # above the usual load balancer's 60, so that it is the one to close an idle connection
SLOWEST_UPLOAD = 1e6  # bytes a second, after the first `--stall-seconds`
GRACE_SECONDS = 0.5
PROBE_SECONDS = 0.02
MAX_HEAD_BYTES = 64 * 1024
_FIRST_BYTES = b"HTTP/1.1 "  # of any answer


@dataclass(frozen=True)
class Site:
    """What the connections of one server share. `app` has the routes that score nothing."""

    gateway: Gateway
    app: ASGIApp
    state: ServerState
    gatherer: Gatherer
    backoff: Backoff = field(default_factory=Backoff)


class Connection(asyncio.Protocol):
    def __init__(self, site: Site, keep_alive: bool) -> None:
        self._site, self._stall_seconds = site, site.gateway.settings.stall_seconds
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpRequestParser(self)
        self._url = b""
        self._headers: dict[bytes, bytes] = {}
        self._arriving: Exchange | None = None  # its head is in, and its body is not
        self._unanswered: deque[Exchange] = deque()  # more than one only where a caller pipelines
        self._fault: RequestError | None = None  # in what came after them, so it is the last answer
        self._task: asyncio.Task[None] | None = None
        self._began: float | None = None  # when the request that is arriving did
        self._heard = monotonic()
        self._body_bytes = self._unsent = 0
        self._other_bytes = 0  # read since a request began or a body last grew, which the parser may be hoarding
        self._sent_early = 0  # bytes of the next answer
        self._lingering_since: float | None = None
        self._writable, self._backing_off, self._at_eof = True, False, False
        self._closing = not keep_alive

    # What the event loop and uvicorn call.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._tls = bool(transport.get_extra_info("sslcontext"))
        self._site.state.connections.add(cast(Any, self))
        self._timer = self._loop.call_later(self._stall_seconds / 4, self._check_time)

    def connection_lost(self, _: Exception | None) -> None:
        self._site.state.connections.discard(cast(Any, self))
        self._timer.cancel()
        self._abandon()
        del self._parser  # it refers back to this connection

    def data_received(self, data: bytes) -> None:
        self._heard = monotonic()
        if self._fault or self._lingering_since:
            return
        is_idle = self._began is None and not self._unanswered and self._writable and not self._closing
        if is_idle and (exchange := self._site.gatherer.take(self, data)):
            self._unanswered.append(exchange)
            self._other_bytes = 0
            return
        self._other_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            self._fault = MalformedBody(f"the request is not valid HTTP: {error}")
        if self._other_bytes > MAX_HEAD_BYTES and not self._fault:
            self._fault = TooLarge(f"the request's headers are over the limit of {MAX_HEAD_BYTES} bytes")
        self.advance()

    def eof_received(self) -> bool:
        """A caller who has closed only its own half still gets its answers. TLS has no such thing here."""
        if self._tls or self._lingering_since or not self._unanswered:
            return False
        self._at_eof = self._closing = True
        if self._arriving:
            self._fault = MalformedBody(f"the connection ended {self._body_bytes} bytes into the body, which is longer")
        self._loop.call_later(PROBE_SECONDS, self._probe)
        self._loop.call_soon(self.advance)
        return True

    def pause_writing(self) -> None:
        self._writable = False

    def resume_writing(self) -> None:
        self._writable = True
        self.advance()

    def shutdown(self) -> None:
        """Close after the next answer. A request may be on its way, so an idle connection gets a moment's grace."""
        self._closing = True
        self._loop.call_later(GRACE_SECONDS, self._close_if_idle)

    # What the parser calls.

    def on_message_begin(self) -> None:
        self._url, self._headers = b"", {}
        self._began, self._body_bytes, self._other_bytes = self._heard, 0, 0

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._arriving is None:  # otherwise it is a trailer
            self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if self._parser.should_upgrade():
            return
        self._arriving = Exchange(self._parser, self._url, self._headers)
        self._unanswered.append(self._arriving)
        if len(self._unanswered) > 1:
            self._transport.pause_reading()

    def on_body(self, body: bytes) -> None:
        exchange, self._other_bytes = self._arriving, 0
        if exchange and not exchange.answered and (exchange.call or not exchange.started):
            self._body_bytes += len(body)  # the rest of a refused body earns no more time
            exchange.chunks.append(body)

    def on_message_complete(self) -> None:
        if self._arriving:
            self._arriving.complete = True
        self._arriving = self._began = None

    # One request after another.

    def advance(self) -> None:
        """Take the first request as far as what has come of it allows."""
        if self._lingering_since or self._transport.is_closing():
            return
        exchange = self._unanswered[0] if self._unanswered else None
        if self._fault and not (exchange and exchange.complete):
            self._end_with(self._fault)
            return
        if exchange is None or exchange.submitted:
            return
        if not exchange.started and self._writable:
            self._start(exchange)
        if not (call := exchange.call):
            return
        if exchange.complete:
            exchange.submitted, call.overrun = True, self._fault is not None and len(self._unanswered) == 1
            body, exchange.chunks = b"".join(exchange.chunks), []
            call.submit(body, exchange.headers.get(b"content-encoding"))
        elif exchange.awaits_invitation:
            exchange.invited = True
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        else:
            call.grow(self._body_bytes)

    def _start(self, exchange: Exchange) -> None:
        exchange.started = True
        try:
            if not exchange.begin(self._site.gateway, self.respond):
                self._task = self._loop.create_task(self._ask_app(exchange))
        except httptools.HttpParserError as error:
            self._end_with(MalformedBody(f"the request is not valid HTTP: {error}"))

    async def _ask_app(self, exchange: Exchange) -> None:
        try:
            reply = await exchange.ask(self._site.app, "https" if self._tls else "http")
        except BaseException:
            self._transport.close()
            raise
        self._task = None
        self.respond(*reply)

    def respond(self, status: int, headers: Headers, body: bytes) -> None:
        """Answer the first request."""
        transport, unanswered = self._transport, self._unanswered
        if not unanswered or transport.is_closing():
            return
        exchange = unanswered.popleft()
        exchange.answered, exchange.call, exchange.chunks = True, None, []
        # A caller who was refused before being asked for the body may or may not send it.
        keep_alive = exchange.keep_alive and (exchange.complete or not exchange.awaits_invitation)
        if (self._closing and not unanswered) or (self._fault and not unanswered and status == MalformedBody.status):
            keep_alive = False
        self._write(status, headers, b"" if exchange.method == b"HEAD" else body, keep_alive)
        if not keep_alive:
            self._close()
        elif status == Overloaded.status and (pause := self._pause_after(exchange)):
            self._backing_off = True
            transport.pause_reading()
            self._loop.call_later(pause, self._go_on)
        elif unanswered or self._fault or not transport.is_reading():
            self._loop.call_soon(self._go_on)

    def _pause_after(self, refused: Exchange) -> float:
        return self._site.backoff.pause_after(refused.size, self._heard, grouped=not refused.started)

    def send_whole(self, answer: bytes) -> bool:
        """Quicker than `respond`, for a member of a group. False, with nothing sent, where more is to be done."""
        transport = self._transport
        if self._closing or self._fault or len(self._unanswered) != 1 or transport.is_closing():
            return False
        self._unanswered.clear()
        transport.write(answer)
        self._heard = monotonic()
        return True

    def _go_on(self) -> None:
        self._backing_off = False
        if len(self._unanswered) <= 1 and not self._at_eof and not self._transport.is_closing():
            self._transport.resume_reading()
        self.advance()

    def _write(self, status: int, headers: Headers, body: bytes, keep_alive: bool) -> None:
        last = b"\r\n" if keep_alive else b"connection: close\r\n\r\n"
        self._transport.write(b"".join((first_lines(status), headers, last, body))[self._sent_early :])
        self._heard, self._sent_early = monotonic(), 0

    def _decline_upgrade(self, rest: bytes) -> None:
        """Some clients offer HTTP/2 with every request. The parser then skips the body, so it starts over without."""
        method = self._parser.get_method()
        if method == b"CONNECT":
            self._fault = MalformedBody("this server is not a proxy")
            return
        headers = b"".join(b"%b: %b\r\n" % header for header in self._headers.items() if header[0] != b"upgrade")
        self._parser = httptools.HttpRequestParser(self)
        self.data_received(b"%b %b HTTP/1.1\r\n%b\r\n%b" % (method, self._url, headers, rest))

    # Ways to end.

    def _end_with(self, error: RequestError) -> None:
        """Say why, unless the request at fault has had its answer, and close."""
        self._fault, self._closing = error, True
        if self._unanswered and (call := self._unanswered[0].call):
            self._unanswered[0].keep_alive = False
            call.fail(error)
            return
        if not (self._arriving and self._arriving.answered):
            status, headers, body = error_reply(error, None)
            self._write(status, closed(headers, body), body, keep_alive=False)
        self._close()

    def _close(self) -> None:
        """With bytes unread, closing would reset the connection and could lose the answer (RFC 9112, 9.6)."""
        more_may_come = not self._at_eof and (self._began or self._fault or self._unanswered)
        self._abandon()
        if not more_may_come:
            self._transport.close()
            return
        self._lingering_since = monotonic()
        self._transport.resume_reading()
        if self._transport.can_write_eof():
            self._transport.write_eof()

    def _abandon(self) -> None:
        abandoned = list(self._unanswered)
        self._unanswered.clear()
        self._arriving = self._began = None
        for exchange in abandoned:
            exchange.abandon()
        if self._task:
            self._task.cancel()

    def _probe(self) -> None:
        """A caller who has left looks like one who has closed its half, until something is sent to it."""
        transport = self._transport
        if transport.is_closing():
            return
        if transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            transport.abort()
            return
        if not self._sent_early:
            transport.write(_FIRST_BYTES)
            self._sent_early = len(_FIRST_BYTES)
        self._loop.call_later(PROBE_SECONDS, self._probe)

    def _close_if_idle(self) -> None:
        if not self._unanswered and self._began is None and not self._lingering_since:
            self._transport.close()

    def _check_time(self) -> None:
        now, transport, stall = monotonic(), self._transport, self._stall_seconds
        self._timer = self._loop.call_later(stall / 4, self._check_time)
        unsent, before = transport.get_write_buffer_size(), self._unsent
        self._unsent = unsent
        working = self._writable and self._unanswered and self._unanswered[0].complete
        if unsent != before or working or self._backing_off:
            self._heard = now  # the answer is getting through, or it is the caller who waits
            self._began = self._began and max(self._began, now - stall / 2)
        quiet = now - self._heard
        late = now - (self._began or math.inf) - self._body_bytes / SLOWEST_UPLOAD
        if unsent and quiet > stall:
            transport.abort()
        elif self._lingering_since:
            if quiet > stall / 8 or now - self._lingering_since > stall:
                transport.close()
        elif self._began is not None and self._writable and max(quiet, late) > stall:
            self._end_with(UploadTimeout(f"the request stalled or came too slowly for {stall:g} seconds"))
        elif quiet > KEEP_ALIVE_SECONDS:
            transport.close()


class SpareConnection(Connection):
    """One that a process takes when it is short of file descriptors. It gets one answer, and no scores."""

    def __init__(self, site: Site) -> None:
        super().__init__(site, keep_alive=False)
        self._lost = asyncio.Event()

    @property
    def being_answered(self) -> bool:
        return self._task is not None

    async def until_lost(self) -> None:
        """Cancelling this closes it."""
        try:
            await self._lost.wait()
        finally:
            self._transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._lost.set()

    def _start(self, exchange: Exchange) -> None:
        super()._start(exchange)
        if exchange.call:
            exchange.call.fail(Overloaded("the server has too many connections open; try again shortly"))
