"""Computes some positions of a value alone, by narrowing the operands of operators that treat each by itself."""

import math
from collections.abc import Container
from typing import Any, NamedTuple

from torch import fx

from serrate.compiler.analysis.facts import constant_of, facts
from serrate.compiler.passes.editing import cat_dim, is_plain, is_pointwise, joined, reshaped, sizes_of
from serrate.graph.nodes import MODULE, argument, aten, call_before, nodes_in
from serrate.graph.program import Draft
from serrate.graph.traits import trait_of
from serrate.graph.values import Axis


class Span(NamedTuple):
    start: int
    length: int


def operand_dims(node: fx.Node, dim: int) -> dict[fx.Node, int] | None:
    """Where each position along `dim` follows from the same position of some operands, their dimensions for it.

    The other operands are the same for all positions. None where the positions meet, or where it is not known.
    """
    if node.op != "call_function" or not is_plain(node) or dim == facts(node).axis.dim:
        return None
    shape, source = facts(node).shape, node.all_input_nodes[:1]
    if node.target is aten.reshape.default:
        return _before_reshape(node, dim, source[0]) if source and is_plain(source[0]) else None
    if node.target is aten.expand.default and is_plain(source[0]):
        own = dim - len(shape) + len(facts(source[0]).shape)
        return {source[0]: own} if own >= 0 and facts(source[0]).shape[own] > 1 else {}
    trait = trait_of(node.target)
    rule = trait.dims(node, len(shape)) if trait and trait.dims else None
    if not rule or rule.picked is not None or dim >= len(rule.result) or (label := rule.result[dim]) is None:
        return None
    found: list[tuple[fx.Node, int]] = []
    for operand, labels in rule.operands:
        for own in (own for own, each in enumerate(labels) if each == label):
            if (size := facts(operand).shape[own]) == shape[dim]:
                found.append((operand, own))
            elif size != 1 or not rule.broadcasts:
                return None
    dims, given = dict(found), nodes_in((node.args, node.kwargs))
    alike = all(found.count(pair) == given.count(pair[0]) for pair in found)  # not so in `x @ x`
    return dims if dims and alike and list(rule.result).count(label) == 1 else None


def _before_reshape(node: fx.Node, dim: int, source: fx.Node) -> dict[fx.Node, int] | None:
    def place(each: fx.Node, at: int) -> tuple[int, int, bool]:
        known = facts(each)
        return math.prod(known.shape[:at]), sizes_of(each)[at], at < known.axis.dim

    return next(({source: at} for at in range(len(facts(source).shape)) if place(source, at) == place(node, dim)), None)


class Narrowing:
    """Writes new nodes in front of `before`. It looks into the nodes in `through`, and cuts the others' results."""

    def __init__(self, draft: Draft, before: fx.Node, through: Container[fx.Node], span: Span) -> None:
        self._draft, self.before, self._through, self._span = draft, before, through, span
        self._made: dict[tuple[fx.Node, int], fx.Node] = {}

    def part(self, node: fx.Node, dim: int) -> fx.Node:
        """A node that is `node` with only the span along `dim`."""
        if (node, dim) not in self._made:
            self._made[node, dim] = self._new(node, dim)
        return self._made[node, dim]

    def _new(self, node: fx.Node, dim: int) -> fx.Node:
        if node in self._through and cat_dim(node) == dim:
            return self._of_cat(node, dim)
        if node not in self._through or (dims := operand_dims(node, dim)) is None:
            return self._cut(node, dim, self._span)
        parts = {operand: self._operand(node, operand, own) for operand, own in dims.items()}
        args: Any
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: parts.get(each, each))
        if node.target in (aten.reshape.default, aten.expand.default):
            sizes = sizes_of(node) if node.target is aten.reshape.default else list(args[1])
            sizes[dim] = self._span.length
            if node.target is aten.reshape.default:
                return reshaped(self.before, args[0], sizes)
            args = args[0], sizes
        target: Any = node.target
        made = call_before(self.before, target, *args, **kwargs)
        made.meta[MODULE] = node.meta.get(MODULE, "")
        return made

    def _operand(self, user: fx.Node, operand: fx.Node, dim: int) -> fx.Node:
        return self.part(operand, dim)

    def _of_cat(self, node: fx.Node, dim: int) -> fx.Node:
        parts, start = [], self._span.start
        for operand in argument(node, "tensors"):
            first, end = max(start, 0), min(start + self._span.length, size := facts(operand).shape[dim])
            parts += [self._cut(operand, dim, Span(first, end - first))] if first < end else []
            start -= size
        return joined(self.before, parts, dim)

    def _cut(self, node: fx.Node, dim: int, span: Span) -> fx.Node:
        if span.length == facts(node).shape[dim]:
            return node
        if (constant := constant_of(node)) is not None:
            return self._draft.add_weight(constant.narrow(dim, *span).clone())
        return call_before(self.before, aten.narrow.default, node, dim, *span)


