"""Follows lengths and offsets through the arithmetic with which a graph takes a KeyedJaggedTensor apart.

Offsets add up other rows' lengths, so their axis is mixed. What is known here lets the operators that use them be
proved all the same, and lets a pass put a plain input in their place.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, chain, pairwise
from typing import Any

import torch
from torch import fx

from serrate.compiler.analysis.facts import Layout, Line, Run, constant_of, facts, size_of
from serrate.compiler.analysis.sizes import ONE, ROWS, ZERO, Batches, Size, total
from serrate.graph import jagged, operators
from serrate.graph.dims import END, rank
from serrate.graph.nodes import argument, aten, packet
from serrate.graph.traits import Kind, kind_of

_MOST_CONSTANTS = 4096


class Unknown(Exception):
    """The result is not a layout that can be stated."""


class Layouts:
    def __init__(self, batches: Batches) -> None:
        self._batches = batches

    def lengths(self, features: Iterable[int]) -> Line:
        return tuple(Run(at, "lengths") for at in features)

    def offsets(self, features: Iterable[int], last: bool = True) -> Line:
        line = self._with_starts((ZERO, *self._summed(self.lengths(features))))
        return line if last else line[:-1]

    def lists_in(self, node: fx.Node | None, form: str) -> tuple[int, ...] | None:
        """The features whose `lengths`, `offsets` or `starts` the node holds, if it holds exactly those."""
        if node is None or rank(node) != 1 or not (layout := facts(node).layout):
            return None
        features = tuple(each.feature for each in layout[0] if isinstance(each, Run))
        wanted = self.lengths(features) if form == "lengths" else self.offsets(features, form == "offsets")
        return features if features and self._with_starts(layout[0]) == wanted else None

    def ends(self, node: fx.Node) -> tuple[Size, Size]:
        """The first and the last entry of a vector."""
        (line,) = self.of(node)
        return self._number(self._slice(line, ZERO, ONE)), self._number(self._slice(line, Size(-1), None))

    def of(self, operand: Any) -> Layout:
        if size := size_of(operand):
            return ((size,),)
        if not isinstance(operand, fx.Node):
            raise Unknown
        known = facts(operand)
        if known.layout:
            return known.layout
        tensor = known.constant
        if known.dtype not in ("int32", "int64") or tensor is None or tensor.dim() > 2:
            raise Unknown
        if not 0 < tensor.numel() <= _MOST_CONSTANTS:
            raise Unknown
        return tuple(tuple(map(Size, line)) for line in torch.atleast_2d(tensor).tolist())

    def result(self, node: fx.Node, shape: tuple[int, ...]) -> Layout | list[Layout]:
        """Raises `Unknown`. `shape` is that of the (first) result."""
        target, args, kind = packet(node), list[Any](node.args), kind_of(node)
        if len(shape) > 2:
            raise Unknown
        if target is operators.key_offsets:
            return self._key_offsets(*args)
        if kind is Kind.JOIN:
            return self._join(node, len(shape))
        source, dim = self.of(args[0]), argument(node, "dim")
        last = dim is not None and all(each in (-1, rank(args[0]) - 1) for each in ([dim] if type(dim) is int else dim))
        if kind is Kind.CAST or target is aten.scalar_tensor:
            return source
        if kind is Kind.RESHAPE:
            return self._reshape(node, _flat(source), shape)
        if kind is Kind.SLICE and last and target not in (aten.select, aten.unbind):
            spans = self.spans(node, self.length(source[0]))
            parts = [tuple(self._slice(line, *span) for line in source) for span in spans]
            return parts[0] if target in (aten.slice, aten.narrow) else parts
        if target is aten.sum:
            sums = tuple(self._sum(line) for line in (source if dim else [_flat(source)]))
            if last or not dim:
                return tuple((each,) for each in sums) if len(shape) == 2 else (sums,)
        if (target is aten.cumsum and last) or target is jagged.asynchronous_complete_cumsum:
            return tuple((ZERO,) * (target is not aten.cumsum) + self._summed(line) for line in source)
        if target is jagged.asynchronous_inclusive_cumsum and len(source) == 1:
            return (self._summed(source[0]),)
        if target is jagged.asynchronous_exclusive_cumsum and len(source) == 1:
            return (self._slice((ZERO, *self._summed(source[0])), ZERO, Size(-1)),)
        if target is aten.diff and last and argument(node, "n") == 1:
            ends = [self.of(each) for each in (argument(node, "prepend"), args[0], argument(node, "append")) if each]
            lines = map(_flat, zip(*ends, strict=True))
            return tuple(self._less(self._slice(x, ONE, None), self._slice(x, ZERO, Size(-1))) for x in lines)
        if target is aten.sub and argument(node, "alpha") == 1 and len(source) == len(other := self.of(args[1])) == 1:
            return (self._less(source[0], other[0]),)
        if target is operators.from_zero:
            return (self._less(source[0], (self.ends(args[0])[0],)),)
        if target in (aten.pad, aten.constant_pad_nd) and len(args[1]) == 2 and not argument(node, "value"):
            before, after = args[1]
            if argument(node, "mode") in (None, "constant") and {before, after} <= {0, 1}:
                return tuple((ZERO,) * before + line + (ZERO,) * after for line in source)
        if target in (aten.select, aten.unbind, aten.index_select) and (not dim or dim == -rank(args[0])):
            return self._pick(node, source)
        raise Unknown

    def length(self, line: Line) -> Size:
        runs = sum(isinstance(each, Run) for each in line)
        return ROWS * runs + Size(len(line) - runs)

    def spans(self, node: fx.Node, whole: Size) -> list[tuple[Size, Size | None]]:
        """Where each part of a slice or a split starts and ends, along a dimension of the size `whole`."""
        target = packet(node)
        if target in (aten.slice, aten.slice_scatter) and argument(node, "step") == 1:
            start, end = argument(node, "start"), argument(node, "end")
            return [(_known(start or 0), None if end is None or constant_of(end) == END else _known(end))]
        if target is aten.narrow:
            start = _known(argument(node, "start"))
            return [(start, start + _known(argument(node, "length")))]
        if target is aten.split_with_sizes:
            sizes = list(map(_known, argument(node, "split_sizes")))
        elif target is aten.chunk and (share := whole.divided(argument(node, "chunks"))) and not whole.constant:
            sizes = [share] * argument(node, "chunks")
        elif target is aten.split and (share := size_of(argument(node, "split_size"))) and not whole.lists:
            sizes = [share] * (whole.given(self._batches.rows) // max(1, share.given(self._batches.rows)))
        else:
            raise Unknown
        if not self._batches.same(total(sizes), whole):
            raise Unknown
        return list(pairwise(accumulate(sizes, initial=ZERO)))

    def _slice(self, line: Line, start: Size, end: Size | None) -> Line:
        """Only between runs. A negative number counts from the end."""

        def cut(part: Line, at: Size) -> tuple[Line, Line]:
            return self._cut(part, self.length(line) + at if at.constant < 0 and not at.terms else at)

        return cut(line if end is None else cut(line, end)[0], start)[1]

    def _cut(self, line: Line, position: Size) -> tuple[Line, Line]:
        wanted, rows = self._batches.as_position(position), self._batches.as_position(ROWS)
        for form in (tuple, self._with_starts, self._with_ends):
            same = form(line)
            runs = list(accumulate((isinstance(each, Run) for each in same), initial=0))
            for at, count in enumerate(runs):
                if wanted.constant == rows.constant * count + at - count and wanted.terms == (rows * count).terms:
                    return same[:at], same[at:]
        raise Unknown

    def _with_starts(self, line: Line) -> Line:
        """A number and then the ends of some lists is their starts and then a number."""
        entries = list(line)
        for at in range(len(entries) - 1):
            if isinstance(run := entries[at + 1], Run) and run.kind == "ends" and entries[at] == run.base:
                entries[at : at + 2] = replace(run, kind="starts"), self._end_of(run)
        return tuple(entries)

    def _with_ends(self, line: Line) -> Line:
        entries = list(line)
        for at in reversed(range(len(entries) - 1)):
            if isinstance(run := entries[at], Run) and run.kind == "starts" and entries[at + 1] == self._end_of(run):
                entries[at : at + 2] = run.base, replace(run, kind="ends")
        return tuple(entries)

    def _end_of(self, run: Run) -> Size:
        return run.base + self._batches.ids_in([run.feature])

    def _number(self, line: Line) -> Size:
        """Of a line with one entry. In a batch that is fixed at one row, a run is that too."""
        match line:
            case [Size() as size]:
                return size
            case [Run() as run] if self._batches.same(ROWS, ONE):
                return run.base if run.kind == "starts" else self._end_of(run)
        raise Unknown

    def _summed(self, line: Line) -> Line:
        sums: list[Run | Size] = []
        before = ZERO
        for entry in line:
            sums.append(Run(entry.feature, "ends", before) if isinstance(entry, Run) else before + entry)
            before += self._sum((entry,))
        return tuple(sums)

    def _sum(self, line: Line) -> Size:
        if any(isinstance(each, Run) and each.kind != "lengths" for each in line):
            raise Unknown
        return total(self._end_of(each) if isinstance(each, Run) else each for each in line)

    def _less(self, first: Line, second: Line) -> Line:
        """`first - second`, where `second` may be one number."""
        if len(second) == 1 and isinstance(second[0], Size):
            second *= len(first)
        elif self.length(first) != self.length(second):
            raise Unknown
        elif len(first) > 1 or first[0] != second[0]:
            first, second = self._with_ends(first), self._with_starts(second)
        entries: list[Run | Size] = []
        for pair in zip(first, second, strict=True):
            match pair:
                case Size() as a, Size() as b:
                    entries.append(a - b)
                case Run(kind="starts" | "ends") as a, Size() as b if len(set(second)) == 1:
                    entries.append(replace(a, base=a.base - b))
                case Run(kind="ends") as a, Run() as b if b == replace(a, kind="starts"):
                    entries.append(Run(a.feature, "lengths"))
                case Run(kind="ends") as a, Run() as b if b == Run(a.feature, "lengths"):
                    entries.append(replace(a, kind="starts"))
                case _:
                    raise Unknown
        return tuple(entries)

    def _reshape(self, node: fx.Node, line: Line, shape: tuple[int, ...]) -> Layout:
        if len(shape) < 2:
            return (line,)
        lines = self.lines(line, shape[0])
        first, second = argument(node, "size") or argument(node, "shape") or (shape[0], -1)
        by_number = constant_of(first) == shape[0] and packet(node) in (aten.view, aten.reshape, aten.unsqueeze)
        if by_number or self._batches.same(size_of(second), self.length(lines[0])):
            return lines
        raise Unknown

    def lines(self, line: Line, count: int) -> Layout:
        """`line`, cut into that many of one length."""
        step = len(line) // max(count, 1)
        lines = tuple(line[at * step : (at + 1) * step] for at in range(count))
        if not step or step * count != len(line) or len(set(map(self.length, lines))) != 1:
            raise Unknown
        return lines

    def _join(self, node: fx.Node, count: int) -> Layout:
        parts, dim = [self.of(part) for part in argument(node, "tensors")], argument(node, "dim") % count
        if dim < count - 1:
            lines = tuple(chain.from_iterable(parts))
        elif packet(node) is not aten.stack or count == 1:
            lines = tuple(map(_flat, zip(*parts, strict=True)))
        else:
            raise Unknown
        if len(set(map(self.length, lines))) > 1:
            raise Unknown
        return lines

    def _pick(self, node: fx.Node, source: Layout) -> Layout | list[Layout]:
        """Lines of a matrix, or entries of a vector."""
        index, vector = constant_of(argument(node, "index")), rank(node.args[0]) == 1
        if vector and any(isinstance(each, Run) for each in source[0]):
            if packet(node) is not aten.select or not (at := size_of(argument(node, "index"))):
                raise Unknown
            return ((self._number(self._slice(source[0], at, None if at == Size(-1) else at + ONE)),),)
        choices = [(each,) for each in source[0]] if vector else list(source)
        if packet(node) is aten.unbind:
            return [(choice,) for choice in choices]
        if index is None:
            raise Unknown
        chosen = tuple(choices[at] for at in torch.as_tensor(index).flatten().tolist())
        return (_flat(chosen),) if vector else chosen

    def _key_offsets(self, lengths: Any, offsets: Any, strides: Any, keys: int) -> list[Layout]:
        runs = _flat(self.of(lengths)) if lengths else self.lengths(self.lists_in(offsets, "offsets") or ())
        if len(runs) != keys or any(not isinstance(each, Run) for each in runs):
            raise Unknown
        if strides and any(self._sum(line) != ROWS for line in self.of(strides)):
            raise Unknown
        return [((run.base, run),) for run in self._summed(runs) if isinstance(run, Run)]


def _flat(layout: Sequence[Line]) -> Line:
    return tuple(chain.from_iterable(layout))


def _known(argument: Any) -> Size:
    if (size := size_of(argument)) is None:
        raise Unknown
    return size
