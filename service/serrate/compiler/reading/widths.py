"""Which widths an export leaves free, and between which bounds.

A size's stated range is not all: after `if width % 2`, the graph holds one branch, and a guard in the archive says for
which sizes. Guards are Python source. They are only parsed here, and worked out for many widths at once.
"""

import ast
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np

from serrate.compiler.reading.sizes import SizeRange
from serrate.core.rows import Ints
from serrate.core.signature import Width

Place: TypeAlias = tuple[str | int, ...]
"""Where a tensor lies among the arguments."""

_TRIED = 1 << 14  # widths on either side of the example's, besides those near a number in a guard
_OPERATIONS: dict[Any, Callable[..., Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: np.power, ast.USub: operator.neg},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge, ast.And: np.logical_and, ast.Or: np.logical_or},
    **{ast.Not: np.logical_not, "min": np.minimum, "max": np.maximum},
}
_UNREADABLE = SyntaxError, ValueError, LookupError, TypeError, OverflowError, RecursionError


def free_widths(
    tensors: Mapping[Place, Sequence[SizeRange]], others: Sequence[SizeRange], guards: Sequence[str]
) -> dict[Place, Width]:
    """A width is free if its symbol stands in the second dimension of plain `tensors`, and in none of the `others`."""
    by_symbol: dict[str | None, dict[Place, SizeRange]] = defaultdict(dict)
    tied = {size.symbol for size in others}
    for place, sizes in tensors.items():
        for dim, size in enumerate(sizes):
            if dim == 1 and not size.fixed and size.step > 0 and size.example:
                by_symbol[size.symbol][place] = size
            else:
                tied.add(size.symbol)
    found: dict[Place, Width] = {}
    guards = [guard for guard in guards if ".size()[1]" in guard]
    for number, own in enumerate(own for symbol, own in by_symbol.items() if symbol not in tied):
        try:
            down, up = _reach(list(own.values()), tensors, guards)
        except _UNREADABLE:
            continue
        for place, size in own.items() if down or up != 0 else ():
            example, step = size.example or 0, size.step
            found[place] = Width(f"w{number}", example - down * step, None if up is None else example + up * step, step)
    return found


def _reach(
    own: list[SizeRange], tensors: Mapping[Place, Sequence[SizeRange]], guards: Sequence[str]
) -> tuple[int, int | None]:
    """How many steps one symbol's sizes may go below and above the example's, with no guard failing on the way."""
    first, example = own[0], own[0].example or 0
    down = min(((size.example or 0) - max(size.min, 1)) // size.step for size in own)
    up = None if first.max is None else (first.max - example) // first.step
    trees = [ast.parse(guard, mode="eval").body for guard in guards]
    numbers = [
        n.value for tree in trees for n in ast.walk(tree) if isinstance(n, ast.Constant) and type(n.value) is int
    ]
    near = [(number - example) // first.step + by for number in numbers if number < 2**24 for by in (-1, 0, 1)]
    steps = np.union1d(np.arange(-_TRIED, _TRIED), np.array(near, np.int64)).clip(-down, up)

    def size_of(offset: int | None, place: Place, dim: int) -> Any:
        """The batch and any other width are as in the example, or else `offset` from this width."""
        size = tensors[place][dim]
        if size.symbol == first.symbol:
            return size.example + steps * size.step
        return size.example if offset is None else (example + steps + offset).clip(max(size.min, 2), size.max)

    failing: Ints = steps[:0]
    with np.errstate(all="ignore"):
        for tree in trees:
            if any(
                tensors[place][dim].symbol == first.symbol for place, dim in filter(None, map(_size, ast.walk(tree)))
            ):
                for offset in (None, -1, 0, 1):
                    holds = _value(tree, partial(size_of, offset))
                    failing = np.union1d(failing, steps[np.logical_not(holds)])
    below, above = failing[failing <= 0], failing[failing >= 0]
    return max(0, -int(below.max()) - 1) if len(below) else down, max(0, int(above.min()) - 1) if len(above) else up


def _value(node: ast.expr, size_of: Callable[[Place, int], Any]) -> Any:
    """Raises one of `_UNREADABLE` for anything but arithmetic on sizes."""
    if size := _size(node):
        return size_of(*size)
    match node:
        case ast.Constant(int() | float() as number):
            return np.array(number)
        case ast.UnaryOp(op, operand):
            return _OPERATIONS[type(op)](_value(operand, size_of))
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return _OPERATIONS[type(op)](_value(left, size_of), _value(right, size_of))
        case ast.BoolOp(op, operands):
            return reduce(_OPERATIONS[type(op)], [_value(each, size_of) for each in operands])
        case ast.Call(ast.Name(name), operands, []):
            return reduce(_OPERATIONS[name], [_value(each, size_of) for each in operands])
    raise ValueError("not arithmetic on sizes")


def _size(node: ast.AST) -> tuple[Place, int] | None:
    """`L['batch']['history'].size()[1]` as its place and dimension."""
    match node:
        case ast.Subscript(ast.Call(ast.Attribute(tensor, "size"), [], []), ast.Constant(int(dim))):
            return _place(tensor), dim
    return None


def _place(node: ast.expr) -> Place:
    match node:
        case ast.Subscript(parent, ast.Constant(str() | int() as label)) | ast.Attribute(parent, label):
            return *_place(parent), label
        case ast.Name("L"):
            return ()
    raise ValueError("not an argument")
