"""What each stage of a pipeline is asked for one feed. It runs nothing, so a server and `serrate.load` share it."""

from collections.abc import Sequence
from typing import Any, Protocol, cast

from serrate.core.items.filters import OtherItems
from serrate.core.items.stored import Kept
from serrate.core.ranking import best, blended
from serrate.core.rows import Scores
from serrate.core.rules import NO_RULES
from serrate.errors import NotReady
from serrate.repository.item_sets import ranking_facts
from serrate.repository.pipelines import PipelineStage, why_unfit
from serrate.serving.model import ModelInfo
from serrate.wire.feed import Feed, Reader
from serrate.wire.filters import NarrowedFilter, read_filter, require_object, unknown_column
from serrate.wire.request import Request


class StageModel(Reader, Protocol):
    info: ModelInfo


class FeedPlan:
    """Its methods raise only `RequestError`. All the stages read the user at once, so a bad feature costs no scan."""

    def __init__(self, stages: Sequence[PipelineStage], models: Sequence[StageModel], feed: Feed) -> None:
        """The models must pass `require_fit`."""
        feed.require_known(models)
        self._feed, self._users = feed, {(at, model.decoder): feed.user(model) for at, model in enumerate(models)}
        self._options: list[dict[str, Any]] = [{"top_k": stage.top_k, "rank_by": stage.rank_by} for stage in stages]
        sent = dict(feed.options)
        for column, condition in require_object(sent.pop("filter", {})).items():
            self._filter_of(column, models)[column] = condition
        self._options[0]["exclude"] = sent.pop("exclude", None)
        self._options[-1] |= sent
        self._models, self._missing, self._has_started_again = models, [0] * len(stages), False
        self._later = [self._items_of(at) for at in range(1, len(stages)) if "filter" in self._options[at]]
        """The first stage retrieves only what these have, so that their filters don't shorten the feed."""

    def request(self, at: int, model: StageModel, kept: Kept | None) -> Request:
        """For that stage on that version, among the items that the one before kept."""
        user = self._users.get((at, model.decoder)) or self._feed.user(model)
        is_last, options = at == len(self._options) - 1, self._options[at]
        if not is_last and (blend := options["rank_by"]):  # it need compute no other output
            options = options | {"outputs": [blend] if isinstance(blend, str) else list(blend)}
        if at == 0 and self._later:
            options = options | {"filter": NarrowedFilter(options.get("filter", {}), self._later)}
        return self._feed.request(model, user, options, kept, is_last)

    def starts_again(self, at: int, request: Request, kept: Kept | None) -> bool:
        """Whether later stages lack so many items that the feed would be short. Then only theirs are retrieved."""
        is_last = at == len(self._models) - 1
        if self._has_started_again:
            request.missing = max(request.missing, self._missing[at] * is_last)  # they have not been counted yet
            return False
        self._missing[at] = request.missing
        if not (is_last and kept and request.ranking and any(self._missing)):
            return False
        is_exhausted = at == 1 and len(kept.positions) < self._options[0]["top_k"]
        if is_exhausted or len(kept.positions) - request.missing >= request.ranking.top_k:
            return False
        self._later, self._has_started_again = list(map(self._items_of, range(1, at + 1))), True
        return True

    def _items_of(self, at: int) -> OtherItems:
        info, most_values = self._models[at].info, self._models[at].decoder.limits.max_rows
        assert info.items
        rules = info.rules.get(info.items.key, NO_RULES) if info.items.is_declared else NO_RULES
        filter = read_filter(self._options[at].get("filter", {}), info.items, rules, most_values)
        return OtherItems(info.revision, filter, info.items)

    def _filter_of(self, column: object, models: Sequence[StageModel]) -> dict[Any, Any]:
        """That of the first stage whose items have the column."""
        known = [[items.key, *items.kinds] for model in models if (items := model.info.items)]
        for options, columns in zip(self._options, known, strict=True):
            if column in columns:
                return cast(dict[Any, Any], options.setdefault("filter", {}))
        raise unknown_column(column, [name for columns in known for name in columns])


def why_models_unfit(stages: Sequence[PipelineStage], models: Sequence[StageModel]) -> str | None:
    return why_unfit(stages, [[ranking_facts(m.info.items, m.info.signature, m.info.rules)] for m in models])


def require_fit(stages: Sequence[PipelineStage], models: Sequence[StageModel]) -> None:
    """A stage that names no version may have moved on to one that does not fit, which is no fault of the caller's."""
    if cause := why_models_unfit(stages, models):
        raise NotReady(f"the pipeline can't run: {cause}")


def kept_items(request: Request, scores: Scores) -> Kept:
    """Of a stage that has been scored."""
    assert request.ranking
    assert request.stored
    (items, positions), ranking = request.stored, request.ranking
    return Kept(items, positions[best(blended(scores, ranking.rank_by), ranking.top_k)])
