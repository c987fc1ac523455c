"""`serrate.load`: the server's decoder, batch shapes and engine, run in the caller's own thread."""

import gc
import os
import threading
from collections.abc import Mapping, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, cast

import numpy as np

from serrate.core.chunks import Budget, Chunk
from serrate.core.collate import Flag, collate, concatenate
from serrate.core.rows import Array, Column, FlaggedRows, Rows, Scores, no_scores, offsets_of
from serrate.core.rules import OutOfRange, UnknownFeatures
from serrate.core.settings import Precision, Settings, TableDtype
from serrate.errors import DeviceLost, IdOutOfRange, ModelError, NotReady, RequestError
from serrate.serving.model import ModelInfo
from serrate.serving.opening import open_here
from serrate.serving.updates import Updates
from serrate.wire.arrow import require_arrow
from serrate.wire.encode import as_asked
from serrate.wire.request import Request
from serrate.wire.tensors import free_name

if TYPE_CHECKING:
    from serrate.engine.engine import Engine

_CLOSED = "the model is closed; load it again"


class LocalModel:
    """A decoder and an engine, with no queue between them."""

    def __init__(self, info: ModelInfo, engine: "Engine", settings: Settings, updates: Updates | None = None) -> None:
        self.info, self.decoder, self.budget = info, info.decoder(settings), Budget(info.signature, settings)
        self._engine: Engine | None = engine
        self._updates = updates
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

    def answer(self, request: Request) -> tuple[Scores, dict[str, list[Any]]]:
        """As `as_asked`. Raises a `RequestError`."""
        if not (ranking := request.ranking) or not ranking.search:
            return as_asked(self.score(request.rows), request)
        if not (updates := self._updates):
            raise NotReady(_CLOSED)
        scores, keys, _ = updates.search(request.rows, ranking.search)
        ranking.found(keys)
        return as_asked(scores, request)

    def close(self) -> None:
        with self._lock:
            self._engine = self._updates = None
        gc.collect()  # a graph is full of cycles

    def _run(self, chunk: Chunk) -> tuple[Scores, list[Flag]]:
        batch = collate([chunk.take()], self.info.signature)
        try:
            return batch.split(self._run_engine(batch.rows))[0], []
        except FlaggedRows as flagged:
            if None in (causes := flagged.causes):
                raise IdOutOfRange(causes[None]) from None
            flags = [Flag(chunk.first + row, causes[row]) for row in range(chunk.rows) if row in causes]
            return batch.split(flagged.scores)[0], flags

    def _run_engine(self, rows: Rows) -> Scores:
        with self._lock:
            if self._engine is None:
                raise NotReady(_CLOSED)
            try:
                return self._engine.run(self._engine.prepare(rows))
            except (RequestError, FlaggedRows):
                raise
            except DeviceLost as error:
                raise NotReady(f"the device is lost, and only a new process helps: {error}") from error
            except Exception as error:
                raise ModelError(f"the model failed on this request: {type(error).__name__}: {error}") from error


class Predictor:
    """A loaded model, from `serrate.load`. Threads may share it. It starts none itself, and needs no event loop."""

    def __init__(self, info: ModelInfo, engine: "Engine", settings: Settings, updates: Updates | None = None) -> None:
        self._model = LocalModel(info, engine, settings, updates)

    def predict(
        self,
        *,
        instances: Sequence[Mapping[str, Any]] | None = None,
        inputs: Any = None,
        shared: Mapping[str, Any] | None = None,
        rows: int | None = None,
        outputs: Sequence[str] | None = None,
        top_k: int | None = None,
        rank_by: str | None = None,
        items: Literal["all"] | None = None,
        exclude: Any = None,
        explain: bool = False,
    ) -> dict[str, Any]:
        """Score a request, whose fields are those of the HTTP API. A NumPy array may stand for a list of numbers.

        `inputs` may also be a DataFrame or an Arrow table, with a column for each feature.
        Each output is an array with an entry per row or, where it is jagged, a list with an array per row.
        With `top_k`, "indices" or "items" is beside them, and says which rows they are. With `explain`,
        "model_inputs" has each feature as the model got it. Raises a `RequestError`.
        """
        if instances is not None and isinstance(instances, Sequence) and not isinstance(instances, str):
            instances = [_plain(instance) for instance in instances]
        fields = {"instances": instances, "shared": _plain(shared), "rows": rows, "outputs": outputs}
        ranking = {"top_k": top_k, "rank_by": rank_by, "items": items, "exclude": exclude, "explain": explain or None}
        fields |= {name: value for name, value in ranking.items() if value is not None}
        if hasattr(inputs, "__arrow_c_stream__"):
            require_arrow("a DataFrame")
            from serrate.wire.arrow.requests import as_table, decode_table

            request = decode_table(self._model.decoder, as_table(inputs), fields)
        else:
            request = self._model.decoder.decode_objects(fields | {"inputs": _plain(inputs)})
        scores, which = self._model.answer(request)
        picked = {
            free_name(name, scores): own if name == "model_inputs" else _picked(own) for name, own in which.items()
        }
        return {name: _owned(column) for name, column in scores.items()} | picked

    def close(self) -> None:
        """Free the model's memory now, rather than when this object is collected. `predict` then raises `NotReady`."""
        self._model.close()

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
    """Load an archive for scoring in this process. Raises `LoadError` or `ConfigError`.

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
    return Predictor(*open_local(Path(path), settings))


def open_local(archive: Path, settings: Settings) -> tuple[ModelInfo, "Engine", Settings, Updates]:
    """The arguments of a `LocalModel`."""
    info, loaded, updates = open_here(archive, settings)
    return info, loaded.engine, settings, updates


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
    if rows and isinstance(rows[0], str):
        return np.array(rows, object)
    return np.array(rows, np.uint64 if max(rows, default=0) >= 2**63 else np.int64)
