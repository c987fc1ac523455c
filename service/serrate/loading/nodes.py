"""What the passes know about a graph's nodes, and the questions that several of them ask."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

from serrate.engine.private import is_operator, parameters, writes_in_place

aten = torch.ops.aten

# Keys of `Node.meta`. A placeholder has one of the first four.
STORED = "stored"  # the name of a weight in the archive
CONSTANT = "constant"  # its value, once read; or a branch's graph
FEED = "feed"
POOL = "pool"
SHAPE = "shape"  # a size for each dimension, None where it varies
DTYPE = "dtype"

BAGS = (
    aten.embedding_bag.padding_idx,
    aten.embedding_bag.default,
    aten._embedding_bag.default,
    aten._embedding_bag_forward_only.default,
)
CASTS = (aten.to.dtype, aten.to.dtype_layout, aten.to.device, aten._to_copy.default)
SIZES = (aten.sym_size.int, aten.sym_numel.default)
ASSERTIONS = (aten._assert_scalar.default, aten.sym_constrain_range.default, aten.sym_constrain_range_for_size.default)


def argument(node: fx.Node, name: str) -> Any:
    """An operator's argument by its name in the schema, however it was passed. None where it has no such one."""
    for position, parameter in enumerate(parameters(node.target)):
        if parameter.name == name:
            return node.args[position] if position < len(node.args) else node.kwargs.get(name, parameter.default)
    return None


def packet(node: fx.Node) -> Any:
    """`aten.add` for any of its overloads; for other nodes, their target."""
    target: Any = node.target
    return target.overloadpacket if is_operator(target) else target


def placeholder(graph: fx.Graph, **meta: Any) -> fx.Node:
    with graph.inserting_before(None):
        node = graph.placeholder(f"x{len(graph.nodes)}")
    node.target = node.name  # the name is unique
    node.meta.update(meta)
    return node


def spreading(graph: fx.Graph, sources: Iterable[fx.Node], through: Callable[[fx.Node], bool]) -> set[fx.Node]:
    """`sources`, and all that follow from them along nodes that pass `through`."""
    reached = set(sources)
    for node in graph.nodes:
        if not reached.isdisjoint(node.all_input_nodes) and through(node):
            reached.add(node)
    return reached


def in_place_nodes(graph: fx.Graph) -> list[fx.Node]:
    """Those that may overwrite a value. A branch might hold one."""
    branches = {node for node in graph.nodes if isinstance(node.meta.get(CONSTANT), fx.Graph)}
    return [n for n in graph.nodes if writes_in_place(n.target) or not branches.isdisjoint(n.all_input_nodes)]


def remove_dead(graph: fx.Graph) -> None:
    """Operators that return nothing are there for their effect, and stay."""
    kept = set(in_place_nodes(graph))
    for node in reversed(graph.nodes):
        if not node.users and node not in kept and node.op != "output" and not node.meta.get("effect"):
            graph.erase_node(node)
