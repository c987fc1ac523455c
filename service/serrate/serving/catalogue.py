"""Which models are being served, and which of them a request means."""

import asyncio
import weakref
from collections.abc import Callable, Iterator
from time import monotonic, time

from serrate.core.host import release_memory
from serrate.core.tasks import Tasks
from serrate.errors import ModelNotFound, NotReady
from serrate.repository.pipelines import PipelineStage
from serrate.repository.plan import Problem, Shadow
from serrate.serving.answered import Listener
from serrate.serving.model import Model
from serrate.serving.routing import pick_version
from serrate.serving.telemetry.metrics import RequestMetrics, Snapshot, add_up

KEEP_COUNTS_SECONDS = 900.0
"""A version's counters outlive it, so that its last requests are scraped, but not for ever."""
RELEASE_PAUSES = 0.1, 2.0, 10.0
"""Before each try to free a version. Its threads must end first, and the prediction log may still have its records."""


class Catalogue:
    def __init__(self, default: str | None = None) -> None:
        self.default = default
        self.problems: list[Problem] = []
        self.shadows: dict[str, Shadow] = {}
        """By the model's name. Each is among the versions that serve, most often with no share of the traffic."""
        self.unavailable: str | None = "the model is still loading"
        """Why no request is taken now."""
        self.leaving: str | None = None
        """Why readiness fails although requests are still taken."""
        self.not_live: str | None = None
        self.lost: str | None = None
        """Why the device is of no more use, where it was loading that found it so."""
        self.draining = False
        """Its process takes no new connections, but still answers those that it has."""
        self.watchers: list[Callable[[], None]] = []
        self.releasing = 0
        """How many models have been discarded, and may still hold their memory."""
        self.on_release: Callable[[], None] = lambda: None
        """Hears that a model's memory has been given back."""
        self.after_answer: list[Listener] = []
        self.unrouted = RequestMetrics()
        """Counts the requests that reached no model."""
        self._shares: dict[str, dict[Model, float]] = {}
        self._names: list[str] = []  # of those with a problem too: a request meant for one must not reach another
        self._retiring: set[Model] = set()
        self._retired: dict[tuple[str, str], tuple[float, Snapshot]] = {}
        self._tasks = Tasks()

    def __iter__(self) -> Iterator[Model]:
        return (model for shares in self._shares.values() for model in shares)

    def __len__(self) -> int:
        return len(self._shares)

    def update(
        self,
        shares: dict[Model, float],
        problems: list[Problem],
        unavailable: str | None = None,
        shadows: dict[str, Shadow] | None = None,
    ) -> None:
        """Serve exactly these from now on, each with its share of the traffic to its name."""
        for model in set(self) - shares.keys():
            self.discard(model)
        self._shares = {}
        for model, share in shares.items():
            self._shares.setdefault(model.name, {})[model] = share
        self._names = sorted({*self._shares, *(problem.name for problem in problems if problem.name)})
        self.problems, self.unavailable, self.shadows = problems, unavailable, shadows or {}
        self.notify()

    def discard(self, model: Model) -> None:
        """Frees a model that does not serve, once its last request has ended."""
        self._retiring.add(model)
        self.releasing += 1
        self._tasks.start(self._retire([model]))

    def notify(self) -> None:
        """Something has changed, if only a model's info."""
        for watcher in self.watchers:
            watcher()

    def share_of(self, model: Model) -> float:
        return self._shares[model.name][model]

    def splits_traffic(self, name: str) -> bool:
        """Whether `resolve` may give two requests for it different versions."""
        return sum(map(bool, self._shares[name].values())) > 1

    def shadow_share_of(self, model: Model) -> float:
        shadow = self.shadows.get(model.name)
        return shadow.share if shadow and shadow.version == model.version else 0.0

    def resolve(self, name: str | None = None, version: str | None = None, route_key: bytes | None = None) -> Model:
        if self.unavailable:
            raise NotReady(self.unavailable)
        name = name or self.default or self._only_name()
        shares = self._shares.get(name)
        if shares is None:
            if name in self._names:
                raise NotReady(f"no version of {name!r} has loaded; /models says why")
            raise ModelNotFound(f"there is no model {name!r:.80}; this server has {', '.join(self._names)}")
        if version is None and len(shares) == 1:
            return next(iter(shares))
        version = (
            pick_version(name, {model.version: share for model, share in shares.items()}, route_key)
            if version is None
            else version
        )
        for model in shares:
            if model.version == version:
                return model
        raise ModelNotFound(f"the model has no version {version!r:.80}; it has {', '.join(m.version for m in shares)}")

    def resolve_stage(self, stage: PipelineStage, route_key: bytes | None) -> Model:
        """A version that a pipeline names outlasts that pipeline's last request."""
        try:
            return self.resolve(stage.model, stage.pinned, route_key)
        except ModelNotFound:
            for model in (model for model in self._retiring if _names(stage, model)):
                return model
            raise NotReady(f"the pipeline's stage {stage.model!r} does not serve; /models says why") from None

    @property
    def fault(self) -> str | None:
        return self.lost or next(filter(None, (model.scheduler.fault for model in self)), None)

    @property
    def not_ready(self) -> str | None:
        return self.fault or ("the server is shutting down" if self.draining else self.unavailable)

    def require_live(self) -> None:
        if self.not_live:
            raise NotReady(self.not_live)

    def require_ready(self) -> None:
        if reason := self.leaving or self.not_ready:
            raise NotReady(reason)

    def snapshot(self) -> Snapshot:
        now, present = monotonic(), {(model.name, model.version) for model in self}
        self._retired = {key: kept for key, kept in self._retired.items() if key in present or kept[0] > now}
        gauges: Snapshot = {("serrate_model_load_failed", p.name, p.version): [1] for p in self.problems if p.name}
        gauges["serrate_store_failing",] = [any(not problem.name for problem in self.problems)]
        for model in self:
            report, labels = model.report, (model.name, model.version)
            gauges["serrate_model_info", *labels, report.device, report.path, report.torch_version] = [1]
            gauges |= {("serrate_model_fallback", *labels, level): [1] for level in report.fallbacks}
            gauges["serrate_model_weight_bytes", *labels] = [report.weight_bytes]
            gauges["serrate_model_traffic_share", *labels] = [self.share_of(model)]
            gauges["serrate_model_shadow_share", *labels] = [self.shadow_share_of(model)]
            if items := model.info.stored_items:
                gauges["serrate_model_items", *labels] = [items.count]
            if delta := model.info.delta:
                gauges["serrate_model_delta_age_seconds", *labels, delta.name] = [time() - delta.written_at]
            gauges["serrate_queue_depth", *labels] = [model.scheduler.depth]
        counts = [model.metrics.snapshot() for model in (*self, *self._retiring)]
        return add_up([gauges, self.unrouted.snapshot(), *counts, *(counts for _, counts in self._retired.values())])

    def _only_name(self) -> str:
        if len(self._names) != 1:
            raise ModelNotFound(
                f"this server has {', '.join(self._names)}: use /models/NAME/predict, or set --default-model"
            )
        return self._names[0]

    def _is_named_by_a_request(self, model: Model) -> bool:
        return any(other.users and _names(stage, model) for other in self._retiring for stage in other.info.stages)

    async def _retire(self, held: list[Model]) -> None:
        """`held` is a list so that the last reference to the model can be dropped here."""
        while held[0].users or self._is_named_by_a_request(held[0]):
            await asyncio.sleep(0.05)
        model = held.pop()
        self._retiring.remove(model)
        model.close()
        _, earlier = self._retired.get((model.name, model.version), (0, {}))
        counts = add_up([earlier, model.metrics.snapshot()])
        # Rounded, so that all workers forget at once: a sum that fell by one worker's part would read as a reset.
        forget_at = (monotonic() // KEEP_COUNTS_SECONDS + 2) * KEEP_COUNTS_SECONDS
        self._retired[model.name, model.version] = forget_at, counts
        remains = weakref.ref(model)
        del model
        for pause in RELEASE_PAUSES:
            await asyncio.sleep(pause)
            await asyncio.to_thread(release_memory)
            if remains() is None:
                break
        self.releasing -= 1
        self.on_release()


def _names(stage: PipelineStage, model: Model) -> bool:
    return (stage.model, stage.pinned) == (model.name, model.version)
