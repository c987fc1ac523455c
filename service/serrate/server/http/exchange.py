"""One HTTP request, as its connection holds it until it has been answered."""

from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from time import time
from typing import Any
from urllib.parse import unquote

from httptools import HttpRequestParser, parse_url
from starlette.types import ASGIApp, Message

from serrate.errors import CallerLeft
from serrate.server.http.predict import Endpoint, HttpCall, Respond, declared_size, route_of
from serrate.server.http.replies import Headers, Reply, from_pairs
from serrate.serving.call import Gateway

_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}


class Exchange:
    started = complete = submitted = answered = invited = False
    call: HttpCall[Any] | None = None

    def __init__(self, parser: HttpRequestParser, url: bytes, headers: dict[bytes, bytes]) -> None:
        """The parser has just read the head."""
        self.method, self.url, self.headers = parser.get_method(), url, headers
        self.keep_alive = parser.should_keep_alive() and parser.get_http_version() == "1.1"
        self.chunks: list[bytes] = []

    @property
    def size(self) -> int:
        return declared_size(self.headers)

    @property
    def awaits_invitation(self) -> bool:
        """Whether the caller holds the body back until it gets 100 Continue."""
        return not (self.invited or self.complete) and self.headers.get(b"expect", b"").lower() == b"100-continue"

    def begin(self, gateway: Gateway, respond: Respond) -> bool:
        """Starts its `call`, unless its route scores nothing. Raises `HttpParserError` for a bad URL."""
        if route := _route_of(self.url):
            self.call = call = route.call(gateway, self.headers)
            call.start(route, self.method, respond)
        return bool(route)

    def abandon(self) -> None:
        if self.call:
            self.call.fail(CallerLeft("the caller left"))

    async def ask(self, app: ASGIApp, scheme: str) -> Reply:
        """The app reads no body. Its answer is held until it is whole, so it must not stream one."""
        messages: list[Message] = []

        async def receive() -> Message:
            return {"type": "http.request"}

        async def send(message: Message) -> None:
            messages.append(message)

        scope = {
            "type": "http",
            "asgi": {"version": "3.0"},
            "http_version": "1.1",
            "scheme": scheme,
            "method": self.method.decode(),
            "path": path_of(self.url),
            "query_string": parse_url(self.url).query or b"",
            "headers": list(self.headers.items()),
        }
        await app(scope, receive, send)
        body = b"".join(message.get("body", b"") for message in messages)
        return Reply(messages[0]["status"], from_pairs(messages[0]["headers"]), body)


def path_of(url: bytes) -> str:
    """Raises `HttpParserError` for a bad URL."""
    return unquote((parse_url(url).path or b"/").decode("latin-1"))


@lru_cache(maxsize=256)
def _route_of(url: bytes) -> Endpoint | None:
    return route_of(path_of(url))


def first_lines(status: int) -> bytes:
    return _STATUS_LINES[status] + _date(time() // 1)


@lru_cache(maxsize=1)
def _date(second: float) -> Headers:
    return b"date: %b\r\n" % formatdate(second, usegmt=True).encode()
