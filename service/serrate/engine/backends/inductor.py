"""The Inductor back end: a stage as machine code. Its weights stay inputs, so retrained ones need no new code."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, fx

from serrate.core.host import processor
from serrate.engine.backends import Kernel, Unsupported
from serrate.engine.backends.eager import DeviceCopies, host_operand, module_on
from serrate.engine.device import CPU
from serrate.engine.stage import Stage, has_fixed_shapes
from serrate.engine.tf32 import with_tf32
from serrate.errors import LoadError
from serrate.graph import private
from serrate.graph.nodes import operator_of, value
from serrate.graph.operators import guard
from serrate.graph.traits import kind_of

_FORMAT = 2
_CUDA_HEADERS = ("cuda.h", "cuda_runtime_api.h", "crt/host_defines.h")


def missing_tools(device: torch.device) -> str | None:
    """Why no code can be built for the device on this host. Code that is in the cache needs none of them."""
    if not shutil.which(os.environ.get("CXX", "g++")):
        return "there is no C++ compiler (g++, or the one that CXX names)"
    if device == CPU:
        return None
    if device.type != "cuda":
        return f"Inductor makes no code for {device}"
    nvcc = shutil.which("nvcc")  # this is the order in which torch looks
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or (nvcc and Path(nvcc).parents[1])
    include = Path(home or "/usr/local/cuda", "include")
    if absent := [name for name in _CUDA_HEADERS if not (include / name).exists()]:
        return f"there is no CUDA toolkit ({include} lacks {absent[0]}): install one, and set CUDA_HOME"
    return None if find_spec("triton") else "Triton is not installed"


class InductorBackend:
    """It takes its code from `folder`, where `build` puts it."""

    name = "inductor"

    def __init__(self, copies: DeviceCopies, folder: Path) -> None:
        self._copies, self._device, self._folder = copies, copies.device, folder

    def refusal(self, node: fx.Node) -> str | None:
        if node.target is not guard and not (kind_of(node) and getattr(node.target, "namespace", "") == "aten"):
            return f"it does not compile {operator_of(node)}"
        if self._device != CPU and host_operand(node):
            return f"{operator_of(node)} reads a tensor on the host"
        return None if has_fixed_shapes(node) else f"{operator_of(node)} reads lists, or lets rows see each other"

    def compile(self, stage: Stage) -> Kernel:
        if not self.has(stage):
            raise Unsupported("its code is not in the cache")
        path, weights = self.path_of(stage), list(map(self._copies.of, stage.weights.values()))
        library = private.load_compiled(path, self._device)  # it checks no shapes, and is not thread-safe

        def run(*inputs: Tensor) -> Sequence[Tensor]:
            return library([*weights, *[each.contiguous() for each in inputs]])

        return Kernel(run if self._device == CPU else with_tf32(False, run), holds_gil=True)

    def build(self, stages: Sequence[Stage]) -> None:
        """Those whose code is missing. Each takes most of a minute, and a C++ compiler. Processes take turns."""
        if not all(map(self.has, stages)) and (missing := missing_tools(self._device)):
            raise LoadError(f"it can't be compiled, since {missing}")
        self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        with (self._folder / "lock").open("w") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            for leftover in self._folder.glob("building-*"):  # of a compiler that was killed
                shutil.rmtree(leftover, ignore_errors=True)
            for stage in (stage for stage in stages if not self.has(stage)):
                with TemporaryDirectory(prefix="building-", dir=self._folder) as scratch:
                    path, built = self.path_of(stage), Path(scratch, "stage.so")
                    private.compile_ahead(*self._exported(stage), built)
                    _checksum_path(path).write_text(_checksum(built))
                    built.replace(path)

    def has(self, stage: Stage) -> bool:
        """Whether its code is there, and undamaged."""
        try:
            return _checksum_path(path := self.path_of(stage)).read_bytes() == _checksum(path).encode()
        except OSError:
            return False

    def path_of(self, stage: Stage) -> Path:
        """Its name follows from all that the code depends on."""
        operands = [(value(n).dtype, value(n).shape, str(value(n).axis)) for n in (*stage.weights, *stage.inputs)]
        shapes = stage.program.signature.shapes
        gpu = "" if self._device == CPU else torch.get_device_module(self._device).get_device_name(self._device)
        facts = (_FORMAT, module_on(stage.graph(), self._device).code, operands, shapes.min_rows, shapes.max_rows)
        host = (torch.__version__, torch.get_num_threads(), processor(), gpu)
        return self._folder / f"{hashlib.sha256(repr((facts, host)).encode()).hexdigest()[:32]}.so"

    def _exported(self, stage: Stage) -> tuple[torch.export.ExportedProgram, tuple[Tensor, ...]]:
        shapes, example_rows = stage.program.signature.shapes, stage.program.example_rows
        fixed, count = shapes.min_rows == shapes.max_rows, shapes.nearest(32)
        if not fixed and count <= 2:
            raise Unsupported("a batch of 1 or 2 rows can't be compiled as one shape")
        rows: Any = None if fixed else torch.export.Dim("rows", min=max(shapes.min_rows, 2), max=shapes.max_rows)
        inputs = list(map(self._copies.of, stage.weights.values()))
        dynamic: list[Any] = [None] * len(inputs)
        for known in map(value, stage.inputs):
            shape, factor = list(known.shape), known.axis.outer * known.axis.inner
            if varies := known.axis.batched:
                shape[known.axis.dim] = shape[known.axis.dim] // example_rows * count
            inputs.append(torch.zeros(shape, dtype=getattr(torch, str(known.dtype)), device=self._device))
            dynamic.append({known.axis.dim: rows if factor == 1 else factor * rows} if varies and rows else None)
        module = module_on(stage.graph(), self._device)
        return torch.export.export(module, tuple(inputs), dynamic_shapes=dynamic, strict=False), tuple(inputs)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checksum_path(path: Path) -> Path:
    return path.with_suffix(".sha256")
