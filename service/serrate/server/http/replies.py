"""The parts of a reply."""

from collections.abc import Iterable
from typing import NamedTuple

from serrate.errors import RequestError
from serrate.serving.telemetry.metrics import Stages
from serrate.wire.encode import encode_error
from serrate.wire.media import response_encoding
from serrate.wire.request import Encoding

Headers = bytes
"""As they are sent: each is a name, a colon and a space, a value, and a line's end."""

CONTENT_TYPE = {encoding: b"content-type: %b\r\n" % encoding.value.encode() for encoding in Encoding}
SERVER_TIMING = b"server-timing: %b\r\n" % ", ".join(f"{stage};dur=%.3f" for stage in Stages._fields).encode()
_ADVICE = {401: b"www-authenticate: Bearer\r\n", 429: b"retry-after: 1\r\n", 503: b"retry-after: 1\r\n"}


class Reply(NamedTuple):
    status: int
    headers: Headers
    body: bytes


def server_timing(stages: Stages) -> Headers:
    decode, queue, collate, run, encode = stages
    return SERVER_TIMING % (decode * 1e3, queue * 1e3, collate * 1e3, run * 1e3, encode * 1e3)


def closed(headers: Headers, body: bytes, request_id: bytes | None = None) -> Headers:
    """With the last lines, which differ from one request to the next."""
    return b"%b%bcontent-length: %d\r\n" % (headers, id_line(request_id), len(body))


def id_line(request_id: bytes | None) -> Headers:
    return b"x-request-id: %b\r\n" % request_id if request_id else b""


def error_reply(error: RequestError, accept: bytes | None) -> Reply:
    encoding = response_encoding(accept, Encoding.JSON)
    return Reply(error.status, CONTENT_TYPE[encoding] + _ADVICE.get(error.status, b""), encode_error(error, encoding))


def from_pairs(pairs: Iterable[tuple[bytes, bytes]]) -> Headers:
    """ASGI has them so."""
    return b"".join([b"%b: %b\r\n" % (name, value) for name, value in pairs])


def to_pairs(headers: Headers) -> list[tuple[bytes, bytes]]:
    return [line.partition(b": ")[::2] for line in headers.splitlines()]
