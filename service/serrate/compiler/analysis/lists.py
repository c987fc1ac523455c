"""The rules for operators that go between rows and their lists, or cut and join along the axis itself."""

from dataclasses import replace
from typing import Any

import torch
from torch import fx

from serrate.compiler.analysis.axes import Axes
from serrate.compiler.analysis.facts import Facts, Run, Stream, constant_of, facts, size_of
from serrate.compiler.analysis.layouts import Layouts, Unknown
from serrate.compiler.analysis.sizes import ROWS, ZERO, Batches, Size
from serrate.graph import jagged, operators
from serrate.graph.dims import rank
from serrate.graph.nodes import argument, aten, packet
from serrate.graph.traits import Kind, kind_of
from serrate.graph.values import CONSTANT, MIXED, ROW, Axis

PADDINGS = (jagged.jagged_to_padded_dense, jagged.jagged_2d_to_dense, jagged.jagged_1d_to_dense)
_PERMUTES = (jagged.permute_2D_sparse_data, jagged.permute_2D_sparse_data_input1D)
_TO_JAGGED = (jagged.jagged_dense_elementwise_add_jagged_output, jagged.jagged_dense_elementwise_mul)


class ListRules:
    def __init__(self, batches: Batches, layouts: Layouts, axes: Axes) -> None:
        self._batches, self._layouts, self._axes = batches, layouts, axes

    def result(self, node: fx.Node) -> Facts | list[Facts]:
        """Raises `Unknown` where none of these rules applies."""
        target, args, kind = packet(node), list[Any](node.args), kind_of(node)
        if kind is Kind.SLICE:
            whole = self._along(node, args[0])
            parts = [self._between(args[0], *span) for span in self._layouts.spans(node, whole)]
            return parts[0] if target in (aten.slice, aten.narrow) else parts
        if target is aten.slice_scatter:
            return self._spliced(node)
        if kind is Kind.JOIN and target is not aten.stack:
            return self._joined(node)
        if kind is Kind.BAG:
            return self._pooled(node)
        if target is operators.key_values and facts(args[0]).axis.dim == 0:
            return self._between(args[0], *self._layouts.ends(args[1]))
        if target in _PERMUTES:
            return self._permuted(node)
        if target in PADDINGS:
            return self._padded(*args)
        if target in (jagged.dense_to_jagged, jagged.dense_to_jagged_forward):
            lists = self._lists(args[1])
            self._require(facts(args[0]).axis == _rows_of(lists) and self._counts(argument(node, "total_L"), lists))
            return self._with_offsets(lists, args[1]) if target is jagged.dense_to_jagged else self._by_id(lists)
        if target in (*_TO_JAGGED, jagged.jagged_dense_elementwise_add):
            lists = self._lists(args[1], values=args[0])
            self._require(facts(args[2]).axis == _rows_of(lists))
            return self._with_offsets(lists, args[1]) if target in _TO_JAGGED else Facts(_rows_of(lists))
        if target in (jagged.offsets_range, jagged.lengths_range):
            forms = ("offsets", "starts") if target is jagged.offsets_range else ("lengths",)
            lists = self._lists(args[0], *forms)
            self._require(self._counts(argument(node, "range_size"), lists) and not argument(node, "shape"))
            return self._positions_in(lists)
        if target is jagged.segment_sum_csr and args[0] == 1:
            return Facts(_rows_of(self._lists(args[1], values=args[2])))
        if target is aten.segment_reduce and not argument(node, "axis"):
            form = "lengths" if argument(node, "lengths") else "offsets"
            return Facts(_rows_of(self._lists(argument(node, form), form, values=args[0])))
        if target is aten.repeat_interleave:
            return self._repeated(node)
        if target is aten.arange:
            return self._counted(node)
        if node.target in (aten.where.default, aten.nonzero_numpy.default):
            return self._places(args[0])
        if node.target is aten.sub.Tensor and argument(node, "alpha") == 1:
            return self._positions(*args)
        raise Unknown

    def _lists(self, node: Any, *forms: str, values: fx.Node | None = None) -> tuple[int, ...]:
        """The features that `node` has the offsets of, which `values` must have an entry per id of."""
        if isinstance(node, list):  # fbgemm's nested lists
            self._require(len(node) == 1)
            node = node[0]
        lists = next(filter(None, (self._layouts.lists_in(node, form) for form in forms or ["offsets"])), ())
        self._require(bool(lists))
        if values and (found := facts(values).axis) != (wanted := self._batches.axis_of(lists)):
            if ROW in (found, wanted):
                self._batches.require_one_per_row(wanted if found == ROW else found)
            raise Unknown
        return lists

    def _require(self, holds: bool) -> None:
        if not holds:
            raise Unknown

    def _counts(self, size: Any, lists: tuple[int, ...]) -> bool:
        return size is None or self._batches.same(size_of(size), self._batches.ids_in(lists))

    def _by_id(self, lists: tuple[int, ...]) -> Facts:
        return Facts(self._batches.axis_of(lists))

    def _positions_in(self, lists: tuple[int, ...]) -> Facts:
        return replace(self._by_id(lists), streams=tuple(Stream(at, "positions") for at in lists))

    def _with_offsets(self, lists: tuple[int, ...], offsets: list[fx.Node]) -> list[Facts]:
        return [self._by_id(lists), Facts(MIXED, parts=(facts(offsets[0]),))]

    def _along(self, node: fx.Node, operand: fx.Node) -> Size:
        """The size of the dimension that `node` works along, which must be the operand's axis."""
        axis = facts(operand).axis
        whole = self._batches.extent(axis)
        if whole is None or argument(node, "dim") % rank(operand) != axis.dim:
            raise Unknown
        return whole

    def _between(self, operand: fx.Node, start: Size, end: Size | None) -> Facts:
        """Whole features' ids, or whole copies of the rows."""
        known, batches = facts(operand), self._batches
        axis, whole = known.axis, batches.extent(known.axis)
        if batches.same(start, ZERO) and batches.same(end or whole, whole):
            return Facts(axis, streams=known.streams, cells=known.cells, narrowed=known.narrowed)
        self._require(whole is not None and (axis.kind == "row" or axis.outer == 1))
        axis = _in_blocks(operand)
        sizes = [ROWS] * axis.outer if axis.kind == "row" else [batches.ids_in([at]) for at in axis.lists]
        edges = batches.edges(tuple(sizes), axis.inner)
        first, last = edges.get(batches.as_position(start)), edges.get(batches.as_position(end)) if end else len(sizes)
        if first is None or last is None or first >= last:
            raise Unknown
        if axis.kind == "row":
            return Facts(replace(axis, outer=last - first))
        return self._some_of(known, list(range(first, last)))

    def _spliced(self, node: fx.Node) -> Facts:
        """`x[a:b] = y` for whole copies of the rows, with which a loop fills the data of a packed sequence."""
        base, part = argument(node, "self"), argument(node, "src")
        (span,) = self._layouts.spans(node, self._along(node, base))
        self._require(facts(base).axis.kind == "row" and self._between(base, *span).axis == facts(part).axis)
        whole = self._batches.same(self._batches.extent(facts(part).axis), self._along(node, base))
        return Facts(facts(part).axis if whole else _in_blocks(base))

    def _some_of(self, known: Facts, chosen: list[int]) -> Facts:
        lists = tuple(known.axis.lists[at] for at in chosen)
        axis = replace(self._batches.axis_of(lists), dim=known.axis.dim, inner=known.axis.inner)
        return Facts(axis, streams=tuple(known.streams[at] for at in chosen if known.streams), narrowed=known.narrowed)

    def _joined(self, node: fx.Node) -> Facts:
        parts = [
            part for part in argument(node, "tensors") if facts(part).axis != CONSTANT or facts(part).shape != (0,)
        ]
        for part in parts:
            self._along(node, part)
        known = [facts(part) for part in parts]
        first = known[0].axis
        self._require(len({each.axis.inner for each in known}) == 1)
        if len(known) == 1:
            return self._between(parts[0], ZERO, None)
        if all(each.axis.kind == "row" for each in known):
            return Facts(replace(first, outer=sum(each.axis.outer for each in known)))
        self._require(all(each.axis.outer == 1 for each in known))
        lists = [each.axis.lists or self._as_lists(each) for each in known]
        same_dtype = len({each.dtype for each in known}) == 1
        streams = [(same_dtype and each.streams) or [None] * len(own) for each, own in zip(known, lists, strict=True)]
        return Facts(
            Axis("id", first.dim, inner=first.inner, lists=tuple(at for own in lists for at in own)),
            streams=tuple(stream for own in streams for stream in own),
            narrowed=any(each.narrowed for each in known),
        )

    def _as_lists(self, known: Facts) -> tuple[int, ...]:
        """The ids of a feature that has one in each row lie along the rows."""
        match known.streams:
            case (Stream(feature=feature, pad_to=None),):
                return (feature,)
        raise Unknown

    def _pooled(self, node: fx.Node) -> Facts:
        """Of its first result."""
        ids, offsets, weights = (argument(node, name) for name in ("indices", "offsets", "per_sample_weights"))
        last = argument(node, "include_last_offset")
        self._require(offsets is not None and rank(ids) == 1)
        others = set(node.all_input_nodes) - {ids, offsets, weights}
        self._require(all(facts(other).axis == CONSTANT for other in others))
        self._require(weights is None or facts(weights).axis == facts(ids).axis)
        if (numbers := self._axes.row_numbers(offsets)) and not last:  # as for a matrix of ids, a row to a bag
            self._require(numbers[0] == ROW and facts(ids).axis == replace(ROW, inner=numbers[1]))
            return Facts(ROW)
        return Facts(_rows_of(self._lists(offsets, "offsets" if last else "starts", values=ids)))

    def _permuted(self, node: fx.Node) -> list[Facts]:
        order, lengths = constant_of(argument(node, "permute")), self._layouts.of(argument(node, "lengths"))
        runs = [each for line in lengths for each in line]
        lists = tuple(each.feature for each in runs if isinstance(each, Run))
        self._require(order is not None and tuple(runs) == self._layouts.lengths(lists))
        flat = node.target is jagged.permute_2D_sparse_data_input1D
        self._require(
            self._batches.same(size_of(argument(node, "stride")), ROWS) if flat else len(lengths) == len(runs)
        )
        chosen = order.tolist()
        line = self._layouts.lengths(lists[at] for at in chosen)
        layout = (line,) if flat else tuple((run,) for run in line)
        results = [Facts(replace(ROW, outer=len(chosen)) if flat else ROW.at(1), layout=layout)]
        for given in filter(None, (argument(node, "values"), argument(node, "weights"))):
            known = facts(given)
            self._require(known.axis == self._batches.axis_of(lists))
            results.append(self._some_of(replace(known, axis=Axis("id", lists=lists)), chosen))
        return results

    def _padded(self, values: fx.Node, offsets: Any, length: Any, padding: Any = 0) -> Facts:
        lists, known = self._lists(offsets, values=values), facts(values)
        length, padding = constant_of(length[0] if isinstance(length, list) else length), constant_of(padding)
        self._require(length is not None and padding is not None)
        match known.streams:
            case (Stream(holds="ids", pad_to=None) as stream,) if rank(values) == 1 and length and abs(padding) < 2**31:
                padded = replace(stream, pad_to=length, pad_id=int(padding))
                return Facts(ROW, streams=(padded,), narrowed=known.narrowed)
        return Facts(_rows_of(lists))

    def _repeated(self, node: fx.Node) -> Facts:
        source, repeats, dim = (argument(node, name) for name in ("self", "repeats", "dim"))
        if source is None:
            lists = self._lists(repeats, "lengths")
            self._require(len(lists) == 1 and self._counts(argument(node, "output_size"), lists))
            return Facts(MIXED, row_numbers=(self._batches.axis_of(lists), 1))
        self._require(dim is not None or rank(source) == 1)
        numbers, dim = self._axes.row_numbers(source), (dim or 0) % rank(source)
        axis, times = numbers[0] if numbers else facts(source).axis, constant_of(repeats)
        if axis == CONSTANT and size_of(repeats) == ROWS and not argument(node, "output_size"):
            axis = Axis("row", dim, outer=facts(source).shape[dim])
        elif times is None:
            lists = self._lists(repeats, "lengths")
            self._require(axis == _rows_of(lists).at(dim) and self._counts(argument(node, "output_size"), lists))
            axis = self._batches.axis_of(lists).at(dim)
        elif axis.dim == dim:
            self._require(axis.batched and isinstance(times, int) and times > 0)
            axis = replace(axis, inner=axis.inner * times)
        return Facts(MIXED, row_numbers=(axis, numbers[1])) if numbers else Facts(axis)

    def _counted(self, node: fx.Node) -> Facts:
        step = constant_of(argument(node, "step") or 1)
        self._require(type(step) is int and step > 0)
        self._require(self._end_of(node) == ROWS * step)
        return Facts(MIXED, row_numbers=(ROW, step))

    def _end_of(self, arange: fx.Node) -> Size | None:
        """Of one that counts from 0, in a dtype that rounds no number."""
        self._require(packet(arange) is aten.arange and constant_of(argument(arange, "start") or 0) == 0)
        self._require(argument(arange, "dtype") in (None, torch.int32, torch.int64))
        return size_of(argument(arange, "end"))

    def _places(self, mask: fx.Node) -> list[Facts]:
        """`torch.where(mask)`, with which an expert finds its rows."""
        own, picked = facts(mask).axis, self._axes.picked_by(mask)
        if not picked or own.at(0) != ROW:
            raise Unknown
        numbers = Facts(MIXED, row_numbers=(picked, 1))
        return [numbers if dim == own.dim else Facts(picked) for dim in range(rank(mask))]

    def _positions(self, counted: Any, starts: Any) -> Facts:
        """`arange(ids) - offsets[owners]`, or `arange(ids) - starts.repeat_interleave(lengths)`."""
        self._require(isinstance(counted, fx.Node) and isinstance(starts, fx.Node) and rank(starts) == 1)
        total = self._end_of(counted)
        self._require(constant_of(argument(counted, "step") or 1) == 1)
        if starts.target is aten.repeat_interleave.self_Tensor:
            lists = self._lists(starts.args[0], "starts")
            self._require(lists == self._lists(starts.args[1], "lengths"))
        else:
            self._require(starts.target is aten.index.Tensor)
            lists = self._lists(starts.args[0], "offsets", "starts")
            self._require(len(lists) == 1 and facts(starts.args[1][0]).row_numbers == (self._by_id(lists).axis, 1))
        self._require(self._batches.same(total, self._batches.ids_in(lists)))
        return self._positions_in(lists)


def _in_blocks(node: fx.Node) -> Axis:
    """Its axis. A tensor that is filled with one number, as `zeros(n * rows)` is, counts as copies of all the rows."""
    axis = facts(node).axis
    filled = kind_of(node) is Kind.FACTORY and axis.kind == "row"
    return replace(axis, outer=axis.outer * axis.inner, inner=1) if filled else axis


def _rows_of(lists: tuple[int, ...]) -> Axis:
    """For an entry per list: all the rows for the first feature, then all for the second."""
    return replace(ROW, outer=len(lists))
