"""Collects like terms, so that an activation that is spelled out, such as Dice, takes fewer operators."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from serrate.compiler.analysis.facts import facts
from serrate.compiler.passes.editing import is_plain, replace_node, scale_and_shift, unreshaped
from serrate.graph.nodes import VALUE, aten, call_before, calls
from serrate.graph.program import Draft, Program
from serrate.graph.sensitivity import pinned_in

_LARGEST_FACTOR = 8


class _Affine(NamedTuple):
    base: fx.Node
    scale: Tensor
    shift: Tensor


def collect_terms(program: Program) -> Program:
    draft, changed = Draft(program), False
    pinned = pinned_in(draft.graph)
    for node in (node for node in calls(draft.graph) if node not in pinned):
        if _is_float(node) and not node.kwargs and (made := _factored(draft, node) or _sum_first(node)):
            replace_node(node, made)
            changed = True
    return draft.finish() if changed else program


def _factored(draft: Draft, node: fx.Node) -> fx.Node | None:
    """`p * x + (1 - p) * a * x` is `(p * (1 - a) + a) * x`. Its factors must be small, and not cancel at p = 1."""
    terms = node.all_input_nodes
    if node.target is not aten.add.Tensor or len(terms) != 2 or not all(map(_is_lone_product, terms)):
        return None
    if len(common := set(terms[0].args) & set(terms[1].args)) != 1:
        return None
    first, second = (_affine(next(each for each in term.all_input_nodes if each not in common)) for term in terms)
    scale, shift = (first.scale + second.scale).float(), (first.shift + second.shift).float()
    is_small = all((each.abs() <= _LARGEST_FACTOR).all() for each in (*first[1:], *second[1:]))
    is_gate = first.base is second.base and unreshaped(first.base).target is aten.sigmoid.default
    if not is_small or not is_gate or (shift.abs() > _LARGEST_FACTOR * (scale + shift).abs()).any():
        return None
    made = call_before(node, aten.mul.Tensor, first.base, draft.add_weight(scale))
    return call_before(
        node, aten.mul.Tensor, call_before(node, aten.add.Tensor, made, draft.add_weight(shift)), *common
    )


def _is_lone_product(node: fx.Node) -> bool:
    factors = node.all_input_nodes
    lone = node.target is aten.mul.Tensor and len(node.users) == 1
    return lone and len(factors) == 2 and all(map(_is_float, factors))


def _affine(node: fx.Node) -> _Affine:
    """The node as a scale and a shift of the earliest that it follows from by constants alone."""
    for source in filter(_is_float, node.all_input_nodes):
        if step := scale_and_shift(node, source):
            base, scale, shift = _affine(source)
            return _Affine(base, scale * step[0], shift * step[0] + step[1])
    return _Affine(node, torch.tensor(1.0), torch.tensor(0.0))


def _sum_first(node: fx.Node) -> fx.Node | None:
    """`sum(x + c)` is `sum(x) + n * c`, for squares and an epsilon, which can't cancel."""
    if node.target is not aten.sum.dim_IntList:
        return None
    added: Any = node.args[0]
    if added.target is not aten.add.Tensor or added.kwargs or len(added.users) > 1 or type(added.args[1]) is not float:
        return None
    squares = added.args[0]
    if (
        not _is_float(squares)
        or squares.target is not aten.pow.Tensor_Scalar
        or squares.args[1] != 2
        or added.args[1] < 0
    ):
        return None
    count = math.prod(facts(added).shape) // math.prod(facts(node).shape)
    total = call_before(node, aten.sum.dim_IntList, added.args[0], *node.args[1:])
    return call_before(node, aten.add.Tensor, total, count * added.args[1])


def _is_float(node: fx.Node) -> bool:
    """False too for a node that has just been rewritten."""
    analysed = all(VALUE in each.meta for each in (node, *node.all_input_nodes))
    return analysed and is_plain(node) and facts(node).dtype == "float32"
