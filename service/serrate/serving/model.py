"""One loaded version of a model: a request's body in, its answer's body out."""

import asyncio
import itertools
import math
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar

from serrate.batching.cost import Costs
from serrate.batching.runner import Ran
from serrate.batching.scheduler import Scheduler, Scored
from serrate.config import Settings
from serrate.errors import Overloaded
from serrate.report import Report
from serrate.rows import Rows, Scores
from serrate.rules import Rules
from serrate.signature import Signature
from serrate.telemetry.metrics import ModelMetrics, Stages
from serrate.traffic.recorder import Recorder
from serrate.wire.decode import Decoder
from serrate.wire.encode import encode_scores
from serrate.wire.oip.tensors import Tensors
from serrate.wire.request import Encoding, Limits, Request

if TYPE_CHECKING:
    from serrate.engine.engine import Engine

T = TypeVar("T")
R = TypeVar("R", bound=Request)

# Past these sizes, decoding and encoding take milliseconds, and leave the event loop.
INLINE_BODY_BYTES = 128 * 1024
INLINE_SCORES = 20_000

_keys = itertools.count()


@dataclass(frozen=True)
class ModelInfo:
    """All that there is to know about a version without running it. Plain data, so it can go to another process."""

    name: str
    version: str
    signature: Signature
    report: Report
    rules: Rules = field(default_factory=dict)

    def decoder(self, settings: Settings) -> Decoder:
        limits = Limits(max_rows=settings.max_rows, max_ids=settings.max_ids, max_depth=settings.max_depth)
        return Decoder(self.signature, limits, self.rules, settings.native)


class Scorer(Protocol):
    """A `Scheduler`, or a stand-in for one in another process."""

    @property
    def fault(self) -> str | None: ...
    @property
    def depth(self) -> int: ...
    @property
    def wait(self) -> float: ...
    @property
    def free(self) -> bool: ...
    def score_now(self, requests: Sequence[Rows]) -> Ran | None: ...
    async def score(self, rows: Rows, deadline: float = math.inf) -> Scored: ...
    def close(self) -> None: ...


class Model:
    def __init__(self, info: ModelInfo, scheduler: Callable[[ModelMetrics], Scorer], settings: Settings) -> None:
        self.info, self.key = info, next(_keys)
        self.name, self.version, self.signature = info.name, info.version, info.signature
        self.rules = info.rules
        self.decoder = info.decoder(settings)
        self.limits = self.decoder.limits
        self.tensors = Tensors(info.signature, info.rules)
        self.metrics = ModelMetrics(info.name, info.version)
        self.scheduler = scheduler(self.metrics)
        self.recorder: Recorder | None = None
        self.inline_rows = INLINE_SCORES // max(
            1, sum(abs(math.prod(output.shape)) for output in info.signature.outputs)
        )
        """The most rows whose scores are quick to encode."""
        self.users = 0
        """Requests that hold this model. It stays loaded until the last has its answer."""
        self._target, self._most_users = settings.target_ms / 1000, settings.max_queue
        self._thread = ThreadPoolExecutor(1, "serrate-wire")  # its own, so that another model's flood can't hold it up
        self._off_loop = 0

    @property
    def report(self) -> Report:
        """It changes, with the info, once the graph has been compiled."""
        return self.info.report

    @classmethod
    def around(cls, info: ModelInfo, engine: "Engine", settings: Settings, costs: Costs | None = None) -> Self:
        """A model whose engine is in this process."""
        return cls(info, lambda m: Scheduler(info.signature, engine, settings, m.record_batch, costs), settings)

    def admit(self, waited: float, timeout: float) -> None:
        """Refuse, before any work is spent on it, a request that would wait for longer than is of use."""
        wait = self.scheduler.wait
        if waited + wait > self._target or wait > timeout:
            raise Overloaded(f"the request would wait about {(waited + wait) * 1e3:.0f} ms; try again shortly")
        if self.users > 2 * self._most_users:
            raise Overloaded(f"the model has {self.users} requests in hand; try again shortly")

    def predict(
        self, body: bytes, encoding: Encoding, answer_in: Encoding, deadline: float = math.inf
    ) -> Coroutine[None, None, tuple[bytes, Stages]]:
        """`respond`, in serrate's own format."""
        return self.respond(
            body,
            lambda body: self.decoder.decode(body, encoding),
            lambda name, version, scores, request: encode_scores(name, version, scores, request, answer_in),
            deadline,
        )

    async def respond(
        self, body: bytes, decode: Callable[[bytes], R], encode: Callable[[str, str, Scores, R], T], deadline: float
    ) -> tuple[T, Stages]:
        """The one path of every protocol. Raises a `RequestError`. `deadline` is by `perf_counter`."""
        start = perf_counter()
        if len(body) <= INLINE_BODY_BYTES:
            request = decode(body)
        else:
            request = await self.off_loop(decode, body)
        decoded = perf_counter()

        scores, queue, collate, run = await self.scheduler.score(request.rows, deadline)
        scored = perf_counter()
        self.note(request)

        if sum([column.values.size for column in scores.values()]) <= INLINE_SCORES:
            answer = encode(self.name, self.version, scores, request)
        else:
            answer = await asyncio.to_thread(encode, self.name, self.version, scores, request)
        stages = Stages(decoded - start, queue, collate, run, perf_counter() - scored)
        self.metrics.record_stages(stages)
        return answer, stages

    def note(self, request: Request) -> None:
        """Count a request that has been scored."""
        if self.recorder:
            self.recorder.offer(request.rows)
        if request.rule_uses:
            self.metrics.record_rules(request.rule_uses)

    async def off_loop(self, read: Callable[..., T], *arguments: Any) -> T:
        """Read a large body on the model's thread, unless a crowd of them has already kept it waiting too long."""
        overdue = perf_counter() + self._target

        def read_in_time() -> T:
            if self._off_loop > 2 and perf_counter() > overdue:
                raise Overloaded(f"{self._off_loop} large bodies are waiting to be read; try again shortly")
            return read(*arguments)

        self._off_loop += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, read_in_time)
        finally:
            self._off_loop -= 1

    def close(self) -> None:
        self._thread.shutdown(wait=False)
        self.scheduler.close()
