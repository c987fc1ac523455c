"""Runs of operators that ONNX Runtime does several times faster as one. Each gives None where it does not apply.

What a pattern stands for has been translated already, and is dropped if nothing else reads it.
"""

from typing import Any

from torch.fx import Node

from serrate.engine.backends.onnx.graph import OnnxGraph, dtype_of, shape_of
from serrate.graph.nodes import argument, aten
from serrate.graph.traits import Kind, kind_of


def weighted_sum(graph: OnnxGraph, node: Node, x: Node, dims: list[int]) -> str | None:
    """`(weights * vectors).sum(1)`, as attention pools a history, is a matrix product."""
    pair = _operands(graph, x, aten.mul.Tensor)
    if len(shape := shape_of(x)) != 3 or list(dims) not in ([1], [-2]):
        return None
    for weights, vectors in (pair, pair[::-1]) if pair else ():
        if _has(weights, [*shape[:2], 1]) and _has(vectors, shape):
            across = graph.reshape(graph.of(weights), [shape[0], 1, shape[1]])
            return graph.reshape(graph.call("MatMul", across, graph.of(vectors)), shape_of(node))
    return None


def standardised(graph: OnnxGraph, node: Node, centred: Any, deviation: Any) -> str | None:
    """`(x - mean) / sqrt(variance + epsilon)` along the last dimension, as in Dice and in hand-written layer norms.

    The squares may be summed or averaged, and the epsilon may be added before that or after.
    """
    if not (x := _centred(graph, centred)) or not (root := _operands(graph, deviation, aten.sqrt.default)):
        return None
    variance, outer = _less_epsilon(graph, root[0])
    for reduction, factor in ((aten.mean.dim, 1), (aten.sum.dim_IntList, shape_of(x)[-1])):
        squares, inner = _less_epsilon(graph, _reduced_last(graph, variance, reduction))
        power = _operands(graph, squares, aten.pow.Tensor_Scalar)
        if power and power[1] == 2 and _centred(graph, power[0]) is x and _has(node, shape_of(x)) and inner + outer > 0:
            scale = graph.constant([factor**-0.5] * shape_of(x)[-1], "float32")
            return graph.call("LayerNormalization", graph.of(x), scale, epsilon=inner + outer / factor)
    return None


def _centred(graph: OnnxGraph, node: Any) -> Node | None:
    """The `x` of `x - mean(x)`."""
    x, mean = _operands(graph, node, aten.sub.Tensor) or (None, None)
    return x if isinstance(x, Node) and _reduced_last(graph, mean, aten.mean.dim) is x else None


def _reduced_last(graph: OnnxGraph, node: Any, reduction: Any) -> Node | None:
    """That whose last dimension was reduced to a size of 1, in one step or in two."""
    made = node.args[0] if node in graph.names and kind_of(node) is Kind.RESHAPE else node
    if made not in graph.names or made.target is not reduction:
        return None
    x: Node = made.args[0]
    *kept, width = shape_of(x) or [0]
    along_last = list(argument(made, "dim") or ()) in ([-1], [len(kept)])
    return x if along_last and width > 0 and dtype_of(x) == "float32" and _has(node, [*kept, 1]) else None


def _less_epsilon(graph: OnnxGraph, node: Any) -> tuple[Any, float]:
    match _operands(graph, node, aten.add.Tensor):
        case rest, float(epsilon):
            return rest, epsilon
    return node, 0.0


def _operands(graph: OnnxGraph, node: Any, target: Any) -> tuple[Any, ...]:
    """If it is a plain call of that operator, in this stage."""
    return tuple(node.args) if node in graph.names and node.target is target and not node.kwargs else ()


def _has(node: Any, shape: list[int]) -> bool:
    return isinstance(node, Node) and dtype_of(node) == "float32" and shape_of(node) == shape
