"""The functions that a graph may call beside torch's registered operators, each under the name that it is saved by."""

import math
import operator
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from serrate.errors import IdOutOfRange
from serrate.graph import jagged
from serrate.graph.lookup import lookup
from serrate.graph.products import tied_product
from serrate.graph.quantised import dequantise, quantised_bag


def guard(index: Tensor, size: int, wraps: bool) -> Tensor:
    """Clamp an index to a dimension of that size. On a GPU, one that is out of range would kill the process."""
    if not size and index.numel():
        raise IdOutOfRange("the model indexes a tensor that this request leaves empty")
    return index.clamp(-size if wraps else 0, size - 1)


def require_unflagged(flag: Tensor, meaning: str) -> None:
    """Stands for a flag in a condition's branch, from which none can be returned. It waits for the device."""
    if flag.any():
        raise IdOutOfRange(meaning)


def spread(values: Tensor, dim: int, owners: Tensor) -> Tensor:
    """From an entry for each request to one for each row."""
    if values.shape[dim] == 1:
        return values.expand(*values.shape[:dim], len(owners), *values.shape[dim + 1 :])
    return values.index_select(dim, owners)


def cond(predicate: Tensor | bool, if_true: Any, if_false: Any, operands: Sequence[Any]) -> Any:
    return (if_true if predicate else if_false)(*operands)


def key_offsets(lengths: Tensor | None, offsets: Tensor | None, strides: Tensor | None, keys: int) -> list[Tensor]:
    """Each key's (lists + 1,) offsets into the values of a whole KeyedJaggedTensor."""
    if lengths is not None:
        offsets = torch.nn.functional.pad(lengths.flatten().cumsum(0), (1, 0))
    assert offsets is not None
    counts = [(len(offsets) - 1) // keys] * keys if strides is None else strides.sum(1).tolist()
    return [offsets[start : end + 1].long() for start, end in pairwise(accumulate(counts, initial=0))]


def key_values(values: Tensor, offsets: Tensor) -> Tensor:
    return values[int(offsets[0]) : int(offsets[-1])]


def from_zero(offsets: Tensor) -> Tensor:
    return offsets - offsets[0]


def power(base: float, exponent: float) -> Any:
    """Python's own would spend for ever on the huge integers that a file could ask for."""
    math.pow(base, exponent)
    return base**exponent


_ARITHMETIC = "eq ne le ge lt gt neg pos mul add sub floordiv mod truediv and_ or_ rshift"
ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in _ARITHMETIC.split()},
    **{f"torch.sym_{name}": getattr(torch, f"sym_{name}") for name in ("not", "int", "float", "ite", "max", "min")},
    **{f"math.{name}": getattr(math, name) for name in ("trunc", "floor", "ceil")},
    "_operator.pow": power,
    "torch._sym_sqrt": math.sqrt,
}
"""On sizes and other plain numbers."""

EXPORTED: dict[str, Callable[..., Any]] = {
    **ARITHMETIC,
    "torch.ops.higher_order.cond": cond,
    **{f"torch.ops.fbgemm.{name}.default": function for name, function in jagged.OPERATORS.items()},
}
"""Those that an archive may name."""

_OWN = (
    guard,
    require_unflagged,
    spread,
    key_offsets,
    key_values,
    from_zero,
    dequantise,
    quantised_bag,
    lookup,
    tied_product,
    operator.getitem,
)
FUNCTIONS: dict[str, Callable[..., Any]] = EXPORTED | {function.__name__: function for function in _OWN}
