"""Loads an archive as the server would, and compares its scores with the eager model's."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from serrate.batching.collate import collate, require_exact_fit
from serrate.config import BackendName, Settings
from serrate.errors import LoadError
from serrate.exporting import ExportError
from serrate.exporting.example import Example, is_torchrec, is_torchrec_value, run
from serrate.exporting.torch_private import leaves
from serrate.exporting.trials import Trial, Trials, as_array
from serrate.prepare.job import job_for
from serrate.prepare.load import Loaded, load
from serrate.rows import Column, Scores

# How far apart two scores may lie, relative to the largest of their output, by the coarsest type among the weights.
FULL_TOLERANCE = 1e-4
HALF_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}


def verify(archive: Path, model: nn.Module, example: Example) -> None:
    """Leaves the loader's cache beside `archive`."""
    try:
        loaded = load(job_for(archive, Settings(device="cpu", cache_dir=archive.parent, backend=BackendName.EAGER)))
    except LoadError as error:
        reason = str(error).removeprefix(f"can't load {archive}: ")
        raise ExportError(f"serrate can't serve this model: {reason}") from error
    tolerance = max((HALF_TOLERANCES.get(p.dtype, FULL_TOLERANCE) for p in model.parameters()), default=FULL_TOLERANCE)
    for trial in Trials(example, loaded.signature):
        try:
            expected = list(_columns(run(model, example.call(trial.features))))
        except Exception as error:
            if trial.required:
                raise ExportError(f"the model itself fails on {trial.name}: {error}") from error
            continue
        try:
            found = _serve(loaded, trial)
        except Exception as error:
            raise ExportError(f"on {trial.name}, the model works but its export fails: {error}") from error
        if len(found) != len(expected):
            raise ExportError(
                f"the model has {len(expected)} outputs, but only {list(found)} can be served. "
                "Give each an entry per row: return scores, and not a loss"
            )
        for (name, column), eager in zip(found.items(), expected, strict=True):
            if difference := _difference(column, eager, tolerance):
                raise ExportError(
                    f"on {trial.name}, output {name!r} of the export differs from the model's: {difference}. "
                    "Look for randomness, state, or a branch on a size in `forward`"
                )


def _serve(loaded: Loaded, trial: Trial) -> Scores:
    if not loaded.signature.shapes.rows_independent:
        require_exact_fit(trial.rows, loaded.signature)
    return collate([trial.rows], loaded.signature).score_one(loaded.engine)


def _columns(outputs: Any) -> Iterator[Column]:
    """In the order of `Signature.outputs`."""
    for leaf in leaves(outputs, is_torchrec_value).values():
        keyed = is_torchrec(leaf, "KeyedTensor") or is_torchrec(leaf, "KeyedJaggedTensor")
        for output in leaf.to_dict().values() if keyed else [leaf]:
            if is_torchrec(output, "JaggedTensor"):
                yield Column(as_array(output.values()), as_array(output.lengths()))
            elif isinstance(output, torch.Tensor):
                yield Column(as_array(output))


def _difference(found: Column, expected: Column, tolerance: float) -> str | None:
    if expected.lengths is not None and (found.lengths is None or not np.array_equal(found.lengths, expected.lengths)):
        return "its lists have other lengths"
    # Squeezed, because `squeeze()` in a model drops the batch dimension of a single row too.
    ours, theirs = (column.values.squeeze() for column in (found, expected))
    if ours.shape != theirs.shape:
        return f"its shape is {found.values.shape}, not {expected.values.shape}"
    if theirs.dtype.kind == "f":
        scale = max(np.abs(theirs[np.isfinite(theirs)]).max(initial=0), 0.1)
        wrong = ~np.isclose(ours, theirs, rtol=0, atol=tolerance * scale, equal_nan=True)
    else:
        wrong = ours != theirs
    if not wrong.any():
        return None
    return f"{wrong.sum()} of {wrong.size} numbers, such as {ours[wrong][0]:.6g} for {theirs[wrong][0]:.6g}"
