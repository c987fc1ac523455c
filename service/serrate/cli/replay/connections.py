"""HTTP/1.1 connections with one request on each at a time, opened as they are needed.

A general client costs several times what a small request costs the server, and so could not load it.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, cast

import httptools

from serrate.cli.replay.target import Target


class Response(NamedTuple):
    status: int
    body: bytes
    """Kept only for an error."""
    timing: bytes


class Failure(NamedTuple):
    """No reply came."""

    code: str
    message: str


TIMEOUT = Failure("timeout", "no answer came within --timeout")
LOST = Failure("connection_lost", "the connection ended without an answer")
MOST_ERROR_BYTES = 4096


class ConnectionPool:
    """Every request that it is sent ends in exactly one call of `on_end`, with the time when it was due."""

    def __init__(self, target: Target, most: int, on_end: Callable[[float, Response | Failure], None]) -> None:
        self._target, self._most, self._on_end = target, most, on_end
        self._open: dict[_Connection, float | None] = {}  # when each one's request was due
        self._idle: list[_Connection] = []
        self._opening: set[asyncio.Task[None]] = set()
        self._waiting: deque[tuple[float, bytes]] = deque()
        self.made: set[_Connection] = set()
        """Also those whose opening was cancelled at the last moment, which TLS would take its time to close."""
        self.held_back = 0
        """Requests that had to wait because every allowed connection was busy."""

    async def prepare(self, count: int) -> None:
        """So that the first requests are not charged with handshakes."""
        await asyncio.gather(*(self._connect() for _ in range(min(count, self._most))))

    def send(self, due: float, request: bytes) -> None:
        self._waiting.append((due, request))
        if self._idle:
            self.release(self._idle.pop())
        elif len(self._waiting) > len(self._opening):
            self.held_back += not self._grow()

    def expire(self, due_before: float) -> None:
        while self._waiting and self._waiting[0][0] < due_before:
            self._on_end(self._waiting.popleft()[0], TIMEOUT)
        for connection, due in list(self._open.items()):
            if due is not None and due < due_before:
                self.drop(connection, TIMEOUT)

    async def close(self) -> None:
        self._waiting.clear()
        for task in self._opening:
            task.cancel()
        await asyncio.gather(*self._opening, return_exceptions=True)
        for connection in list(self.made):
            self.drop(connection, LOST)
        await asyncio.sleep(0)  # transports close their sockets on the loop's next turn

    def release(self, connection: "_Connection") -> None:
        if self._waiting:
            self._open[connection], request = self._waiting.popleft()
            connection.transport.write(request)
        else:
            self._open[connection] = None
            self._idle.append(connection)

    def answered(self, connection: "_Connection", reply: Response, keep_alive: bool) -> None:
        if keep_alive and (due := self._open.get(connection)) is not None:
            self._on_end(due, reply)
            self.release(connection)
        else:
            self.drop(connection, reply)

    def drop(self, connection: "_Connection", outcome: Response | Failure) -> None:
        connection.transport.abort()
        if connection not in self._open:
            return
        if (due := self._open.pop(connection)) is None:
            self._idle.remove(connection)
        else:
            self._on_end(due, outcome)
        if len(self._waiting) > len(self._opening):
            self._grow()

    def _grow(self) -> bool:
        if room := len(self._open) + len(self._opening) < self._most:
            self._opening.add(asyncio.create_task(self._connect()))
        return room

    async def _connect(self) -> None:
        target, loop = self._target, asyncio.get_running_loop()
        try:
            _, connection = await loop.create_connection(
                lambda: _Connection(self), target.host, target.port, ssl=target.tls
            )
            if connection.transport.is_closing():
                raise ConnectionResetError("the server closed the connection at once")
        except OSError as error:
            if self._waiting:
                self._on_end(self._waiting.popleft()[0], Failure("connection_failed", str(error)))
        else:
            self.release(connection)
        self._opening.discard(asyncio.current_task())


class _Connection(asyncio.Protocol):
    def __init__(self, pool: ConnectionPool) -> None:
        self._pool, self._parser = pool, httptools.HttpResponseParser(self)
        self._body = self._timing = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._pool.made.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._pool.made.discard(self)
        self._pool.drop(self, LOST)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._pool.drop(self, Failure("bad_answer", "the answer was not HTTP"))

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"server-timing":
            self._timing = value

    def on_body(self, body: bytes) -> None:
        if self._parser.get_status_code() != 200:
            self._body = (self._body + body)[:MOST_ERROR_BYTES]

    def on_message_complete(self) -> None:
        reply = Response(self._parser.get_status_code(), self._body, self._timing)
        self._body = self._timing = b""
        self._pool.answered(self, reply, self._parser.should_keep_alive())
