"""Replaces the cutting and joining of pooled features with the fewest copies that give the same columns.

A graph joins a result per feature, splits that by key and joins it again. All of it only picks columns of the pools.
"""

import operator
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from torch import fx

from serrate.loading.nodes import CONSTANT, DTYPE, SHAPE, argument, aten, in_place_nodes, placeholder

_MOST_SPANS_JOINED = 4  # beyond it, one gather beats an operator per span


class Span(NamedTuple):
    source: fx.Node  # (rows, columns)
    start: int
    width: int


def gather_columns(graph: fx.Graph, pooled: dict[fx.Node, Span]) -> None:
    """Make every user of a node in `pooled` read its span."""
    _Columns(graph, pooled).rewrite()


class _Columns:
    def __init__(self, graph: fx.Graph, pooled: dict[fx.Node, Span]) -> None:
        self._graph, self._call = graph, graph.call_function
        self._spans = {node: [span] for node, span in pooled.items()}
        self._splits: dict[fx.Node, list[list[Span]]] = {}
        self._made: dict[Any, fx.Node] = {}
        self._may_alias = not in_place_nodes(graph)

    def rewrite(self) -> None:
        for node in list(self._graph.nodes):
            if node in self._spans or not any(n in self._spans or n in self._splits for n in node.all_input_nodes):
                continue
            with self._graph.inserting_before(node):
                if not (self._may_alias and self._follow(node)):
                    for source in node.all_input_nodes:
                        if source in self._spans:
                            node.replace_input_with(source, self._tensor(self._spans[source], source))

    def _follow(self, node: fx.Node) -> bool:
        """Note which columns `node` holds, if picking columns is all that it does."""
        args: Any = node.args
        if node.target is operator.getitem:
            self._spans[node] = self._splits[args[0]][args[1]]
            return True
        if node.target in (aten.cat.default, aten.concat.default, aten.stack.default):
            return self._follow_join(node)
        if len(node.all_input_nodes) != 1 or not args or args[0] is not node.all_input_nodes[0]:
            return False
        spans = self._spans[args[0]]
        width = sum(span.width for span in spans)
        if node.target is aten.to.dtype:
            self._spans[node] = [span._replace(source=self._cast(span.source, args[1])) for span in spans]
        elif node.target is aten.split_with_sizes.default and argument(node, "dim") in (1, -1) and all(args[1]):
            self._splits[node] = [
                _cut(spans, end - n, end) for n, end in zip(args[1], accumulate(args[1]), strict=True)
            ]
        elif node.target is aten.narrow.default and args[1] in (1, -1) and args[2] >= 0 and args[3]:
            self._spans[node] = _cut(spans, args[2], args[2] + args[3])
        elif node.target is aten.slice.Tensor and argument(node, "dim") in (1, -1) and argument(node, "step") == 1:
            start, end, _ = slice(argument(node, "start"), argument(node, "end")).indices(width)
            if start < end:
                self._spans[node] = _cut(spans, start, end)
        return node in self._spans or node in self._splits

    def _follow_join(self, node: fx.Node) -> bool:
        parts, stacks = argument(node, "tensors"), node.target is aten.stack.default
        dtypes = {self._spans[part][0].source.meta[DTYPE] for part in parts if part in self._spans}
        if argument(node, "dim") not in ((1,) if stacks else (1, -1)) or len(dtypes) > 1:
            return False
        runs = [(pooled, list(run)) for pooled, run in groupby(parts, self._spans.__contains__)]
        if len(runs) == 1 and not stacks:
            self._spans[node] = self._joined(parts)
        elif len(runs) == 1:
            shape = [-1, len(parts), sum(span.width for span in self._spans[parts[0]])]
            node.replace_all_uses_with(self._call(aten.view.default, (self._tensor(self._joined(parts)), shape)))
        elif not stacks:
            node.update_arg(
                0, [n for pooled, run in runs for n in ([self._tensor(self._joined(run))] if pooled else run)]
            )
        return len(runs) == 1 or not stacks

    def _joined(self, parts: list[fx.Node]) -> list[Span]:
        spans: list[Span] = []
        for span in (span for part in parts for span in self._spans[part]):
            if spans and spans[-1].source is span.source and spans[-1].start + spans[-1].width == span.start:
                spans[-1] = spans[-1]._replace(width=spans[-1].width + span.width)
            else:
                spans.append(span)
        return spans

    def _cast(self, source: fx.Node, dtype: torch.dtype) -> fx.Node:
        if source.meta[DTYPE] is dtype:
            return source
        if (source, dtype) not in self._made:
            cast = self._made[source, dtype] = self._call(aten.to.dtype, (source, dtype))
            cast.meta.update({SHAPE: source.meta[SHAPE], DTYPE: dtype})
        return self._made[source, dtype]

    def _tensor(self, spans: list[Span], stands_for: fx.Node | None = None) -> fx.Node:
        """A contiguous tensor of those columns. All users of the node that it `stands_for` get the same one."""
        key = stands_for or tuple(spans)
        if key not in self._made:
            self._made[key] = self._copy(spans)
        return self._made[key]

    def _copy(self, spans: list[Span]) -> fx.Node:
        sources = list(dict.fromkeys(span.source for span in spans))
        widths = [source.meta[SHAPE][1] for source in sources]
        if spans == [Span(sources[0], 0, widths[0])]:
            return sources[0]
        if len(spans) <= _MOST_SPANS_JOINED:
            views = [self._call(aten.narrow.default, (span.source, 1, span.start, span.width)) for span in spans]
            return self._call(aten.cat.default, (views, 1))
        firsts = dict(zip(sources, accumulate(widths, initial=0), strict=False))
        columns = torch.cat([torch.arange(span.width) + firsts[span.source] + span.start for span in spans])
        whole = sources[0] if len(sources) == 1 else self._call(aten.cat.default, (sources, 1))
        return self._call(aten.index_select.default, (whole, 1, placeholder(self._graph, **{CONSTANT: columns})))


def _cut(spans: list[Span], start: int, end: int) -> list[Span]:
    cut = []
    for span in spans:
        low, high = max(start, 0), min(end, span.width)
        if low < high:
            cut.append(Span(span.source, span.start + low, high - low))
        start, end = start - span.width, end - span.width
    return cut
