"""The predict routes, as plain ASGI: a FastAPI route would cost more than a small model does."""

import asyncio
import logging
import math
import re
from time import perf_counter

from starlette.types import ASGIApp, Receive, Scope, Send

from serrate.errors import DeadlineExceeded, InvalidRequest, RequestError, TooLarge
from serrate.http.status import CONTENT_TYPE, STATUS, CallerLeft, InternalError, MethodNotAllowed, Reply, error_reply
from serrate.serving.catalogue import Catalogue
from serrate.serving.model import Model
from serrate.telemetry.metrics import Stages
from serrate.wire.media import decompress, request_encoding, response_encoding

log = logging.getLogger(__name__)

ROUTE = re.compile(r"(?:/models/([^/]+)(?:/versions/([^/]+))?)?/predict")
SERVER_TIMING = ", ".join(f"{stage};dur=%.3f" for stage in Stages._fields).encode()
MILLISECONDS = re.compile(rb"\d{1,12}(\.\d{1,20})?")
UNPRINTABLE = re.compile(rb"[^ -~]")
REQUEST_ID_BYTES = 200
INLINE_GZIP_BYTES = 2048  # gzip grows a thousandfold at most

Headers = dict[bytes, bytes]


class PredictRoutes:
    """Answers the predict routes, and passes all others on to `rest`."""

    def __init__(self, catalogue: Catalogue, max_body_bytes: int, rest: ASGIApp) -> None:
        self._catalogue, self._max_body_bytes, self._rest = catalogue, max_body_bytes, rest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = ROUTE.fullmatch(scope["path"]) if scope["type"] == "http" else None
        if route is None:
            await self._rest(scope, receive, send)
            return
        headers: Headers = dict(scope["headers"])
        if scope["method"] == "POST":
            reply = await self._answer(route, headers, receive)
        else:
            reply = error_reply(MethodNotAllowed("send rows to this route with POST"), headers.get(b"accept"))
            reply.headers.append((b"allow", b"POST"))
        reply.headers.append((b"content-length", b"%d" % len(reply.body)))
        if request_id := headers.get(b"x-request-id"):
            reply.headers.append((b"x-request-id", UNPRINTABLE.sub(b"?", request_id[:REQUEST_ID_BYTES]).strip()))
        await send({"type": "http.response.start", "status": reply.status, "headers": reply.headers})
        await send({"type": "http.response.body", "body": reply.body})

    async def _answer(self, route: re.Match[str], headers: Headers, receive: Receive) -> Reply:
        """Scores or an error, counted either way."""
        start, metrics, code = perf_counter(), self._catalogue.unrouted, None
        try:
            model = self._catalogue.resolve(*route.groups())
            metrics = model.metrics
            if b"x-timeout-ms" in headers:
                reply = await self._predict_in_time(model, headers, receive, start)
            else:
                reply = await self._predict(model, headers, receive, math.inf)
        except RequestError as error:
            reply, code = error_reply(error, headers.get(b"accept")), error.code
        except asyncio.CancelledError:  # the connection closed
            metrics.record_request(STATUS[CallerLeft.code], perf_counter() - start, CallerLeft.code)
            raise
        except Exception:
            log.exception("a request met a fault in serrate")
            fault = InternalError("the server met a fault of its own, which is in its log")
            reply, code = error_reply(fault, None), fault.code
        metrics.record_request(reply.status, perf_counter() - start, code)
        return reply

    async def _predict_in_time(self, model: Model, headers: Headers, receive: Receive, start: float) -> Reply:
        text = headers[b"x-timeout-ms"]
        if not MILLISECONDS.fullmatch(text):
            raise InvalidRequest(f"X-Timeout-Ms must be a number of milliseconds, not {text[:40].decode('latin-1')!r}")
        seconds = float(text) / 1000
        try:
            async with asyncio.timeout(seconds):
                return await self._predict(model, headers, receive, start + seconds)
        except TimeoutError:
            raise DeadlineExceeded(f"no answer within the {text.decode()} ms of X-Timeout-Ms") from None

    async def _predict(self, model: Model, headers: Headers, receive: Receive, deadline: float) -> Reply:
        body = await self._read_body(headers, receive)
        encoding = request_encoding(headers.get(b"content-type"), body)
        answer_in = response_encoding(headers.get(b"accept"), encoding)
        answer, (decode, queue, collate, run, encode) = await model.predict(body, encoding, answer_in, deadline)
        timing = SERVER_TIMING % (decode * 1e3, queue * 1e3, collate * 1e3, run * 1e3, encode * 1e3)
        return Reply(200, [CONTENT_TYPE[answer_in], (b"server-timing", timing)], answer)

    async def _read_body(self, headers: Headers, receive: Receive) -> bytes:
        """The whole body, gunzipped. One that is too large is refused as soon as that is known."""
        limit, chunks, size, more = self._max_body_bytes, [], 0, True
        declared = int(headers.get(b"content-length", 0))  # the HTTP parser has checked it
        while more and max(size, declared) <= limit:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise CallerLeft("the caller left before sending the whole body")
            chunks.append(message.get("body", b""))
            size += len(chunks[-1])
            more = message.get("more_body", False)
        if max(size, declared) > limit:
            raise TooLarge(f"the body is over the limit of {limit} bytes; send fewer rows or raise --max-body-bytes")
        body, compression = b"".join(chunks), headers.get(b"content-encoding")
        if compression is None:
            return body
        if size <= INLINE_GZIP_BYTES:
            return decompress(body, compression, limit)
        return await asyncio.to_thread(decompress, body, compression, limit)
