"""A program's graph as machine code, by AOTInductor. The weights stay inputs, so retrained ones need no new code."""

import hashlib
import platform
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from serrate.engine import private
from serrate.engine.program import Function, Program, module_on
from serrate.signature import Signature

_FORMAT = 1


def library_path(program: Program, signature: Signature, device: torch.device, cache_dir: Path) -> Path:
    """Its name follows from all that the code depends on."""
    tensors = [*program.constants, *program.blank_inputs(signature, 2, torch.device("meta"))]
    layouts = [(each.shape, each.stride(), each.dtype) for each in tensors if isinstance(each, Tensor)]
    rows = signature.shapes.min_rows, signature.shapes.max_rows
    facts = (_FORMAT, module_on(program.graph, device).code, layouts, rows, torch.__version__, torch.get_num_threads())
    return cache_dir / "compiled" / f"{hashlib.sha256(repr((facts, _hardware(device))).encode()).hexdigest()[:32]}.so"


def build_library(program: Program, signature: Signature, device: torch.device, path: Path) -> None:
    """Takes about a minute, and a C++ compiler."""
    least, most = signature.shapes.min_rows, signature.shapes.max_rows
    inputs = (*program.constants_on(device), *program.blank_inputs(signature, signature.shapes.nearest(32), device))
    fixed = most is not None and most <= max(least, 2)
    rows = None if fixed else {0: torch.export.Dim("rows", min=max(least, 2), max=most)}
    if fixed and least != most:
        raise ValueError("a batch of 1 or 2 rows can't be compiled as one shape")
    shapes = [None if at < len(program.constants) else rows for at in range(len(inputs))]
    exported = torch.export.export(module_on(program.graph, device), inputs, dynamic_shapes=shapes, strict=False)
    private.compile_ahead(exported, inputs, path)


def load_library(path: Path, device: torch.device) -> Function:
    """It checks no shapes, and calls from two threads at once can deadlock."""
    run = private.load_compiled(path, device)

    def function(*inputs: Any) -> Sequence[Tensor]:
        return run(list(inputs))

    return function


def _hardware(device: torch.device) -> str:
    """The code is built for this very processor, and a cache volume may move to another."""
    features = platform.processor()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        features = next(line for line in lines if line.startswith(("flags", "Features")))
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return f"{platform.machine()} {platform.libc_ver()} {features} {gpu}"
