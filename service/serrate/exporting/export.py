"""`serrate.export`."""

import os
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from serrate.compiler.eager_checks import store_checks
from serrate.compiler.reading.limits import store_limits
from serrate.core.writing import replacing
from serrate.exporting import ExportWarning, transformers
from serrate.exporting.causes import failing_as
from serrate.exporting.example import Example, run
from serrate.exporting.features import StoredRules
from serrate.exporting.quantised import require_float_results
from serrate.exporting.torch_private import temporary_records, writes_to
from serrate.exporting.trace import trace
from serrate.exporting.twin import shared_tensors, twin_of
from serrate.exporting.verify import ScoresDiffer, verify
from serrate.exporting.weights import require_finite
from serrate.graph.pt2.members import mark_as_exported


def export(
    model: nn.Module,
    example_inputs: Any,
    path: str | os.PathLike[str],
    *,
    features: str | os.PathLike[str] | None = None,
) -> Path:
    """Write `model` to `path` as an archive that takes any number of rows and of ids, and return the path.

    `example_inputs` is a tuple of the arguments of `forward`, or a dict of them by name. One row is enough.
    Neither it nor `model` is changed. Unless the archive then loads and gives the scores that `model` gives,
    this raises `ExportError` and leaves `path` as it was.

    `features` is a file of feature rules. It must fit the model, and is stored in the archive with its vocabularies.
    """
    target, rules = Path(path), None if features is None else StoredRules(Path(features))
    with temporary_records():
        require_float_results(eager := twin_of(model))
        if writes_to(shared_tensors(eager), lambda: _working_example(eager, example_inputs)):
            eager = twin_of(model, share=False)
        example = _working_example(eager, example_inputs)
        try:
            _write(twin_of(eager), eager, example, target, rules)
        except ScoresDiffer:
            if not transformers.zero_the_padding(second := twin_of(eager)):
                raise
            _write(second, eager, example, target, rules, transformers.RUNS_ALONE)
    return target


def _working_example(model: nn.Module, inputs: Any) -> Example:
    with failing_as("the model itself fails on the example"):
        example = Example(model, inputs)
        run(model, example.call(example.features))
    return example


def _write(
    twin: nn.Module, eager: nn.Module, example: Example, target: Path, rules: StoredRules | None, *notes: str
) -> None:
    """Trace `twin`, and publish the archive if it scores as `eager` does."""
    program, guards, doubts = trace(twin, example)
    require_finite(program)
    target.parent.mkdir(parents=True, exist_ok=True)
    with replacing(target) as written, TemporaryDirectory(prefix=".exporting-", dir=target.parent) as folder:
        draft = Path(folder, "model.pt2")  # torch names the zip's entries after it
        with failing_as("torch traced the model, but can't save it", unless=OSError):
            torch.export.save(program, draft)
        signature, checks, magnitudes, limits, found = verify(draft, eager, example, guards, doubts)
        store_checks(draft, signature, checks, magnitudes)
        store_limits(draft, limits)
        mark_as_exported(draft, has_limits=bool(limits))
        for note in (*found, *notes, *(rules.store_in(draft, target, signature) if rules else ())):
            warnings.warn(note, ExportWarning, stacklevel=3)
        draft.rename(written)
