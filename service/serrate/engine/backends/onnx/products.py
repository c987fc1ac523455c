"""Rules for matrix products, and the layers that are made of them."""

import string
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.fx import Node

from serrate.core.host import processor
from serrate.core.rows import Array
from serrate.engine.backends.onnx.graph import OnnxGraph, dtype_of, product, shape_of
from serrate.engine.backends.onnx.rules import require, rule
from serrate.engine.precision import is_worth_reducing
from serrate.graph.nodes import WEIGHT

_TINY = 1e-30


@rule("linear")
def _linear(graph: OnnxGraph, node: Node, x: Node, weight: Node, bias: Node | None) -> str:
    require(dtype_of(node) == "float32" and len(shape_of(weight)) == 2 and shape_of(x)[-1] > 0)
    require(bias is None or len(shape_of(bias)) <= 1)
    reduced = not graph.dry and is_worth_reducing(node, graph.precision)
    if bias is None and WEIGHT in weight.meta and not reduced:
        return graph.call("MatMul", graph.of(x), graph.constant(graph.weight(weight).T, "float32"))
    flat = graph.of(x) if len(shape_of(x)) == 2 else graph.reshape(graph.of(x), [-1, shape_of(x)[-1]])
    if reduced:
        result = _in_bytes(graph, flat, graph.weight(weight))
        result = graph.call("Add", result, graph.of(bias)) if bias else result
    else:
        result = graph.call("Gemm", flat, graph.of(weight), *([graph.of(bias)] if bias else []), transB=1)
    return result if len(shape_of(x)) == 2 else graph.reshape(result, shape_of(node))


def _in_bytes(graph: OnnxGraph, x: str, weight: Array) -> str:
    """Each row has its own scale. ONNX Runtime's is for a whole batch, so one caller would move another's scores."""
    levels = 127 if "vnni" in processor() else 63  # without VNNI, a pair of products has to fit 16 bits
    scales = np.maximum(np.abs(weight).max(1), _TINY) / levels
    largest = graph.call("ReduceMax", graph.call("Abs", x), graph.constant([1]))
    largest = graph.call("Max", largest, graph.constant(_TINY, "float32"))
    step, zero = graph.constant(1 / 127, "float32"), graph.constant(128, "uint8")
    rounded = graph.call("QuantizeLinear", graph.call("Div", x, largest), step, zero)
    operands = graph.constant(np.rint(weight.T / scales), "int8"), step, graph.constant(scales, "float32"), zero
    return graph.call("Mul", graph.call("com.microsoft.MatMulIntegerToFloat", rounded, *operands), largest)


@rule("matmul mm.default bmm.default mv")
def _matmul(graph: OnnxGraph, node: Node, a: Node, b: Node) -> str:
    require(dtype_of(node) == "float32")
    return graph.call("MatMul", graph.of(a), graph.of(b))


@rule("addmm.default baddbmm.default")
def _addmm(graph: OnnxGraph, node: Node, added: Node, a: Node, b: Node, beta: float, alpha: float) -> str:
    require(beta == alpha == 1)
    return graph.call("Add", _matmul(graph, node, a, b), graph.of(added))


@rule("einsum")
def _einsum(graph: OnnxGraph, node: Node, equation: str, operands: Sequence[Node], *_: Any) -> str:
    given, arrow, result = equation.replace(" ", "").partition("->")
    require(dtype_of(node) == "float32" and arrow and "." not in equation and len(operands) == 2)
    return _contract(graph, operands, given.split(","), result)


@rule("tensordot")
def _tensordot(graph: OnnxGraph, node: Node, a: Node, b: Node, of_a: Sequence[int], of_b: Sequence[int]) -> str:
    require(dtype_of(node) == "float32")
    left, right = string.ascii_lowercase[: len(shape_of(a))], list(string.ascii_uppercase[: len(shape_of(b))])
    for own, other in zip(of_a, of_b, strict=True):
        right[other] = left[own]
    result = "".join(label for label in (*left, *right) if (label in left) != (label in right))
    return _contract(graph, (a, b), (left, "".join(right)), result)


