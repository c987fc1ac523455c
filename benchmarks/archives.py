"""A workload's model as an archive, by serrate's exporter and by torch.export alone."""

from pathlib import Path

import torch
from torch import nn
from torch.export import Dim, ShapesCollection
from torchrec import KeyedJaggedTensor

import serrate
from benchmarks.workloads import Workload


def export_ir(workload: Workload, model: nn.Module, path: Path) -> Path:
    return serrate.export(model, workload.arguments(workload.instances(1, seed=0)), path)


def export_plain(workload: Workload, model: nn.Module, path: Path) -> Path:
    arguments = workload.arguments(workload.instances(8, seed=0))
    shapes = ShapesCollection()
    for argument in arguments:
        for tensor in (
            (argument.values(), argument.lengths()) if isinstance(argument, KeyedJaggedTensor) else [argument]
        ):
            shapes[tensor] = {0: Dim.DYNAMIC}
    torch.export.save(torch.export.export(model, arguments, dynamic_shapes=shapes, strict=False), path)
    return path
