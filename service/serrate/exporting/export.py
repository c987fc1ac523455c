"""`serrate.export`."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from serrate.exporting import ExportError
from serrate.exporting.example import Example, run
from serrate.exporting.trace import trace
from serrate.exporting.twin import twin_of
from serrate.exporting.verify import verify


def export(model: nn.Module, example_inputs: Any, path: str | os.PathLike[str]) -> Path:
    """Write `model` to `path` as an archive that takes any number of rows and of ids, and return the path.

    `example_inputs` is a tuple of the arguments of `forward`, or a dict of them by name. One row is enough.
    Neither it nor `model` is changed. Unless the archive then loads and gives the scores that `model` gives,
    this raises `ExportError` and leaves `path` as it was.
    """
    target = Path(path)
    eager = twin_of(model)
    example = Example(eager, example_inputs)
    try:
        run(eager, example.call(example.features))
    except Exception as error:
        raise ExportError(f"the model itself fails on the example: {error}") from error
    program = trace(twin_of(eager), example)
    target.parent.mkdir(parents=True, exist_ok=True)
    # The draft lies beside the target, so that one rename publishes it whole.
    with TemporaryDirectory(prefix=".exporting-", dir=target.parent) as folder:
        draft = Path(folder, "model.pt2")
        torch.export.save(program, draft)
        verify(draft, eager, example)
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    return target
