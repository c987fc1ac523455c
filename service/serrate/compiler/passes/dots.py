"""Spells each dot product of two vectors in a row as a product and a sum, which is the form that retrieval knows."""

import re
from typing import Any

from torch import fx

from serrate.compiler.passes.driver import rewrite
from serrate.graph.nodes import argument, aten, call_before, nodes_in, value
from serrate.graph.program import Draft, Program
from serrate.graph.values import ROW


def spell_dots(program: Program) -> Program:
    return rewrite(program, _as_product_and_sum)


def _as_product_and_sum(_: Draft, node: fx.Node) -> fx.Node | None:
    operands = nodes_in(node.args)
    if len(operands) != 2 or any(value(each).axis != ROW for each in operands) or not _is_dot(node, *operands):
        return None
    vectors = [_vector(node, each) for each in operands]
    dot = call_before(node, aten.sum.dim_IntList, call_before(node, aten.mul.Tensor, *vectors), [1])
    return call_before(node, aten.reshape.default, dot, [-1, *value(node).shape[1:]])


def _is_dot(node: fx.Node, left: fx.Node, right: fx.Node) -> bool:
    a, b = value(left).shape[1:], value(right).shape[1:]
    if node.target in (aten.bmm.default, aten.matmul.default):
        return len(a) == 2 and a[0] == 1 and a == b[::-1]
    if len(a) != 1 or a != b:
        return False
    if node.target is aten.einsum.default:
        return bool(re.fullmatch(r"(\w|\.\.\.)(?!\1)(\w),\1\2->\1", str(node.args[0]).replace(" ", "")))
    return node.target in (aten.linalg_vecdot.default, aten.cosine_similarity.default) and argument(node, "dim") in (
        1,
        -1,
    )


def _vector(node: fx.Node, operand: fx.Node) -> fx.Node:
    if len(shape := value(operand).shape) > 2:
        return call_before(node, aten.reshape.default, operand, [-1, max(shape[1:])])
    if node.target is not aten.cosine_similarity.default:
        return operand
    norm: Any = call_before(node, aten.linalg_vector_norm.default, operand, 2, [1], True)
    norm = call_before(node, aten.clamp_min.default, norm, argument(node, "eps"))
    return call_before(node, aten.div.Tensor, operand, norm)
