"""One request and its answer, between a connection and whoever answers."""

import asyncio
from http import HTTPStatus
from urllib.parse import unquote

from httptools import HttpRequestParser, parse_url
from starlette.types import Message, Scope

MOST_UNREAD_BYTES = 1 << 20
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}
_EXPECT, _CONTINUE = b"expect", b"100-continue"
_ASGI = {"version": "3.0"}

Headers = list[tuple[bytes, bytes]]


class Exchange:
    """The answer is held until it is whole, so the app must not stream one."""

    __slots__ = (
        *("_answer", "_answer_headers", "_chunks", "_invited", "_keep_alive", "_status", "_transport", "_waiter"),
        *("answered", "arrived", "by_name", "complete", "headers", "method", "unread", "url", "version"),
    )

    def __init__(self, parser: HttpRequestParser, url: bytes, headers: Headers, transport: asyncio.Transport) -> None:
        """The parser has just read the head."""
        self.method, self.version = parser.get_method(), parser.get_http_version()
        self.url, self.headers, self.by_name = url, headers, dict(headers)
        self._transport, self._keep_alive = transport, parser.should_keep_alive() and self.version == "1.1"
        self._chunks: list[bytes] = []
        self.unread = 0
        self._waiter: asyncio.Future[None] | None = None
        self._answer = b""
        self.complete = self._invited = self.answered = False
        self.arrived = 0.0
        """When its turn came, by `perf_counter`."""

    def scope(self, scheme: str) -> Scope:
        """Raises `HttpParserError` for a bad URL."""
        url = parse_url(self.url)
        return {
            "type": "http",
            "asgi": _ASGI,
            "http_version": self.version,
            "scheme": scheme,
            "method": self.method.decode(),
            "path": unquote((url.path or b"/").decode("latin-1")),
            "query_string": url.query or b"",
            "headers": self.headers,
            "arrived": self.arrived,
        }

    def feed(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self.unread += len(chunk)
        if self.unread > MOST_UNREAD_BYTES:
            self._transport.pause_reading()
        self._wake()

    def finish(self) -> None:
        self.complete = True
        self._wake()

    @property
    def body(self) -> bytes:
        """What has come, which stays there for `receive`."""
        return b"".join(self._chunks)

    async def receive(self) -> Message:
        if not self._chunks and not self.complete:
            if self._awaits_invitation():
                self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self._invited = True
            self._transport.resume_reading()
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        elif self.unread > MOST_UNREAD_BYTES:
            self._transport.resume_reading()
        body, self._chunks, self.unread = self.body, [], 0
        return {"type": "http.request", "body": body, "more_body": not self.complete}

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status, self._answer_headers = message["status"], message["headers"]
        else:
            self._answer += message.get("body", b"")
            self.answered = not message.get("more_body")

    def answer(self, status: int, headers: Headers, body: bytes) -> None:
        """`send`, all at once."""
        self._status, self._answer_headers, self._answer, self.answered = status, headers, body, True

    def may_keep_alive(self) -> bool:
        """A caller who was refused before being asked for the body may or may not send it."""
        return self._keep_alive and (self.complete or not self._awaits_invitation())

    def response(self, headers: Headers, keep_alive: bool) -> bytes:
        """The app's headers must include the length."""
        self._chunks.clear()
        head = head_of(self._status, [*headers, *self._answer_headers], keep_alive)
        return head if self.method == b"HEAD" else head + self._answer

    def _awaits_invitation(self) -> bool:
        return not self._invited and any(name == _EXPECT and value.lower() == _CONTINUE for name, value in self.headers)

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


def head_of(status: int, headers: Headers, keep_alive: bool) -> bytes:
    lines = b"\r\n".join(map(b": ".join, headers))
    return b"%b%b\r\n%b\r\n" % (_STATUS_LINES[status], lines, b"" if keep_alive else b"connection: close\r\n")
