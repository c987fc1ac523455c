"""Loads an archive as the server would, and compares its scores with the eager model's."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import fx, nn

from serrate.compiler.load import Loaded, load
from serrate.compiler.reading.operators import Operators
from serrate.compiler.reading.program import read_program
from serrate.core.chunks import Budget
from serrate.core.collate import collate, concatenate
from serrate.core.rows import Column, Rows, Scores
from serrate.core.samples import Magnitudes
from serrate.core.settings import BackendName, Settings
from serrate.core.signature import RequestLimit, Signature
from serrate.engine.job import job_for
from serrate.engine.verifier import Check
from serrate.errors import ImpureModel, LoadError, RequestError
from serrate.exporting import ExportError
from serrate.exporting.causes import failing_as
from serrate.exporting.example import Example, is_torchrec, is_torchrec_value, run
from serrate.exporting.packing import packing_in_any_order
from serrate.exporting.quantised import result_dtypes
from serrate.exporting.size_guards import SizeGuard, tied_size
from serrate.exporting.ties import tied_rows
from serrate.exporting.torch_private import leaves
from serrate.exporting.trials import Trial, TrialKind, Trials, as_array
from serrate.graph.interpreter import interpret
from serrate.graph.nodes import argument, aten, calls, packet
from serrate.graph.operators import EXPORTED
from serrate.graph.program import Program
from serrate.graph.pt2.archive import Archive, open_archive

# How far a score may be off, as a share of its own size plus a typical one, by the coarsest type among the weights.
FULL_TOLERANCE = 1e-4
HALF_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
LEAST_TYPICAL = 0.1

# A guard beyond these is not tried, and becomes a limit on requests.
MAX_TRIED_ROWS, MAX_TRIED_IDS = 100_000, 2_000_000
MAX_NAMED_IDS = 8
MAX_STORED_BYTES = 1 << 20  # of one trial's scores

_TORCH_NAMESPACES = ("aten", "prims", "quantized", "mkl", "mkldnn", "onednn", "sparse")
_COMPARISONS = (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)
_UNSTEADY = "The model itself scores these rows differently each time: take the random numbers or the state out of it"
_UNTRACED = "Look for what tracing can't see: a branch on a size of 0 or 1, or code that runs only outside export"
_OUR_FAULT = "The traced graph is right, so the fault is in serrate's rewrite, not in the model: please report it"


class ScoresDiffer(ExportError):
    """The archive loads and runs, and is not the model."""


class Verified(NamedTuple):
    signature: Signature
    checks: list[Check]
    """Some of the made-up rows, with the eager model's scores."""
    magnitudes: Magnitudes
    limits: list[RequestLimit]
    """For the branches that were too large to try."""
    notes: list[str]
    """What its author should be warned of."""


def verify(
    archive: Path, model: nn.Module, example: Example, guards: Sequence[SizeGuard], doubts: Iterable[str]
) -> Verified:
    """Leaves the loader's cache beside `archive`. `doubts` are the likely causes of a difference."""
    settings = Settings(device="cpu", cache_dir=archive.parent, backend=BackendName.EAGER)
    try:
        loaded = load(job_for(archive, settings))
    except LoadError as error:
        raise ExportError(f"serrate can't serve this model: {_reason(error, archive, guards)}") from error
    with open_archive(archive, None) as opened:
        notes, exported = _bare_server_notes(opened), read_program(opened).program
    dtypes = {parameter.dtype for parameter in model.parameters()} | result_dtypes(model)
    tolerance = max((HALF_TOLERANCES.get(dtype, FULL_TOLERANCE) for dtype in dtypes), default=FULL_TOLERANCE)
    serve = partial(_serve, loaded, Budget(loaded.signature, settings))
    comparison = _Comparison(
        partial(_eager, model, example), serve, exported, tolerance, ". ".join(doubts) or _UNTRACED
    )
    trials = Trials(example, loaded.signature, list(filter(_can_try, guards)), _named_ids(exported.graph))
    limits = [_limit_for(guard, trials) for guard in guards if guard.line and not _can_try(guard)]
    for trial in trials:
        comparison.check(trial)
    checks = []
    for trial in trials.to_store():  # another host may break a tie the other way
        if _is_worth_storing(scores := comparison.check(trial)) and not comparison.tied_rows(trial).any():
            checks.append(Check(trial.rows, scores, 2 * tolerance))  # a route may add its own rounding
    return Verified(loaded.signature, checks, trials.magnitudes(), limits, notes)


