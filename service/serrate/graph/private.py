"""Every use of torch's private API in serving. `tests/graph/test_private.py` fails when torch changes one."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor


@dataclass(frozen=True)
class Parameter:
    name: str
    keyword_only: bool
    default: Any
    written: bool = False


def dispatcher_operators() -> frozenset[str]:
    """Names such as `aten::add.Tensor`. TorchScript's builtins, some of which touch files, are not among them."""
    return frozenset(torch._C._dispatch_get_all_op_names())


def is_operator(target: object) -> bool:
    return isinstance(target, torch._ops.OpOverload)


@cache
def parameters(function: Any) -> list[Parameter]:
    """Of an operator or a plain function."""
    if is_operator(function):
        return [
            Parameter(
                each.name, each.kwarg_only, each.default_value, bool(each.alias_info and each.alias_info.is_write)
            )
            for each in function._schema.arguments
        ]
    found = inspect.signature(function).parameters.values() if inspect.isfunction(function) else ()
    return [Parameter(each.name, False, None if each.default is each.empty else each.default) for each in found]


def returns_view(target: Any) -> bool:
    """Whether its schema allows a result to share memory with an argument."""
    return is_operator(target) and any(result.alias_info for result in target._schema.returns)


def writes_in_place(target: Any) -> bool:
    return is_operator(target) and bool(target._schema.is_mutable)


_FAILED_CAPTURES: list[Any] = []
"""Kept for good, since torch 2.11's allocator of pinned memory still points to them. They hold no GPU memory."""


def abandon_capture(graph: Any, device: torch.device, pool: Any) -> None:
    """Gives back the pool of a CUDA graph whose `capture_end` raised, as torch itself does only from 2.14 on."""
    if torch.__version__ >= "2.14":
        return
    try:
        graph.pool()  # if it has one, the capture did end, and the graph will release it
    except RuntimeError:
        _FAILED_CAPTURES.append(graph)
        with suppress(RuntimeError):  # before 2.13 it still records to the pool, and meanwhile frees no memory
            torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)


def compile_ahead(exported: torch.export.ExportedProgram, inputs: tuple[Any, ...], path: Path) -> None:
    """A bare library: a package would be unpacked into a temporary folder at every load."""
    from torch._inductor import aot_compile  # takes seconds, and a server never needs it
    from torch._inductor.runtime.cache_dir_utils import temporary_cache_dir

    options: dict[str, Any] = {"aot_inductor.output_path": str(path), "aot_inductor.embed_kernel_binary": True}
    module: Any = exported.module(check_guards=False)
    with temporary_cache_dir(str(path.parent)):
        aot_compile(module, inputs, options=options | {"compile_threads": 1})


def load_compiled(path: Path, device: torch.device) -> Callable[[list[Tensor]], list[Tensor]]:
    """On a GPU it launches on the current device's current stream, and can be captured once it has run."""
    runners: Any = torch._C._aoti
    if device.type == "cuda":
        single_threaded = True  # or else each call records and queries an event, which a capture forbids
        with torch.cuda.device(device):
            runner = runners.AOTIModelContainerRunnerCuda(str(path), 1, str(device), "", single_threaded)
    else:
        runner = runners.AOTIModelContainerRunnerCpu(str(path), 1)
    return cast(Callable[[list[Tensor]], list[Tensor]], runner.run)
