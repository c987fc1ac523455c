"""A stage of dense layers, as steps that each make one vector for every row.

The stage runs once, for one row, on arrays that hold not numbers but the places where the numbers will be. So torch
itself carries out every operator that only moves them, such as `cat` or `transpose`, and those that compute write
steps. The analysis has proved that what holds for that row holds for any.

All numbers are float32. An integer may lose digits there, so it is only moved, cast, or compared with a small constant.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from serrate.core.rows import Array
from serrate.engine.backends import Kernel, Unsupported
from serrate.engine.backends.native.operators import COMPARISONS, ELEMENTWISE, LOGIC, RULES, TRIANGLES, has_rule
from serrate.engine.backends.native.steps import Places, StepWriter
from serrate.engine.stage import Stage
from serrate.graph.nodes import WEIGHT, argument, aten, nodes_in, operator_of, packet, value
from serrate.graph.operators import spread
from serrate.graph.private import parameters
from serrate.graph.products import rectified_layer
from serrate.graph.traits import MOVES, Kind, kind_of
from serrate.graph.values import Value

_MOST_NUMBERS = 1 << 18  # in one row of one tensor
_INTEGERS, _EXACT_INTEGERS = ("int64", "int32", "int16", "int8", "uint8"), 1 << 24
_ZEROS, _ONES = (aten.zeros, aten.new_zeros, aten.zeros_like), (aten.ones, aten.new_ones, aten.ones_like)
_FILLS = (*_ZEROS, *_ONES, aten.full, aten.new_full, aten.full_like)


class NativeLayers:
    name = "native"

    def refusal(self, node: fx.Node) -> str | None:
        results = [node] if value(node).dtype else list(node.users)
        operands = [each for each in node.all_input_nodes if value(each).dtype]
        batched = [value(each) for each in (*results, *operands) if WEIGHT not in each.meta]
        if not results or any(each.axis.kind != "row" or each.axis.mask or not each.dtype for each in batched):
            return f"it needs the same number of entries for each row, and {operator_of(node)} has others"
        if any(value(each).dtype not in ("float32", "bool", *_INTEGERS) for each in (*results, *operands)):
            return f"{operator_of(node)} works on floats other than float32"
        if not all(0 < math.prod(_one_row(each)) <= _MOST_NUMBERS for each in batched):
            return f"{operator_of(node)} has too many numbers in a row, or none"
        if not _has_kernel(node):
            return f"it has no kernel for this use of {operator_of(node)}"
        readers = [user for each in results if value(each).dtype in _INTEGERS for user in each.users]
        if any(user.op == "output" or user.target is spread or self.refusal(user) for user in readers):
            return f"{operator_of(node)} gives integers that must stay exact"
        return None

    def compile(self, stage: Stage) -> Kernel:
        if any(value(node).dtype not in ("float32", "bool") for node in stage.outputs):
            raise Unsupported("it has a stage that gives more than floats and booleans")
        lowering, values = Lowering(stage), dict[fx.Node, Any](stage.weights)
        spreads = {
            node: list(map(stage.inputs.index, node.all_input_nodes)) for node in stage.nodes if node.target is spread
        }
        given = {node: [at] for at, node in enumerate(stage.inputs) if _has_rows_of(node, stage)} | spreads
        if not given:
            raise Unsupported("it has a stage that reads no feature")
        values |= {node: lowering.writer.input(_one_row(value(node)), *places) for node, places in given.items()}
        for node in (node for node in stage.nodes if node not in spreads):
            try:
                values[node] = lowering.call(node, values.get)
            except (RuntimeError, IndexError, ValueError) as error:  # as where it names a fixed batch's size
                raise Unsupported(f"it can't run {operator_of(node)} a row at a time: {error}") from None
        run = lowering.writer.finish([values[node] for node in stage.outputs])
        reordered = {
            at: value(stage.inputs[at]) for at, *_ in given.values() if _before_rows(value(stage.inputs[at])) > 1
        }
        outputs = list(map(value, stage.outputs))
        if reordered or any(each.dtype != "float32" or each.axis.dim or each.axis.outer > 1 for each in outputs):
            run = _converting(run, reordered, outputs)
        return Kernel(run, numpy=True)


def _has_kernel(node: fx.Node) -> bool:
    kind, dtype, sources = kind_of(node), value(node).dtype, node.all_input_nodes
    if node.target in (spread, operator.getitem):
        return node.target is spread or kind_of(sources[0]) in MOVES or has_rule(sources[0])
    if packet(node) in _FILLS:
        return not nodes_in(argument(node, "fill_value"))
    if kind in (Kind.RESHAPE, Kind.EXPAND):
        return WEIGHT in sources[0].meta or bool(value(sources[0]).dtype)
    if not all(value(each).dtype for each in sources):
        return False
    if kind in MOVES or node.target is aten.repeat_interleave.self_int:
        return all(WEIGHT in each.meta for each in nodes_in((node.args[1:], node.kwargs)))
    if kind is Kind.CAST:
        return dtype in ("float32", "bool", "int64", value(sources[0]).dtype)
    if not has_rule(node):
        return False
    if node.target in COMPARISONS:
        return sum(value(each).dtype in _INTEGERS and WEIGHT not in each.meta for each in sources) < 2
    if node.target in LOGIC or (node.target is aten.sum.dim_IntList and dtype == "int64"):
        return all(value(each).dtype == "bool" for each in sources) and dtype in ("bool", "int64")
    return node.target in TRIANGLES or all(value(each).dtype == "float32" for each in ([node] if dtype else node.users))


class Lowering:
    """A value is a weight, as a tensor, or the places of one row's numbers, as an array."""

    def __init__(self, stage: Stage) -> None:
        self.writer, self._rectified = StepWriter(), set(map(rectified_layer, stage.nodes)) & set(stage.nodes)

    def call(self, node: fx.Node, value_of: Callable[[fx.Node], Any]) -> Any:
        if node.target is operator.getitem:
            return value_of(node.all_input_nodes[0])[node.args[1]].reshape(_one_row(value(node)))
        kind = kind_of(node)
        if not value(node).dtype and kind not in MOVES and node.target not in RULES:  # a size
            return None
        if packet(node) in _FILLS:
            filling: Any = 0 if packet(node) in _ZEROS else 1 if packet(node) in _ONES else argument(node, "fill_value")
            number = torch.tensor(filling).to(getattr(torch, str(value(node).dtype)))
            return np.broadcast_to(self.writer.places(number), _one_row(value(node)))
        if kind in MOVES or node.target is aten.repeat_interleave.self_int:
            return self._move(node, *fx.map_arg((node.args, node.kwargs), value_of))
        if kind is Kind.CAST:
            return self._cast(node, self.writer.places(value_of(node.all_input_nodes[0])))
        result = self.compute(node, value_of)
        return result.reshape(_one_row(value(node))) if value(node).dtype else result

    def compute(self, node: fx.Node, value_of: Callable[[fx.Node], Any]) -> Places:
        """By the operator's rule. A linear layer that only a ReLU reads does both in one step."""
        args: list[Any] = [fx.map_arg(argument(node, each.name), value_of) for each in parameters(node.target)]
        if rectified_layer(node) in self._rectified:
            return self.writer.places(args[0])
        if node in self._rectified:
            args.append(True)
        if node.target in COMPARISONS and any(value(each).dtype in _INTEGERS for each in node.all_input_nodes):
            constants = [torch.as_tensor(x).double() for x in args if not isinstance(x, np.ndarray)]
            if any((x.abs() >= _EXACT_INTEGERS).any() for x in constants):
                raise Unsupported(f"{operator_of(node)} compares integers that float32 can't tell apart")
        if node.target in COMPARISONS or node.target in LOGIC or node.target in ELEMENTWISE:
            args = [_first_row(x, value(node)) for x in args]
        if (mask := argument(node, "attn_mask")) and value(mask).dtype == "bool":
            args[3] = self.writer.apply("where", args[3], 0, -math.inf)
        return RULES[node.target](self.writer, *args)

    def _cast(self, node: fx.Node, x: Places) -> Places:
        match value(node.all_input_nodes[0]).dtype, value(node).dtype:
            case source, "bool" if source != "bool":
                return self.writer.apply("ne", x, 0)
            case "float32", "int64":
                return self.writer.apply("whole", x)
        return x

    def _move(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        kind, target, places = kind_of(node), node.target, self.writer.places
        if kind is Kind.RESHAPE:
            return places(args[0]).reshape(_one_row(value(node)))
        if kind is Kind.EXPAND:
            x, shape = places(_first_row(args[0], value(node))), _one_row(value(node))
            sizes = (1,) * (len(shape) - x.ndim) + x.shape
            return np.tile(x, list(map(operator.floordiv, shape, sizes))).reshape(shape)
        codes: Any
        if kind is Kind.JOIN:
            like = next(value(each) for each in node.all_input_nodes if WEIGHT not in each.meta)
            codes = [torch.tensor(places(_first_row(x, like))) for x in args[0]]
        else:
            codes = torch.tensor(places(args[0]))
        moved = target(codes, *args[1:], **kwargs)  # type: ignore[operator]
        if isinstance(moved, Tensor):
            return moved.numpy().reshape(_one_row(value(node)))
        return [part.numpy() for part in moved]


def _one_row(known: Value) -> tuple[int, ...]:
    """Its shape in a batch of one row."""
    axis = known.axis
    return (*known.shape[: axis.dim], axis.outer * axis.inner, *known.shape[axis.dim + 1 :])


def _before_rows(known: Value) -> int:
    """In memory it is (so many, rows, the rest)."""
    return math.prod(known.shape[: known.axis.dim]) * known.axis.outer


def _has_rows_of(node: fx.Node, stage: Stage) -> bool:
    known, same = value(node), value(node).per_request == value(stage.outputs[0]).per_request
    return same and bool(known.dtype) and known.axis.kind == "row" and not known.axis.mask and 0 not in known.shape


def _first_row(operand: Any, like: Value) -> Any:
    """A fixed batch's constant has the same numbers in every row."""
    axis, dim = like.axis, like.axis.dim - len(like.shape)
    if not isinstance(operand, Tensor) or operand.ndim < -dim or operand.shape[dim] in (1, axis.outer * axis.inner):
        return operand
    by_row = operand.movedim(dim, 0).unflatten(0, (axis.outer, -1, axis.inner))
    if not torch.equal(by_row, by_row[:, :1].expand_as(by_row)):
        raise Unsupported("a constant differs from row to row")
    return by_row[:, 0].flatten(0, 1).movedim(0, dim)


def _converting(run: Callable[..., Sequence[Array]], inputs: dict[int, Value], outputs: list[Value]) -> Any:
    """For a stage that has tensors whose rows don't come first, or that gives booleans."""
    ins = [(at, _before_rows(each), math.prod(_one_row(each)) // _before_rows(each)) for at, each in inputs.items()]
    outs = [
        (_before_rows(each), math.prod(_one_row(each)) // _before_rows(each), each.dtype, each.shape, each.axis.dim)
        for each in outputs
    ]

    def converted(*given: Array) -> list[Array]:
        arrays = list(given)
        for at, before, after in ins:
            arrays[at] = arrays[at].reshape(before, -1, after).swapaxes(0, 1)
        return [
            np.ascontiguousarray(x.reshape(-1, before, after).swapaxes(0, 1), dtype).reshape(
                *shape[:dim], -1, *shape[dim + 1 :]
            )
            for x, (before, after, dtype, shape, dim) in zip(run(*arrays), outs, strict=True)
        ]

    return converted
