"""One HTTP/1.1 connection, in place of uvicorn's own protocol.

uvicorn's own spends more on a request than a small model does, writes each answer in two system calls, and waits for
ever on a stalled upload. This one answers in one write, bounds every wait, and cancels a request whose caller has left.
"""

import asyncio
import math
from collections import deque
from time import monotonic, perf_counter
from typing import Any, cast

import httptools
from starlette.types import ASGIApp, Scope
from uvicorn.server import ServerState

from serrate.errors import MalformedBody, RequestError, TooLarge
from serrate.http.exchange import Exchange, head_of
from serrate.http.express import Express
from serrate.http.status import UploadTimeout, error_reply

KEEP_ALIVE_SECONDS = 75  # above the usual load balancer's 60, so that it is the one to close an idle connection
SLOWEST_UPLOAD = 1e6  # bytes a second, after the first `stall_seconds` seconds
GRACE_SECONDS = 0.5
MOST_HEAD_BYTES = 64 * 1024
BODY_FOLLOWS_SECONDS = 0.005  # many clients write the head by itself; the express lane waits so long for the rest


class Connection(asyncio.Protocol):
    """`stall_seconds` is how many seconds a caller may stall, in sending a request or in reading an answer."""

    def __init__(
        self, app: ASGIApp, express: Express, state: ServerState, stall_seconds: float, keep_alive: bool
    ) -> None:
        self._app, self._express, self._state, self._stall_seconds = app, express, state, stall_seconds
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpRequestParser(self)
        self._url = b""
        self._headers: list[tuple[bytes, bytes]] = []
        self._arriving: Exchange | None = None  # its head is in, and its body is not
        self._unanswered: deque[Exchange] = deque()  # more than one only where a caller pipelines
        self._answering = False  # the first of them is with the express lane, or in the task
        self._task: asyncio.Task[None] | None = None
        self._awaiting_body: asyncio.TimerHandle | None = None
        self._began: float | None = None  # when the request that is arriving did
        self._heard = monotonic()
        self._body_bytes = self._unsent = 0
        self._other_bytes = 0  # read since a request began or a body last grew, which the parser may be hoarding
        self._writable = True
        self._closing = not keep_alive

    # What the event loop and uvicorn call.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._scheme = "https" if transport.get_extra_info("sslcontext") else "http"
        self._state.connections.add(cast(Any, self))
        self._timer = self._loop.call_later(self._stall_seconds / 4, self._check_time)

    def connection_lost(self, _: Exception | None) -> None:
        self._state.connections.discard(cast(Any, self))
        self._timer.cancel()
        self._stop_awaiting_body()
        self._unanswered.clear()
        self._arriving = None
        del self._parser  # it refers back to this connection
        if self._task:
            self._task.cancel()

    def data_received(self, data: bytes) -> None:
        self._heard = monotonic()
        self._other_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            self._refuse(MalformedBody(f"the request is not valid HTTP: {error}"))
        if self._other_bytes > MOST_HEAD_BYTES:
            self._refuse(TooLarge(f"the request's headers are over the limit of {MOST_HEAD_BYTES} bytes"))
        self._start_next()

    def pause_writing(self) -> None:
        self._writable = False

    def resume_writing(self) -> None:
        self._writable = True
        self._start_next()

    def shutdown(self) -> None:
        """Close after the next answer. A request may be on its way, so an idle connection gets a moment's grace."""
        self._closing = True
        self._loop.call_later(GRACE_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if not self._unanswered and self._began is None:
            self._transport.close()

    # What the parser calls.

    def on_message_begin(self) -> None:
        self._url, self._headers = b"", []
        self._began, self._body_bytes, self._other_bytes = self._heard, 0, 0

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._arriving is None:  # otherwise it is a trailer
            self._headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        parser = self._parser
        if parser.should_upgrade():
            return
        self._arriving = Exchange(parser, self._url, self._headers, self._transport)
        self._unanswered.append(self._arriving)
        if len(self._unanswered) > 1:
            self._transport.pause_reading()

    def on_body(self, body: bytes) -> None:
        if self._arriving and not self._arriving.answered:  # the rest of a refused body earns no more time
            self._body_bytes += len(body)
            self._arriving.feed(body)
        self._other_bytes = 0

    def on_message_complete(self) -> None:
        if self._arriving:
            self._arriving.finish()
        self._arriving = self._began = None

    # One request after another.

    def _start_next(self) -> None:
        if self._answering or not self._unanswered or not self._writable or self._transport.is_closing():
            return
        exchange = self._unanswered[0]
        exchange.arrived = exchange.arrived or perf_counter()
        if not self._express.may_take(exchange):
            self._start_app()
        elif exchange.complete:
            self._stop_awaiting_body()
            self._answering = True
            self._express.add(exchange, self._after_express)
        elif not self._awaiting_body:
            self._awaiting_body = self._loop.call_later(BODY_FOLLOWS_SECONDS, self._start_app)

    def _stop_awaiting_body(self) -> None:
        if self._awaiting_body:
            self._awaiting_body.cancel()
            self._awaiting_body = None

    def _after_express(self) -> None:
        if not self._transport.is_closing():
            exchange = self._unanswered[0]
            if exchange.answered:
                self._send(exchange)
            else:
                self._start_app()

    def _start_app(self) -> None:
        self._stop_awaiting_body()
        self._answering, exchange = True, self._unanswered[0]
        try:
            scope = exchange.scope(self._scheme)
        except httptools.HttpParserError as error:
            self._arriving = exchange
            self._refuse(MalformedBody(f"the request is not valid HTTP: {error}"))
        else:
            self._task = self._loop.create_task(self._run_app(scope, exchange))

    async def _run_app(self, scope: Scope, exchange: Exchange) -> None:
        try:
            await self._app(scope, exchange.receive, exchange.send)
        finally:
            self._task = None
            if not exchange.answered:
                self._transport.close()
        if not self._transport.is_closing():
            self._send(exchange)

    def _send(self, exchange: Exchange) -> None:
        transport, self._answering = self._transport, False
        keep_alive = exchange.may_keep_alive() and not (self._closing and len(self._unanswered) == 1)
        transport.write(exchange.response(self._state.default_headers, keep_alive))
        self._unanswered.popleft()
        self._heard = monotonic()
        if not keep_alive:
            transport.close()
        elif self._unanswered:
            self._start_next()
        elif not transport.is_reading():
            transport.resume_reading()

    def _decline_upgrade(self, rest: bytes) -> None:
        """Some clients offer HTTP/2 with every request. The parser then skips the body, so it starts over without."""
        method = self._parser.get_method()
        if method == b"CONNECT":
            self._refuse(MalformedBody("this server is not a proxy"))
            return
        headers = b"".join(b"%b: %b\r\n" % header for header in self._headers if header[0] != b"upgrade")
        self._parser = httptools.HttpRequestParser(self)
        self.data_received(b"%b %b HTTP/1.1\r\n%b\r\n%b" % (method, self._url, headers, rest))

    def _refuse(self, error: RequestError) -> None:
        """Say why, unless that could be taken for another request's answer, and close."""
        arriving, transport = self._arriving, self._transport
        if list(self._unanswered) == ([arriving] if arriving else []) and not transport.is_closing():
            status, headers, body = error_reply(error, None)
            transport.write(head_of(status, [*headers, (b"content-length", b"%d" % len(body))], False) + body)
        transport.close()

    def _check_time(self) -> None:
        now, transport = monotonic(), self._transport
        self._timer = self._loop.call_later(self._stall_seconds / 4, self._check_time)
        unsent, before = transport.get_write_buffer_size(), self._unsent
        self._unsent = unsent
        if unsent != before or (self._task and not (self._arriving and transport.is_reading())):
            self._heard = now  # the answer is getting through, or it is the caller who waits
            self._began = self._began and max(self._began, now - self._stall_seconds / 2)
        quiet = now - self._heard
        late = now - (self._began or math.inf) - self._body_bytes / SLOWEST_UPLOAD
        if unsent and quiet > self._stall_seconds:
            transport.abort()
        elif self._began is not None and max(quiet, late) > self._stall_seconds:
            self._refuse(UploadTimeout(f"the request stalled or came too slowly for {self._stall_seconds:g} seconds"))
        elif quiet > KEEP_ALIVE_SECONDS:
            transport.close()
