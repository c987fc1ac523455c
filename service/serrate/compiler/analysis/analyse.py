"""Gives every node of a graph its `Facts`.

The graph runs once on an example batch, which supplies dtypes, constants and the sizes that never vary. Every axis
follows from the operators' rules, and holds for any batch.
"""

import math
import operator
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from typing import Any, cast

import torch
from torch import Tensor, fx

from serrate.compiler.analysis.axes import Axes, shape_arguments
from serrate.compiler.analysis.facts import Cells, Facts, Layout, Run, Stream, facts, size_of
from serrate.compiler.analysis.layouts import Layouts, Unknown
from serrate.compiler.analysis.lists import ListRules
from serrate.compiler.analysis.numbers import number
from serrate.compiler.analysis.origins import INDEX_DTYPES, with_origin
from serrate.compiler.analysis.sizes import ONE, ROWS, ZERO, Batches, Size
from serrate.core.rows import Rows
from serrate.core.signature import Signature
from serrate.graph import dims, operators
from serrate.graph.inputs import InputSpec
from serrate.graph.interpreter import trace
from serrate.graph.lookup import group_of, lookup
from serrate.graph.nodes import EFFECT, INPUT, VALUE, WEIGHT, argument, aten, nodes_in, operator_of, packet
from serrate.graph.private import writes_in_place
from serrate.graph.program import Program, copy_of
from serrate.graph.traits import MOVES, Kind, Trait, kind_of, trait_of
from serrate.graph.values import CONSTANT, MIXED, ROW, Axis

BATCHES = "batches"
"""A key of the output node's `meta`."""
_FILLS = (aten.zeros_like, aten.ones_like, aten.new_zeros, aten.new_ones)


def analyse(program: Program, example: Rows) -> Program:
    """Raises `OneIdPerRow`, or whatever the model does on the `example`, in which each row is a request."""
    program = replace(program, graph=copy_of(program.graph), example_rows=len(example))
    ids = example.lengths[example.index].sum(0).tolist()
    analysis = _Analysis(program.signature, Batches(program.signature, len(example), ids))
    write = next((node for node in program.graph.nodes if writes_in_place(node.target)), None)
    results: dict[fx.Node, Any] = {}
    for node, result in trace(program, example):
        results[node] = result
        if node.op == "output":
            node.meta[BATCHES] = analysis.batches
        elif write and WEIGHT not in node.meta:  # it may reach any value, through a view
            node.meta[VALUE] = _described(Facts(MIXED), result, mixed_by=write)
        else:
            node.meta[VALUE] = analysis.facts_of(node, results)
    return program


def batches_of(graph: fx.Graph) -> Batches:
    batches: Batches = graph.output_node().meta[BATCHES]
    return batches


def first_columns(signature: Signature) -> list[int]:
    """The number that `Cells` gives each dense feature's first column, and then one more."""
    return list(accumulate((math.prod(feature.shape) for feature in signature.dense), initial=1))


