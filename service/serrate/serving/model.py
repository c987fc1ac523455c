"""One loaded version of a model: a request's body in, its answer's body out."""

import asyncio
import math
from time import perf_counter

from serrate.batching.scheduler import Scheduler
from serrate.config import Settings
from serrate.engine import Engine
from serrate.report import Report
from serrate.rules import Rules
from serrate.signature import Signature
from serrate.telemetry.metrics import ModelMetrics, Stages
from serrate.wire.decode import Decoder
from serrate.wire.encode import encode_scores
from serrate.wire.request import Encoding, Limits

# Past these sizes, decoding and encoding take milliseconds, and leave the event loop.
INLINE_BODY_BYTES = 128 * 1024
INLINE_SCORES = 20_000


class Model:
    """A request holds its model until the answer is out."""

    def __init__(
        self,
        name: str,
        version: str,
        signature: Signature,
        engine: Engine,
        report: Report,
        settings: Settings,
        rules: Rules | None = None,
    ) -> None:
        self.name, self.version, self.signature, self.report = name, version, signature, report
        self.rules: Rules = rules or {}
        self.limits = Limits(max_rows=settings.max_rows, max_ids=settings.max_ids, max_depth=settings.max_depth)
        self.metrics: ModelMetrics = ModelMetrics(name, version, report, lambda: self.scheduler.depth)
        self.engine = engine
        self.scheduler: Scheduler = Scheduler(signature, engine, settings, self.metrics.record_batch)
        self.decoder = Decoder(signature, self.limits, self.rules)

    async def predict(
        self, body: bytes, encoding: Encoding, answer_in: Encoding, deadline: float = math.inf
    ) -> tuple[bytes, Stages]:
        """Raises a `RequestError`. `deadline` is by `perf_counter`."""
        start = perf_counter()
        if len(body) <= INLINE_BODY_BYTES:
            request = self.decoder.decode(body, encoding)
        else:
            request = await asyncio.to_thread(self.decoder.decode, body, encoding)
        decoded = perf_counter()

        scores, queue, collate, run = await self.scheduler.score(request.rows, deadline)
        scored = perf_counter()
        if request.rule_uses:
            self.metrics.record_rules(request.rule_uses)

        if sum([column.values.size for column in scores.values()]) <= INLINE_SCORES:
            answer = encode_scores(self.name, self.version, scores, request, answer_in)
        else:
            answer = await asyncio.to_thread(encode_scores, self.name, self.version, scores, request, answer_in)
        stages = Stages(decoded - start, queue, collate, run, perf_counter() - scored)
        self.metrics.record_stages(stages)
        return answer, stages
