"""The parts of a reply."""

from typing import NamedTuple

from serrate.errors import RequestError
from serrate.telemetry.metrics import Stages
from serrate.wire.encode import encode_error
from serrate.wire.media import response_encoding
from serrate.wire.request import Encoding

CONTENT_TYPE = {encoding: (b"content-type", encoding.value.encode()) for encoding in Encoding}
SERVER_TIMING = ", ".join(f"{stage};dur=%.3f" for stage in Stages._fields).encode()


Headers = list[tuple[bytes, bytes]]


class Reply(NamedTuple):
    status: int
    headers: Headers
    body: bytes


def server_timing(stages: Stages) -> tuple[bytes, bytes]:
    decode, queue, collate, run, encode = stages
    return b"server-timing", SERVER_TIMING % (decode * 1e3, queue * 1e3, collate * 1e3, run * 1e3, encode * 1e3)


def error_reply(error: RequestError, accept: bytes | None) -> Reply:
    status, encoding = error.status, response_encoding(accept, Encoding.JSON)
    headers = [CONTENT_TYPE[encoding]]
    if status in (429, 503):
        headers.append((b"retry-after", b"1"))
    elif status == 401:
        headers.append((b"www-authenticate", b"Bearer"))
    return Reply(status, headers, encode_error(error, encoding))
