"""One loaded version of a model: its decoder, its queue and its metrics."""

import asyncio
import itertools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self

from serrate.core.items import ItemTable
from serrate.core.ranking import Ranking, Search
from serrate.core.report import Report
from serrate.core.rows import Rows
from serrate.core.rules import Rules, UnknownFeatures
from serrate.core.settings import Settings
from serrate.core.signature import Signature
from serrate.core.vocabulary import Vocabulary
from serrate.errors import RequestError
from serrate.repository.changes import Change
from serrate.repository.revision import Layer
from serrate.serving.admission import Load
from serrate.serving.audit import Excerpt, Verdict
from serrate.serving.batching.cost import CostModel, Costs
from serrate.serving.batching.jobs import Done, Scored, Ticket
from serrate.serving.batching.scheduler import Scheduler
from serrate.serving.telemetry.metrics import ModelMetrics
from serrate.serving.traffic.recorder import Recorder
from serrate.wire.decode import Decoder
from serrate.wire.request import Limits, Request
from serrate.wire.tensors import Tensors

if TYPE_CHECKING:
    from serrate.engine.engine import Engine

_keys = itertools.count()


class LastDelta(NamedTuple):
    """The most recently applied delta."""

    name: str
    number: int
    """How many have been applied, this one included."""
    written_at: float
    """By the wall clock."""
    layers: tuple[Layer, ...]
    """They tell one set of changed rows from another."""


@dataclass(frozen=True)
class ModelInfo:
    """All that there is to know about a version without running it. Plain data, so it can go to another process."""

    name: str
    version: str
    signature: Signature
    report: Report
    rules: Rules = field(default_factory=dict)
    unknown_features: UnknownFeatures = field(default=UnknownFeatures.REJECT, kw_only=True)
    revision: str = field(default="", kw_only=True)
    rules_origin: str | None = field(default=None, kw_only=True)
    changes: tuple[Change, ...] = field(default=(), kw_only=True)
    items: ItemTable | None = None
    searches: bool = False
    """Whether its engine can rank all the items by itself."""
    delta: LastDelta | None = None
    is_audited: bool = field(default=False, kw_only=True)

    def decoder(self, settings: Settings) -> Decoder:
        limits = Limits(max_rows=settings.max_rows, max_ids=settings.max_ids, max_depth=settings.max_depth)
        return Decoder(
            self.signature, limits, self.rules, settings.native, self.unknown_features, self.items, self.searches
        )

    def for_another_host(self) -> Self:
        """Its vocabularies are pickled whole, and not as places in this host's cache. Its items stay here."""
        rules = {
            n: replace(r, vocabulary=Vocabulary(r.vocabulary.table)) for n, r in self.rules.items() if r.vocabulary
        }
        return replace(self, rules={**self.rules, **rules}, items=None)


class Searcher(Protocol):
    """A `Searching`, or a stand-in for one in another process."""

    def submit(self, row: Rows, search: Search, deadline: float, done: Done) -> Ticket: ...
    def close(self) -> None: ...


class Audits(Protocol):
    """An `Auditing`, or a stand-in for one in another process."""

    async def audit(self, excerpt: Excerpt) -> Verdict: ...
    def close(self) -> None: ...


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
        self.info, self.key, self._settings = info, next(_keys), settings
        self.name, self.version, self.signature = info.name, info.version, info.signature
        self.rules = info.rules
        self.decoder = info.decoder(settings)
        self.limits = self.decoder.limits
        self.tensors = Tensors(info.signature, info.rules)
        self.metrics = ModelMetrics(info.name, info.version, info.is_audited)
        self.scheduler = scheduler(self.metrics)
        self.searcher: Searcher | None = None
        self.audits: Audits | None = None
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

    def update(self, info: ModelInfo) -> None:
        """A request that is being decoded goes on with the items that it began with."""
        if info.items is not self.info.items:
            self.decoder = info.decoder(self._settings)
        self.info = info

    @property
    def wait(self) -> float:
        return self.scheduler.wait

    def submit(self, request: Request, deadline: float, done: Done, is_copy: bool = False) -> Ticket:
        """The one way to a score, for every protocol and layout. Raises a `RequestError` if the rows can't queue.

        `deadline` is by `perf_counter`. All that is submitted in one turn of the event loop is batched together.
        A shadow's copy of a request is no traffic, and is left out of the profile.
        """
        rows, ranking = request.rows, request.ranking
        if ranking and ranking.search and self.searcher:
            return self.searcher.submit(rows, ranking.search, deadline, partial(_found, ranking, done))
        ticket = self.scheduler.submit(rows, deadline, done)
        if self.recorder and not is_copy:
            self.recorder.offer(rows)
        return ticket

    async def score(self, request: Request) -> Scored | RequestError:
        """`submit`, for a coroutine that has no deadline and is never cancelled."""
        ended: asyncio.Future[Scored | RequestError] = asyncio.get_running_loop().create_future()
        try:
            self.submit(request, math.inf, ended.set_result)
        except RequestError as error:
            return error
        return await ended

    def close(self) -> None:
        self.thread.shutdown(wait=False)
        self.scheduler.close()
        if self.searcher:
            self.searcher.close()
        if self.audits:
            self.audits.close()


def _found(ranking: Ranking, done: Done, outcome: Scored | RequestError) -> None:
    if isinstance(outcome, Scored):
        ranking.found(outcome.keys or [])
    done(outcome)
