"""One request, from its head to its answer, in any protocol.

A call is driven by callbacks, since a task and its futures would cost more than scoring a row does.
"""

import asyncio
import logging
import math
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from time import perf_counter, thread_time
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from serrate.core.rows import Scores
from serrate.core.settings import Settings
from serrate.errors import DeadlineExceeded, Overloaded, RequestError, drop_traceback
from serrate.serving.admission import UNCOUNTED_BYTES, Admission, Claim
from serrate.serving.answered import Answered, internal_error, tell
from serrate.serving.batching.jobs import Scored, Ticket
from serrate.serving.catalogue import Catalogue
from serrate.serving.credentials import Credentials, read_credentials
from serrate.serving.deadlines import Deadlines
from serrate.serving.model import INLINE_SCORES, Model
from serrate.serving.shadow import Shadowing
from serrate.serving.telemetry.metrics import Stages
from serrate.serving.telemetry.tracing import trace_id_in
from serrate.wire.columns import Columns
from serrate.wire.feed import NO_ROWS, Feed, FeedRequest
from serrate.wire.media import decompress
from serrate.wire.request import Request
from serrate.wire.tensors import Tensors

if TYPE_CHECKING:
    from serrate.serving.telemetry.spans import Tracer

log = logging.getLogger(__name__)

R = TypeVar("R", bound=Request)
A = TypeVar("A")

# Past these sizes, the work takes milliseconds, and leaves the event loop.
INLINE_BODY_BYTES = 128 * 1024
INLINE_GZIP_BYTES = 2048  # gzip grows a thousandfold at most

ENDLESS_SECONDS = 1e9
REQUEST_ID_BYTES = 200
REQUEST_ID, ROUTE_KEY = b"x-request-id", b"x-route-key"
_UNPRINTABLE = re.compile(rb"[^ -~]")


def printable_id(sent: bytes) -> bytes:
    return _UNPRINTABLE.sub(b"?", sent[:REQUEST_ID_BYTES]).strip()


def out_of_time(timeout: float) -> DeadlineExceeded:
    return DeadlineExceeded(f"no answer within the request's {timeout * 1e3:g} ms")


class Gateway:
    """What all the calls of one process share, whatever their protocol."""

    def __init__(self, catalogue: Catalogue, settings: Settings, credentials: Credentials | None = None) -> None:
        self.catalogue, self.settings, self.admission = catalogue, settings, Admission(settings)
        self.keys, self.certificate = credentials or read_credentials(settings)
        self.tracer: Tracer | None = None
        self.deadlines = Deadlines()
        self.after_answer = catalogue.after_answer
        self._shadowing = Shadowing(catalogue, settings)
        catalogue.watchers.append(self._follow_catalogue)
        self._follow_catalogue()

    def _follow_catalogue(self) -> None:
        self.admission.models = len(self.catalogue)
        self.after_answer[:] = [each for each in self.after_answer if each not in self._shadowing.listeners]
        if self.catalogue.shadows or any(model.audits for model in self.catalogue):
            self.after_answer += self._shadowing.listeners  # with no listener, a request costs a little less


