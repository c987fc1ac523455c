"""The axis of an operator's result, from those of its operands."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from serrate.compiler.analysis.facts import constant_of, facts, size_of
from serrate.compiler.analysis.sizes import ROWS, Batches, Size
from serrate.graph.dims import Dims, Labels, rank
from serrate.graph.nodes import argument, aten, nodes_in, packet
from serrate.graph.traits import Kind
from serrate.graph.values import CONSTANT, MIXED, ROW, Axis

Shape = tuple[int, ...]


class Axes:
    """With `numbers`, a tensor of row numbers counts as the values that it lies along."""

    def __init__(self, batches: Batches, numbers: bool = False) -> None:
        self._batches, self._numbers = batches, numbers
        self._firsts: dict[str, str] = {}  # from a call to the name of the first node that makes it

    def of(self, operand: Any) -> Axis:
        if not isinstance(operand, fx.Node):
            return CONSTANT
        known = facts(operand)
        return known.row_numbers[0] if self._numbers and known.row_numbers else known.axis

    def by_labels(self, dims: Dims, result: Labels, shape: Shape) -> Axis:
        """Every operand's rows must lie along one label, which the result has too."""
        for dim, index in dims.indexed.items():
            if found := self._by_row_number(dims, dim, index, shape):
                return found
        axis, label, extent = self._aligned([(*each, self.of(each[0])) for each in dims.operands], dims.broadcasts)
        if not axis.batched:
            return axis
        return axis.at(result.index(label)) if label in result and shape[result.index(label)] == extent else MIXED

    def row_numbers(self, node: fx.Node) -> tuple[Axis, int] | None:
        """In a fixed batch, they are a constant."""
        known, rows = facts(node), self._batches.rows
        if not (self._batches.fixed and isinstance(known.constant, torch.Tensor) and known.constant.numel()):
            return known.row_numbers
        for dim in (dim for dim, size in enumerate(known.shape) if size == rows):
            entries = known.constant.movedim(dim, -1).reshape(-1, rows)
            step = int(entries[0, 1]) if rows > 1 else 1
            if step > 0 and not entries.is_floating_point() and (entries == torch.arange(rows) * step).all():
                return ROW.at(dim), step
        return None

    def same_in_every_row(self, node: fx.Node, axis: Axis) -> bool:
        """Whether a constant can stand for a value on that axis, as a fixed export's `zeros(rows, n)` does."""
        tensor, rows = facts(node).constant, self._batches.rows
        if not self._batches.fixed or axis.kind != "row" or axis.mask or not isinstance(tensor, torch.Tensor):
            return False
        if tensor.shape[axis.dim] != axis.outer * rows * axis.inner:
            return False
        by_row = tensor.unflatten(axis.dim, (axis.outer, rows, axis.inner)).movedim(axis.dim + 1, 0)
        return bool((by_row == by_row[0]).all())

    def reshaped(self, node: fx.Node, shape: Shape) -> Axis:
        """The entries keep their flat order, so the rows must come to lie within one dimension."""
        axis, old = self.of(node.args[0]), facts(node.all_input_nodes[0]).shape
        if axis.mask and packet(node) is aten.unsqueeze:  # the example may have too few entries to tell by
            return axis.at(axis.dim + (argument(node, "dim") % len(shape) <= axis.dim))
        if not axis.batched or not math.prod(old):
            return MIXED
        count = old[axis.dim] // (axis.outer * axis.inner)
        before, after = math.prod(old[: axis.dim]) * axis.outer, axis.inner * math.prod(old[axis.dim + 1 :])
        if axis.mask or (count < 2 and axis.kind == "id"):
            return MIXED
        for dim in sorted(range(len(shape)), key=shape.__getitem__):  # only a fixed batch of 1 leaves a choice
            outer, left = divmod(before, math.prod(shape[:dim]))
            inner, right = divmod(after, math.prod(shape[dim + 1 :]))
            if not left and not right and shape[dim] == outer * count * inner:
                found = replace(axis, dim=dim, outer=outer, inner=inner)
                return found if self._asks_for(node, found, len(shape)) else MIXED
        return MIXED

    def expanded(self, node: fx.Node, shape: Shape) -> Axis:
        """`expand`, `repeat` and their like."""
        args: Any = node.args
        source, sizes = args[0], [1] * (len(shape) - len(args[1])) + list(args[1])
        axis, added = self.of(source), len(shape) - rank(source)
        repeats = packet(node) in (aten.repeat, aten.tile)
        if axis.kind == "constant":
            found = self.filled(sizes)
            own = (1,) * added + facts(source).shape
            return replace(found, inner=found.inner * own[found.dim]) if repeats or own[found.dim] == 1 else MIXED
        axis = axis.at(axis.dim + added)
        if not axis.batched or not self._only_sizes(axis, sizes, whole=not repeats):
            return MIXED
        return replace(axis, outer=axis.outer * constant_of(sizes[axis.dim])) if repeats else axis

    def filled(self, sizes: Sequence[Any]) -> Axis:
        """Of a tensor that has these sizes, and the same values all along the one that varies."""
        match [(dim, size_of(size)) for dim, size in enumerate(sizes) if constant_of(size) is None]:
            case [(dim, Size(constant=0) as size)] if size.rows > 0 and not size.lists:
                return Axis("row", dim, inner=size.rows)
            case [(dim, Size(constant=0) as size)] if not size.rows and set(size.lists.values()) == {1}:
                return Axis("id", dim, lists=tuple(size.lists))
        return MIXED

    def masked(self, node: fx.Node) -> Axis | None:
        """`x[mask]` and `x[mask] = y`, for a mask along the rows or the ids. None for any other node."""
        if packet(node) not in (aten.index, aten.index_put) or len(masks := argument(node, "indices")) != 1:
            return None
        axis, source, values = self.of(masks[0]), node.all_input_nodes[0], argument(node, "values")
        if facts(masks[0]).dtype != "bool" or not (picked := self.picked_by(masks[0])):
            return None
        if self.of(source) != axis and not self.same_in_every_row(source, axis):
            return MIXED
        if values is None:
            return picked
        as_wide = rank(values) > rank(source) - rank(masks[0])
        return axis if (self.of(values) == picked if as_wide else self.of(values) == CONSTANT) else MIXED

    def picked_by(self, mask: fx.Node) -> Axis | None:
        """Of a vector with an entry for each place where the mask is set."""
        axis = self.of(mask)
        return replace(axis, dim=0, mask=self._name_of(mask)) if axis.batched and not axis.mask else None

    def _name_of(self, mask: fx.Node) -> str:
        """One name for equal masks, since `y[gate == 1] = f(x[gate == 1])` computes its mask twice."""
        if mask.op != "call_function":
            return mask.name
        return self._firsts.setdefault(str((mask.target, mask.args, mask.kwargs)), mask.name)

    def _aligned(self, operands: Sequence[tuple[Any, Labels, Axis]], broadcasts: bool) -> tuple[Axis, Hashable, int]:
        """The operands' common axis, with the label that it lies along and its size there."""
        varying = [(node, labels, axis) for node, labels, axis in operands if axis.kind != "constant"]
        if not varying or any(not axis.batched for *_, axis in varying):
            return MIXED if varying else CONSTANT, None, 0
        first, labels, common = varying[0]
        label, extent = labels[common.dim], facts(first).shape[common.dim]
        if label is None or any(labels[axis.dim] != label or labels.count(label) > 1 for _, labels, axis in varying):
            return MIXED, None, 0
        if len(axes := {axis.at(0) for *_, axis in varying}) > 1:
            for axis in axes if any(each.kind == "row" for each in axes) else ():
                self._batches.require_one_per_row(axis)
            return MIXED, None, 0
        for node, labels, axis in operands:
            for dim in (dim for dim, own in enumerate(labels) if own == label and axis.kind == "constant"):
                if not (broadcasts and facts(node).shape[dim] == 1) and not self.same_in_every_row(
                    node, common.at(dim)
                ):
                    return MIXED, None, 0
        return common, label, extent

    def _by_row_number(self, dims: Dims, dim: int, index: fx.Node, shape: Shape) -> Axis | None:
        """`x[arange(rows), i]` reads each row's own entries, and `x.index_add(0, owners, y)` writes them."""
        (source, own), *others = dims.operands
        numbers = self.row_numbers(index)
        by_row = self.of(source) == ROW.at(dim) or self.same_in_every_row(source, ROW.at(dim))
        if not numbers or numbers[1] != 1 or not by_row:
            return None
        # Anywhere else they are plain numbers: `x[rows, rows]` reads a column that depends on the row's place.
        at = next((at for at, (operand, _) in enumerate(others) if operand is index), None)
        operands = [(*each, numbers[0] if place == at else self.of(each[0])) for place, each in enumerate(others)]
        axis, label, extent = self._aligned(operands, dims.broadcasts)
        if not axis.batched or label in own or label not in (dims.picked or dims.result):
            return MIXED
        if dims.picked is not None:
            return ROW.at(dim)
        return axis.at(dims.result.index(label)) if shape[dims.result.index(label)] == extent else MIXED

    def _asks_for(self, node: fx.Node, axis: Axis, count: int) -> bool:
        """Whether a reshape's arguments give that axis in every batch, and not just in the example."""
        if packet(node) in (aten.view_as, aten.reshape_as):
            return self.of(node.args[1]) == axis or self.same_in_every_row(node.all_input_nodes[1], axis)
        if packet(node) in (aten.flatten, aten.ravel, aten.squeeze, aten.unsqueeze):
            return True
        sizes = list(argument(node, "size") or argument(node, "shape") or argument(node, "sizes"))
        if packet(node) is aten.unflatten:
            old = self.of(node.args[0]).dim
            if argument(node, "dim") % rank(node.args[0]) != old:
                return all(constant_of(size) is not None for size in sizes)
            sizes = [1] * old + sizes + [1] * (count - old - len(sizes))
        return self._only_sizes(axis, sizes, whole=True)

    def _only_sizes(self, axis: Axis, sizes: Sequence[Any], whole: bool) -> bool:
        """Whether all are constant but, with `whole`, the one along the axis, which takes all that there is."""
        own = sizes[axis.dim]
        if any(constant_of(size) is None for dim, size in enumerate(sizes) if dim != axis.dim or not whole):
            return False
        if not whole or constant_of(own) == -1 or self._batches.same(size_of(own), self._batches.extent(axis)):
            return True
        if self._batches.same(size_of(own), ROWS * (axis.outer * axis.inner)):
            self._batches.require_one_per_row(axis)
        return False


def shape_arguments(node: fx.Node, kind: Kind) -> list[fx.Node]:
    """The inputs that an operator takes only a shape or a dtype from, which its rule has dealt with."""
    if kind is Kind.FACTORY:
        return nodes_in([argument(node, "self"), argument(node, "size")])
    if kind is Kind.CAST:
        return nodes_in(argument(node, "other"))
    return nodes_in(node.args) if kind in (Kind.RESHAPE, Kind.EXPAND) else []
