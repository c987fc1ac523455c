"""Small rewrites that leave a graph's results as they are, and turn it into a Program."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from serrate.engine import jagged
from serrate.engine.private import is_operator, writes_in_place
from serrate.engine.program import Program, Tap
from serrate.loading.nodes import (
    CONSTANT,
    DTYPE,
    FEED,
    POOL,
    argument,
    aten,
    in_place_nodes,
    packet,
    placeholder,
    remove_dead,
)

_FRESH = (aten.linear, aten.addmm, aten.mm, aten.bmm, aten.matmul, aten.add, aten.mul, aten.batch_norm, aten.layer_norm)
_DROPOUTS = (aten.dropout, aten.dropout_, aten.feature_dropout, aten.alpha_dropout)
_PERMUTES = (jagged.permute_1D_sparse_data, jagged.permute_2D_sparse_data, jagged.permute_2D_sparse_data_input1D)
_LARGEST_FOLDED = 1 << 22  # elements


def remove_harmless_writes(graph: fx.Graph) -> None:
    """Any operator that writes in place rules out most rewrites, so `ReLU(inplace=True)` and its like go first."""
    for node in list(graph.nodes):
        source = node.all_input_nodes[0] if node.all_input_nodes else node
        if packet(node) in _DROPOUTS and not argument(node, "train"):
            node.replace_all_uses_with(source)
            graph.erase_node(node)
        elif writes_in_place(node.target) and packet(source) in _FRESH and len(source.users) == 1:
            name, _, overload = node.target.__name__.partition("_.")
            same_dtype = all(n.meta.get(DTYPE) is source.meta.get(DTYPE) for n in node.all_input_nodes)
            if same_dtype and torch.Tag.pointwise in node.target.tags:
                node.target = getattr(getattr(aten, name, None), overload, node.target)


def allow_empty_permutes(graph: fx.Graph) -> None:
    """Only to get through export, `KeyedJaggedTensor.permute` asserts that it has some ids. Eagerly it needs none."""
    totals = [_terms(node.args[-1]) for node in graph.nodes if node.target in _PERMUTES]
    for node in graph.find_nodes(op="call_function", target=aten._assert_scalar.default):
        match node.args[0]:
            case (
                fx.Node(target=torch.sym_not, args=(fx.Node(target=operator.eq, args=(total, 0)),))
                | fx.Node(target=operator.ne, args=(total, 0))
            ) if _terms(total) in totals:
                graph.erase_node(node)


def _terms(total: Any) -> set[Any]:
    """Export may write one sum several times, in any order."""
    if isinstance(total, fx.Node) and total.target is operator.add:
        return _terms(total.args[0]) | _terms(total.args[1])
    return {total} - {0}


def simplify(graph: fx.Graph) -> None:
    """Drop casts that change nothing, and compute once what depends on weights alone."""
    foldable = not in_place_nodes(graph)
    for node in list(graph.nodes):
        sources = node.all_input_nodes
        if node.target is aten.to.dtype and len(node.args) == 2 and sources[0].meta.get(DTYPE) is node.args[1]:
            node.replace_all_uses_with(sources[0])
        elif foldable and node.users and _is_pure(node.target) and all(CONSTANT in n.meta for n in sources):
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda n: n.meta[CONSTANT])
            value = node.target(*args, **kwargs)
            if isinstance(value, Tensor) and value.numel() <= _LARGEST_FOLDED:
                node.replace_all_uses_with(placeholder(graph, **{**node.meta, CONSTANT: value}))
    remove_dead(graph)


def _is_pure(target: Any) -> bool:
    random = is_operator(target) and torch.Tag.nondeterministic_seeded in target.tags
    return is_operator(target) and target.namespace == "aten" and not random


def assemble(graph: fx.Graph, taps: Sequence[Tap], features: int) -> Program:
    """A copy of `graph` as it stands, with its inputs in a Program's order."""
    copy, copies = fx.Graph(), {}
    inputs = {
        kind: [node for node in graph.nodes if kind in node.meta and node.users] for kind in (CONSTANT, POOL, FEED)
    }
    for position, node in enumerate(node for nodes in inputs.values() for node in nodes):
        copies[node] = copy.placeholder(f"x{position}")
    for node in graph.nodes:
        if node.op != "placeholder":
            copies[node] = copy.node_copy(node, copies.__getitem__)
    constants, pools, feeds = (tuple(node.meta[kind] for node in nodes) for kind, nodes in inputs.items())
    return Program(copy, constants, pools, feeds, tuple(taps), features)
