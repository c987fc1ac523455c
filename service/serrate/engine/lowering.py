"""A rectangular program's graph as the native engine's steps.

The graph runs once, on tensors that hold not numbers but the places where the numbers will be. So torch itself carries
out every operator that only moves them, such as `cat` or `transpose`, and the few that compute each write a step.

That one run must hold for a batch of any size. So every tensor has to keep the rows as its first dimension, no operator
may pick among them, and their number may only be the first size of a shape.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from serrate.engine.private import parameters
from serrate.engine.program import Program
from serrate.engine.steps import Places, StepWriter, Unsupported
from serrate.rows import Array
from serrate.signature import Signature

aten = torch.ops.aten

_SHAPING = (aten.reshape, aten.view, aten._unsafe_view, aten.expand)
_JOINS = (aten.cat, aten.concat, aten.stack)
_PICKS = (
    aten.slice,
    aten.narrow,
    aten.select,
    aten.index_select,
    aten.split,
    aten.split_with_sizes,
    aten.chunk,
    aten.unbind,
)
_OTHERS = "alias clone contiguous detach flatten index permute squeeze transpose unflatten unsqueeze"
_MOVES = {*_SHAPING, *_JOINS, *_PICKS, *(getattr(aten, name) for name in _OTHERS.split())}
_LAYERS = (aten.linear.default, aten.addmm.default)
_RELUS = (aten.relu.default, aten.relu_.default)
_UNARY = {aten.sigmoid.default: "sigmoid", aten.tanh.default: "tanh", **dict.fromkeys(_RELUS, "relu")}
_BINARY = {aten.add.Tensor: "add", aten.sub.Tensor: "sub", aten.mul.Tensor: "mul", aten.div.Tensor: "div"}
_BATCH = object()  # stands for the number of rows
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
    rows = signature.shapes.nearest(3)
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
        packet = getattr(node.target, "overloadpacket", None)
        if node.target is operator.getitem:
            return args[0][args[1]]
        if node.target is aten.sym_size.int and isinstance(args[0], _Cells):
            return args[0].codes.shape[args[1]] if args[1] % args[0].codes.ndim else _BATCH
        if packet in _SHAPING and isinstance(args[1], list) and args[1][:1] == [_BATCH]:
            args = (args[0], [self._rows, *args[1][1:]], *args[2:])
        if any(leaf is _BATCH for arg in args for leaf in (arg if isinstance(arg, list) else [arg])):
            raise Unsupported("it uses the size of the batch as a number")
        if packet in _MOVES:
            return self._move(node, args)
        if node.kwargs:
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
        if isinstance(first, Tensor) and target is not aten.expand.default:
            return target(*args, **node.kwargs)
        codes = list(map(self._codes, first)) if target.overloadpacket in _JOINS else self._codes(first)
        if _picks_rows(target, args, node.kwargs):
            raise Unsupported("it picks some of the rows")
        moved = target(codes, *rest, **node.kwargs)
        parts = [_Cells(part) for part in ([moved] if isinstance(moved, Tensor) else moved)]
        for part in parts:
            self.of_a_row(part)
        return parts[0] if isinstance(moved, Tensor) else parts

    def _codes(self, value: Any) -> Tensor:
        if isinstance(value, _Cells):
            return value.codes
        places = self.writer.constant(
            np.array(value, np.float32) if isinstance(value, int | float) else _numbers(value)
        )
        return torch.tensor(places << _ROW_BITS | _ANY_ROW)

    def _for_all_rows(self, places: Places) -> _Cells:
        return _Cells(torch.from_numpy(np.add.outer(np.arange(self._rows), places << _ROW_BITS)))


def _picks_rows(target: Any, args: Any, kwargs: Any) -> bool:
    if target.overloadpacket not in _PICKS:
        return target.overloadpacket is aten.index and args[1][0] is not None
    given = dict(zip([each.name for each in parameters(target)], args, strict=False), **kwargs)
    return not given.get("dim", 0) % args[0].codes.ndim


def _takes_its_relu(node: fx.Node) -> bool:
    """A linear layer that only a ReLU reads does both in one step."""
    return node.target in _LAYERS and [user.target in _RELUS for user in node.users] == [True]


def _numbers(constant: Any) -> Array:
    if not isinstance(constant, Tensor) or constant.dtype is not torch.float32:
        raise Unsupported
    return constant.detach().numpy()


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "overloadpacket", None) or getattr(node.target, "__name__", node.target))
