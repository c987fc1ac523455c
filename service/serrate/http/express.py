"""The express lane: while a model's engine is free, the small requests of one turn of the loop are answered together.

They need no task, no future and no place in the queue, which cost more than scoring a row does. Like the quick
decoders, the lane explains nothing: whatever it can't run goes to `PredictRoutes`, and begins anew.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter

from serrate.config import Layout, Settings
from serrate.errors import RequestError
from serrate.http.bodies import declared_size
from serrate.http.exchange import Exchange
from serrate.http.keys import Keys
from serrate.http.predict import ROUTE, printable_id
from serrate.http.status import CONTENT_TYPE, error_reply, server_timing
from serrate.serving.at_once import predict_at_once
from serrate.serving.catalogue import Catalogue
from serrate.serving.model import INLINE_BODY_BYTES, Model
from serrate.wire.media import request_encoding, response_encoding

MOST_BYTES = 1 << 20  # in one turn
SHARE_OF_TARGET = 0.1
"""After so much of the latency target, the rest of a turn's requests queue. The queue is slower, and keeps the lane
shut until it is empty, so the lane must be able to work off a short stall by itself."""

_NOT_EXPRESS = frozenset([b"x-timeout-ms", b"content-encoding", b"expect", b"transfer-encoding"])

Waiting = tuple[Exchange, Callable[[], None]]
"""A request, and what to call once it has been answered or passed over."""


class Express:
    def __init__(self, catalogue: Catalogue, settings: Settings) -> None:
        self._catalogue, self._keys = catalogue, Keys(settings.api_key)
        self._most_bytes = min(INLINE_BODY_BYTES, settings.max_body_bytes)
        self._seconds = settings.target_ms / 1000 * SHARE_OF_TARGET
        runs_batches = settings.inline_ms > 0 and settings.layout is not Layout.SPLIT
        self._open = runs_batches and settings.native and not settings.access_log
        self._waiting: list[Waiting] = []
        self._bytes = 0

    def may_take(self, exchange: Exchange) -> bool:
        """By its head alone."""
        headers = exchange.by_name
        if not self._open or exchange.method != b"POST" or not _NOT_EXPRESS.isdisjoint(headers):
            return False
        size = declared_size(headers)
        return 0 < size <= self._most_bytes and self._bytes + size <= MOST_BYTES and self._keys.admit(headers)

    def add(self, exchange: Exchange, then: Callable[[], None]) -> None:
        """The request is whole."""
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self._run)  # once every socket of this turn has been read
        self._waiting.append((exchange, then))
        self._bytes += exchange.unread

    def _run(self) -> None:
        everybody, self._waiting, self._bytes = self._waiting, [], 0
        until, alike = perf_counter() + self._seconds, defaultdict(list)
        for exchange, then in everybody:
            headers = exchange.by_name
            alike[exchange.url, headers.get(b"content-type"), headers.get(b"accept")].append((exchange, then))
        try:
            for (url, *_), group in alike.items():
                with suppress(RequestError):
                    if model := self._model_for(url):
                        self._answer(model, group, until)
                if perf_counter() > until:
                    break
        finally:
            for exchange, then in everybody:
                if not exchange.answered:
                    then()

    def _model_for(self, url: bytes) -> Model | None:
        path = url.decode("latin-1")
        route = ROUTE.fullmatch(path)
        if not route or "%" in path or "?" in path or "#" in path:
            return None
        model = self._catalogue.resolve(*route.groups())
        # Each request that is passed over draws its version again, which would favour the one that is seldom busy.
        return model if route[2] or self._catalogue.share_of(model) == 1 else None

    def _answer(self, model: Model, group: list[Waiting], until: float) -> None:
        bodies, headers = [exchange.body for exchange, _ in group], group[0][0].by_name
        encoding = request_encoding(headers.get(b"content-type"), bodies[0])  # a body in the other is passed over
        answer_in = response_encoding(headers.get(b"accept"), encoding)
        for answers, stages in predict_at_once(model, bodies, encoding, answer_in, until):
            common, now = (CONTENT_TYPE[answer_in], server_timing(stages)), perf_counter()
            for at, answer in answers:
                exchange, then = group[at]
                if isinstance(answer, bytes):
                    status, own, body, code = 200, [*common], answer, None
                else:
                    (status, own, body), code = error_reply(answer, headers.get(b"accept")), answer.code
                own.append((b"content-length", b"%d" % len(body)))
                if (request_id := exchange.by_name.get(b"x-request-id")) and (request_id := printable_id(request_id)):
                    own.append((b"x-request-id", request_id))
                exchange.answer(status, own, body)
                model.metrics.record_request(status, now - exchange.arrived, code)
                then()
