"""Swaps common operator patterns for ones that compute the same with less work."""

from typing import Any

import torch
from torch import fx

from serrate.loading.nodes import CONSTANT, SHAPE, argument, aten, placeholder, remove_dead


def use_faster_kernels(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        with graph.inserting_before(node):
            if faster := _whole_slice(node) or _pairs_as_columns(node):
                faster.meta = faster.meta or dict(node.meta)
                node.replace_all_uses_with(faster)
        if _reads_a_fresh_result(node):
            node.target = aten.relu_.default
    remove_dead(graph)


def _whole_slice(node: fx.Node) -> fx.Node | None:
    """`x[:]`."""
    if node.target is not aten.slice.Tensor or argument(node, "start") or argument(node, "step") != 1:
        return None
    end = argument(node, "end")
    return node.all_input_nodes[0] if end is None or (isinstance(end, int) and end >= 2**63 - 1) else None


def _pairs_as_columns(node: fx.Node) -> fx.Node | None:
    """`x[:, i, j]`, with which DLRM picks its interactions, is eight times quicker as one `index_select`."""
    args: Any = node.args
    if node.target is not aten.index.Tensor or len(args[1]) != 3 or args[1][0] is not None:
        return None
    shape, pairs = args[0].meta.get(SHAPE, ()), [index and index.meta.get(CONSTANT) for index in args[1][1:]]
    if len(shape) != 3 or None in shape[1:] or any(p is None or p.dim() != 1 or p.dtype != torch.int64 for p in pairs):
        return None
    columns = torch.arange(shape[1] * shape[2]).view(shape[1:])[pairs[0], pairs[1]]
    flat = node.graph.call_function(aten.flatten.using_ints, (args[0], 1))
    return node.graph.call_function(
        aten.index_select.default, (flat, 1, placeholder(node.graph, **{CONSTANT: columns}))
    )


def _reads_a_fresh_result(node: fx.Node) -> bool:
    """A ReLU that alone reads a linear layer's result needs no second tensor."""
    sources = node.all_input_nodes
    return node.target is aten.relu.default and sources[0].target is aten.linear.default and len(sources[0].users) == 1
