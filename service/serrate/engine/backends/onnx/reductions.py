"""Rules for reductions and normalisations."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.fx import Node

from serrate.engine.backends.onnx.graph import DTYPES, OnnxGraph, dtype_of, shape_of
from serrate.engine.backends.onnx.rules import name_of, require, rule

_REDUCTIONS = {"sum": "ReduceSum", "mean": "ReduceMean", "amax": "ReduceMax", "amin": "ReduceMin"}
_REDUCTIONS |= {"prod": "ReduceProd", "any": "ReduceMax", "all": "ReduceMin", "max": "ReduceMax", "min": "ReduceMin"}


def _reduced(graph: OnnxGraph, operator: str, x: str, dims: Any, keep: bool) -> str:
    require(dims == 0 or dims)
    return graph.call(operator, x, graph.constant(np.ravel(dims)), keepdims=int(keep))


def _extreme_of(graph: OnnxGraph, node: Node, x: Node, dims: Any, keep: bool) -> str:
    """ONNX Runtime's own passes over a NaN, and torch's gives it."""
    nans = graph.call("Where", graph.call("IsNaN", graph.of(x)), graph.of(x), graph.constant(0, "float32"))
    extreme = _reduced(graph, _REDUCTIONS[name_of(node)], graph.of(x), dims, keep)
    return graph.call("Add", extreme, _reduced(graph, "ReduceSum", nans, dims, keep))


@rule("sum.dim_IntList mean.dim amax amin prod.dim_int")
def _reduce(graph: OnnxGraph, node: Node, x: Node, dims: Any, keep: bool, *_: Any) -> str:
    # ONNX Runtime adds up integers as floats, which is exact only for small ones.
    require(dtype_of(node) == "float32" or (name_of(node), dtype_of(x)) == ("sum", "bool"))
    if name_of(node) in ("amax", "amin"):
        return _extreme_of(graph, node, x, dims, keep)
    return _reduced(graph, _REDUCTIONS[name_of(node)], graph.of(x, dtype_of(node)), dims, keep)


@rule("any.dim any.dims all.dim all.dims")
def _any(graph: OnnxGraph, node: Node, x: Node, dims: Any, keep: bool) -> str:
    require(dtype_of(x) == "bool")
    found = _reduced(graph, _REDUCTIONS[name_of(node)], graph.of(x, "float32"), dims, keep)
    return graph.call("Cast", found, to=DTYPES["bool"])


@rule("max.dim min.dim")
def _extreme(graph: OnnxGraph, node: Node, x: Node, dim: int, keep: bool) -> list[str]:
    require(dtype_of(x) == "float32")
    place = graph.call(f"Arg{name_of(node).title()}", graph.of(x), axis=dim, keepdims=int(keep))
    return [_extreme_of(graph, node, x, dim, keep), place]


@rule("var.dim var.correction std.dim std.correction")
def _variance(graph: OnnxGraph, node: Node, x: Node, dims: Sequence[int], correction: float | None, keep: bool) -> str:
    """It starts from one of the numbers, so that a flat row gives exactly 0."""
    shifted = graph.call("Sub", graph.of(x), _reduced(graph, "ReduceMax", graph.of(x), dims, True))
    centred = graph.call("Sub", shifted, _reduced(graph, "ReduceMean", shifted, dims, True))
    squares = _reduced(graph, "ReduceSum", graph.call("Mul", centred, centred), dims, keep)
    count = np.prod([shape_of(x)[dim] for dim in dims]) - (1 if correction is None else correction)
    require(count > 0)
    variance = graph.call("Div", squares, graph.constant(count, "float32"))
    return variance if name_of(node) == "var" else graph.call("Sqrt", variance)


@rule("linalg_vector_norm linalg_norm.default norm.ScalarOpt_dim")
def _norm(graph: OnnxGraph, node: Node, x: Node, order: float | None, dims: Any, keep: bool, *_: Any) -> str:
    require(order in (None, 1, 2) and np.size(dims) == 1)
    return _reduced(graph, "ReduceL1" if order == 1 else "ReduceL2", graph.of(x), dims, keep)


@rule("cumsum.default")
def _cumsum(graph: OnnxGraph, node: Node, x: Node, dim: int, *_: Any) -> str:
    return graph.call("CumSum", graph.of(x, dtype_of(node)), graph.constant(dim))


@rule("softmax.int _softmax log_softmax.int _log_softmax")
def _softmax(graph: OnnxGraph, node: Node, x: Node, dim: int, *_: Any) -> str:
    operator, shape = "LogSoftmax" if "log" in name_of(node) else "Softmax", shape_of(x)
    dim %= max(len(shape), 1)
    if set(shape[dim + 1 :]) != {1}:
        return graph.call(operator, graph.of(x, "float32"), axis=dim)
    return graph.reshape(graph.call(operator, graph.reshape(graph.of(x, "float32"), shape[: dim + 1])), shape)


@rule("layer_norm")
def _layer_norm(
    graph: OnnxGraph, node: Node, x: Node, shape: list[int], weight: Any, bias: Any, eps: float, _: Any
) -> str:
    scale = graph.of(weight or np.ones(shape), "float32")
    shift = [graph.of(bias)] if bias else []
    return graph.call("LayerNormalization", graph.of(x), scale, *shift, axis=-len(shape), epsilon=float(eps))


@rule("rms_norm")
def _rms_norm(graph: OnnxGraph, node: Node, x: Node, shape: list[int], weight: Any, eps: float | None) -> str:
    scale, eps = graph.of(weight or np.ones(shape), "float32"), 2.0**-23 if eps is None else eps
    return graph.call("SimplifiedLayerNormalization", graph.of(x), scale, axis=-len(shape), epsilon=float(eps))


@rule("batch_norm")
def _batch_norm(
    graph: OnnxGraph, node: Node, x: Node, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any
) -> str:
    """With its statistics fixed, it folds into one product and one sum."""
    training, _, eps, _ = rest
    require(mean and variance and not training)
    scale = (graph.weight(weight) if weight else 1) / np.sqrt(graph.weight(variance) + eps)
    shift = (graph.weight(bias) if bias else 0) - graph.weight(mean) * scale
    by_channel = [graph.constant(each.reshape(-1, *[1] * (len(shape_of(x)) - 2)), "float32") for each in (scale, shift)]
    return graph.call("Add", graph.call("Mul", graph.of(x), by_channel[0]), by_channel[1])