def _contract(graph: OnnxGraph, operands: Sequence[Node], labels: Sequence[str], result: str) -> str:
    """As one batched product, which is several times faster than ONNX Runtime's Einsum."""
    left, right = labels
    sizes: dict[str, int] = {}
    for operand, own in zip(operands, labels, strict=True):
        require(len(set(own)) == len(own) and dtype_of(operand) == "float32")
        for label, size in zip(own, shape_of(operand), strict=True):
            require(sizes.setdefault(label, size) == size and (label in result or (label in left and label in right)))
    batch = [label for label in result if label in left and label in right]
    rows, columns = [label for label in result if label not in right], [label for label in result if label not in left]
    summed = [label for label in left if label not in result]

    def matrices(at: int, *groups: list[str]) -> str:
        order = [labels[at].index(label) for group in groups for label in group]
        moved = graph.transpose(graph.of(operands[at]), shape_of(operands[at]), order)
        return graph.reshape(
            moved, [product([sizes[label] for label in group]) for group in groups if group is not batch or batch]
        )

    found = graph.call("MatMul", matrices(0, batch, rows, summed), matrices(1, batch, summed, columns))
    made = [*batch, *rows, *columns]
    shape = [sizes[label] for label in made]
    return graph.transpose(graph.reshape(found, shape), shape, list(map(made.index, result)))


@rule("scaled_dot_product_attention")
def _attention(
    graph: OnnxGraph, node: Node, query: Node, key: Node, values: Node, mask: Node | None, *rest: Any
) -> str:
    dropout, causal, scale, grouped = rest
    *_, queries, width = shape_of(query)
    *others, last, across = range(len(shape_of(key)))
    require(not dropout and not grouped and min(queries, width, keys := shape_of(key)[last]) > 0)
    turned = graph.call("Transpose", graph.of(key), perm=[*others, across, last])
    scale = float(width**-0.5 if scale is None else scale)
    scores = graph.call("com.microsoft.FusedMatMul", graph.of(query), turned, alpha=scale)
    zero, never = graph.of(0, "float32"), graph.of(-np.inf, "float32")
    if causal:
        scores = graph.call("Add", scores, graph.constant(np.triu(np.full((queries, keys), -np.inf), 1), "float32"))
    if mask is None:
        return graph.call("MatMul", graph.call("Softmax", scores), graph.of(values))
    require(not causal)
    bias = graph.call("Where", graph.of(mask), zero, never) if dtype_of(mask) == "bool" else graph.of(mask)
    result = graph.call("MatMul", graph.call("Softmax", graph.call("Add", scores, bias)), graph.of(values))
    if WEIGHT in mask.meta and (graph.weight(mask).max(-1) > (0 if dtype_of(mask) == "bool" else -np.inf)).all():
        return result
    sees_any = graph.call("Greater", graph.call("ReduceMax", bias, graph.constant([-1])), never)
    return graph.call("Where", sees_any, result, zero)  # as torch gives for a query that may see no key


@rule("conv1d.default conv2d.default")
def _convolve(graph: OnnxGraph, node: Node, x: Node, weight: Node, bias: Node | None, *rest: Any) -> str:
    *steps, groups = rest
    dims = len(shape_of(weight)) - 2
    require(len(shape_of(x)) == dims + 2)
    strides, pads, dilations = ((list(each) * dims)[:dims] for each in steps)
    operands = [graph.of(each) for each in (x, weight, bias) if each]
    return graph.call("Conv", *operands, strides=strides, pads=pads * 2, dilations=dilations, group=groups)


@rule("gru.input")
def _gru(graph: OnnxGraph, node: Node, x: Node, state: Node, weights: Sequence[Node], *rest: Any) -> list[str]:
    biased, layers, _, training, both_ways, batch_first = rest
    require(not training and not both_ways)
    width, each, lasts = shape_of(state)[-1], 4 if biased else 2, []
    steps = graph.call("Transpose", graph.of(x), perm=[1, 0, 2]) if batch_first else graph.of(x)
    for layer in range(layers):
        # torch has the gates as reset, update, new, and ONNX has the first two the other way round.
        own = map(graph.weight, weights[layer * each :][:each])
        given, hidden, *biases = (np.concatenate([a[width : 2 * width], a[:width], a[2 * width :]]) for a in own)
        bias = np.concatenate(biases) if biased else np.zeros(6 * width)
        constants = [graph.constant(array[None], "float32") for array in (given, hidden, bias)]
        first = graph.call("Gather", graph.of(state), graph.constant([layer]))
        steps, last = graph.several(2, "GRU", steps, *constants, "", first, hidden_size=width, linear_before_reset=1)
        steps = graph.call("Squeeze", steps, graph.constant([1]))
        lasts.append(last)
    steps = graph.call("Transpose", steps, perm=[1, 0, 2]) if batch_first else steps
    return [steps, graph.call("Concat", *lasts, axis=0)]
