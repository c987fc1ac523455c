"""Every use of torch's private API in serving. `tests/engine/test_private.py` fails when torch changes one."""

from dataclasses import dataclass
from typing import Any

import torch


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