def _limit_for(guard: SizeGuard, trials: Trials) -> RequestLimit:
    """Keeps requests on the side of a branch that the export holds."""
    (group, most), *others = guard.inside.counts
    if others or dict(guard.outside.counts)[group] < most:
        raise ExportError(
            f"{guard.line} takes another way at {guard.outside}, which is too large to check, and no one upper limit "
            "keeps requests from it: take the branch out, or compute both sides and choose with `torch.where`"
        )
    return RequestLimit(trials.names_of(group), most)


def _is_worth_storing(scores: Scores) -> bool:
    arrays = [column.values for column in scores.values()]
    return 0 < sum(array.nbytes for array in arrays) < MAX_STORED_BYTES and not any(np.isnan(a).any() for a in arrays)


def _reason(error: LoadError, archive: Path, guards: Sequence[SizeGuard]) -> str:
    """The loader's, with what only the exporter knows."""
    if isinstance(error.__cause__, ImpureModel):
        cause = error.__cause__.args[0]
        return f"{cause}. It does so in evaluation mode: take that out of forward, or do it only if `self.training`"
    reason = str(error).removeprefix(f"can't load {archive}: ")
    if size := tied_size(guards):
        reason += (
            f". It ties the number of ids to the number of rows ({size}): "
            "give lists of one length as a tensor of the shape (rows, length)"
        )
    return reason


@dataclass(frozen=True)
class _Comparison:
    eager: Callable[[Trial], list[Column]]
    serve: Callable[[Rows], Scores]
    exported: Program  # the graph before any of serrate's rewrites
    tolerance: float
    doubt: str  # what to blame where nothing else explains a difference

    def check(self, trial: Trial) -> Scores:
        """Returns the eager model's scores, as the server shapes them, or none where the trial has none."""
        try:
            with failing_as(f"the model itself fails on {trial.name}"):
                expected = self.eager(trial)
        except ExportError:
            if trial.kind is TrialKind.GIVEN:
                raise
            return {}
        try:
            found = self.serve(trial.rows)
        except Exception as error:
            if trial.kind is TrialKind.EDGE and isinstance(error, RequestError):
                return {}
            ours = not isinstance(error, RequestError) and self._is_traced_right(trial, expected)
            cause = _branch(trial) or (_OUR_FAULT if ours else "")
            raise ExportError(
                f"on {trial.name}, the model works but its export fails: {error}. {cause}".strip()
            ) from error
        if len(found) != len(expected):
            raise ExportError(
                f"the model has {len(expected)} outputs, but only {list(found)} can be served. "
                "Give each an entry per row: return scores, and not a loss"
            )
        if difference := self._first_difference(trial, found, expected):
            if self._is_traced_right(trial, expected):
                if self._only_ties_differ(trial, found, expected):
                    return {}
                raise ExportError(f"on {trial.name}, {difference}. {_OUR_FAULT}")
            unsteady = self._first_difference(trial, dict(zip(found, self.eager(trial), strict=True)), expected)
            raise ScoresDiffer(
                f"on {trial.name}, {difference}. {_UNSTEADY if unsteady else _branch(trial) or self.doubt}"
            )
        pairs = zip(found.items(), expected, strict=True)
        return {name: ours._replace(values=theirs.values.reshape(ours.values.shape)) for (name, ours), theirs in pairs}

    def tied_rows(self, trial: Trial) -> NDArray[np.bool_]:
        with suppress(RuntimeError):  # the graph asserts some ids, which serrate's lookups don't need
            return tied_rows(self.exported, trial.rows)
        return np.zeros(len(trial.rows), np.bool_)

    def _first_difference(self, trial: Trial, found: Scores, expected: list[Column]) -> str | None:
        for (name, ours), theirs in zip(found.items(), expected, strict=True):
            if difference := _difference(ours, theirs, self.tolerance, trial.kind is not TrialKind.GIVEN):
                return f"output {name!r} of the export differs from the model's: {difference}"
        return None

    def _is_traced_right(self, trial: Trial, expected: list[Column]) -> bool:
        try:
            return not self._first_difference(trial, interpret(self.exported, trial.rows), expected)
        except Exception:
            return False

    def _only_ties_differ(self, trial: Trial, found: Scores, expected: list[Column]) -> bool:
        untied, ours, theirs = ~self.tied_rows(trial), {}, []
        for (name, column), other in zip(found.items(), expected, strict=True):
            if column.values.size != other.values.size:
                return False
            kept = untied if column.lengths is None else untied.repeat(column.lengths)
            ours[name] = column._replace(values=column.values[kept])
            theirs.append(other._replace(values=other.values.reshape(column.values.shape)[kept]))
        return not self._first_difference(trial, ours, theirs)


