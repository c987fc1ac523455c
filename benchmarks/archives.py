"""Makes a model's files: the eager module, its archives, bodies, and the scores that eager gives for some of them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim, ShapesCollection

import serrate
from benchmarks import models
from benchmarks.flattening import parse
from benchmarks.stored import Stored
from benchmarks.workloads import Workload, fields, uniform

CHECKED_BODIES = 8


def make(stored: Stored, workloads: Iterable[Workload]) -> None:
    shape, model = stored.shape, models.build(stored.shape)
    stored.folder.mkdir(parents=True, exist_ok=True)
    torch.save(model, stored.eager)
    traffic = uniform if shape.library == "torchrec" else fields
    example = models.arguments(shape, traffic(shape, 8, np.random.default_rng(0)))
    serrate.export(model, example, stored.archive)
    if shape.name == "dlrm":
        _export_plain(model, *example, stored.plain_archive)
    facts = {workload.name: {"expected": _traffic(stored, model, workload)} for workload in workloads}
    stored.write_facts(facts | {"weight_bytes": sum(parameter.nbytes for parameter in model.parameters())})


def _export_plain(model: nn.Module, dense: Tensor, sparse: Any, path: Path) -> None:
    shapes = ShapesCollection()
    for tensor in (dense, sparse.values(), sparse.lengths()):
        shapes[tensor] = {0: Dim.DYNAMIC}
    torch.export.save(torch.export.export(model, (dense, sparse), dynamic_shapes=shapes, strict=False), path)


def _traffic(stored: Stored, model: nn.Module, workload: Workload) -> list[Any]:
    """Write the bodies, and return the scores of the first few."""
    draw = np.random.default_rng(1)
    bodies = [workload.body(stored.shape, draw) for _ in range(workload.bodies)]
    stored.write_bodies(workload, bodies)
    return [models.scores(model, stored.shape, parse(body)) for body in bodies[:CHECKED_BODIES]]
