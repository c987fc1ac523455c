"""torch's operators that compute, in terms of the native engine's few steps. True is 1, and false is 0.

Each rule takes a `StepWriter` and all of the operator's arguments, in the order of its schema.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import attrgetter
from string import ascii_lowercase, ascii_uppercase
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, fx

from serrate.engine.backends.native.steps import Operand, Places, StepWriter
from serrate.graph.nodes import WEIGHT, argument, aten, nodes_in, value

Rule: TypeAlias = Callable[..., Places]

_MOST_CELLS = 512  # of a recurrent layer, each of which takes a few milliseconds to write


def _rules(by_names: dict[str, Rule]) -> dict[Any, Rule]:
    """A name without an overload stands for the default one, and for those that take a tensor and a number."""
    found = {}
    for names, rule in by_names.items():
        for name in names.split():
            target = attrgetter(name)(aten)
            if "." in name:
                found[target] = rule
            else:
                overloads = {"default", "Tensor", "Scalar"}.intersection(target.overloads())
                found |= {getattr(target, overload): rule for overload in overloads}
    return found


def _step(operation: str) -> Rule:
    return lambda writer, *operands: writer.apply(operation, *operands)


def _scaled(writer: StepWriter, x: Operand, factor: float) -> Operand:
    return x if factor == 1 else writer.apply("mul", x, factor)


def _clamp(writer: StepWriter, x: Places, low: Operand | None, high: Operand | None = None) -> Places:
    x = x if low is None else writer.apply("max", x, low)
    return x if high is None else writer.apply("min", x, high)


def _gelu(writer: StepWriter, x: Places, approximate: str) -> Places:
    if approximate == "tanh":
        factor = writer.apply("muladd", writer.apply("mul", x, x), 0.044715 * (root := math.sqrt(2 / math.pi)), root)
        curve = writer.apply("tanh", writer.apply("mul", x, factor))
    else:
        curve = writer.apply("erf", writer.apply("mul", x, math.sqrt(0.5)))
    return writer.apply("mul", x, writer.apply("muladd", curve, 0.5, 0.5))


def _power(writer: StepWriter, x: Places, exponent: float) -> Places:
    y = writer.apply("sqrt", x) if abs(exponent) == 0.5 else x
    y = reduce(lambda y, _: writer.apply("mul", y, x), range(int(abs(exponent)) - 1), y)
    return y if exponent > 0 else writer.apply("div", 1, y)


def _by_channel(numbers: Any, x: Places) -> Any:
    return numbers.reshape(-1, *[1] * (x.ndim - 2))


def _batch_norm(
    writer: StepWriter, x: Places, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *rest: Any
) -> Places:
    scale = (1 if weight is None else weight) / (variance + rest[2]).sqrt()
    shift = (0 if bias is None else bias) - mean * scale
    return writer.apply("muladd", x, _by_channel(scale, x), _by_channel(shift, x))


def _mean(writer: StepWriter, x: Places, dims: Sequence[int], *_: Any) -> Places:
    return writer.apply("div", writer.sum(x, dims), math.prod(x.shape[dim] for dim in dims))


def _rms_norm(
    writer: StepWriter, x: Places, shape: Sequence[int], weight: Any, epsilon: Any, bias: Any = None
) -> Places:
    epsilon = torch.finfo(torch.float32).eps if epsilon is None else epsilon
    variance = writer.apply("muladd", writer.sum(x, range(-len(shape), 0), x), 1 / math.prod(shape), epsilon)
    y = writer.apply("mul", x, _power(writer, variance, -0.5))
    if weight is None and bias is None:
        return y
    return writer.apply("muladd", y, 1 if weight is None else weight, 0 if bias is None else bias)


def _layer_norm(
    writer: StepWriter, x: Places, shape: Sequence[int], weight: Any, bias: Any, epsilon: float, _: bool
) -> Places:
    """It starts from one of the numbers, so that a flat row gives exactly 0."""
    first = x.reshape(*x.shape[: -len(shape)], -1)[..., 0]
    shifted = writer.apply("sub", x, first.reshape(*first.shape, *[1] * len(shape)))
    centred = writer.apply("sub", shifted, _mean(writer, shifted, range(-len(shape), 0)))
    return _rms_norm(writer, centred, shape, weight, epsilon, bias)


def _softmax(writer: StepWriter, x: Places, dim: int, _: Any, safe: bool = False) -> Places:
    return writer.softmax(x.swapaxes(dim, -1), safe).swapaxes(dim, -1)


def linear(writer: StepWriter, x: Places, weight: Any, bias: Any, relu: bool = False) -> Places:
    if (
        isinstance(weight, Tensor)
        and weight.ndim == 2
        and (bias is None or (isinstance(bias, Tensor) and bias.ndim < 2))
    ):
        return writer.linear(writer.places(x), weight, bias, relu)
    y = writer.matmul(x, weight.T if weight.ndim == 2 else weight)
    y = y if bias is None else writer.apply("add", y, bias)
    return writer.apply("max", y, 0) if relu else y


def _attention(writer: StepWriter, query: Any, key: Any, value: Any, mask: Any, *rest: Any) -> Places:
    """The mask is added: `layers.py` has turned a boolean one into zeros and minus infinities."""
    _, causal, scale, _ = rest
    query = writer.apply("mul", query, query.shape[-1] ** -0.5 if scale is None else scale)
    scores = writer.matmul(query, key.swapaxes(-1, -2))
    if causal:
        scores = writer.apply("where", torch.ones(scores.shape[-2:]).tril(), scores, -math.inf)
    return writer.matmul(writer.softmax(scores if mask is None else writer.apply("add", scores, mask), True), value)


def _einsum(writer: StepWriter, equation: str, operands: Sequence[Any], _: Any) -> Places:
    """Of two operands, as a batch of matrix products."""
    a_names, b_names, names = _names_in(equation)
    pairs = list(zip(operands, (a_names, b_names), strict=True))
    sizes = [dict(zip(own, x.shape, strict=True)) for x, own in pairs]
    batch = [name for name in names if name in a_names and name in b_names]
    left, right = ([name for name in names if name not in other] for other in (b_names, a_names))
    summed = [name for name in a_names if name not in names]
    if any(sizes[0][name] != sizes[1][name] for name in summed):
        raise ValueError("it broadcasts a dimension that it sums")

    def matrices(at: int, rows: list[str], columns: list[str]) -> Any:
        x, own = operands[at], sizes[at]
        order = [list(own).index(name) for name in batch + rows + columns]
        x = x.permute(order) if isinstance(x, Tensor) else x.transpose(order)
        return x.reshape(*x.shape[: len(batch)], math.prod(own[name] for name in rows), -1)

    if not summed:
        return writer.apply("mul", *[_spread_over(names, writer.places(x), own) for x, own in pairs])
    y = writer.matmul(matrices(0, left, summed), matrices(1, summed, right))
    y = y.reshape(*y.shape[: len(batch)], *[sizes[0][name] for name in left], *[sizes[1][name] for name in right])
    return y.transpose([(batch + left + right).index(name) for name in names])


def _spread_over(names: str, x: Places, own: str) -> Places:
    """With its dimensions in the order of `names`, and a 1 for each that it lacks."""
    ordered = x.transpose([own.index(name) for name in names if name in own])
    return ordered[tuple(slice(None) if name in own else None for name in names)]


def _convolution(writer: StepWriter, x: Places, weight: Tensor, bias: Any, *settings: Any) -> Places:
    """Along one dimension, as a product with its windows."""
    (stride,), (padding,), (dilation,), _ = settings
    margin = np.broadcast_to(writer.places(0), (*x.shape[:-1], padding))
    span = (weight.shape[-1] - 1) * dilation + 1
    windows = sliding_window_view(np.concatenate([margin, x, margin], -1), span, -1)[..., ::stride, ::dilation]
    y = writer.matmul(weight.flatten(1), windows.swapaxes(-1, -2).reshape(*x.shape[:-2], -1, windows.shape[-2]))
    return y if bias is None else writer.apply("add", y, bias[:, None])


def _gru_cell(writer: StepWriter, given: Places, kept: Places, hidden: Places) -> list[Places]:
    """`given` is the input's share of the gates, and `kept` is the hidden state's."""
    gates, rest = np.s_[:, : 2 * hidden.shape[-1]], np.s_[:, 2 * hidden.shape[-1] :]
    reset, update = np.split(writer.apply("sigmoid", writer.apply("add", given[gates], kept[gates])), 2, -1)
    new = writer.apply("tanh", writer.apply("muladd", reset, kept[rest], given[rest]))
    return [writer.apply("muladd", writer.apply("sub", hidden, new), update, new)]


def _lstm_cell(writer: StepWriter, given: Places, kept: Places, _: Places, cell: Places) -> list[Places]:
    gates = np.split(writer.apply("add", given, kept), 4, -1)
    taken, forget, new, shown = map(writer.apply, ("sigmoid", "sigmoid", "tanh", "sigmoid"), gates)
    cell = writer.apply("muladd", forget, cell, writer.apply("mul", taken, new))
    return [writer.apply("mul", shown, writer.apply("tanh", cell)), cell]


def _recurrent(
    cell: Callable[..., list[Places]], writer: StepWriter, x: Places, first: Any, weights: list[Tensor], *settings: Any
) -> Any:
    """Unrolled. It gives the outputs, and then each part of the last state."""
    has_biases, layers, _, _, bidirectional, batch_first = settings
    firsts = [writer.places(each) for each in (first if isinstance(first, list | tuple) else [first])]
    x, count, lasts = x.swapaxes(0, batch_first * 1), 4 if has_biases else 2, list[list[Places]]()
    for _ in range(layers):
        outputs = []
        for direction in (1, -1)[: 1 + bidirectional]:
            of_input, of_hidden, *biases = *weights[len(lasts) * count :][:count], None, None
            states = [[each[len(lasts)] for each in firsts]]
            for given in linear(writer, x, of_input, biases[0])[::direction]:
                states.append(cell(writer, given, linear(writer, states[-1][0], of_hidden, biases[1]), *states[-1]))
            outputs.append(np.stack([state[0] for state in states[1:]])[::direction])
            lasts.append(states[-1])
        x = np.concatenate(outputs, -1)
    return [x.swapaxes(0, batch_first * 1), *map(np.stack, zip(*lasts, strict=True))]


def _triangle(cut: Callable[[Tensor, int], Tensor]) -> Rule:
    return lambda writer, x, diagonal: np.where(cut(torch.ones(x.shape[-2:]), diagonal).numpy(), x, writer.places(0))


def _tensordot(writer: StepWriter, a: Any, b: Any, a_dims: Sequence[int], b_dims: Sequence[int]) -> Places:
    left, right = list(ascii_lowercase[: a.ndim]), list(ascii_uppercase[: b.ndim])
    for i, j in zip(a_dims, b_dims, strict=True):
        right[j] = left[i]
    kept = [name for name in left + right if (name in left) != (name in right)]
    return _einsum(writer, f"{''.join(left)},{''.join(right)}->{''.join(kept)}", (a, b), None)


def _names_in(equation: str) -> list[str]:
    return equation.replace(" ", "").replace("->", ",").split(",")


def _is_a_product(equation: str) -> bool:
    """Of two operands, with each name in at least two of the three terms, and never twice in one."""
    terms = _names_in(equation)
    if len(terms) != 3 or "->" not in equation or not all(t.isalpha() and len(set(t)) == len(t) for t in terms):
        return False
    return all("".join(terms).count(name) > 1 for term in terms for name in term)


COMPARISONS = _rules(
    {
        **{name: _step(name) for name in ("eq", "ne", "lt", "le")},
        "gt": lambda writer, a, b: writer.apply("lt", b, a),
        "ge": lambda writer, a, b: writer.apply("le", b, a),
    }
)
LOGIC = _rules(
    {
        "__and__ bitwise_and logical_and": _step("min"),
        "__or__ bitwise_or logical_or": _step("max"),
        "bitwise_not logical_not": lambda writer, x: writer.apply("eq", x, 0),
    }
)
"""On booleans alone."""
ELEMENTWISE = _rules(
    {
        **{name: _step(name) for name in ("abs", "sqrt", "exp", "log", "log1p", "sigmoid", "tanh", "mul", "div")},
        "maximum": _step("max"),
        "minimum": _step("min"),
        "leaky_relu": _step("leaky"),
        "where.self where.Scalar where.ScalarSelf where.ScalarOther": _step("where"),
        "masked_fill": lambda writer, x, mask, filling: writer.apply("where", mask, filling, x),
        "add": lambda writer, a, b, alpha: writer.apply("add", a, _scaled(writer, b, alpha)),
        "sub": lambda writer, a, b, alpha: writer.apply("sub", a, _scaled(writer, b, alpha)),
        "rsub": lambda writer, a, b, alpha: writer.apply("sub", b, _scaled(writer, a, alpha)),
        "neg": lambda writer, x: writer.apply("mul", x, -1),
        "relu": lambda writer, x: writer.apply("max", x, 0),
        "clamp clamp_min hardtanh": _clamp,
        "clamp_max": _step("min"),
        "silu": _step("silu"),
        "gelu": _gelu,
        "pow.Tensor_Scalar": _power,
        "square": lambda writer, x: _power(writer, x, 2),
        "rsqrt": lambda writer, x: _power(writer, x, -0.5),
        "reciprocal": lambda writer, x: _power(writer, x, -1),
    }
)
_OTHERS = _rules(
    {
        "linear": linear,
        "addmm": lambda writer, bias, x, weight, _, __, relu=False: linear(writer, x, weight.T, bias, relu),
        "matmul mm bmm": StepWriter.matmul,
        "einsum": _einsum,
        "tensordot": _tensordot,
        "conv1d": _convolution,
        "gru.input": partial(_recurrent, _gru_cell),
        "lstm.input": partial(_recurrent, _lstm_cell),
        "scaled_dot_product_attention": _attention,
        "sum.dim_IntList": lambda writer, x, dims, *_: writer.sum(x, dims),
        "mean.dim": _mean,
        "linalg_vector_norm": lambda writer, x, _, dims, *__: writer.apply("sqrt", writer.sum(x, dims, x)),
        "softmax.int _softmax": _softmax,
        "_safe_softmax": lambda *given: _softmax(*given, safe=True),  # type: ignore[misc]
        "batch_norm": _batch_norm,
        "layer_norm": _layer_norm,
        "rms_norm": _rms_norm,
        "prelu": lambda writer, x, slopes: writer.apply("leaky", x, _by_channel(slopes, x)),
    }
)
TRIANGLES = _rules({"tril": _triangle(torch.tril), "triu": _triangle(torch.triu)})
"""On any dtype."""
RULES = COMPARISONS | LOGIC | ELEMENTWISE | TRIANGLES | _OTHERS


def _are_weights(given: Any) -> bool:
    return all(WEIGHT in node.meta for node in nodes_in(given))


def _can_unroll(node: fx.Node) -> bool:
    """Whether a recurrent layer has no projections, and few enough steps."""
    cells = argument(node, "num_layers") * (1 + argument(node, "bidirectional"))
    steps = value(argument(node, "input")).shape[int(argument(node, "batch_first"))]
    weights = cells * (4 if argument(node, "has_biases") else 2)
    return bool(len(argument(node, "params")) == weights and steps * cells <= _MOST_CELLS)


_RECURRENT = aten.gru.input, aten.lstm.input
_ONLY_WITH: dict[Any, dict[str, Callable[[Any], bool]]] = {
    aten.addmm.default: dict.fromkeys(("alpha", "beta"), lambda factor: factor == 1),
    aten.pow.Tensor_Scalar: {"exponent": lambda exponent: exponent in (-2, -1, -0.5, 0.5, 1, 2, 3)},
    aten.linalg_vector_norm.default: {"ord": lambda order: order == 2, "dim": bool},
    aten.sum.dim_IntList: {"dim": bool},
    aten.mean.dim: {"dim": bool},
    aten.einsum.default: {"equation": _is_a_product},
    aten.scaled_dot_product_attention.default: dict.fromkeys(("dropout_p", "enable_gqa"), lambda given: not given),
    aten.batch_norm.default: {
        "training": lambda training: not training,
        **dict.fromkeys(("weight", "bias", "running_mean", "running_var"), _are_weights),
    },
    aten.conv1d.default: {"groups": lambda groups: groups == 1, "weight": _are_weights, "bias": _are_weights},
    **{each: {"train": lambda train: not train, "params": _are_weights} for each in _RECURRENT},
}


def has_rule(node: fx.Node) -> bool:
    if node.target in _RECURRENT and not _can_unroll(node):
        return False
    conditions = _ONLY_WITH.get(node.target, {})
    return node.target in RULES and all(holds(argument(node, name)) for name, holds in conditions.items())
