"""Makes a model's files: the eager module, its archives, bodies, and the scores that eager gives for some of them."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim, ShapesCollection
from torchrec import KeyedJaggedTensor

import serrate
from benchmarks import models
from benchmarks.flattening import flatten, parse
from benchmarks.store import Stored
from benchmarks.workloads import WORKLOADS, Workload, uniform

CHECKED_BODIES = 8


def make(stored: Stored) -> None:
    shape, model = stored.shape, models.build(stored.shape)
    stored.folder.mkdir(parents=True, exist_ok=True)
    torch.save(model, stored.eager)
    example = [uniform(shape, 8, np.random.default_rng(0))]
    serrate.export(model, models.arguments(shape, example), stored.archive)
    if shape.name == "dlrm":
        _export_plain(model, *models.arguments(shape, example), stored.plain_archive)
    facts = {name: _traffic(stored, model, own) for name, own in WORKLOADS.items() if own.model == shape.name}
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    (stored.folder / "facts.json").write_text(json.dumps(facts | {"weight_bytes": weight_bytes}))


def _export_plain(model: nn.Module, dense: Tensor, sparse: KeyedJaggedTensor, path: Path) -> None:
    shapes = ShapesCollection()
    for tensor in (dense, sparse.values(), sparse.lengths()):
        shapes[tensor] = {0: Dim.DYNAMIC}
    torch.export.save(torch.export.export(model, (dense, sparse), dynamic_shapes=shapes, strict=False), path)


def _traffic(stored: Stored, model: nn.Module, workload: Workload) -> dict[str, Any]:
    shape, draw = stored.shape, np.random.default_rng(1)
    bodies = [workload.body(shape, draw) for _ in range(workload.bodies)]
    stored.write_bodies(workload, bodies)
    documents = [parse(body) for body in bodies[:CHECKED_BODIES]]
    shared = documents[0].get("shared", {})
    repeated = (workload.rows - 1) * sum(len(shared.get(key, ())) for key in shape.keys)
    ids = len(flatten(shape.keys, documents).values) / len(documents) - repeated
    return {
        "expected": [models.scores(model, shape, [document]) for document in documents],
        "flops": models.flops(model, workload.rows),
        "table_bytes": ids * shape.width * 4,
    }
