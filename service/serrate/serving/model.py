"""One loaded version of a model: its decoder, its queue and its metrics."""

import asyncio
import itertools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Protocol, Self

from serrate.batching.cost import CostModel, Costs
from serrate.batching.jobs import Done, Scored, Ticket
from serrate.batching.scheduler import Scheduler
from serrate.config import Settings
from serrate.errors import RequestError
from serrate.report import Report
from serrate.rows import Rows
from serrate.rules import Rules, UnknownFeatures
from serrate.serving.admission import Load
from serrate.serving.changes import Change, Interface, changes
from serrate.serving.contents import Contents
from serrate.signature import Signature
from serrate.telemetry.metrics import ModelMetrics
from serrate.traffic.recorder import Recorder
from serrate.vocabulary import Vocabulary
from serrate.wire.decode import Decoder
from serrate.wire.oip.tensors import Tensors
from serrate.wire.request import Limits

if TYPE_CHECKING:
    from serrate.engine.engine import Engine

_keys = itertools.count()


@dataclass(frozen=True)
class ModelInfo:
    """All that there is to know about a version without running it. Plain data, so it can go to another process."""

    name: str
    version: str
    signature: Signature
    report: Report
    rules: Rules = field(default_factory=dict)
    unknown_features: UnknownFeatures = field(default=UnknownFeatures.REJECT, kw_only=True)
    contents: Contents | None = None
    previous: Interface | None = None
    """That of the version which had most of the traffic when this one loaded."""

    @property
    def interface(self) -> Interface:
        return Interface.of(self.version, self.signature, self.rules)

    @property
    def changes(self) -> list[Change]:
        return list(changes(self.previous, self.interface)) if self.previous else []

    def decoder(self, settings: Settings) -> Decoder:
        limits = Limits(max_rows=settings.max_rows, max_ids=settings.max_ids, max_depth=settings.max_depth)
        return Decoder(self.signature, limits, self.rules, settings.native, self.unknown_features)

    def for_another_host(self) -> Self:
        """Its vocabularies are pickled whole, and not as places in this host's cache."""
        rules = {
            n: replace(r, vocabulary=Vocabulary(r.vocabulary.table)) for n, r in self.rules.items() if r.vocabulary
        }
        return replace(self, rules={**self.rules, **rules})


class Scorer(Protocol):
    """A `Scheduler`, or a stand-in for one in another process."""

    @property
    def fault(self) -> str | None: ...
    @property
    def depth(self) -> int: ...
    @property
    def wait(self) -> float: ...
    @property
    def cost(self) -> CostModel: ...
    def submit(self, rows: Rows, deadline: float, done: Done) -> Ticket: ...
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
        self.load = Load()
        self.users = 0
        """Requests that hold this model. It stays loaded until the last has its answer."""
        self.thread = ThreadPoolExecutor(1, "serrate-wire")
        """For large bodies. It is its own, so that another model's flood can't hold it up."""

    @property
    def report(self) -> Report:
        """It changes, with the info, once the graph has been compiled."""
        return self.info.report

    @classmethod
    def around(cls, info: ModelInfo, engine: "Engine", settings: Settings, costs: Costs | None = None) -> Self:
        """A model whose engine is in this process."""
        return cls(info, lambda m: Scheduler(info.signature, engine, settings, m.record_batch, costs), settings)

    @property
    def wait(self) -> float:
        return self.scheduler.wait

    def submit(self, rows: Rows, deadline: float, done: Done) -> Ticket:
        """The one way to a score, for every protocol and layout. Raises a `RequestError` if the rows can't queue.

        `deadline` is by `perf_counter`. All that is submitted in one turn of the event loop is batched together.
        """
        ticket = self.scheduler.submit(rows, deadline, done)
        if self.recorder:
            self.recorder.offer(rows)
        return ticket

    async def score(self, rows: Rows) -> Scored | RequestError:
        """`submit`, for a coroutine that has no deadline and is never cancelled."""
        ended: asyncio.Future[Scored | RequestError] = asyncio.get_running_loop().create_future()
        try:
            self.submit(rows, math.inf, ended.set_result)
        except RequestError as error:
            return error
        return await ended

    def close(self) -> None:
        self.thread.shutdown(wait=False)
        self.scheduler.close()
