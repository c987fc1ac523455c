"""The one table from error to HTTP status, and the parts of a reply."""

from typing import NamedTuple

from serrate import errors
from serrate.errors import RequestError
from serrate.telemetry.metrics import Stages
from serrate.wire.encode import encode_error
from serrate.wire.media import response_encoding
from serrate.wire.request import Encoding


class Unauthorized(RequestError):
    code = "unauthorized"


class RouteNotFound(RequestError):
    code = "route_not_found"


class MethodNotAllowed(RequestError):
    code = "method_not_allowed"


class CallerLeft(RequestError):
    """Nobody hears this one; it is there to be counted."""

    code = "caller_left"


class UploadTimeout(RequestError):
    code = "upload_timeout"


class InternalError(RequestError):
    code = "internal_error"


STATUS = {
    errors.MalformedBody.code: 400,
    Unauthorized.code: 401,
    errors.ModelNotFound.code: 404,
    RouteNotFound.code: 404,
    MethodNotAllowed.code: 405,
    UploadTimeout.code: 408,
    errors.TooLarge.code: 413,
    errors.UnsupportedMediaType.code: 415,
    errors.UnknownFeature.code: 422,
    errors.MissingFeature.code: 422,
    errors.IdOutOfRange.code: 422,
    errors.InvalidRequest.code: 422,
    errors.Overloaded.code: 429,
    CallerLeft.code: 499,
    errors.ModelError.code: 500,
    InternalError.code: 500,
    errors.NotReady.code: 503,
    errors.DeadlineExceeded.code: 504,
}

CONTENT_TYPE = {encoding: (b"content-type", encoding.value.encode()) for encoding in Encoding}
SERVER_TIMING = ", ".join(f"{stage};dur=%.3f" for stage in Stages._fields).encode()


class Reply(NamedTuple):
    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes


def server_timing(stages: Stages) -> tuple[bytes, bytes]:
    decode, queue, collate, run, encode = stages
    return b"server-timing", SERVER_TIMING % (decode * 1e3, queue * 1e3, collate * 1e3, run * 1e3, encode * 1e3)


def error_reply(error: RequestError, accept: bytes | None) -> Reply:
    status, encoding = STATUS[error.code], response_encoding(accept, Encoding.JSON)
    headers = [CONTENT_TYPE[encoding]]
    if status in (429, 503):
        headers.append((b"retry-after", b"1"))
    elif status == 401:
        headers.append((b"www-authenticate", b"Bearer"))
    return Reply(status, headers, encode_error(error, encoding))
