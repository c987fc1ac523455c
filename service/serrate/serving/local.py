"""`serrate.load`: the server's decoder, batch shapes and engine, run in the caller's own thread."""

import gc
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, cast

import numpy as np

from serrate.core.chunks import Budget, Chunk
from serrate.core.collate import Flag, collate, concatenate
from serrate.core.rows import Array, Column, FlaggedRows, Rows, Scores, no_scores, offsets_of
from serrate.core.rules import OutOfRange, UnknownFeatures
from serrate.core.settings import Precision, Settings, TableDtype
from serrate.errors import DeviceLost, IdOutOfRange, LoadError, ModelError, NotReady, RequestError
from serrate.repository.pipelines import PIPELINE, PipelineStage
from serrate.repository.steps import stage_archives
from serrate.serving.feeds import FeedPlan, kept_items, require_fit, why_models_unfit
from serrate.serving.model import ModelInfo
from serrate.serving.opening import open_here
from serrate.wire.arrow import require_arrow
from serrate.wire.encode import as_asked
from serrate.wire.feed import DocumentFeed
from serrate.wire.request import Request
from serrate.wire.tensors import free_name

if TYPE_CHECKING:
    from serrate.engine.engine import Engine

T = TypeVar("T")

_CLOSED = "the model is closed; load it again"


class LocalModel:
    """A decoder and an engine, with no queue between them."""

    def __init__(self, info: ModelInfo, engine: "Engine", settings: Settings) -> None:
        self.info, self.decoder, self.budget = info, info.decoder(settings), Budget(info.signature, settings)
        self.tensors = info.tensors()
        self._engine: Engine | None = engine
        self._lock = threading.Lock()  # an engine runs one batch at a time

    def score(self, rows: Rows) -> Scores:
        """Raises a `RequestError`."""
        scores, flags = self.score_and_flag(rows)
        if flags:
            raise flags[0].error()
        return scores

    def score_and_flag(self, rows: Rows) -> tuple[Scores, list[Flag]]:
        """The flags are in order, and their rows' scores mean nothing. Raises a `RequestError` that is no one row's."""
        if not len(rows):
            return no_scores(self.info.signature), []
        scores, flags = zip(*map(self._run, self.budget.cut(rows)), strict=True)
        return concatenate(scores), list(chain.from_iterable(flags))

    def score_request(self, request: Request) -> Scores:
        """Raises a `RequestError`."""
        if not (search := request.rows.search):
            return self.score(request.rows)
        users = collate([self.budget.cut(request.rows)[0].take()], self.info.signature).rows
        (outcome,) = self._run_engine(lambda engine: engine.search(users, [search]))
        if isinstance(outcome, RequestError):
            raise outcome
        assert self.info.items
        request.found(self.info.items, outcome)
        return outcome

    def answer(self, request: Request) -> tuple[Scores, dict[str, list[Any]]]:
        """As `as_asked`. Raises a `RequestError`."""
        return as_asked(self.score_request(request), request)

    def close(self) -> None:
        with self._lock:
            self._engine = None
        gc.collect()  # a graph is full of cycles

    def _run(self, chunk: Chunk) -> tuple[Scores, list[Flag]]:
        batch = collate([chunk.take()], self.info.signature)
        try:
            return batch.split(self._run_engine(lambda engine: engine.run(engine.prepare(batch.rows))))[0], []
        except FlaggedRows as flagged:
            if None in (causes := flagged.causes):
                raise IdOutOfRange(causes[None]) from None
            flags = [Flag(chunk.first + row, causes[row]) for row in range(chunk.rows) if row in causes]
            return batch.split(flagged.scores)[0], flags

    def _run_engine(self, run: Callable[["Engine"], T]) -> T:
        with self._lock:
            if self._engine is None:
                raise NotReady(_CLOSED)
            try:
                return run(self._engine)
            except (RequestError, FlaggedRows):
                raise
            except DeviceLost as error:
                raise NotReady(f"the device is lost, and only a new process helps: {error}") from error
            except Exception as error:
                raise ModelError(f"the model failed on this request: {type(error).__name__}: {error}") from error