class _Analysis:
    def __init__(self, signature: Signature, batches: Batches) -> None:
        self._signature, self.batches, self._first_columns = signature, batches, first_columns(signature)
        self._axes, self._numbered, self._layouts = Axes(batches), Axes(batches, numbers=True), Layouts(batches)
        self._lists = ListRules(batches, self._layouts, self._axes)

    def facts_of(self, node: fx.Node, results: Mapping[fx.Node, Any]) -> Facts:
        result, sources = results[node], [facts(source) for source in node.all_input_nodes]
        if WEIGHT in node.meta:
            return _described(Facts(CONSTANT), result)
        if INPUT in node.meta:
            return _described(self._input(node.meta[INPUT], result), result)
        if node.target is lookup:
            return _described(self._lookup(node), result)
        if node.target is operator.getitem:
            return (sources[0].parts or ())[cast(int, node.args[1])]
        if all(source.axis == CONSTANT for source in sources):
            return _described(Facts(CONSTANT), result)
        found = self._operator(node, result)
        reads = [] if found.size and not found.size.lists else sources
        place = found == Facts(MIXED) and _computes_a_place(node, result)
        found = _described(
            replace(found, place=place),
            result,
            features=frozenset().union(*(source.features for source in reads)),
            per_request=node.target is not operators.spread and any(source.per_request for source in sources),
            mixed_by=_to_blame(node),
        )
        if found.dtype and found.axis.at(0) == ROW and _reads_no_entries(node):
            found = replace(found, every_row=result.narrow(found.axis.dim, 0, 1))
        return with_origin(node, found, results)

    def _input(self, spec: InputSpec, example: Tensor) -> Facts:
        features, batches, layouts = spec.features, self.batches, self._layouts
        group = self._signature.dense if spec.part in ("dense", "columns") else self._signature.sparse
        found = Facts(ROW, features=frozenset(group[at].name for at in features), per_request=spec.per_request)
        match spec.part:
            case "dense" if self._signature.dense[features[0]].width:
                return replace(found, axis=MIXED)  # see `passes/widths.py`
            case "dense" if example.dtype is not torch.bool:
                columns = torch.arange(*self._first_columns[features[0] :][:2]).view(example.shape[1:])
                zeros = torch.zeros(example.shape, dtype=torch.int64)
                return replace(found, cells=Cells(zeros + columns, zeros, zeros))
            case "values" | "weights":
                streams = tuple(Stream(at, "ids" if spec.part == "values" else "weights") for at in features)
                return replace(found, axis=batches.axis_of(features), streams=streams)
            case "lengths":
                return replace(found, axis=replace(ROW, outer=len(features)), layout=(layouts.lengths(features),))
            case "offsets" | "starts":
                return replace(found, axis=MIXED, layout=(layouts.offsets(features, spec.part == "offsets"),))
            case "strides":
                return replace(found, axis=MIXED, layout=((ROWS, *[ZERO] * (spec.ranks - 1)),) * len(features))
            case "inverse":
                return replace(found, axis=MIXED, row_numbers=(ROW.at(1), 1), features=frozenset())
        return found

    def _lookup(self, node: fx.Node) -> Facts:
        group = group_of(node)
        first = group.lookups[0]
        axis = self.batches.axis_of((first.sources[0].feature,)) if first.jagged else ROW
        names = frozenset(source.name(self._signature) for each in group.lookups for source in each.sources)
        return Facts(axis, features=names, per_request=group.per_request)

    def _operator(self, node: fx.Node, result: Any) -> Facts:
        if node.meta.get(EFFECT) or result is None:
            return Facts(MIXED)
        if not isinstance(result, Tensor | list | tuple):
            return number(node, self.batches, self._layouts)
        tensors = [result] if isinstance(result, Tensor) else result
        trait, first = trait_of(node.target), next(iter(tensors), None)
        if trait is None or not isinstance(first, Tensor):
            return Facts(MIXED)
        if node.target is operators.spread:
            return Facts(facts(node.all_input_nodes[0]).axis)
        if _dtype_of(first) in INDEX_DTYPES and any(facts(n).layout or facts(n).size for n in node.all_input_nodes):
            with suppress(Unknown):
                laid_out = self._layouts.result(node, tuple(first.shape))
                if isinstance(laid_out, list):
                    return _several([_of_layout(each, first.dim()) for each in laid_out])
                return _of_layout(laid_out, first.dim())
        with suppress(Unknown):
            found = self._lists.result(node)
            return found if isinstance(found, Facts) and isinstance(result, Tensor) else _several(found)
        numbers = self._row_numbers_kept(node, trait, first)
        axes = self._numbered if numbers else self._axes
        each = [self._axis(axes, node, trait, at, tensors) for at in range(len(tensors))]
        found = [
            Facts(MIXED, row_numbers=(axis, numbers)) if numbers and axis.batched else Facts(axis) for axis in each
        ]
        return found[0] if isinstance(result, Tensor) else _several(found)

    def _row_numbers_kept(self, node: fx.Node, trait: Trait, result: Tensor) -> int:
        """Their step, if the operator only moves row numbers about. Otherwise 0."""
        source = node.args[0]
        if not isinstance(source, fx.Node) or not (numbers := facts(source).row_numbers):
            return 0
        moves = trait.kind in MOVES or trait.kind is Kind.CAST or node.target is operators.guard
        picks = trait.kind is Kind.GATHER and any(facts(n).axis != CONSTANT for n in node.all_input_nodes[1:])
        return numbers[1] if moves and not picks and _dtype_of(result) in INDEX_DTYPES else 0

    def _axis(self, axes: Axes, node: fx.Node, trait: Trait, at: int, results: Any) -> Axis:
        if not isinstance(results[at], Tensor):
            return MIXED
        shape, explained = tuple(results[at].shape), shape_arguments(node, trait.kind)
        if masked := axes.masked(node):
            return masked
        if trait.dims:
            if (rule := trait.dims(node, results[0].dim())) is None or at >= len(rule.results or results):
                return MIXED
            axis = axes.by_labels(rule, rule.results[at] if rule.results else rule.result, shape)
            explained += nodes_in([operand for operand, _ in rule.operands])
            if (
                node.target is operators.guard
                and axes is self._numbered
                and size_of(node.args[1]) in (ROWS, ROWS + ONE)
            ):
                explained = node.all_input_nodes
        elif trait.kind is Kind.FACTORY:
            sizes = argument(node, "size")
            axis = axes.filled(sizes) if any(facts(n).axis != CONSTANT for n in nodes_in(sizes)) else CONSTANT
        elif trait.kind in (Kind.RESHAPE, Kind.EXPAND):
            axis = (axes.reshaped if trait.kind is Kind.RESHAPE else axes.expanded)(node, shape)
        else:
            return MIXED
        others = Counter(nodes_in((node.args, node.kwargs))) - Counter(explained)  # one node may be in two places
        return axis if all(facts(other).axis == CONSTANT for other in others) else MIXED


