"""The Inductor back end: a stage as machine code. Its weights stay inputs, so retrained ones need no new code."""

import fcntl
import hashlib
import math
import os
import shutil
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import starmap
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, fx

from serrate.core.digests import digest
from serrate.core.host import processor
from serrate.core.settings import Precision
from serrate.engine.backends import Kernel, Unsupported
from serrate.engine.backends.eager import DeviceCopies, host_operand, module_on
from serrate.engine.backends.reduced import with_reduced_layers
from serrate.engine.device import CPU, gpu_name
from serrate.engine.stage import Stage, has_fixed_shapes
from serrate.engine.tf32 import with_tf32
from serrate.errors import LoadError
from serrate.graph import private
from serrate.graph.nodes import operator_of, value
from serrate.graph.operators import guard
from serrate.graph.traits import kind_of

_FORMAT = 2
_FEW_ROWS = 32
_MOST_NUMBERS = 1 << 26  # in a tensor of the batch that a GPU's kernels are tuned for; it keeps any GPU busy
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
    """It takes its code from `folder`, where `build` puts it. Wide layers compute in `precision`: bf16 or fp16.

    `batch_rows` is the most rows that a batch will have.
    """

    name = "inductor"

    def __init__(
        self, copies: DeviceCopies, folder: Path, batch_rows: int, precision: Precision = Precision.FP32
    ) -> None:
        self._copies, self._device, self._folder = copies, copies.device, folder
        self._batch_rows, self._precision = batch_rows, precision

    def refusal(self, node: fx.Node) -> str | None:
        if node.target is not guard and not (kind_of(node) and getattr(node.target, "namespace", "") == "aten"):
            return f"it does not compile {operator_of(node)}"
        if self._device != CPU and host_operand(node):
            return f"{operator_of(node)} reads a tensor on the host"
        return None if has_fixed_shapes(node) else f"{operator_of(node)} reads lists, or lets rows see each other"

    def compile(self, stage: Stage) -> Kernel:
        if not self.has(stage):
            raise Unsupported("its code is not in the cache")
        held = with_reduced_layers(stage, self._precision)[1]
        weights = list(starmap(self._copies.of, held))
        precision = self._precision if any(convert for _, convert in held) else Precision.FP32
        library = private.load_compiled(self.path_of(stage), self._device)  # it checks no shapes, nor is it thread-safe

        def run(*inputs: Tensor) -> Sequence[Tensor]:
            return library([*weights, *[each.contiguous() for each in inputs]])

        on_cpu = self._device == CPU  # on a GPU it holds the GIL only while it launches
        return Kernel(run if on_cpu else with_tf32(False, run), holds_gil=on_cpu, precision=precision)

    def build(self, stage: Stage) -> None:
        """Unless its code is there. It takes most of a minute, and a C++ compiler. Processes take turns."""
        if self.has(stage):
            return
        if missing := missing_tools(self._device):
            raise LoadError(f"it can't be compiled, since {missing}")
        self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        with (self._folder / "lock").open("w") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            for leftover in self._folder.glob("building-*"):  # of a compiler that was killed
                shutil.rmtree(leftover, ignore_errors=True)
            if not self.has(stage):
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
        graph, weights = with_reduced_layers(stage, self._precision)
        operands: list[object] = [(weight.dtype, weight.shape, weight.stride()) for weight, _ in weights]
        operands += [(known.dtype, known.shape, str(known.axis)) for known in map(value, stage.inputs)]
        code, shapes = module_on(graph, self._device).code, stage.program.signature.shapes
        facts = _FORMAT, code, operands, shapes.min_rows, shapes.max_rows, self._tuned_rows(stage)
        host = torch.__version__, torch.get_num_threads(), processor(), gpu_name(self._device)
        return self._folder / f"{digest(facts, host)}.so"

    def _tuned_rows(self, stage: Stage) -> int:
        """The code takes any batch, and Inductor chooses its kernels' blocks for one of this size.

        On a GPU that is a large one, since a small batch takes the time of its launches whatever the blocks. A CPU
        runs only brief batches as compiled code, and shared work has only a row for each request.
        """
        rows, batched = _FEW_ROWS, [value(node) for node in stage.nodes if value(node).axis.batched]
        if self._device != CPU and not any(known.per_request for known in batched):
            widest = max((math.prod(known.shape) for known in batched), default=0) // stage.program.example_rows
            rows = max(rows, min(self._batch_rows, _MOST_NUMBERS // max(1, widest)))
        return stage.program.signature.shapes.nearest(rows)

    def _exported(self, stage: Stage) -> tuple[torch.export.ExportedProgram, tuple[Tensor, ...]]:
        shapes, example_rows = stage.program.signature.shapes, stage.program.example_rows
        fixed, count = shapes.min_rows == shapes.max_rows, self._tuned_rows(stage)
        if not fixed and count <= 2:
            raise Unsupported("a batch of 1 or 2 rows can't be compiled as one shape")
        rows: Any = None if fixed else torch.export.Dim("rows", min=max(shapes.min_rows, 2), max=shapes.max_rows)
        graph, weights = with_reduced_layers(stage, self._precision)
        inputs = list(starmap(self._copies.of, weights))
        dynamic: list[Any] = [None] * len(inputs)
        for known in map(value, stage.inputs):
            shape, factor = list(known.shape), known.axis.outer * known.axis.inner
            if varies := known.axis.batched:
                shape[known.axis.dim] = shape[known.axis.dim] // example_rows * count
            inputs.append(torch.zeros(shape, dtype=getattr(torch, str(known.dtype)), device=self._device))
            dynamic.append({known.axis.dim: rows if factor == 1 else factor * rows} if varies and rows else None)
        module = module_on(graph, self._device)
        return torch.export.export(module, tuple(inputs), dynamic_shapes=dynamic, strict=False), tuple(inputs)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checksum_path(path: Path) -> Path:
    return path.with_suffix(".sha256")
