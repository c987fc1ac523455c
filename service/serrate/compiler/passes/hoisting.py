"""Runs the part of a graph that depends only on shared features once for each request, and not once for each row."""

import math
from collections import defaultdict
from dataclasses import replace

from torch import fx

from serrate.core.signature import Signature
from serrate.graph.inputs import InputSpec
from serrate.graph.lookup import Lookup, group_of, lookup, lookups_in, set_group
from serrate.graph.nodes import EFFECT, FLAG, INPUT, WEIGHT, aten, call_before, calls, downstream, placeholder, value
from serrate.graph.operators import spread
from serrate.graph.program import Draft, Program
from serrate.graph.traits import Kind, kind_of
from serrate.graph.values import ROW

MOST_SETS = 3
"""Each costs a Program of its own."""
_LEAST_SHARE = 0.01  # of a model's work


def sets_worth_sharing(program: Program) -> list[frozenset[str]]:
    """The sets of features that cover the most costly work without covering the scores, best first.

    A model's histories are always one, since they are what callers share, and splitting finds work for them.
    """
    everything = frozenset().union(*(value(result).features for result in program.results.tensors))
    work: dict[frozenset[str], int] = defaultdict(int)
    for node in (node for node in calls(program.graph) if kind_of(node) is Kind.PRODUCT):
        work[value(node).features] += _work_of(node)
    least = _LEAST_SHARE * sum(work.values())
    work = {own: cost for own, cost in work.items() if frozenset() < own < everything}
    # A caller who ranks by one feature may share all the others, and so several towers at once.
    all_but_one = {frozenset().union(*(own for own in work if name not in own)) for name in everything}
    saved = {shared: sum(cost for own, cost in work.items() if own <= shared) for shared in {*work, *all_but_one}}
    histories, candidates = _histories(program), _candidates(program)
    worthwhile = [own for own in saved if saved[own] > least and not any(each <= own for each in candidates)]
    ranked = sorted(worthwhile, key=lambda shared: (-saved[shared], len(shared), sorted(shared)))[:MOST_SETS]
    return ranked if not histories or not least or histories in ranked else [*ranked[: MOST_SETS - 1], histories]


def _histories(program: Program) -> frozenset[str]:
    """The features that are read as sequences of vectors, and integers of the same shape, such as their times."""
    signature = program.signature
    names = {each.sources[0].name(signature) for each in program.lookups if _is_sequence(each, signature)}
    shapes = {feature.shape for feature in signature.dense if feature.name in names}
    return frozenset(names | {f.name for f in signature.dense if f.shape in shapes and f.array_dtype.kind != "f"})


def _candidates(program: Program) -> list[set[str]]:
    """For each table that a history and single ids read, all its features. One of them is what a caller ranks."""
    signature, found = program.signature, []
    for table in program.tables:
        readers = [each for each in program.lookups if each.table == table]
        if len({_is_sequence(each, signature) for each in readers}) > 1:
            found.append({source.name(signature) for each in readers for source in each.sources})
    return found


def _is_sequence(spec: Lookup, signature: Signature) -> bool:
    """Fields that share a table differ in their features or their offsets."""
    if spec.reads_lists:
        return spec.pooling == "none"
    whole = spec.slots == math.prod(signature.dense[spec.sources[0].feature].shape) > 1
    return whole and len({(each.feature, each.offset) for each in spec.sources}) == 1


def hoist(program: Program, shared: frozenset[str]) -> Program:
    """The graph is written out a second time, on each request's first row. Where a node depends on shared features
    alone, it becomes a `spread` of its twin, and whatever then has no reader goes.
    """
    draft = Draft(program)
    graph, nodes = draft.graph, list(draft.graph.nodes)
    costly = downstream(graph, [node for node in nodes if _is_costly(node, program.signature)])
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
        if node not in costly or not known.dtype or not known.features <= shared or known.axis.at(0) != ROW:
            continue
        if FLAG in node.meta:  # it has only to say which rows are at fault
            by_row = twins[node]
            for dim in reversed(range(len(known.shape))):
                by_row = by_row if dim == known.axis.dim else call_before(node, aten.any.dim, by_row, dim)
            wide = call_before(node, spread, by_row, 0, owners)
            wide.meta[FLAG] = node.meta[FLAG]
            node.replace_all_uses_with(wide)
        elif node.target is not aten.expand.default:  # which is free after a spread, and makes it larger before
            node.replace_all_uses_with(call_before(node, spread, twins[node], known.axis.dim, owners))
    return draft.finish(shared=shared)


def _is_costly(node: fx.Node, signature: Signature) -> bool:
    """One vector costs no more to look up for each row than to spread."""
    computes = kind_of(node) in (Kind.PRODUCT, Kind.BAG, Kind.COMPUTE) and node.target is not lookup
    return (computes and bool(value(node).dtype or value(node).axis.batched)) or any(
        _is_sequence(each, signature) for each in lookups_in(node)
    )


def _work_of(node: fx.Node) -> int:
    """Roughly: the entries of its largest operand, times the width of its result."""
    operands = [value(source) for source in node.all_input_nodes]
    entries = max((math.prod(each.shape) for each in operands if each.axis.batched), default=0)
    return entries * (value(node).shape or operands[0].shape)[-1]