class Call(ABC, Generic[R, A]):
    """A protocol calls `begin`, then `grow` while the body arrives, then `submit`. None of them raises.

    The call ends in exactly one `answer` or `refuse`, perhaps from within one of those. After that, they do nothing.
    """

    def __init__(self, gateway: Gateway, headers: dict[bytes, bytes], arrived: float = 0.0) -> None:
        """The names of `headers` are in lower case. `arrived` is by `perf_counter`, where that was before now."""
        self._gateway, self.headers, self._arrived = gateway, headers, arrived or perf_counter()
        self.ended, self._deadline = False, math.inf
        self._key_name: str | None = None
        self._model: Model | None = None
        self._claim: Claim | None = None
        self._waiting_for: Ticket | None = None
        self.revision = ""
        """The one that scored it."""
        self.request_id = printable_id(headers[REQUEST_ID]) if REQUEST_ID in headers else None
        """Safe to echo. A call that is logged or traced gets one if it had none."""

    # What a protocol gives.

    @abstractmethod
    def timeout(self) -> float:
        """Seconds, or infinity. May raise a `RequestError`."""

    @abstractmethod
    def decode(self, model: Model, body: bytes) -> R:
        """On any thread. Raises a `RequestError`."""

    @abstractmethod
    def columns(self, model: Model, body: bytes) -> Columns:
        """What was sent, with no rule applied. On any thread."""

    @abstractmethod
    def feed(self, model: Model, body: bytes) -> Feed:
        """Reads a request to a pipeline. On any thread. Raises a `RequestError`."""

    @abstractmethod
    def encode(self, model: Model, tensors: Tensors, scores: Scores, request: R) -> A:
        """On any thread. The `tensors` are the model's or, for a pipeline, its last stage's."""

    @abstractmethod
    def answer(self, encoded: A, stages: Stages) -> None: ...

    @abstractmethod
    def refuse(self, error: RequestError) -> None: ...

    # What it calls.

    def begin(
        self,
        name: str | None,
        version: str | None,
        size: int,
        drawn: Model | None = None,
        failure: RequestError | None = None,
    ) -> None:
        """Check the key, find the model, and admit the request. `size` is its body's, or 0 if that is not known.

        One that has left a group keeps the version that was `drawn` for it, and ends in its `failure` there.
        """
        gateway, now = self._gateway, self._arrived
        try:
            if gateway.keys:
                self._key_name = gateway.keys.require(self.headers)
            self._model = model = drawn or gateway.catalogue.resolve(name, version, self.headers.get(ROUTE_KEY))
            model.users += 1
            if failure:
                raise failure
            timeout = self.timeout()
            self._claim = gateway.admission.admit(model, size, timeout, now)
            if timeout < ENDLESS_SECONDS:
                self._end_within(timeout)
        except Exception as error:
            self.fail(error)

    def grow(self, received: int) -> None:
        if model := self._model:
            try:
                self._claim = self._gateway.admission.grow(model, self._claim, received, self._arrived)
            except RequestError as error:
                self.fail(error)

    def submit(self, body: bytes, compression: bytes | None = None) -> None:
        """The body is whole. `compression` is as in Content-Encoding."""
        limit = self._gateway.admission.max_body_bytes
        if len(body) > UNCOUNTED_BYTES or len(body) > limit:
            self.grow(len(body))
        if not (model := self._model):
            return
        self._body, self._decoded_for = body, model.info
        try:
            if compression is None and len(body) <= INLINE_BODY_BYTES:
                start = perf_counter()
                self._queue(model, self._read(model, body), start, perf_counter() - start)
            elif compression is None:
                self._off_loop(model.thread, partial(self._decode_large, model, body, perf_counter()), self._queue)
            elif len(body) <= INLINE_GZIP_BYTES:
                self.submit(decompress(body, compression, limit))
            else:
                self._off_loop(model.thread, lambda: [decompress(body, compression, limit)], self.submit)
        except Exception as error:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        """End it now, and give up whatever it waits for. With `CallerLeft`, this is how to cancel it."""
        if not self.ended:
            refusal = error if isinstance(error, RequestError) else internal_error(error)
            if self._waiting_for:
                self._waiting_for.cancel()
            self._end(refusal.status, refusal.code)
            self.refuse(refusal)
        drop_traceback(error)

    # The rest of the way.

    def _read(self, model: Model, body: bytes) -> Request:
        if not model.info.stages:
            return self.decode(model, body)
        self.request_id = self.request_id or (
            secrets.token_hex(8).encode() if self._gateway.settings.prediction_log else None
        )
        feed, key = self.feed(model, body), self.headers.get(ROUTE_KEY)
        return FeedRequest(
            NO_ROWS, feed=feed, body=body, route_key=key, request_id=self.request_id, timeout=feed.timeout
        )

    def _decode_large(self, model: Model, body: bytes, start: float) -> tuple[Model, Request, float, float]:
        """Admission goes by estimates, and a crowd of bodies that are slow to decode can outrun them."""
        if perf_counter() - start > self._gateway.settings.target_ms / 500 and model.load.undecoded > 2 * len(body):
            raise Overloaded("too many large bodies are waiting to be read; try again shortly")
        began = thread_time()
        return model, self._read(model, body), start, thread_time() - began

    def _queue(self, model: Model, request: Request, start: float, work: float) -> None:
        """Decoding was asked for at `start`, and took `work` seconds of the time since."""
        if model.info.items is not self._decoded_for.items:
            return self.submit(self._body)
        self._request, self._decoding = request, perf_counter() - start
        if request.timeout < ENDLESS_SECONDS:
            self._end_within(request.timeout)
        if self._claim:
            cost = model.scheduler.cost.seconds(len(request.rows), request.rows.lookups(model.signature))
            self._gateway.admission.note_decoded(self._claim, work + cost)
        self._waiting_for = model.submit(request, self._deadline, self._scored)
        return None

    def _scored(self, outcome: Scored | RequestError) -> None:
        if isinstance(outcome, RequestError):
            return self.fail(outcome)
        model, scores, start, size = self._model, outcome.scores, perf_counter(), 0
        assert model
        if (revision := model.revision_of(self._request, self._decoded_for)) is None:
            return self.submit(self._body)
        self.revision, tensors, request = revision, model.tensors, self._request
        if isinstance(request, FeedRequest) and request.last:
            tensors, request = request.last[0].tensors, request.last[1]
        for column in scores.values():
            size += column.values.size
        try:
            if size <= INLINE_SCORES and not request.explain:
                return self._finish(model, self.encode(model, tensors, scores, cast(R, request)), outcome, start)
            encode = partial(self.encode, model, tensors, scores, cast(R, request))
            return self._off_loop(None, lambda: (model, encode(), outcome, start), self._finish)
        except Exception as error:
            return self.fail(error)

    def _finish(self, model: Model, encoded: A, scored: Scored, start: float) -> None:
        stages, request = (
            Stages(self._decoding, scored.queue, scored.collate, scored.run, perf_counter() - start),
            self._request,
        )
        model.metrics.record_answer(stages, request.rule_uses, request.had_unknown)
        self._end(200, None, stages)
        self.answer(encoded, stages)
        model.metrics.record_scores(scored.scores)
        for listener in self._gateway.after_answer:
            if listener.sample(model, 1):
                sent = self.revision, self.request_id, self._body, request
                tell(listener, Answered(model, *sent, scored.scores, stages, self._read, self.columns))

    def _off_loop(self, thread: Executor | None, work: Callable[[], Any], then: Callable[..., None]) -> None:
        """`work` gives the arguments of `then`."""

        def resume(working: asyncio.Future[Any]) -> None:
            try:
                if not working.cancelled() and (arguments := working.result()) and not self.ended:
                    then(*arguments)
            except Exception as error:
                self.fail(error)

        self._waiting_for = working = asyncio.get_running_loop().run_in_executor(thread, work)
        working.add_done_callback(resume)

    def _end_within(self, timeout: float) -> None:
        """Of its arrival. The earliest deadline holds."""
        if (deadline := self._arrived + timeout) < self._deadline:
            if self._deadline != math.inf:
                self._gateway.deadlines.discard(self._deadline, self._run_out_of_time)
            self._deadline = deadline
            self._gateway.deadlines.add(deadline, self._run_out_of_time)

    def _run_out_of_time(self) -> None:
        self.fail(out_of_time(self._deadline - self._arrived))

    def _end(self, status: int, code: str | None, stages: Stages | None = None) -> None:
        gateway, model, seconds = self._gateway, self._model, perf_counter() - self._arrived
        self.ended, self._model, self._waiting_for = True, None, None
        (model.metrics if model else gateway.catalogue.unrouted).record_request(status, seconds, code)
        if model:
            model.users -= 1
        if self._claim:
            gateway.admission.release(self._claim)
            self._claim = None
        if self._deadline != math.inf:
            gateway.deadlines.discard(self._deadline, self._run_out_of_time)
        if gateway.settings.access_log or gateway.tracer or status == 500:
            self._log_and_trace(model, status, code, seconds, stages)

    def _log_and_trace(
        self, model: Model | None, status: int, code: str | None, seconds: float, stages: Stages | None
    ) -> None:
        tracer = self._gateway.tracer
        self.request_id = self.request_id or secrets.token_hex(8).encode()
        fields = {"request_id": self.request_id.decode(), "status": status, "code": code, "ms": round(seconds * 1e3, 3)}
        if model:
            fields |= {"model": model.name, "version": model.version}
        if self._key_name:
            fields["key_name"] = self._key_name
        if trace_id := tracer.record(self.headers, fields, seconds, stages) if tracer else trace_id_in(self.headers):
            fields["trace_id"] = trace_id
        if self._gateway.settings.access_log or status == 500:
            log.log(logging.ERROR if status == 500 else logging.INFO, "predict", extra={"fields": fields})
