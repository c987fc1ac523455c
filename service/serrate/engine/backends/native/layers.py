"""A stage of small dense layers, as steps that each make one vector for every row.

The stage runs once, for one row, on tensors that hold not numbers but the places where the numbers will be. So torch
itself carries out every operator that only moves them, such as `cat` or `transpose`, and the few that compute each
write a step. The analysis has proved that what holds for that row holds for any.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from serrate.engine.backends import Kernel, Unsupported
from serrate.engine.backends.native.steps import Places, StepWriter
from serrate.engine.stage import Stage
from serrate.ir.nodes import WEIGHT, aten, nodes_in, operator_of, packet, value
from serrate.ir.operators import spread
from serrate.ir.traits import MOVES, Kind, kind_of
from serrate.ir.values import ROW
from serrate.rows import Array

_LAYERS = (aten.linear.default, aten.addmm.default)
_UNARY = {aten.sigmoid.default: "sigmoid", aten.tanh.default: "tanh", aten.relu.default: "relu"}
_BINARY = {aten.add.Tensor: "add", aten.sub.Tensor: "sub", aten.mul.Tensor: "mul", aten.div.Tensor: "div"}
_MOST_NUMBERS = 1 << 15  # in one row of one tensor


class NativeLayers:
    name = "native"

    def refusal(self, node: fx.Node) -> str | None:
        if node.target is spread and (value(node).axis, value(node).dtype) == (ROW, "float32"):
            return None
        results = [node] if value(node).dtype else list(node.users)
        operands = [each for each in node.all_input_nodes if value(each).dtype and WEIGHT not in each.meta]
        if any(value(each).axis != ROW for each in (*results, *operands)) or not results:
            return f"it needs one entry for each row along the first dimension, and {operator_of(node)} has others"
        if any(value(each).dtype != "float32" for each in (*results, *operands)):
            return f"{operator_of(node)} works on other tensors than float32 ones"
        if not all(0 < math.prod(value(each).shape[1:]) <= _MOST_NUMBERS for each in (*results, *operands)):
            return f"{operator_of(node)} has too many numbers in a row, or none"
        return None if _has_kernel(node) else f"it has no kernel for this use of {operator_of(node)}"

    def compile(self, stage: Stage) -> Kernel:
        lowering, values = _Lowering(stage), dict[fx.Node, Any](stage.weights)
        spreads = [node for node in stage.nodes if node.target is spread]
        narrow = [node.all_input_nodes[0] for node in spreads]
        direct = [node for node in stage.inputs if value(node).dtype == "float32" and node not in narrow]
        if not direct and not spreads:  # its other inputs give only a size
            raise Unsupported("it has a stage that reads no feature")
        for node in (*direct, *spreads):
            values[node] = lowering.writer.input(math.prod(shape := value(node).shape[1:])).reshape(shape)
        for node in (node for node in stage.nodes if node not in spreads):
            values[node] = lowering.call(node, fx.map_arg(node.args, values.get))
        for node in stage.outputs:
            lowering.writer.output(values[node])
        steps, shapes = lowering.writer.steps.run, [(-1, *value(node).shape[1:]) for node in stage.outputs]

        places = list(map(stage.inputs.index, direct))
        pairs = [tuple(map(stage.inputs.index, node.all_input_nodes)) for node in spreads]

        def run(*inputs: Array) -> Sequence[Array]:
            given = [inputs[at] for at in places]
            for at, owners in pairs:
                given.append(inputs[at].take(inputs[owners], 0))
            return list(map(np.ndarray.reshape, steps(given), shapes))

        return Kernel(run, numpy=True)


def _has_kernel(node: fx.Node) -> bool:
    def is_weight(operand: Any) -> bool:
        return operand is None or (WEIGHT in operand.meta and value(operand).dtype == "float32")

    def shape(operand: Any) -> tuple[int, ...]:
        return value(operand).shape

    args: Any = node.args
    kind = kind_of(node)
    if kind in MOVES:
        numbers = all(value(each).dtype == "float32" for each in nodes_in(args[0]))
        broadcasts = packet(node) in (aten.expand, aten.expand_as, aten.broadcast_to)
        return numbers and (broadcasts if kind is Kind.EXPAND else all(WEIGHT in n.meta for n in nodes_in(args[1:])))
    if node.kwargs or any(value(each).dtype != "float32" for each in node.all_input_nodes):
        return False
    match node.target, args:
        case aten.linear.default, (x, weight, *bias):
            return all(map(is_weight, (weight, *bias))) and len(shape(weight)) == 2 and _is_vector(x)
        case aten.addmm.default, (bias, _, weight):
            return is_weight(weight) and is_weight(bias) and len(shape(bias)) < 2
        case aten.matmul.default | aten.mm.default | aten.bmm.default, (a, b) if is_weight(b):
            return len(shape(b)) == 2 and _is_vector(a)
        case aten.matmul.default | aten.bmm.default, (a, b):
            return not is_weight(a) and len(shape(a)) == len(shape(b)) == 3
        case aten.pow.Tensor_Scalar, (_, exponent):
            return bool(exponent == 2)
    return node.target in (*_UNARY, *_BINARY, aten.sum.dim_IntList, aten.batch_norm.default)


def _is_vector(node: fx.Node) -> bool:
    return math.prod(value(node).shape[1:-1]) == 1


class _Lowering:
    """A value is a weight, as a tensor, or the places of one row's numbers, as an array."""

    def __init__(self, stage: Stage) -> None:
        self.writer, self._own = StepWriter(), set(stage.nodes)

    def call(self, node: fx.Node, args: Any) -> Any:
        if node.target is operator.getitem:
            return args[0][args[1]]
        if value(node).axis != ROW:  # a size
            return None
        shape = value(node).shape[1:]
        if kind_of(node) in MOVES:
            return self._move(node, args)
        match node.target, args:
            case aten.relu.default, (x,) if self._takes_its_relu(node.all_input_nodes[0]):
                return x
            case target, (x,) if target in _UNARY:
                return self.writer.apply(_UNARY[target], x, x)
            case target, (a, b) if target in _BINARY:
                return self.writer.apply(_BINARY[target], self._broadcast(a, shape), self._broadcast(b, shape))
            case aten.pow.Tensor_Scalar, (x, _):
                return self.writer.apply("mul", x, x)
            case aten.linear.default, (x, weight, *bias):
                return self._linear(node, x, weight.numpy(), *bias)
            case aten.addmm.default, (bias, x, weight):
                return self._linear(node, x, weight.numpy().T, bias)
            case aten.batch_norm.default, (x, weight, bias, mean, variance, _, _, epsilon, _):
                return self._batch_norm(x, weight, bias, mean, variance, epsilon)
            case aten.sum.dim_IntList, (x, dims, *_):
                return self._sum(x, dims).reshape(shape)
            case _, (x, Tensor() as weight):
                return self._linear(node, x, weight.numpy().T)
            case _, (a, b):
                return self.writer.dots(a, b.T)

    def _linear(self, node: fx.Node, x: Places, weight: Array, bias: Tensor | None = None) -> Places:
        added = np.broadcast_to(np.float32(0) if bias is None else bias.numpy(), len(weight))
        return self.writer.linear(x, weight, added, self._takes_its_relu(node)).reshape(value(node).shape[1:])

    def _takes_its_relu(self, node: fx.Node) -> bool:
        """A linear layer that only a ReLU reads does both in one step."""
        relus = [user.target is aten.relu.default and user in self._own for user in node.users]
        return node in self._own and node.target in _LAYERS and relus == [True]

    def _batch_norm(self, x: Places, weight: Any, bias: Any, mean: Any, variance: Any, epsilon: float) -> Places:
        """With its statistics fixed, it folds into one product and one sum."""
        scale = (1 if weight is None else weight.numpy()) / np.sqrt(variance.numpy() + epsilon)
        shift = (0 if bias is None else bias.numpy()) - mean.numpy() * scale
        for operation, by_channel in (("mul", scale), ("add", shift)):
            x = self.writer.apply(operation, x, self.writer.constant(np.broadcast_to(by_channel, x.shape[::-1]).T))
        return x

    def _sum(self, x: Places, dims: Sequence[int]) -> Places:
        axes = [dim % (x.ndim + 1) - 1 for dim in dims]
        groups = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(-1, math.prod(x.shape[axis] for axis in axes))
        return self.writer.dots(groups, self.writer.constant(np.ones((1, groups.shape[1]), np.float32)))

    def _move(self, node: fx.Node, args: Any) -> Any:
        kind, target, shape = kind_of(node), node.target, value(node).shape[1:]
        if kind is Kind.RESHAPE:
            return args[0].reshape(shape)
        if kind is Kind.EXPAND:
            return self._broadcast(args[0], shape)
        codes = list(map(self._one_row, args[0])) if kind is Kind.JOIN else self._one_row(args[0])
        moved = target(codes, *args[1:], **node.kwargs)  # type: ignore[operator]
        return moved.numpy()[0, ...] if isinstance(moved, Tensor) else [part.numpy()[0, ...] for part in moved]

    def _one_row(self, operand: Any) -> Tensor:
        """A fixed batch's constant has the same numbers in every row."""
        if isinstance(operand, Tensor):
            return torch.tensor(self.writer.constant(operand[:1].numpy()))
        return torch.tensor(operand)[None]

    def _broadcast(self, operand: Any, shape: tuple[int, ...]) -> Places:
        if isinstance(operand, np.ndarray):
            return np.broadcast_to(operand, shape)
        numbers = np.asarray(operand, np.float32)
        return self.writer.constant(np.broadcast_to(numbers[0] if numbers.ndim > len(shape) else numbers, shape))
