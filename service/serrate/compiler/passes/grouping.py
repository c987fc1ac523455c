"""Joins lookups into groups, each of which is one call, and reads their results with the fewest copies.

A graph joins a result per feature, splits that by key and joins it again. All of it only picks columns of the groups.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor, fx

from serrate.compiler.analysis.facts import facts
from serrate.compiler.analysis.origins import move
from serrate.compiler.passes.editing import reshaped
from serrate.graph.lookup import Lookup, LookupGroup, group_of, lookup
from serrate.graph.nodes import argument, aten, call_before, calls, nodes_in, packet
from serrate.graph.program import Draft, Program
from serrate.graph.traits import Kind, kind_of
from serrate.graph.values import ROW

_MOST_SPANS_JOINED = 6  # beyond it, one gather beats an operator per span
_COLUMN_BITS = 32


def group_lookups(program: Program) -> Program:
    return _regrouped(program, _kind)


def separate_lookups(program: Program) -> Program:
    """Each layer then reads the lookups that it needs, and no join of them all, so it depends on no other features."""
    return _regrouped(program, lambda spec: spec)


def _regrouped(program: Program, kind_of_lookup: Callable[[Lookup], Any]) -> Program:
    draft = Draft(program)
    groups: dict[Any, dict[Lookup, list[fx.Node]]] = defaultdict(lambda: defaultdict(list))
    for node in (node for node in calls(draft.graph) if node.target is lookup):
        (spec,), turn = group_of(node).lookups, 0
        kind = kind_of_lookup(spec), group_of(node).per_request
        while spec.reads_lists and spec not in groups[kind, turn] and _has_feature(groups[kind, turn], spec):
            turn += 1  # a group pools each bag once, so a second table for the same feature needs another
        groups[kind, turn][spec].append(node)
    columns = _ColumnPicks(draft, program.example_rows)
    for ((_, per_request), _), members in groups.items():
        if (first := next(iter(members.values()))[0]) and facts(first).axis == ROW:
            columns.add(first, LookupGroup(tuple(members), per_request), list(members.values()))
    columns.rewrite()
    return draft.finish() if groups else program


def _kind(spec: Lookup) -> Any:
    """Lookups of one kind can be in one group. A sequence has its own, so that its vectors stay contiguous."""
    if spec.jagged or spec.slots > 1 or spec.pad_to or spec.skipped_row is not None:
        return spec
    flavour = spec.weighted, spec.position_weights is None, spec.reads_lists and not spec.sources[0].modulus
    return spec.table.kind, spec.reads_lists, spec.pooling, flavour


def _has_feature(members: dict[Lookup, Any], spec: Lookup) -> bool:
    return any(member.sources[0].feature == spec.sources[0].feature for member in members)


class _ColumnPicks:
    """Runs the operators that pick columns on codes, each of which names a source node and one of its columns."""

    def __init__(self, draft: Draft, rows: int) -> None:
        self._draft, self._rows = draft, rows
        self._sources: list[tuple[fx.Node, int]] = []  # each (rows, width), with that width
        self._codes: dict[fx.Node, Any] = {}
        self._made: dict[Any, Any] = {}

    def add(self, before: fx.Node, group: LookupGroup, members: list[list[fx.Node]]) -> None:
        codes = self._add_source(call_before(before, lookup, group), group.width)
        widths = [spec.slots * spec.table.width for spec in group.lookups]
        for nodes, own in zip(members, codes.split(widths), strict=True):
            self._codes |= dict.fromkeys(nodes, own.expand(self._rows, -1))

    def rewrite(self) -> None:
        for node in list(self._draft.graph.nodes):
            if any(source in self._codes for source in node.all_input_nodes) and not self._follow(node):
                for source in (source for source in node.all_input_nodes if source in self._codes):
                    node.replace_input_with(source, self._tensor(node, self._codes[source]))

    def _add_source(self, node: fx.Node, width: int) -> Tensor:
        self._sources.append((node, width))
        return torch.arange(width) + (len(self._sources) - 1 << _COLUMN_BITS)

    def _follow(self, node: fx.Node) -> bool:
        """Note which columns `node` holds, if picking columns is all that it does."""
        kind, args = kind_of(node), list[Any](node.args)
        if node.target is operator.getitem:
            self._codes[node] = self._codes[args[0]][args[1]]
            return True
        if kind is None or any(part.axis != ROW for part in facts(node).parts or [facts(node)]):
            return False
        operands = nodes_in(args[0])
        if operands != nodes_in(args) or (kind is Kind.JOIN and len({facts(each).dtype for each in operands}) > 1):
            return False
        if node.target is aten.to.dtype:
            codes = self._codes[args[0]]
            numbers = (codes[0] >> _COLUMN_BITS).unique().tolist()
            self._codes[node] = codes.clone()
            for number in numbers:
                self._codes[node][codes >> _COLUMN_BITS == number] += self._cast(node, number) - number << _COLUMN_BITS
        elif kind in (Kind.RESHAPE, Kind.SLICE, Kind.JOIN) and all(each in self._codes for each in operands):
            self._codes[node] = move(node, self._codes.__getitem__, lambda other: other)
        elif kind is Kind.JOIN and packet(node) is not aten.stack:
            joined: list[fx.Node] = []
            for known, run in groupby(args[0], self._codes.__contains__):
                parts = list(run)
                if known:
                    parts = [self._tensor(node, torch.cat([self._codes[n] for n in parts], argument(node, "dim")))]
                joined += parts
            node.update_arg(0, joined)
            return True
        return node in self._codes

    def _cast(self, node: fx.Node, number: int) -> int:
        """The whole source is cast, once."""
        if (key := (number, node.args[1])) not in self._made:
            source, width = self._sources[number]
            self._add_source(call_before(node, aten.to.dtype, source, node.args[1]), width)
            self._made[key] = len(self._sources) - 1
        cast: int = self._made[key]
        return cast

    def _tensor(self, before: fx.Node, codes: Tensor) -> fx.Node:
        """A node that holds those columns, in their shape."""
        flat = codes[0].flatten()
        if (key := flat.numpy().tobytes()) not in self._made:
            self._made[key] = self._gathered(before, flat)
        made: fx.Node = self._made[key]
        if codes.dim() != 2 and (key, codes.shape) not in self._made:
            self._made[key, codes.shape] = reshaped(before, made, [-1, *codes.shape[1:]])
        return self._made.get((key, codes.shape), made)  # type: ignore[no-any-return]

    def _gathered(self, before: fx.Node, codes: Tensor) -> fx.Node:
        numbers, columns = codes >> _COLUMN_BITS, codes & (1 << _COLUMN_BITS) - 1
        starts = [0, *((codes.diff() != 1).nonzero().flatten() + 1).tolist()]
        used, places = numbers.unique(return_inverse=True)
        if len(starts) <= max(_MOST_SPANS_JOINED, len(used)):
            spans = []
            for start, end in zip(starts, [*starts[1:], len(codes)], strict=True):
                source, width = self._sources[numbers[start]]
                part = (1, int(columns[start]), end - start)
                spans.append(
                    source if end - start == width else call_before(before, aten.narrow.default, source, *part)
                )
            return spans[0] if len(spans) == 1 else call_before(before, aten.cat.default, spans, 1)
        sources, widths = zip(*(self._sources[number] for number in used), strict=True)
        whole = sources[0] if len(sources) == 1 else call_before(before, aten.cat.default, list(sources), 1)
        index = columns + torch.tensor(list(accumulate(widths, initial=0)))[places]
        block = math.gcd(*widths, *starts, *index[starts].tolist(), len(index))  # whole vectors move quicker
        if block > 1:
            whole = call_before(before, aten.reshape.default, whole, [-1, sum(widths) // block, block])
        picked = call_before(
            before, aten.index_select.default, whole, 1, self._draft.add_weight(index[::block] // block)
        )
        return call_before(before, aten.reshape.default, picked, [-1, len(index)]) if block > 1 else picked
