"""The routes that score: serrate's own, and the Open Inference Protocol's. They are HTTP's kinds of `Call`."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from serrate.core.rows import Scores
from serrate.errors import CutShort, InvalidRequest, MalformedBody, MethodNotAllowed, RequestError
from serrate.server.http.open_inference import BINARY, PREFIX
from serrate.server.http.openapi import MILLISECONDS
from serrate.server.http.replies import CONTENT_TYPE, Headers, closed, error_reply, server_timing
from serrate.serving.call import Call, Gateway, R
from serrate.serving.model import Model
from serrate.serving.telemetry.metrics import Stages
from serrate.wire.columns import Columns
from serrate.wire.decode import Decoder
from serrate.wire.encode import encode_scores
from serrate.wire.feed import DocumentFeed, Feed
from serrate.wire.media import request_encoding, response_encoding
from serrate.wire.native import Found
from serrate.wire.oip.feed import TensorFeed
from serrate.wire.oip.request import InferRequest, decode_request, read_head, read_request
from serrate.wire.oip.response import encode_response
from serrate.wire.parse import parse_request
from serrate.wire.request import Encoding, Request
from serrate.wire.tensors import Tensors

JSON_SIZE, TIMEOUT = b"inference-header-content-length", b"x-timeout-ms"
_TIMEOUT = re.compile(MILLISECONDS.encode())

Respond = Callable[[int, Headers, bytes], None]
"""Sends a status, headers and a body."""
Encoded = tuple[Headers, bytes]


class HttpCall(Call[R, Encoded]):
    overrun = False
    """Whether bytes that are no request followed the body."""

    def start(
        self,
        route: "Endpoint",
        method: bytes,
        respond: Respond,
        drawn: Model | None = None,
        failure: RequestError | None = None,
    ) -> None:
        self._respond = respond
        if method == b"POST":
            self.begin(route.name, route.version, declared_size(self.headers), drawn, failure)
        else:
            self.ended = True
            self.refuse(MethodNotAllowed("send rows to this route with POST"))

    def timeout(self) -> float:
        return timeout_in(self.headers)

    def answer(self, encoded: Encoded, stages: Stages) -> None:
        headers, body = encoded
        self._send(200, scored_headers(headers, stages, self.revision), body)

    def refuse(self, error: RequestError) -> None:
        status, headers, body = error_reply(self._explained(error), self.headers.get(b"accept"))
        self._send(status, headers + b"allow: POST\r\n" if status == 405 else headers, body)

    def _send(self, status: int, headers: Headers, body: bytes) -> None:
        self._respond(status, closed(headers, body, self.request_id), body)

    def _explained(self, error: RequestError) -> RequestError:
        """A body that is cut short is most often the fault of its header."""
        if not isinstance(error, MalformedBody) or b"transfer-encoding" in self.headers:
            return error
        if b"content-length" not in self.headers:
            return MalformedBody("the request has no Content-Length, so it has no body; send the body's size in bytes")
        if self.overrun or isinstance(error, CutShort) or not declared_size(self.headers):
            cause = "more bytes follow it" if self.overrun else "if it is longer"
            return MalformedBody(
                f"{error}; Content-Length ends it at {declared_size(self.headers)} bytes, and {cause}: "
                "send its size in bytes, not in characters"
            )
        return error


class PredictCall(HttpCall[Request]):
    found: tuple[Decoder, Found] | None = None
    """The body as that decoder has read it, in the group that this call has left."""

    def decode(self, model: Model, body: bytes) -> Request:
        self._encoding = encoding = request_encoding(self.headers.get(b"content-type"), body)
        found, self.found = self.found, None
        if found and found[0] is model.decoder:
            return model.decoder.finish(Request, *found[1])
        return model.decoder.decode(body, encoding)

    def columns(self, model: Model, body: bytes) -> Columns:
        return model.decoder.columns(body, self._encoding)

    def feed(self, model: Model, body: bytes) -> Feed:
        self._encoding = encoding = request_encoding(self.headers.get(b"content-type"), body)
        return DocumentFeed(parse_request(body, encoding, model.decoder.spec))

    def encode(self, model: Model, tensors: Tensors, scores: Scores, request: Request) -> Encoded:
        encoding = response_encoding(self.headers.get(b"accept"), self._encoding)
        return CONTENT_TYPE[encoding], encode_scores(model.name, model.version, scores, request, encoding)


class InferCall(HttpCall[InferRequest]):
    def decode(self, model: Model, body: bytes) -> InferRequest:
        """Content-Type is not read: clients send binary tensors under any, or under none."""
        return decode_request(model.tensors, model.decoder, self.headers.get(JSON_SIZE), body)

    def columns(self, model: Model, body: bytes) -> Columns:
        return read_request(model.tensors, model.decoder.spec, self.headers.get(JSON_SIZE), body)[1]

    def feed(self, model: Model, body: bytes) -> Feed:
        return TensorFeed(*read_head(model.decoder.spec, self.headers.get(JSON_SIZE), body), model.decoder.spec)

    def encode(self, model: Model, tensors: Tensors, scores: Scores, request: InferRequest) -> Encoded:
        body, json_size = encode_response(tensors, model.name, model.version, scores, request)
        if json_size is None:
            return CONTENT_TYPE[Encoding.JSON], body
        return b"content-type: %b\r\n%b: %d\r\n" % (BINARY.encode(), JSON_SIZE, json_size), body

    def refuse(self, error: RequestError) -> None:
        self.headers.pop(b"accept", None)  # this protocol's errors are always JSON
        super().refuse(error)


class Endpoint(NamedTuple):
    call: Callable[[Gateway, dict[bytes, bytes]], HttpCall[Any]]
    name: str | None
    version: str | None


_ROUTES: dict[re.Pattern[str], type[PredictCall] | type[InferCall]] = {
    re.compile(r"(?:/models/([^/]+)(?:/versions/([^/]+))?)?/predict"): PredictCall,
    re.compile(rf"{PREFIX}/models/([^/]+)(?:/versions/([^/]+))?/infer"): InferCall,
}


def route_of(path: str) -> Endpoint | None:
    """None for a path that scores nothing."""
    return next(
        (Endpoint(call, *found.groups()) for form, call in _ROUTES.items() if (found := form.fullmatch(path))), None
    )


def timeout_in(headers: dict[bytes, bytes]) -> float:
    if (text := headers.get(TIMEOUT)) is None:
        return math.inf
    if not _TIMEOUT.fullmatch(text):
        raise InvalidRequest(f"X-Timeout-Ms must be a number of milliseconds, not {text[:40].decode('latin-1')!r}")
    return float(text) / 1000


def scored_headers(headers: Headers, stages: Stages, revision: str) -> Headers:
    return b"%b%bx-model-revision: %b\r\n" % (headers, server_timing(stages), revision.encode())


def declared_size(headers: dict[bytes, bytes]) -> int:
    """The HTTP parser has checked it, but allows more leading zeros than `int` does."""
    return int(headers.get(b"content-length", b"").strip().lstrip(b"0") or 0)
