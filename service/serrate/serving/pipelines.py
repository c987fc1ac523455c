"""A pipeline is a Model that has no engine. It submits each request to its stages' models, one after another."""

from collections.abc import Callable
from functools import partial
from time import perf_counter

from serrate.core.items.stored import Kept
from serrate.core.report import Report
from serrate.core.rows import Rows
from serrate.core.settings import Settings
from serrate.core.signature import Signature
from serrate.errors import DeadlineExceeded, RequestError, drop_traceback
from serrate.repository.revision import Revision
from serrate.serving.answered import Answered, internal_error, tell
from serrate.serving.batching.cost import CostModel
from serrate.serving.batching.jobs import Done, GroupTicket, Scored, SomeDone, Ticket
from serrate.serving.catalogue import Catalogue
from serrate.serving.feeds import FeedPlan, kept_items, require_fit
from serrate.serving.model import Model, ModelInfo, Scorer
from serrate.serving.telemetry.metrics import ModelMetrics, Stages
from serrate.wire.feed import FeedRequest
from serrate.wire.request import Request


def pipeline_info(revision: Revision) -> ModelInfo:
    report = Report("none", "plain", "it is a pipeline of other models", (), 0, "", ())
    return ModelInfo(revision.name, revision.version, Signature(), report, revision=revision.id, stages=revision.stages)


class NoQueue:
    """A pipeline's `Scorer`: its requests wait in its stages' queues."""

    fault, depth, wait, cost, batch_limits = None, 0, 0.0, CostModel(), (0, 0)

    def __init__(self, _: ModelMetrics) -> None:
        pass

    def submit(self, rows: Rows, deadline: float, done: Done) -> Ticket:
        raise TypeError("a pipeline has no rows of its own")

    def submit_joined(self, rows: Rows, deadlines: list[float], done: SomeDone) -> GroupTicket:
        raise TypeError("a pipeline has no rows of its own")

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass


class PipelineModel(Model):
    def __init__(
        self, info: ModelInfo, scheduler: Callable[[ModelMetrics], Scorer], settings: Settings, catalogue: Catalogue
    ) -> None:
        super().__init__(info, scheduler, settings)
        self.catalogue = catalogue
        self._fitted: list[tuple[int, str]] = []  # the stages' revisions that were last found to fit

    def stage_models(self, route_key: bytes | None = None) -> list[Model]:
        """Raises `NotReady`."""
        return [self.catalogue.resolve_stage(stage, route_key) for stage in self.info.stages]

    def fitting_models(self, route_key: bytes | None = None) -> list[Model]:
        """`stage_models`, which must also fit together."""
        models = self.stage_models(route_key)
        if (revisions := [(model.key, model.info.revision) for model in models]) != self._fitted:
            require_fit(self.info.stages, models)
            self._fitted = revisions
        return models

    def require_ready(self) -> None:
        self.fitting_models()

    @property
    def wait(self) -> float:
        """Admission looks at all the stages at once, so that none works for a request that a later one turns away."""
        return sum(model.wait for model in self.stage_models())

    def submit(self, request: Request, deadline: float, done: Done, is_copy: bool = False) -> Ticket:
        assert isinstance(request, FeedRequest)
        return _Run(self, request, deadline, done, is_copy)


class _Run:
    """One request's way through the stages. It is a Ticket, and holds its stages' models until it ends."""

    def __init__(
        self, pipeline: PipelineModel, request: FeedRequest, deadline: float, done: Done, is_copy: bool
    ) -> None:
        self._pipeline, self._request, self._deadline, self._is_copy = pipeline, request, deadline, is_copy
        self._models, self._total = pipeline.fitting_models(request.route_key), Scored({}, 0.0, 0.0, 0.0)
        self._plan = FeedPlan(pipeline.info.stages, self._models, request.feed)
        self._done: Done | None = done
        self._submit(0, None)
        for model in self._models:
            model.users += 1

    def cancel(self) -> None:
        if self._done:
            self._ticket.cancel()
            self._release()

    def _submit(self, at: int, kept: Kept | None) -> None:
        model, start = self._models[at], perf_counter()
        if start >= self._deadline:
            raise DeadlineExceeded(f"the request's time ran out before stage {at + 1} of the pipeline")
        try:
            request = self._plan.request(at, model, kept)
            if not (starts_again := self._plan.starts_again(at, request, kept)):
                scored = partial(self._scored, at, kept, request, model.info, start, perf_counter() - start)
                self._ticket: Ticket = model.submit(request, self._deadline, scored, self._is_copy)
        except RequestError as error:
            self._count_failure(model, error, start)
            raise
        if starts_again:
            self._submit(0, None)

    def _scored(
        self,
        at: int,
        kept: Kept | None,
        request: Request,
        info: ModelInfo,
        start: float,
        decoding: float,
        outcome: Scored | RequestError,
    ) -> None:
        model, total = self._models[at], self._total
        try:
            if isinstance(outcome, RequestError):
                self._count_failure(model, outcome, start)
                return self._end(outcome)
            if (revision := model.revision_of(request, info)) is None:
                return self._submit(at, kept)
            self._total = Scored(
                outcome.scores, total.queue + outcome.queue, total.collate + outcome.collate, total.run + outcome.run
            )
            if not self._is_copy:
                stages = Stages(decoding, outcome.queue, outcome.collate, outcome.run, 0.0)
                self._record(at, kept, request, revision, stages, perf_counter() - start)
            if at + 1 < len(self._models):
                return self._submit(at + 1, kept_items(request, outcome.scores))
        except Exception as error:
            refusal = error if isinstance(error, RequestError) else internal_error(error)
            drop_traceback(error)
            return self._end(refusal)
        self._request.last, self._request.ranking = (model, request), request.ranking
        return self._end(self._total)

    def _record(
        self, at: int, kept: Kept | None, request: Request, revision: str, stages: Stages, seconds: float
    ) -> None:
        """To its own model a stage is a request like any other, with metrics, a log, a shadow and audits."""
        model, scores, sent, plan = self._models[at], self._total.scores, self._request, self._plan
        self._pipeline.metrics.record_pipeline_stage(at + 1, model.name, seconds, request.missing)
        model.metrics.record_request(200, seconds)
        model.metrics.record_answer(stages, request.rule_uses, request.had_unknown)
        model.metrics.record_scores(scores)
        for listener in self._pipeline.catalogue.after_answer:
            if listener.sample(model, 1):
                readers = lambda other, _: plan.request(at, other, kept), lambda other, _: sent.feed.columns(other)
                tell(listener, Answered(model, revision, sent.request_id, sent.body, request, scores, stages, *readers))

    def _count_failure(self, model: Model, error: RequestError, start: float) -> None:
        if not self._is_copy:
            model.metrics.record_request(error.status, perf_counter() - start, error.code)

    def _end(self, outcome: Scored | RequestError) -> None:
        if done := self._done:
            self._release()
            done(outcome)

    def _release(self) -> None:
        self._done = None
        del self._ticket  # it refers to this, and cycles are seldom collected
        for model in self._models:
            model.users -= 1
