"""The table of rules, each of which says in ONNX what one of torch's operators does."""

from collections.abc import Callable
from typing import Any

from torch import fx

from serrate.engine.backends import Unsupported
from serrate.engine.backends.onnx.graph import OnnxGraph
from serrate.graph.nodes import argument, operator_of, packet
from serrate.graph.private import is_operator, parameters

Rule = Callable[..., Any]
"""From the graph, the node, and every argument in the schema's order, to the name of the result or a list of them."""

_RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    """A name is a function's, an ATen overload's, or an operator's for all its overloads."""

    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def name_of(node: fx.Node) -> str:
    """Such as `add`, for any of its overloads."""
    return operator_of(node).removeprefix("aten.")


def require(condition: object) -> None:
    if not condition:
        raise Unsupported("its arguments are unusual")


def translate(graph: OnnxGraph, node: fx.Node) -> None:
    """Raises `Unsupported`."""
    names = [str(node.target), str(packet(node))] if is_operator(node.target) else [f"{operator_of(node)}()"]
    found = next(filter(None, (_RULES.get(name.removeprefix("aten.")) for name in names)), None)
    if not found:
        raise Unsupported(f"it has no rule for {operator_of(node)}")
    arguments = [argument(node, each.name) for each in parameters(node.target)] or node.args
    try:
        graph.names[node] = found(graph, node, *arguments)
    except (Unsupported, OverflowError) as reason:
        raise Unsupported(f"it has no rule for this use of {operator_of(node)}: {reason}") from None
