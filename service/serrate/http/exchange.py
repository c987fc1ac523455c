"""One request and its answer, between a connection and the ASGI app."""

import asyncio
from http import HTTPStatus

from starlette.types import Message, Scope

MOST_UNREAD_BYTES = 1 << 20
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}
_EXPECT, _CONTINUE = b"expect", b"100-continue"


class Exchange:
    """The answer is held until it is whole, so the app must not stream one."""

    __slots__ = (
        *("_answer", "_chunks", "_complete", "_invited", "_keep_alive", "_start", "_transport", "_unread", "_waiter"),
        *("answered", "scope"),
    )

    def __init__(self, scope: Scope, transport: asyncio.Transport, keep_alive: bool) -> None:
        self.scope, self._transport, self._keep_alive = scope, transport, keep_alive
        self._chunks: list[bytes] = []
        self._unread = 0
        self._waiter: asyncio.Future[None] | None = None
        self._answer = b""
        self._complete = self._invited = self.answered = False

    def feed(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self._unread += len(chunk)
        if self._unread > MOST_UNREAD_BYTES:
            self._transport.pause_reading()
        self._wake()

    def finish(self) -> None:
        self._complete = True
        self._wake()

    async def receive(self) -> Message:
        if not self._chunks and not self._complete:
            if self._awaits_invitation():
                self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self._invited = True
            self._transport.resume_reading()
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        elif self._unread > MOST_UNREAD_BYTES:
            self._transport.resume_reading()
        chunks, self._chunks, self._unread = self._chunks, [], 0
        return {"type": "http.request", "body": b"".join(chunks), "more_body": not self._complete}

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._start = message
        else:
            self._answer += message.get("body", b"")
            self.answered = not message.get("more_body")

    def may_keep_alive(self) -> bool:
        """A caller who was refused before being asked for the body may or may not send it."""
        return self._keep_alive and (self._complete or not self._awaits_invitation())

    def response(self, headers: list[tuple[bytes, bytes]], keep_alive: bool) -> bytes:
        """The app's headers must include the length."""
        self._chunks.clear()
        head = head_of(self._start["status"], [*headers, *self._start["headers"]], keep_alive)
        return head if self.scope["method"] == "HEAD" else head + self._answer

    def _awaits_invitation(self) -> bool:
        headers = self.scope["headers"]
        return not self._invited and any(name == _EXPECT and value.lower() == _CONTINUE for name, value in headers)

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


def head_of(status: int, headers: list[tuple[bytes, bytes]], keep_alive: bool) -> bytes:
    lines = b"\r\n".join(map(b": ".join, headers))
    return b"%b%b\r\n%b\r\n" % (_STATUS_LINES[status], lines, b"" if keep_alive else b"connection: close\r\n")
