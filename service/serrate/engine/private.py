"""Every use of torch's private API in serving. `tests/engine/test_private.py` fails when torch changes one."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor


@dataclass(frozen=True)
class Parameter:
    name: str
    keyword_only: bool
    default: Any


def dispatcher_operators() -> frozenset[str]:
    """Names such as `aten::add.Tensor`. TorchScript's builtins, some of which touch files, are not among them."""
    return frozenset(torch._C._dispatch_get_all_op_names())


def is_operator(target: object) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def parameters(operator: Any) -> list[Parameter]:
    return [
        Parameter(argument.name, argument.kwarg_only, argument.default_value) for argument in operator._schema.arguments
    ]


def writes_in_place(target: Any) -> bool:
    return is_operator(target) and bool(target._schema.is_mutable)


def compile_ahead(exported: torch.export.ExportedProgram, inputs: tuple[Any, ...], path: Path) -> None:
    """A bare library: a package would be unpacked into a temporary folder at every load."""
    from torch._inductor import aot_compile  # takes seconds, and a server never needs it

    options = {"aot_inductor.output_path": str(path), "aot_inductor.embed_kernel_binary": True}
    module: Any = exported.module(check_guards=False)
    aot_compile(module, inputs, options=options)


def load_compiled(path: Path, device: torch.device) -> Callable[[list[Tensor]], list[Tensor]]:
    runners: Any = torch._C._aoti
    if device.type == "cuda":
        runner = runners.AOTIModelContainerRunnerCuda(str(path), 1, str(device))
    else:
        runner = runners.AOTIModelContainerRunnerCpu(str(path), 1)
    return cast(Callable[[list[Tensor]], list[Tensor]], runner.run)
