"""One loaded version of a model: its decoder, its queue and its metrics."""

import itertools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self

import numpy as np

from serrate.core.collate import runs_alone
from serrate.core.items.stored import Items
from serrate.core.report import Report
from serrate.core.rows import Rows
from serrate.core.rules import Rules, UnknownFeatures
from serrate.core.settings import Settings
from serrate.core.signature import Signature
from serrate.core.vocabulary import Vocabulary
from serrate.errors import RequestError
from serrate.repository.changes import Change
from serrate.repository.pipelines import PipelineStage
from serrate.repository.revision import Layer
from serrate.serving.admission import Load
from serrate.serving.audit import Excerpt, Verdict
from serrate.serving.batching.cost import CostModel, Costs, SearchCosts
from serrate.serving.batching.jobs import Done, GroupTicket, Scored, SomeDone, Ticket
from serrate.serving.batching.scheduler import Scheduler
from serrate.serving.telemetry.metrics import ModelMetrics
from serrate.serving.traffic.recorder import Recorder
from serrate.wire.decode import Decoder
from serrate.wire.request import JoinLimits, Limits, Request
from serrate.wire.tensors import Tensors

if TYPE_CHECKING:
    from serrate.engine.engine import Engine

INLINE_SCORES = 20_000
"""An answer with more takes milliseconds to encode, which is done off the event loop."""

_keys = itertools.count()


class LastDelta(NamedTuple):
    """The most recently applied delta."""

    name: str
    number: int
    """How many have been applied, this one included."""
    written_at: float
    """By the wall clock."""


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
    items: Items | None = None
    searches: bool = False
    """Whether its engine can rank all the items by itself."""
    delta: LastDelta | None = None
    layers: tuple[Layer, ...] = field(default=(), kw_only=True)
    """They tell one set of changed rows from another."""
    is_audited: bool = field(default=False, kw_only=True)
    stages: tuple[PipelineStage, ...] = field(default=(), kw_only=True)
    """Where it is a pipeline, which has no features or outputs of its own."""

    @property
    def stored_items(self) -> Items | None:
        """Those that its `[items]` names."""
        return self.items if self.items and self.items.is_declared else None

    def tensors(self) -> Tensors:
        return Tensors(self.signature, self.rules, self.stored_items.key if self.stored_items else None)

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
    @property
    def batch_limits(self) -> tuple[int, int]: ...
    def submit(self, rows: Rows, deadline: float, done: Done) -> Ticket: ...
    def submit_joined(self, rows: Rows, deadlines: list[float], done: SomeDone) -> GroupTicket: ...
    def flush(self) -> None: ...
    def close(self) -> None: ...


class Model:
    def __init__(self, info: ModelInfo, scheduler: Callable[[ModelMetrics], Scorer], settings: Settings) -> None:
        self.info, self.key, self._settings = info, next(_keys), settings
        self.name, self.version, self.signature = info.name, info.version, info.signature
        self.rules = info.rules
        self.decoder = info.decoder(settings)
        self.limits = self.decoder.limits
        self.tensors = info.tensors()
        self.metrics = ModelMetrics(info.name, info.version, info.is_audited)
        self.scheduler = scheduler(self.metrics)
        self.audits: Audits | None = None
        self.recorder: Recorder | None = None
        self.load = Load()
        in_a_row = sum(abs(math.prod(output.shape)) for output in info.signature.outputs) or 1
        joins = not info.stages and not runs_alone(info.signature)
        self._most_joined_rows = INLINE_SCORES // in_a_row * joins
        self.users = 0
        """Requests that hold this model. It stays loaded until the last has its answer."""
        self.thread = ThreadPoolExecutor(1, "serrate-wire")
        """For large bodies. It is its own, so that another model's flood can't hold it up."""

    @property
    def report(self) -> Report:
        """It changes, with the info, once the graph has been compiled."""
        return self.info.report

    @classmethod
    def around(
        cls,
        info: ModelInfo,
        engine: "Engine",
        settings: Settings,
        costs: Costs | None = None,
        search_costs: SearchCosts | None = None,
    ) -> Self:
        """A model whose engine is in this process."""
        return cls(
            info, lambda m: Scheduler(info.signature, engine, settings, m.record_batch, costs, search_costs), settings
        )

    def update(self, info: ModelInfo) -> None:
        """A request that is being decoded goes on with the items that it began with."""
        if info.items == self.info.items:
            self.info = replace(info, items=self.info.items)
        else:
            self.info, self.decoder = info, info.decoder(self._settings)

    def revision_of(self, request: Request, decoded_for: ModelInfo) -> str | None:
        """For a request that has just been scored. None if its items were one revision's, and its rows another's."""
        info = self.info
        if request.rows.search or info.items is decoded_for.items:
            return info.revision
        return decoded_for.revision if info.layers == decoded_for.layers else None

    @property
    def wait(self) -> float:
        return self.scheduler.wait

    @property
    def join_limits(self) -> JoinLimits:
        """A `CallGroup` joins as much as one batch takes."""
        rows, ids = self.scheduler.batch_limits
        return JoinLimits(min(self._most_joined_rows, rows // 2), rows, ids)

    def require_ready(self) -> None:
        """Raises `NotReady` where it is loaded, and still can take no request."""

    def submit(self, request: Request, deadline: float, done: Done, is_copy: bool = False) -> Ticket:
        """The one way to a score, for every protocol and layout. Raises a `RequestError` if the rows can't queue.

        `deadline` is by `perf_counter`. All that is submitted in one turn of the event loop is batched together.
        A shadow's copy of a request is no traffic, and is left out of the profile.
        """
        if (rows := request.rows).search:
            return self.scheduler.submit(rows, deadline, partial(self._found, request, done, is_copy))
        ticket = self.scheduler.submit(rows, deadline, done)
        if self.recorder and not is_copy:
            self.recorder.offer(rows)
        return ticket

    def submit_joined(self, request: Request, deadlines: list[float], done: SomeDone) -> GroupTicket:
        """`submit`, for each of `request.rows.requests`. One that can't queue is told so, perhaps at once."""
        if self.recorder:
            self.recorder.offer(request.rows)
        return self.scheduler.submit_joined(request.rows, deadlines, done)

    def close(self) -> None:
        self.thread.shutdown(wait=False)
        self.scheduler.close()
        if self.audits:
            self.audits.close()

    def _found(self, request: Request, done: Done, is_copy: bool, outcome: Scored | RequestError) -> None:
        """Items change only between batches, and a front hears of that in order, so these are the ones it searched."""
        if isinstance(outcome, Scored) and self.info.items:
            request.found(self.info.items, outcome.scores)
            if self.recorder and not is_copy and request.stored:  # the user, with the best item
                self.recorder.offer(request.rows_scored(self.signature, np.arange(len(request.stored[1][:1]))))
        done(outcome)
