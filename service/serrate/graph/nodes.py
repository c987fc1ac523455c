"""What a node carries in its `meta`, and the questions that passes and back ends ask about nodes."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

from serrate.graph.private import is_operator, parameters, writes_in_place
from serrate.graph.values import Value

aten = torch.ops.aten

# Keys of `Node.meta`. A placeholder has one of the first two.
WEIGHT = "weight"  # a key of `Program.weights`
INPUT = "input"  # an `InputSpec`
VALUE = "value"  # a `Value`, once the graph has been analysed
MODULE = "module"  # the path of the module that called the operator
FLAG = "flag"  # on a guard's flag: what it means where the flag is set
DTYPE = "dtype"  # as the archive states it, for the passes that run before the analysis
RANK = "rank"  # likewise
EFFECT = "effect"  # the operator returns nothing, so it is there for its effect


def value(node: fx.Node) -> Value:
    found: Value = node.meta[VALUE]
    return found


def argument(node: fx.Node, name: str) -> Any:
    """An argument by its name in the operator's schema, however it was passed. None where there is no such one."""
    for position, parameter in enumerate(parameters(node.target)):
        if parameter.name == name:
            return node.args[position] if position < len(node.args) else node.kwargs.get(name, parameter.default)
    return None


def nodes_in(arguments: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(arguments, found.append)
    return found


def packet(node: fx.Node) -> Any:
    """`aten.add` for any of its overloads; for other nodes, their target."""
    target: Any = node.target
    return target.overloadpacket if is_operator(target) else target


def operator_of(node: fx.Node) -> str:
    """Such as `aten.softmax`."""
    return str(packet(node)) if is_operator(node.target) else getattr(node.target, "__name__", str(node.target))


def place_of(node: fx.Node) -> str:
    """Such as `aten.softmax in module 'tower.gate'`."""
    module = node.meta.get(MODULE)
    return f"{operator_of(node)} in " + (f"module {module!r}" if module else "the model's own forward")


def placeholder(graph: fx.Graph, **meta: Any) -> fx.Node:
    with graph.inserting_before(None):
        node = graph.placeholder("weight" if WEIGHT in meta else "given")
    node.target = node.name  # which is unique
    node.meta.update(meta)
    return node


def call_before(node: fx.Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
    """A new node, which counts as part of the same module."""
    with node.graph.inserting_before(node):
        made = node.graph.call_function(target, args, kwargs)
    made.meta[MODULE] = node.meta.get(MODULE, "")
    return made


def calls(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "call_function"]


def downstream(graph: fx.Graph, sources: Iterable[fx.Node]) -> set[fx.Node]:
    """`sources`, and every node that is computed from one of them."""
    reached = set(sources)
    for node in graph.nodes:
        if not reached.isdisjoint(node.all_input_nodes):
            reached.add(node)
    return reached


def upstream(graph: fx.Graph, results: Iterable[fx.Node]) -> set[fx.Node]:
    """`results`, and every node that one of them is computed from."""
    reached = set(results)
    for node in reversed(graph.nodes):
        if node in reached:
            reached.update(node.all_input_nodes)
    return reached


def remove_dead(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if not (node.users or node.op == "output" or node.meta.get(EFFECT) or writes_in_place(node.target)):
            graph.erase_node(node)
