"""Loads an archive as the server would, and compares its scores with the eager model's."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx, nn

from serrate.compiler.load import Loaded, load
from serrate.compiler.reading.operators import Operators
from serrate.compiler.reading.program import read_program
from serrate.core.chunks import Budget
from serrate.core.collate import collate, concatenate
from serrate.core.rows import Column, Rows, Scores
from serrate.core.settings import BackendName, Settings
from serrate.core.signature import Signature
from serrate.engine.job import job_for
from serrate.engine.tuner import Check
from serrate.errors import ImpureModel, LoadError, RequestError
from serrate.exporting import ExportError
from serrate.exporting.causes import failing_as
from serrate.exporting.example import Example, is_torchrec, is_torchrec_value, run
from serrate.exporting.packing import packing_in_any_order
from serrate.exporting.quantised import result_dtypes
from serrate.exporting.size_guards import SizeGuard, tied_size
from serrate.exporting.torch_private import leaves
from serrate.exporting.trials import Trial, TrialKind, Trials, as_array
from serrate.graph.nodes import argument, aten, calls, packet
from serrate.graph.operators import EXPORTED
from serrate.graph.pt2.archive import Archive, open_archive

# How far a score may be off, as a share of its own size plus a typical one, by the coarsest type among the weights.
FULL_TOLERANCE = 1e-4
HALF_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
LEAST_TYPICAL = 0.1

# A guard beyond these is reported, and not tried.
MAX_TRIED_ROWS, MAX_TRIED_IDS = 100_000, 2_000_000
MAX_NAMED_IDS = 8
MAX_STORED_BYTES = 1 << 20  # of one trial's scores

_TORCH_NAMESPACES = ("aten", "prims", "quantized", "mkl", "mkldnn", "onednn", "sparse")
_COMPARISONS = (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)
_UNSTEADY = "The model itself scores these rows differently each time: take the random numbers or the state out of it"
_UNTRACED = "Look for what tracing can't see: a branch on a size of 0 or 1, or code that runs only outside export"


class ScoresDiffer(ExportError):
    """The archive loads and runs, and is not the model."""


class Verified(NamedTuple):
    signature: Signature
    checks: list[Check]
    """Some of the made-up rows, with the eager model's scores."""
    notes: list[str]
    """What its author should be warned of."""


def verify(archive: Path, model: nn.Module, example: Example, guards: Sequence[SizeGuard], doubts: Iterable[str]) -> Verified:
    """Leaves the loader's cache beside `archive`. `doubts` are the likely causes of a difference."""
    settings = Settings(device="cpu", cache_dir=archive.parent, backend=BackendName.EAGER)
    try:
        loaded = load(job_for(archive, settings))
    except LoadError as error:
        raise ExportError(f"serrate can't serve this model: {_reason(error, archive, guards)}") from error
    with open_archive(archive, None) as opened:
        notes, ids = _bare_server_notes(opened), _named_ids(read_program(opened).program.graph)
    dtypes = {parameter.dtype for parameter in model.parameters()} | result_dtypes(model)
    tolerance = max((HALF_TOLERANCES.get(dtype, FULL_TOLERANCE) for dtype in dtypes), default=FULL_TOLERANCE)
    eager = partial(_eager, model, example)
    serve = partial(_serve, loaded, Budget(loaded.signature, settings))
    trials, checks = Trials(example, loaded.signature, [guard for guard in guards if _can_try(guard)], ids), []
    compare = partial(_compare, eager=eager, serve=serve, tolerance=tolerance, doubt=". ".join(doubts) or _UNTRACED)
    for trial in trials:
        compare(trial)
    for trial in trials.to_store():
        if _is_worth_storing(scores := compare(trial)):
            checks.append(Check(trial.rows, scores, 2 * tolerance))  # a route may add its own rounding
    notes += [
        f"{guard.line} takes another way from {guard.outside} on, which is too large to check: keep requests below it"
        for guard in guards
        if guard.line and not _can_try(guard)
    ]
    return Verified(loaded.signature, checks, notes)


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


def _compare(
    trial: Trial, eager: Callable[[Trial], list[Column]], serve: Callable[[Rows], Scores], tolerance: float, doubt: str
) -> Scores:
    """Returns the eager model's scores, as the server shapes them, or none where the trial has none."""
    try:
        with failing_as(f"the model itself fails on {trial.name}"):
            expected = eager(trial)
    except ExportError:
        if trial.kind is TrialKind.GIVEN:
            raise
        return {}
    try:
        found = serve(trial.rows)
    except Exception as error:
        if trial.kind is TrialKind.EDGE and isinstance(error, RequestError):
            return {}
        raise ExportError(
            f"on {trial.name}, the model works but its export fails: {error}. {_branch(trial)}".strip()
        ) from error
    if len(found) != len(expected):
        raise ExportError(
            f"the model has {len(expected)} outputs, but only {list(found)} can be served. "
            "Give each an entry per row: return scores, and not a loss"
        )
    for at, (name, column) in enumerate(found.items()):
        if difference := _difference(column, expected[at], tolerance, trial.kind is TrialKind.EDGE):
            cause = _UNSTEADY if _difference(eager(trial)[at], expected[at], tolerance) else _branch(trial) or doubt
            raise ScoresDiffer(
                f"on {trial.name}, output {name!r} of the export differs from the model's: {difference}. {cause}"
            )
    pairs = zip(found.items(), expected, strict=True)
    return {name: ours._replace(values=theirs.values.reshape(ours.values.shape)) for (name, ours), theirs in pairs}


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
    """The size of the terms whose rounding a score near 0 may carry. No sentinel can raise it, however many there are."""
    sizes = np.unique(np.abs(scores[np.isfinite(scores)]))
    return max(float(sizes[(len(sizes) - 1) // 2]) if len(sizes) else 0, LEAST_TYPICAL)