class Predictor:
    """A loaded model or pipeline, from `serrate.load`. Threads may share it, and it needs no event loop."""

    def __init__(self, *models: LocalModel, stages: Sequence[PipelineStage] = ()) -> None:
        """A pipeline has a model for each of its `stages`."""
        self._models, self._stages = models, stages

    def predict(
        self,
        *,
        instances: Sequence[Mapping[str, Any]] | None = None,
        inputs: Any = None,
        shared: Mapping[str, Any] | None = None,
        rows: int | None = None,
        outputs: Sequence[str] | None = None,
        top_k: int | None = None,
        rank_by: str | Mapping[str, float] | None = None,
        items: Literal["all"] | None = None,
        filter: Mapping[str, Any] | None = None,
        exclude: Any = None,
        explain: bool = False,
    ) -> dict[str, Any]:
        """Score a request, whose fields are those of the HTTP API. A NumPy array may stand for a list of numbers.

        `inputs` may also be a DataFrame or an Arrow table, with a column for each feature.
        Each output is an array with an entry per row or, where it is jagged, a list with an array per row.
        With `top_k`, "indices", "items" or both are beside them, and say which rows they are. With `explain`,
        "model_inputs" has each feature as the model got it. Raises a `RequestError`.
        """
        if instances is not None and isinstance(instances, Sequence) and not isinstance(instances, str):
            instances = [_plain(instance) for instance in instances]
        fields = {"instances": instances, "shared": _plain(shared), "rows": rows, "outputs": outputs}
        ranking = {
            "top_k": top_k,
            "rank_by": rank_by,
            "items": items,
            "filter": filter,
            "exclude": exclude,
            "explain": explain or None,
        }
        fields |= {name: value for name, value in ranking.items() if value is not None}
        model = self._models[-1]
        if self._stages:
            request = self._last_stage(DocumentFeed(fields | {"inputs": inputs}))
        elif hasattr(inputs, "__arrow_c_stream__"):
            require_arrow("a DataFrame")
            from serrate.wire.arrow.requests import as_table, decode_table

            request = decode_table(model.decoder, as_table(inputs), fields)
        else:
            request = model.decoder.decode_objects(fields | {"inputs": _plain(inputs)})
        scores, which = model.answer(request)
        picked = {
            free_name(name, scores): own if name == "model_inputs" else _picked(own) for name, own in which.items()
        }
        return {name: _owned(column) for name, column in scores.items()} | picked

    def close(self) -> None:
        """Free the model's memory now, rather than when this object is collected. `predict` then raises `NotReady`."""
        for model in self._models:
            model.close()

    def _last_stage(self, feed: DocumentFeed) -> Request:
        """Runs those before it."""
        require_fit(self._stages, self._models)
        plan, at, kept = FeedPlan(self._stages, self._models, feed), 0, None
        while True:
            request = plan.request(at, model := self._models[at], kept)
            if plan.starts_again(at, request, kept):
                at, kept = 0, None
            elif at == len(self._models) - 1:
                return request
            else:
                at, kept = at + 1, kept_items(request, model.score_request(request))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def load(
    path: str | os.PathLike[str],
    *,
    device: str = Settings.device,
    threads: int | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    imports: Sequence[str] = (),
    out_of_range: Literal["reject", "modulo", "drop", "fallback"] = "reject",
    unknown_features: Literal["reject", "ignore"] = "reject",
    table_dtype: Literal["exact", "fp16", "int8", "int4"] = "exact",
    precision: Literal["fp32", "tf32", "bf16", "fp16", "int8"] = "fp32",
    tables_on_host: bool = False,
    max_rows: int = Settings.max_rows,
    max_ids: int = Settings.max_ids,
    batch_rows: int = Settings.batch_rows,
    batch_ids: int = Settings.batch_ids,
) -> Predictor:
    """Load an archive, or a `pipeline.toml` with the models of its repository, for scoring in this process.

    Raises `LoadError` or `ConfigError`.

    The keywords are the settings of `serrate serve`. `threads` is torch's count for the whole process, and by
    default stays as it is.
    """
    import torch

    settings = Settings(
        device=device,
        threads=torch.get_num_threads() if threads is None else threads,
        cache_dir=None if cache_dir is None else Path(cache_dir),
        import_=(imports,) if isinstance(imports, str) else tuple(imports),
        out_of_range=cast(OutOfRange, out_of_range),  # Settings checks and converts it
        unknown_features=cast(UnknownFeatures, unknown_features),
        table_dtype=cast(TableDtype, table_dtype),
        precision=cast(Precision, precision),
        tables_on_host=tables_on_host,
        max_rows=max_rows,
        max_ids=max_ids,
        batch_rows=batch_rows,
        batch_ids=batch_ids,
    )
    if Path(path).name != PIPELINE and not Path(path, PIPELINE).is_file():
        return Predictor(open_local(Path(path), settings))
    file = Path(path) if Path(path).name == PIPELINE else Path(path, PIPELINE)
    stages, archives = zip(*stage_archives(file), strict=True)
    opened = {archive: open_local(archive, settings) for archive in dict.fromkeys(archives)}
    models = [opened[archive] for archive in archives]
    if cause := why_models_unfit(stages, models):
        raise LoadError(f"{file}: {cause}")
    return Predictor(*models, stages=stages)


def open_local(archive: Path, settings: Settings) -> LocalModel:
    info, loaded, _ = open_here(archive, settings)
    return LocalModel(info, loaded.engine, settings)


def _plain(value: Any) -> Any:
    """The decoder knows a dict, but no other mapping."""
    return value if value is None or type(value) is dict or not isinstance(value, Mapping) else dict(value)


def _owned(column: Column) -> Array | list[Array]:
    """A copy, since a result may be a view of the model's weights."""
    values = column.values.copy()
    if column.lengths is None:
        return values
    return [values[start:end] for start, end in pairwise(offsets_of(column.lengths).tolist())]


def _picked(rows: list[Any]) -> Array:
    """NumPy would make floats of integers on both sides of 2^63."""
    if not all(isinstance(row, int) for row in rows):
        return np.array(rows, object)
    return np.array(rows, np.uint64 if max(rows, default=0) >= 2**63 else np.int64)