def _reads_no_entries(node: fx.Node) -> bool:
    """Whether it takes nothing from the request but the number of rows."""
    sources = node.all_input_nodes[:1] if kind_of(node) is Kind.EXPAND else node.all_input_nodes
    known = [] if packet(node) in _FILLS else list(map(facts, sources))
    alike = all(each.axis == CONSTANT or each.every_row is not None or each.size == ROWS for each in known)
    return alike and "empty" not in operator_of(node)


def _computes_a_place(node: fx.Node, result: Any) -> bool:
    trait = trait_of(node.target)
    if not trait or not isinstance(result, Tensor) or _dtype_of(result) not in INDEX_DTYPES:
        return False
    sources = [facts(source) for source in node.all_input_nodes[: 1 if node.target is operators.guard else None]]
    arithmetic = trait.dims in (dims.pointwise, dims.cast, dims.slices) or trait.kind in (Kind.RESHAPE, Kind.EXPAND)
    counted = any(each.place or each.row_numbers or (each.layout and each.axis == MIXED) for each in sources)
    return arithmetic and counted and not any(each.mixed_by for each in sources)


def _to_blame(node: fx.Node) -> fx.Node:
    """The first node that mixed rows, unless this one reads by a place in the batch, and so may read any row."""
    sources = [facts(source) for source in node.all_input_nodes]
    if kind_of(node) is Kind.GATHER and any(source.place for source in sources[1:]):
        return node
    return next(filter(None, (source.mixed_by for source in sources)), node)


def _of_layout(layout: Layout, rank: int) -> Facts:
    entries = [entry for line in layout for entry in line]
    if all(isinstance(entry, Run) and entry.kind == "lengths" for entry in entries):
        return Facts(Axis("row", rank - 1, outer=len(layout[0])), layout=layout)
    fixed = all(isinstance(entry, Size) and not entry.terms for entry in entries)
    return Facts(CONSTANT) if fixed else Facts(MIXED, layout=layout)


def _several(parts: Facts | list[Facts]) -> Facts:
    listed = [parts] if isinstance(parts, Facts) else parts
    return Facts(listed[0].axis, parts=tuple(listed))


def _described(found: Facts, result: Any, **common: Any) -> Facts:
    """With what the example's `result` shows. A value that has some meaning is not yet to blame for being mixed."""
    found = replace(found, **common)
    if found.axis == CONSTANT:
        size = Size(result) if type(result) is int else None
        found = Facts(CONSTANT, constant=result, size=size, parts=found.parts)
    if found.axis != MIXED or found.layout or found.size or found.row_numbers or found.place:
        found = replace(found, mixed_by=None)
    if isinstance(result, list | tuple):
        rest = [Facts(CONSTANT if found.axis == CONSTANT and not found.parts else MIXED)] * len(result)
        pairs = zip([*(found.parts or ()), *rest], result, strict=False)
        return replace(found, parts=tuple(_described(part, each, **common) for part, each in pairs))
    if isinstance(result, Tensor):
        return replace(found, dtype=_dtype_of(result), shape=tuple(result.shape))
    return found


def _dtype_of(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
