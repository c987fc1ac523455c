"""Makes a model's files: the eager module, its archives, bodies, and the answers that eager gives to some of them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim, ShapesCollection

import serrate
from benchmarks import models
from benchmarks.feed_archives import Catalogue
from benchmarks.flattening import parse
from benchmarks.stored import Stored
from benchmarks.workloads import Workload, fields, uniform

CHECKED_BODIES = 8


def make(stored: Stored, workloads: Iterable[Workload]) -> None:
    """Export the model unless the store has it, and add the traffic of these workloads."""
    shape, facts = stored.shape, stored.read_facts()
    model = torch.load(stored.eager, mmap=True, weights_only=False) if facts else _export(stored)
    catalogue = Catalogue(shape, model) if shape.library == "feed" else None
    for workload in workloads:
        draw = np.random.default_rng(1)
        bodies = [workload.body(shape, draw) for _ in range(workload.bodies)]
        stored.write_bodies(workload, bodies)
        expected = [
            catalogue.answer(workload, document) if catalogue else models.scores(model, shape, document)
            for document in map(parse, bodies[:CHECKED_BODIES])
        ]
        facts[workload.name] = {"expected": expected}
    stored.write_facts(facts | {"weight_bytes": sum(parameter.nbytes for parameter in model.parameters())})


def _export(stored: Stored) -> nn.Module:
    shape, model = stored.shape, models.build(stored.shape)
    stored.folder.mkdir(parents=True, exist_ok=True)
    torch.save(model, stored.eager)
    if shape.library == "feed":
        Catalogue(shape, model).export(stored)
        return model
    traffic = uniform if shape.library == "torchrec" else fields
    example = models.arguments(shape, traffic(shape, 8, np.random.default_rng(0)))
    serrate.export(model, example, stored.archive)
    if shape.name == "dlrm":
        _export_plain(model, *example, stored.plain_archive)
    return model


def _export_plain(model: nn.Module, dense: Tensor, sparse: Any, path: Path) -> None:
    shapes = ShapesCollection()
    for tensor in (dense, sparse.values(), sparse.lengths()):
        shapes[tensor] = {0: Dim.DYNAMIC}
    torch.export.save(torch.export.export(model, (dense, sparse), dynamic_shapes=shapes, strict=False), path)