class Picking(Narrowing):
    """Takes one position for each row, which `index` (rows,) names. It `passes` only some nodes."""

    def __init__(self, draft: Draft, before: fx.Node, through: Container[fx.Node], index: fx.Node) -> None:
        super().__init__(draft, before, through, Span(0, 1))
        self._index = index

    @staticmethod
    def passes(node: fx.Node, dims: dict[fx.Node, int]) -> bool:
        """A constant operand gains the rows, which the node must be able to broadcast."""
        known = facts(node)
        for operand, dim in dims.items():
            if constant_of(operand) is not None:
                sizes = [1] * (len(known.shape) - len(facts(operand).shape)) + list(facts(operand).shape)
                broadcasts = is_pointwise(node) or operand in (argument(node, "attn_mask"), _added_by(node))
                if not broadcasts or sizes[known.axis.dim] != 1 or len(sizes) != len(known.shape):
                    return False
            elif not is_plain(operand) or facts(operand).axis.kind != "row" or dim == facts(operand).axis.dim:
                return False
        return known.axis.kind == "row"

    def _operand(self, user: fx.Node, operand: fx.Node, dim: int) -> fx.Node:
        if (constant := constant_of(operand)) is None:
            return self.part(operand, dim)
        added, axis = len(facts(user).shape) - constant.dim(), facts(user).axis
        weight = self._draft.add_weight(constant[(None,) * added].clone())
        picked = call_before(self.before, aten.index_select.default, weight, dim + added, self._along(axis, [-1]))
        return call_before(self.before, aten.transpose.int, picked, dim + added, axis.dim)

    def _cut(self, node: fx.Node, dim: int, span: Span) -> fx.Node:
        sizes = [1 if at == dim else size for at, size in enumerate(sizes_of(node))]
        index = self._along(facts(node).axis, [min(size, 1) for size in sizes])
        return call_before(self.before, aten.gather.default, node, dim, self._expanded(index, sizes))

    def _along(self, axis: Axis, sizes: list[int]) -> fx.Node:
        """The index, with a row's as often as that axis has entries for it."""
        index = self._index
        if axis.outer * axis.inner > 1:
            index = self._expanded(reshaped(self.before, index, [1, -1, 1]), [axis.outer, -1, axis.inner])
        return reshaped(self.before, index, sizes)

    def _expanded(self, node: fx.Node, sizes: list[int]) -> fx.Node:
        return call_before(self.before, aten.expand.default, node, sizes)


def _added_by(node: fx.Node) -> Any:
    return node.args[0] if node.target is aten.baddbmm.default else None


def span_read_by(node: fx.Node) -> tuple[int, Span] | None:
    """Of a `select`, a `narrow` or a `slice`: the dimension of its operand, and what it takes of that."""
    if node.target not in (aten.select.int, aten.narrow.default, aten.slice.Tensor) or not is_plain(node):
        return None
    source, *others = node.all_input_nodes
    dim = argument(node, "dim") % len(facts(source).shape)
    if others or not is_plain(source) or (size := sizes_of(source)[dim]) < 2:
        return None
    if node.target is aten.select.int:
        return dim, Span(argument(node, "index") % size, 1)
    if argument(node, "step") not in (None, 1):
        return None
    return dim, Span(range(size)[argument(node, "start") :].start, facts(node).shape[dim])
