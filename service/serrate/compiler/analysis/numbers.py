"""The rules for plain numbers: sizes, arithmetic on them, and the comparisons that a graph asserts."""

import math
import operator
from typing import Any

import torch
from torch import fx

from serrate.compiler.analysis.facts import Facts, facts, size_of
from serrate.compiler.analysis.layouts import Layouts
from serrate.compiler.analysis.sizes import ROWS, ZERO, Batches, Size
from serrate.graph.nodes import aten, packet
from serrate.graph.values import CONSTANT, MIXED, Axis

CUSTOMARY_MINIMUM = 2
"""Export treats sizes 0 and 1 as special, and so asserts this of most sizes that vary."""


def number(node: fx.Node, batches: Batches, layouts: Layouts) -> Facts:
    size = _size(node, batches, layouts)
    if size is not None and not size.terms:
        return Facts(CONSTANT, size=size)
    return Facts(MIXED, size=size, holds=size is None and _holds(node.target, node.args, batches))


def _size(node: fx.Node, batches: Batches, layouts: Layouts) -> Size | None:
    target, args = packet(node), list[Any](node.args)
    if target in (aten.sym_size, aten.sym_numel):
        known = facts(args[0])
        extent: Size | None
        if known.layout and known.shape:
            dim, extent = len(known.shape) - 1, layouts.length(known.layout[0])
        elif (axis := known.row_numbers[0] if known.row_numbers else known.axis).batched:
            dim, extent = axis.dim, batches.extent(axis)
        else:
            return None
        if target is aten.sym_numel:
            return extent and extent * math.prod(size for at, size in enumerate(known.shape) if at != dim)
        return extent if args[1] % len(known.shape) == dim else Size(known.shape[args[1]])
    if target in (aten.item, aten._local_scalar_dense):
        match facts(args[0]).layout:
            case ((Size() as size,),):
                return size
    match target, [size_of(arg) for arg in args]:
        case operator.add | operator.sub, [Size() as a, Size() as b]:
            return a + b if target is operator.add else a - b
        case operator.mul, [Size() as a, Size() as b] if not (a.terms and b.terms):
            return a * b.constant if a.terms else b * a.constant
        case operator.floordiv, [Size() as a, Size(terms=()) as b]:
            return a.divided(b.constant)
        case operator.floordiv, [Size() as a, Size() as b] if b.given(1) and a == b * (a.given(1) // b.given(1)):
            return Size(a.given(1) // b.given(1)) if b == ROWS * b.rows else None
        case operator.mod, [Size() as a, Size(terms=()) as b] if a.divided(b.constant):
            return Size(a.constant % b.constant)
    return None


def _holds(target: Any, args: Any, batches: Batches) -> bool:
    if target is torch.sym_not and args[0].target is operator.eq:
        return _holds(operator.ne, args[0].args, batches)
    sizes = [size_of(arg) for arg in args]
    if len(sizes) != 2 or sizes[0] is None or sizes[1] is None:
        return False
    excess = sizes[1] - sizes[0] if target in (operator.le, operator.lt) else sizes[0] - sizes[1]
    if target is operator.eq:
        for feature in excess.lists if len(excess.lists) == 1 else ():
            if any(batches.same(excess * sign, batches.ids_in([feature]) - ROWS) for sign in (1, -1)):
                batches.require_one_per_row(Axis("id", lists=(feature,)))
        return batches.same(excess, ZERO)
    if target not in (operator.ge, operator.gt, operator.le, operator.lt, operator.ne):
        return False
    strict = target not in (operator.ge, operator.le)
    if (least := batches.least(excess)) is not None and least >= strict:
        return True
    return all(factor > 0 for _, factor in excess.terms) and excess.given(CUSTOMARY_MINIMUM) >= strict
