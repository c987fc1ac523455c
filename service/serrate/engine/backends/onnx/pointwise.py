"""Rules for the operators that work on each number by itself."""

from typing import Any

from torch.fx import Node

from serrate.engine.backends.onnx.graph import DTYPES, OnnxGraph, dtype_of, shape_of
from serrate.engine.backends.onnx.rules import name_of, require, rule

_FUNCTIONS = "Abs Ceil Cos Erf Exp Floor Log Neg Reciprocal Relu Round Sign Sin Sqrt Tanh"
_UNARY = {name.lower(): name for name in _FUNCTIONS.split()} | {"hardswish": "HardSwish"}
_BINARY = {"mul": "Mul", "maximum": "Max", "minimum": "Min", "max": "Max", "min": "Min"}
_COMPARISONS = {"eq": "Equal", "ne": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater"}
_COMPARISONS |= {"ge": "GreaterOrEqual"}
_LOGIC = {"and": "And", "or": "Or", "xor": "Xor", "not": "Not"}
_SELU = 1.6732632423543772, 1.0507009873554805  # its alpha and its scale


def _float(graph: OnnxGraph, operand: Any) -> str:
    return graph.of(operand, "float32")


def _numbers(graph: OnnxGraph, node: Node, *operands: Any) -> list[str]:
    """As the dtype of the node's result."""
    require(dtype_of(node) != "bool")
    return [graph.of(operand, dtype_of(node)) for operand in operands]


@rule(" ".join(f"{name}.default" for name in _UNARY))
def _unary(graph: OnnxGraph, node: Node, x: Node) -> str:
    return graph.call(_UNARY[name_of(node)], *_numbers(graph, node, x))


@rule("mul maximum minimum max.other min.other mul()")
def _binary(graph: OnnxGraph, node: Node, a: Any, b: Any) -> str:
    if dtype_of(node) == "bool" and name_of(node) == "mul":
        return graph.call("And", graph.of(a, "bool"), graph.of(b, "bool"))
    return graph.call(_BINARY[name_of(node)], *_numbers(graph, node, a, b))


@rule("add sub rsub add() sub()")
def _sum(graph: OnnxGraph, node: Node, a: Any, b: Any, alpha: Any = 1) -> str:
    first, second = _numbers(graph, node, *((b, a) if name_of(node) == "rsub" else (a, b)))
    if alpha != 1:
        second = graph.call("Mul", second, *_numbers(graph, node, alpha))
    return graph.call("Add" if name_of(node) == "add" else "Sub", first, second)


@rule("div.Tensor div.Scalar true_divide")
def _divide(graph: OnnxGraph, node: Node, a: Any, b: Any) -> str:
    return graph.call("Div", _float(graph, a), _float(graph, b))


@rule("remainder.Scalar floor_divide floordiv()")
def _whole_division(graph: OnnxGraph, node: Node, a: Any, b: Any) -> str:
    require(dtype_of(node).startswith("int") and isinstance(b, int) and b > 0)  # a zero would end the process
    whole, by = _numbers(graph, node, a, b)
    if name_of(node) == "remainder":
        return graph.call("Mod", whole, by)
    truncated = graph.call("Div", whole, by)  # toward zero, so no product or difference below can overflow
    is_above = graph.call("Greater", graph.call("Mul", truncated, by), whole)
    return graph.call("Sub", truncated, graph.call("Cast", is_above, to=DTYPES[dtype_of(node)]))


@rule("pow square")
def _power(graph: OnnxGraph, node: Node, base: Any, exponent: Any = 2) -> str:
    require(dtype_of(node) == "float32")
    x = _float(graph, base)
    if exponent in (0.5, 2):
        return graph.call("Mul", x, x) if exponent == 2 else graph.call("Sqrt", x)
    return graph.call("Pow", x, _float(graph, exponent))


@rule("rsqrt")
def _rsqrt(graph: OnnxGraph, node: Node, x: Node) -> str:
    return graph.call("Reciprocal", graph.call("Sqrt", _float(graph, x)))


@rule("sigmoid special_expit silu")
def _sigmoid(graph: OnnxGraph, node: Node, x: Node) -> str:
    """ONNX Runtime's own is right to 1e-7 and not to seven digits, and is 0 below -18."""
    odds = graph.call("Add", graph.call("Exp", graph.call("Neg", _float(graph, x))), _float(graph, 1))
    return graph.call("Div", graph.of(x), odds) if name_of(node) == "silu" else graph.call("Reciprocal", odds)


@rule("gelu")
def _gelu(graph: OnnxGraph, node: Node, x: Node, approximate: str) -> str:
    return graph.call("Gelu", graph.of(x), approximate=approximate)


@rule("leaky_relu")
def _leaky_relu(graph: OnnxGraph, node: Node, x: Node, slope: float) -> str:
    return graph.call("LeakyRelu", graph.of(x), alpha=float(slope))


@rule("prelu")
def _prelu(graph: OnnxGraph, node: Node, x: Node, slopes: Node) -> str:
    rank = len(shape_of(x))
    return graph.call("PRelu", graph.of(x), graph.reshape(graph.of(slopes), [-1, *[1] * (rank - 2)][:rank]))


@rule("elu selu")
def _elu(
    graph: OnnxGraph, node: Node, x: Node, alpha: float = _SELU[0], scale: float = _SELU[1], input_scale: float = 1
) -> str:
    """ONNX Runtime's own exp(x) - 1 loses a small x's digits. It is 2t / (1 - t), where t is tanh(x / 2)."""
    half = graph.call("Tanh", graph.call("Mul", graph.of(x), _float(graph, input_scale / 2)))
    rest = graph.call("Sub", _float(graph, 1), half)
    below = graph.call("Div", graph.call("Mul", half, _float(graph, 2 * alpha)), rest)
    chosen = graph.call("Where", graph.call("Less", graph.of(x), _float(graph, 0)), below, graph.of(x))
    return graph.call("Mul", chosen, _float(graph, scale))


@rule("softplus")
def _softplus(graph: OnnxGraph, node: Node, x: Node, beta: float, threshold: float) -> str:
    require(beta == 1 and threshold >= 20)
    return graph.call("Softplus", graph.of(x))


@rule("clamp clip clamp_min clamp_max hardtanh")
def _clamp(graph: OnnxGraph, node: Node, x: Node, *bounds: Any) -> str:
    [result] = _numbers(graph, node, x)
    for operator, bound in zip(["Min"] if name_of(node) == "clamp_max" else ["Max", "Min"], bounds, strict=False):
        result = result if bound is None else graph.call(operator, result, *_numbers(graph, node, bound))
    return result


@rule("guard()")
def _guard(graph: OnnxGraph, node: Node, index: Node, size: Any, wraps: bool) -> str:
    require(isinstance(size, int) and size > 0)
    return graph.call("Clip", *_numbers(graph, node, index, -size if wraps else 0, size - 1))


@rule(" ".join(_COMPARISONS))
def _compare(graph: OnnxGraph, node: Node, *operands: Any) -> str:
    floats = any(dtype_of(each) == "float32" if isinstance(each, Node) else type(each) is float for each in operands)
    pair = [graph.of(each, "float32" if floats else "int64") for each in operands]
    result = graph.call(_COMPARISONS[name_of(node)], *pair)
    return graph.call("Not", result) if name_of(node) == "ne" else result


@rule(" ".join(f"logical_{name} bitwise_{name} __{name}__" for name in _LOGIC))
def _logic(graph: OnnxGraph, node: Node, *operands: Any) -> str:
    require(dtype_of(node) == "bool")
    operator = _LOGIC[name_of(node).strip("_").rpartition("_")[2]]
    return graph.call(operator, *[graph.of(each, "bool") for each in operands])


@rule("where.self where.Scalar where.ScalarSelf where.ScalarOther")
def _where(graph: OnnxGraph, node: Node, condition: Node, a: Any, b: Any) -> str:
    return graph.call("Where", graph.of(condition, "bool"), *_numbers(graph, node, a, b))


@rule("masked_fill")
def _masked_fill(graph: OnnxGraph, node: Node, x: Node, mask: Node, filling: Any) -> str:
    return graph.call("Where", graph.of(mask, "bool"), *_numbers(graph, node, filling, x))


@rule("to _to_copy type_as clone contiguous alias detach lift_fresh_copy")
def _cast(graph: OnnxGraph, node: Node, x: Node, *_: Any) -> str:
    return graph.of(x, dtype_of(node))
