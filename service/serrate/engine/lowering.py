"""A rectangular program's graph as the native engine's steps.

The graph runs once, on tensors that hold not numbers but the places where the numbers will be. So torch itself carries
out every operator that only moves them, such as `cat` or `transpose`, and the few that compute each write a step.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from serrate.engine.program import Program
from serrate.engine.steps import Places, StepWriter, Unsupported
from serrate.rows import Array
from serrate.signature import Signature

aten = torch.ops.aten

_MOVE_NAMES = (
    "_unsafe_view alias cat chunk clone concat contiguous detach expand flatten index index_select narrow permute "
    "reshape select slice split split_with_sizes squeeze stack sym_size transpose unbind unflatten unsqueeze view"
)
_MOVES = {getattr(aten, name) for name in _MOVE_NAMES.split()}
_JOINS = (aten.cat, aten.concat, aten.stack)
_ON_SIZES = (operator.getitem, operator.add, operator.mul, operator.floordiv)
_LAYERS = (aten.linear.default, aten.addmm.default)
_RELUS = (aten.relu.default, aten.relu_.default)
_UNARY = {aten.sigmoid.default: "sigmoid", aten.tanh.default: "tanh", **dict.fromkeys(_RELUS, "relu")}
_BINARY = {aten.add.Tensor: "add", aten.sub.Tensor: "sub", aten.mul.Tensor: "mul", aten.div.Tensor: "div"}
_ROW_BITS = 16
_ANY_ROW = (1 << _ROW_BITS) - 1


@dataclass(frozen=True)
class _Cells:
    """Stands for a float32 tensor. Each entry is a place, and in its lowest bits the row that it belongs to."""

    codes: Tensor


def lower(program: Program, signature: Signature) -> tuple[StepWriter, list[tuple[int, ...]]]:
    """The steps, whose inputs are the pools' results and the feeds, and the shape of a row in each result.

    Raises `Unsupported`.
    """
    shapes = signature.shapes
    rows = max(shapes.min_rows, min(3, shapes.max_rows or 3))
    if rows >= _ANY_ROW:
        raise Unsupported(f"it takes no fewer than {rows} rows")
    lowering = _Lowering(rows)
    inputs = [*program.constants, *lowering.inputs(program, signature)]
    values: dict[fx.Node, Any] = dict(zip(program.graph.nodes, inputs, strict=False))
    *nodes, output = program.graph.nodes
    for node in nodes[len(values) :]:
        args: Any = fx.map_arg(node.args, values.__getitem__)
        try:
            values[node] = lowering.call(node, args)
        except Unsupported as reason:
            raise Unsupported(str(reason) or f"it has no kernel for this use of {_name(node)}") from None
    results = [lowering.of_a_row(values[node]) for node in output.args[0]]
    for result in results:
        lowering.writer.output(result)
    return lowering.writer, [result.shape for result in results]


class _Lowering:
    def __init__(self, rows: int) -> None:
        self.writer, self._rows = StepWriter(), rows

    def inputs(self, program: Program, signature: Signature) -> list[_Cells]:
        dense = [signature.dense[feed.features[0]] for feed in program.feeds]
        dtypes = {pool.matrix.dtype for pool in program.pools} | {getattr(torch, f.dtype) for f in program.feeds}
        if dtypes != {torch.float32}:
            raise Unsupported("its graph takes other tensors than float32 ones")
        pooled = [
            self.writer.input([signature.sparse[s.feature].name for s in p.slots], p.width) for p in program.pools
        ]
        fed = [self.writer.input([f.name], math.prod(f.shape)).reshape(f.shape) for f in dense]
        return [self._for_all_rows(places) for places in pooled + fed]

    def call(self, node: fx.Node, args: Any) -> Any:
        target = node.target
        if getattr(target, "overloadpacket", None) in _MOVES or target in _ON_SIZES:
            return self._move(node, args)
        # A size would be taken for a constant, though it changes with the batch.
        if node.kwargs or any(isinstance(a, fx.Node) and type(b) is int for a, b in zip(node.args, args, strict=True)):
            raise Unsupported
        return self._for_all_rows(self._compute(node, args))

    def of_a_row(self, value: Any) -> Places:
        """The places that `value` has in any one row, which must be the same in all, and that row's own."""
        if not isinstance(value, _Cells) or value.codes.shape[:1] != (self._rows,):
            raise Unsupported("it makes a tensor that has no entry per row")
        places, owners = np.divmod(value.codes.numpy(), 1 << _ROW_BITS)
        rows = np.arange(self._rows).reshape(-1, *[1] * (owners.ndim - 1))
        if ((owners != rows) & (owners != _ANY_ROW)).any() or (places != places[0]).any():
            raise Unsupported("it moves numbers from one row to another")
        return np.asarray(places[0])

    def _compute(self, node: fx.Node, args: Any) -> Places:
        match node.target, args:
            case target, (x,) if target in _RELUS and _takes_its_relu(node.all_input_nodes[0]):
                return self.of_a_row(x)
            case target, (x,) if target in _UNARY and target is not aten.relu_.default:
                return self.writer.apply(_UNARY[target], self.of_a_row(x), self.of_a_row(x))
            case target, (a, b) if target in _BINARY:
                both = torch.broadcast_tensors(self._codes(a), self._codes(b))
                return self.writer.apply(_BINARY[target], *(self.of_a_row(_Cells(codes)) for codes in both))
            case aten.linear.default, (x, weight, *bias):
                return self._linear(node, x, _numbers(weight), *bias)
            case aten.addmm.default, (bias, x, weight):
                return self._linear(node, x, _numbers(weight).T, bias)
            case aten.matmul.default | aten.mm.default, (x, Tensor() as weight):
                return self._linear(node, x, _numbers(weight).T)
            case aten.matmul.default | aten.bmm.default, (a, b):
                left, right = self.of_a_row(a), self.of_a_row(b)
                if left.ndim == right.ndim == 2:
                    return self.writer.dots(left, right.T)
            case aten.batch_norm.default, (x, weight, bias, mean, variance, False, _, epsilon, _):
                return self._batch_norm(self.of_a_row(x), weight, bias, mean, variance, epsilon)
            case aten.sum.dim_IntList, (x, [*dimensions], *keep) if dimensions:
                return self._sum(self.of_a_row(x), dimensions, any(keep))
        raise Unsupported

    def _linear(self, node: fx.Node, value: Any, weight: Array, bias: Any = None) -> Places:
        x, added = self.of_a_row(value), np.zeros(1, np.float32) if bias is None else _numbers(bias)
        if weight.ndim != 2 or added.ndim > 1 or x.shape[-1:] != (x.size,):
            raise Unsupported
        y = self.writer.linear(x, weight, np.broadcast_to(added, len(weight)), _takes_its_relu(node))
        return y.reshape(*x.shape[:-1], -1)

    def _batch_norm(self, x: Places, weight: Any, bias: Any, mean: Any, variance: Any, epsilon: float) -> Places:
        """With its statistics fixed, it folds into one product and one sum."""
        scale = (1 if weight is None else _numbers(weight)) / np.sqrt(_numbers(variance) + epsilon)
        shift = (0 if bias is None else _numbers(bias)) - _numbers(mean) * scale
        for operation, by_channel in (("mul", scale), ("add", shift)):
            x = self.writer.apply(operation, x, self.writer.constant(np.broadcast_to(by_channel, x.shape[::-1]).T))
        return x

    def _sum(self, x: Places, dimensions: Sequence[int], keep: bool) -> Places:
        axes = [dimension % (x.ndim + 1) - 1 for dimension in dimensions]
        if -1 in axes:
            raise Unsupported("it sums over the rows")
        shape = np.shape(x.sum(tuple(axes), keepdims=keep))
        groups = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(math.prod(shape), -1)
        return self.writer.dots(groups, self.writer.constant(np.ones((1, groups.shape[1]), np.float32))).reshape(shape)

    def _move(self, node: fx.Node, args: Any) -> Any:
        first, *rest = args
        target: Any = node.target
        if any(isinstance(arg, torch.dtype | fx.Node) for arg in (*rest, *node.kwargs.values())):
            raise Unsupported
        if target in _ON_SIZES or (isinstance(first, Tensor) and target is not aten.expand.default):
            return target(*args, **node.kwargs)
        codes = list(map(self._codes, first)) if target.overloadpacket in _JOINS else self._codes(first)
        moved = target(codes, *rest, **node.kwargs)
        if isinstance(moved, list | tuple):
            return list(map(_Cells, moved))
        return _Cells(moved) if isinstance(moved, Tensor) else moved

    def _codes(self, value: Any) -> Tensor:
        if isinstance(value, _Cells):
            return value.codes
        places = self.writer.constant(
            np.array(value, np.float32) if isinstance(value, int | float) else _numbers(value)
        )
        return torch.tensor(places << _ROW_BITS | _ANY_ROW)

    def _for_all_rows(self, places: Places) -> _Cells:
        return _Cells(torch.from_numpy(np.add.outer(np.arange(self._rows), places << _ROW_BITS)))


def _takes_its_relu(node: fx.Node) -> bool:
    """A linear layer that only a ReLU reads does both in one step."""
    return node.target in _LAYERS and [user.target in _RELUS for user in node.users] == [True]


def _numbers(constant: Any) -> Array:
    if not isinstance(constant, Tensor) or constant.dtype is not torch.float32:
        raise Unsupported
    return constant.detach().numpy()


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "overloadpacket", None) or getattr(node.target, "__name__", node.target))
