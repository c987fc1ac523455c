"""From an operator's name in an archive to something that may be called. Nothing else in the file can be."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from serrate.graph.operators import EXPORTED
from serrate.graph.private import dispatcher_operators

# Operators that reach beyond their arguments: to files, the terminal, other processes or compiled code.
_BARRED_OPERATORS = ("aten::from_file", "aten::_print")
_BARRED_NAMESPACES = (
    "_", "c10d", "debugprims", "export", "fsdp", "inductor", "prim::", "profiler", "rngprims",
    "streams", "symm_mem", "triton",
)  # fmt: skip


class Operators:
    """Those that are registered now: torch's own, serrate's fbgemm, and any that an imported module added."""

    def __init__(self) -> None:
        self._registered = dispatcher_operators()

    def find(self, target: str) -> Callable[..., Any] | None:
        if target in EXPORTED:
            return EXPORTED[target]
        match target.split("."):
            case ["torch", "ops", namespace, name, overload]:
                qualified = f"{namespace}::{name}"
                barred = qualified in _BARRED_OPERATORS or qualified.startswith(_BARRED_NAMESPACES)
                # TorchRec's placeholders return uninitialised memory, so they never run, even where it is installed.
                if not barred and namespace != "torchrec" and _display(target) in self._registered:
                    found: Callable[..., Any] = getattr(getattr(getattr(torch.ops, namespace), name), overload)
                    return found
        return None


def refusal(targets: Sequence[str]) -> str:
    """Names the operators that can't run, and what would help."""
    names = sorted({_display(target) for target in targets})
    advice = dict.fromkeys(_advice(name) for name in names)
    return f"it uses {', '.join(repr(name[:100]) for name in names)}, which serrate does not run: {'; '.join(advice)}"


def _display(target: str) -> str:
    if not target.startswith("torch.ops."):
        return target
    return target.removeprefix("torch.ops.").removesuffix(".default").replace(".", "::", 1)


def _advice(name: str) -> str:
    if name.startswith("fbgemm::"):
        return "install fbgemm-gpu (or fbgemm-gpu-cpu) and add --import fbgemm_gpu"
    barred = name.startswith((*_BARRED_OPERATORS, *_BARRED_NAMESPACES, "higher_order::", "torchrec::"))
    if barred or "::" not in name:
        return "export the model without it"
    if name.startswith("aten::"):
        return "install a torch as new as the one that exported it"
    return "install the package that defines it and add --import MODULE"