def _branch(trial: Trial) -> str:
    if not trial.beyond:
        return ""
    return (
        f"{trial.beyond.line or 'The model'} branches on a size, and an export holds only one side: "
        "take the branch out, or compute both sides and choose with `torch.where`"
    )


def _can_try(guard: SizeGuard) -> bool:
    return (guard.outside.rows or 0) <= MAX_TRIED_ROWS and sum(guard.outside.ids.values()) <= MAX_TRIED_IDS


class _TorchAlone(Operators):
    """Those of a server that has imported nothing else."""

    def find(self, target: str) -> Callable[..., Any] | None:
        own = target in EXPORTED or target.removeprefix("torch.ops.").partition(".")[0] in _TORCH_NAMESPACES
        return super().find(target) if own else None


def _bare_server_notes(archive: Archive) -> list[str]:
    try:
        read_program(archive, _TorchAlone())
    except LoadError as error:
        return [f"a server with torch alone can't load this archive, as {error}"]
    return []


def _named_ids(graph: fx.Graph) -> list[int]:
    """The whole numbers that the graph compares tensors with, or has as a `padding_idx`."""
    numbers = (node.args[1] if packet(node) in _COMPARISONS else argument(node, "padding_idx") for node in calls(graph))
    return list(dict.fromkeys(number for number in numbers if type(number) is int))[:MAX_NAMED_IDS]


def _eager(model: nn.Module, example: Example, trial: Trial) -> list[Column]:
    with packing_in_any_order():
        return list(_columns(run(model, example.call(trial.features))))


def _serve(loaded: Loaded, budget: Budget, rows: Rows) -> Scores:
    """In the pieces that the server would cut."""
    batches = (collate([piece.take()], loaded.signature) for piece in budget.cut(rows))
    return concatenate([batch.score_one(loaded.engine) for batch in batches])


def _columns(outputs: Any) -> Iterator[Column]:
    """In the order of `Signature.outputs`."""
    for leaf in leaves(outputs, is_torchrec_value).values():
        keyed = is_torchrec(leaf, "KeyedTensor") or is_torchrec(leaf, "KeyedJaggedTensor")
        for output in leaf.to_dict().values() if keyed else [leaf]:
            if is_torchrec(output, "JaggedTensor"):
                yield Column(as_array(output.values()), as_array(output.lengths()))
            elif isinstance(output, torch.Tensor):
                yield Column(as_array(output))


def _difference(found: Column, expected: Column, tolerance: float, skip_nan: bool = False) -> str | None:
    """With `skip_nan`, a NaN in `expected` is no score, and so nothing to differ from."""
    if expected.lengths is not None and (found.lengths is None or not np.array_equal(found.lengths, expected.lengths)):
        return "its lists have other lengths"
    # Squeezed, because `squeeze()` in a model drops the batch dimension of a single row too.
    ours, theirs = (column.values.squeeze() for column in (found, expected))
    if ours.shape != theirs.shape:
        return f"its shape is {found.values.shape}, not {expected.values.shape}"
    if theirs.dtype.kind == "f":
        wrong = ~np.isclose(ours, theirs, rtol=tolerance, atol=tolerance * _typical(theirs), equal_nan=True)
        wrong &= ~(np.isnan(theirs) & skip_nan)
    else:
        wrong = ours != theirs
    if not wrong.any():
        return None
    return f"{wrong.sum()} of {wrong.size} numbers, such as {ours[wrong][0]:.6g} for {theirs[wrong][0]:.6g}"


def _typical(scores: np.ndarray) -> float:
    """The size of the terms whose rounding a score near 0 may carry. A sentinel counts once, however common."""
    sizes = np.unique(np.abs(scores[np.isfinite(scores)]))
    return max(float(sizes[(len(sizes) - 1) // 2]) if len(sizes) else 0, LEAST_TYPICAL)
