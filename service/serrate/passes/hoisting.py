"""Runs the part of a graph that depends only on shared features once for each request, and not once for each row."""

import math
from dataclasses import replace

from torch import fx

from serrate.ir.inputs import InputSpec
from serrate.ir.lookup import group_of, lookup, set_group
from serrate.ir.nodes import EFFECT, FLAG, INPUT, WEIGHT, call_before, calls, downstream, placeholder, value
from serrate.ir.operators import spread
from serrate.ir.program import Draft, Program
from serrate.ir.traits import Kind, kind_of
from serrate.ir.values import ROW

MOST_SETS = 3
"""Each costs a Program of its own."""


def sets_worth_sharing(program: Program) -> list[frozenset[str]]:
    """The sets of features that cover the most costly work without covering the scores, best first."""
    everything = frozenset().union(*(value(result).features for result in program.results.tensors))
    work: dict[frozenset[str], int] = {}
    for node in calls(program.graph):
        if kind_of(node) is Kind.PRODUCT and frozenset() < value(node).features < everything:
            work[value(node).features] = work.get(value(node).features, 0) + _work_of(node)
    # A caller who ranks by one feature may share all the others, and so several towers at once.
    all_but_one = {frozenset().union(*(own for own in work if name not in own)) for name in everything}
    saved = {shared: sum(cost for own, cost in work.items() if own <= shared) for shared in {*work, *all_but_one}}
    ranked = sorted(filter(saved.get, saved), key=lambda shared: (-saved[shared], len(shared), sorted(shared)))
    return ranked[:MOST_SETS]


def hoist(program: Program, shared: frozenset[str]) -> Program:
    """The graph is written out a second time, on each request's first row. Where a node depends on shared features
    alone, it becomes a `spread` of its twin, and whatever then has no reader goes.
    """
    draft = Draft(program)
    graph, nodes = draft.graph, list(draft.graph.nodes)
    costly = downstream(graph, [node for node in nodes if kind_of(node) is Kind.PRODUCT])
    owners = placeholder(graph, **{INPUT: InputSpec("owners", (), "int64")})
    twins = {node: node for node in nodes if WEIGHT in node.meta}
    for node in nodes[:-1]:
        if INPUT in node.meta:
            twins[node] = placeholder(graph, **{INPUT: replace(node.meta[INPUT], per_request=True)})
        elif node.op == "call_function" and not node.meta.get(EFFECT):
            with graph.inserting_before(node):
                twins[node] = graph.node_copy(node, twins.__getitem__)
            if node.target is lookup:
                set_group(twins[node], replace(group_of(node), per_request=True))
    for node in nodes[:-1]:
        known = value(node)
        if node in costly and known.dtype and known.features <= shared and known.axis.at(0) == ROW:
            wide = call_before(node, spread, twins[node], known.axis.dim, owners)
            wide.meta |= {FLAG: node.meta[FLAG]} if FLAG in node.meta else {}
            node.replace_all_uses_with(wide)
    return draft.finish(shared=shared)


def _work_of(node: fx.Node) -> int:
    """Roughly: the entries of its largest operand, times the width of its result."""
    operands = [value(source) for source in node.all_input_nodes]
    entries = max((math.prod(each.shape) for each in operands if each.axis.batched), default=0)
    return entries * (value(node).shape or operands[0].shape)[-1]
