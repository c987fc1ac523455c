"""The routes that score, as plain ASGI: a FastAPI route would cost more than a small model does."""

import asyncio
import logging
import math
import re
import secrets
import traceback
from time import perf_counter

from starlette.types import ASGIApp, Receive, Scope, Send

from serrate.config import Settings
from serrate.errors import DeadlineExceeded, InvalidRequest, RequestError, drop_traceback
from serrate.http.bodies import Bodies
from serrate.http.keys import Keys
from serrate.http.open_inference import INFER_ROUTE, infer
from serrate.http.openapi import MILLISECONDS
from serrate.http.status import (
    CONTENT_TYPE,
    STATUS,
    CallerLeft,
    InternalError,
    MethodNotAllowed,
    Reply,
    error_reply,
    server_timing,
)
from serrate.serving.catalogue import Catalogue
from serrate.serving.model import Model
from serrate.wire.media import request_encoding, response_encoding

log = logging.getLogger(__name__)

ROUTE = re.compile(r"(?:/models/([^/]+)(?:/versions/([^/]+))?)?/predict")
TIMEOUT = re.compile(MILLISECONDS.encode())
UNPRINTABLE = re.compile(rb"[^ -~]")
REQUEST_ID_BYTES = 200

Headers = dict[bytes, bytes]


class PredictRoutes:
    """Answers predict and infer, and passes other routes on to `rest`. A request's task is cancelled if it is left."""

    def __init__(self, catalogue: Catalogue, settings: Settings, keys: Keys, rest: ASGIApp) -> None:
        self._catalogue, self._keys, self._rest = catalogue, keys, rest
        self._bodies, self._log_all = Bodies(catalogue, settings), settings.access_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = (
            ROUTE.fullmatch(scope["path"]) or INFER_ROUTE.fullmatch(scope["path"]) if scope["type"] == "http" else None
        )
        if route is None:
            await self._rest(scope, receive, send)
            return
        headers: Headers = dict(scope["headers"])
        if route.re is INFER_ROUTE:
            headers.pop(b"accept", None)  # that protocol's errors are always JSON
        if request_id := headers.get(b"x-request-id"):
            headers[b"x-request-id"] = printable_id(request_id)
        if scope["method"] == "POST":
            reply = await self._answer(scope, route, headers, receive)
        else:
            reply = error_reply(MethodNotAllowed("send rows to this route with POST"), headers.get(b"accept"))
            reply.headers.append((b"allow", b"POST"))
        reply.headers.append((b"content-length", b"%d" % len(reply.body)))
        if request_id := headers.get(b"x-request-id"):
            reply.headers.append((b"x-request-id", request_id))
        await send({"type": "http.response.start", "status": reply.status, "headers": reply.headers})
        await send({"type": "http.response.body", "body": reply.body})

    async def _answer(self, scope: Scope, route: re.Match[str], headers: Headers, receive: Receive) -> Reply:
        """Scores or an error, counted either way."""
        start, model, status, code = scope.get("arrived") or perf_counter(), None, 200, None
        charges: list[int] = []
        try:
            self._keys.require(scope["path"], headers)
            model = self._catalogue.resolve(*route.groups())
            model.users += 1
            timeout = _timeout(headers[b"x-timeout-ms"]) if b"x-timeout-ms" in headers else math.inf
            model.admit(perf_counter() - start, timeout)
            predicting = self._predict(model, route, headers, receive, charges, start + timeout)
            return await (predicting if timeout == math.inf else asyncio.wait_for(predicting, timeout))
        except asyncio.CancelledError:
            status, code = STATUS[CallerLeft.code], CallerLeft.code
            raise
        except Exception as caught:
            error = _as_request_error(caught, headers)
            drop_traceback(caught)
            status, code = STATUS[error.code], error.code
            return error_reply(error, headers.get(b"accept"))
        finally:
            seconds = perf_counter() - start
            (model.metrics if model else self._catalogue.unrouted).record_request(status, seconds, code)
            if model:
                model.users -= 1
                if charges:
                    self._bodies.release(model, charges)
            if self._log_all or status == 500:
                _log_request(model, headers, status, code, seconds)

    async def _predict(
        self,
        model: Model,
        route: re.Match[str],
        headers: Headers,
        receive: Receive,
        charges: list[int],
        deadline: float,
    ) -> Reply:
        body = await self._bodies.read(model, headers, receive, charges)
        if route.re is INFER_ROUTE:
            return await infer(model, headers, body, deadline)
        encoding = request_encoding(headers.get(b"content-type"), body)
        answer_in = response_encoding(headers.get(b"accept"), encoding)
        answer, stages = await model.predict(body, encoding, answer_in, deadline)
        return Reply(200, [CONTENT_TYPE[answer_in], server_timing(stages)], answer)


def printable_id(request_id: bytes) -> bytes:
    return UNPRINTABLE.sub(b"?", request_id[:REQUEST_ID_BYTES]).strip()


def _timeout(text: bytes) -> float:
    if not TIMEOUT.fullmatch(text):
        raise InvalidRequest(f"X-Timeout-Ms must be a number of milliseconds, not {text[:40].decode('latin-1')!r}")
    return float(text) / 1000


def _as_request_error(error: Exception, headers: Headers) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, TimeoutError) and b"x-timeout-ms" in headers:
        return DeadlineExceeded(f"no answer within the {headers[b'x-timeout-ms'].decode()} ms of X-Timeout-Ms")
    # An exception's message may quote a feature's value, so the log gets only its type and its place.
    where = "".join(traceback.format_tb(error.__traceback__))
    log.error("a request met a fault in serrate: %s", type(error).__name__, extra={"fields": {"traceback": where}})
    return InternalError("the server met a fault of its own, which is in its log")


def _log_request(model: Model | None, headers: Headers, status: int, code: str | None, seconds: float) -> None:
    """A request with no id gets one, which its answer carries."""
    request_id = headers[b"x-request-id"] = headers.get(b"x-request-id") or secrets.token_hex(8).encode()
    fields = {"request_id": request_id.decode(), "status": status, "code": code, "ms": round(seconds * 1e3, 3)}
    fields |= {"model": model.name, "version": model.version} if model else {}
    log.log(logging.ERROR if status == 500 else logging.INFO, "predict", extra={"fields": fields})
