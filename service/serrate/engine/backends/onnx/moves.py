"""Rules for the operators that only move numbers about, or fill a shape."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.fx import Node

from serrate.core.rows import Array
from serrate.engine.backends.onnx.graph import OnnxGraph, dtype_of, shape_of
from serrate.engine.backends.onnx.rules import name_of, require, rule
from serrate.graph.nodes import WEIGHT, argument

_END = 2**63 - 1
_NARROW, _MANY = 4, 32


@rule("getitem()")
def _getitem(graph: OnnxGraph, node: Node, results: Node, at: int) -> Any:
    return graph.names[results][at]


@rule("sym_size.int")
def _size(graph: OnnxGraph, node: Node, x: Node, dim: int) -> str:
    return graph.call("Gather", graph.call("Shape", graph.of(x)), graph.constant(dim))


@rule("view.default reshape _unsafe_view view_as reshape_as flatten unflatten ravel squeeze unsqueeze")
def _reshape(graph: OnnxGraph, node: Node, x: Node, *_: Any) -> str:
    return graph.reshape(graph.of(x), shape_of(node))


@rule("permute")
def _permute(graph: OnnxGraph, node: Node, x: Node, order: Sequence[int]) -> str:
    return graph.transpose(graph.of(x), shape_of(x), [dim % len(order) for dim in order])


@rule("transpose.int swapaxes swapdims t mT")
def _transpose(graph: OnnxGraph, node: Node, x: Node, first: int = -1, second: int = -2) -> str:
    order = list(range(len(shape_of(x))))
    if len(order) > 1:
        order[first], order[second] = order[second], order[first]
    return graph.transpose(graph.of(x), shape_of(x), order)


@rule("expand broadcast_to")
def _expand(graph: OnnxGraph, node: Node, x: Node, sizes: Sequence[Any], *_: Any) -> str:
    if shape_of(x) == shape_of(node):
        return graph.of(x)
    return graph.call("Expand", graph.of(x), graph.sizes([1 if size == -1 else size for size in sizes]))


@rule("expand_as")
def _expand_as(graph: OnnxGraph, node: Node, x: Node, other: Node) -> str:
    return graph.call("Expand", graph.of(x), graph.call("Shape", graph.of(other)))


@rule("repeat")
def _repeat(graph: OnnxGraph, node: Node, x: Node, repeats: Sequence[Any]) -> str:
    shape = [*[1] * (len(repeats) - len(shape_of(x))), *shape_of(x)]
    return graph.call("Tile", graph.reshape(graph.of(x), shape), graph.sizes(repeats))


@rule("repeat_interleave.self_int")
def _repeat_each(graph: OnnxGraph, node: Node, x: Node, repeats: Any, dim: int | None, *_: Any) -> str:
    require(dim is not None and isinstance(repeats, int))
    after = (dim or 0) % len(shape := shape_of(x)) + 1
    apart = graph.reshape(graph.of(x), [*shape[:after], 1, *shape[after:]])
    copies = graph.call("Expand", apart, graph.constant([repeats, *[1] * (len(shape) - after)]))
    return graph.reshape(copies, shape_of(node))


@rule("spread()")
def _spread(graph: OnnxGraph, node: Node, x: Node, dim: int, owners: Node) -> str:
    return graph.call("Gather", graph.of(x), graph.of(owners), axis=dim)


@rule("zeros ones full new_zeros new_ones new_full zeros_like ones_like full_like")
def _fill(graph: OnnxGraph, node: Node, first: Any, *_: Any) -> str:
    name = name_of(node)
    filling = argument(node, "fill_value") if "full" in name else int("ones" in name)
    shape = graph.call("Shape", graph.of(first)) if name.endswith("_like") else graph.sizes(argument(node, "size"))
    return graph.call("Expand", graph.of(filling, dtype_of(node)), shape)


@rule("slice.Tensor")
def _slice(graph: OnnxGraph, node: Node, x: Node, dim: int, start: Any, end: Any, step: Any) -> str:
    bounds = start or 0, _END if end is None else end, dim, step
    return graph.call("Slice", graph.of(x), *[graph.sizes([each]) for each in bounds])


@rule("narrow.default")
def _narrow(graph: OnnxGraph, node: Node, x: Node, dim: int, start: Any, length: Any) -> Any:
    require(isinstance(start, int) and isinstance(length, int) and start >= 0)
    return _slice(graph, node, x, dim, start, start + length, 1)


@rule("select.int")
def _select(graph: OnnxGraph, node: Node, x: Node, dim: int, index: Any) -> str:
    return graph.call("Gather", graph.of(x), graph.of(index), axis=dim)


@rule("unbind.int")
def _unbind(graph: OnnxGraph, node: Node, x: Node, dim: int) -> list[str]:
    require(shape_of(x)[dim] > 0)
    return [_select(graph, node, x, dim, index) for index in range(shape_of(x)[dim])]


@rule("split.Tensor split_with_sizes chunk")
def _split(graph: OnnxGraph, node: Node, x: Node, sizes: Any, dim: int) -> list[str]:
    whole = shape_of(x)[dim]
    require(whole > 0 and node.all_input_nodes == [x])
    if isinstance(sizes, int):
        each = -(-whole // sizes) if name_of(node) == "chunk" else sizes
        sizes = [min(each, whole - start) for start in range(0, whole, each)]
    return graph.several(len(sizes), "Split", graph.of(x), graph.constant(sizes), axis=dim)


@rule("cat.default concat.default concatenate.default")
def _cat(graph: OnnxGraph, node: Node, parts: Sequence[Node], dim: int) -> str:
    return graph.call("Concat", *[graph.of(part, dtype_of(node)) for part in parts], axis=dim)


@rule("stack")
def _stack(graph: OnnxGraph, node: Node, parts: Sequence[Node], dim: int) -> str:
    shape = shape_of(node)
    shape[dim] = 1
    return graph.call("Concat", *[graph.reshape(graph.of(part, dtype_of(node)), shape) for part in parts], axis=dim)


@rule("pad")
def _pad(graph: OnnxGraph, node: Node, x: Node, pads: Sequence[Any], mode: str, filling: float | None) -> str:
    require(mode == "constant")
    widths, dims = graph.sizes([*pads[::2], *pads[1::2]]), graph.constant(range(-1, -1 - len(pads) // 2, -1))
    return graph.call("Pad", graph.of(x), widths, graph.of(filling or 0, dtype_of(x)), dims)


@rule("tril triu")
def _triangle(graph: OnnxGraph, node: Node, x: Node, diagonal: Any) -> str:
    return graph.call("Trilu", graph.of(x), graph.of(diagonal), upper=int(name_of(node) == "triu"))


@rule("embedding")
def _embedding(graph: OnnxGraph, node: Node, table: Node, ids: Node, *_: Any) -> str:
    """Gather makes a call for each id, which for a narrow table, such as of attention biases, is most of its time."""
    if not 0 < (width := shape_of(table)[1]) <= _NARROW:
        return graph.call("Gather", graph.of(table), graph.of(ids))
    places = graph.call("Expand", graph.reshape(graph.of(ids), [1, -1]), graph.constant([width, 1]))
    columns = graph.call("GatherElements", graph.call("Transpose", graph.of(table)), places, axis=1)
    shape = [width, *shape_of(ids)]
    return graph.transpose(graph.reshape(columns, shape), shape, [*range(1, len(shape)), 0])


@rule("index_select.default")
def _index_select(graph: OnnxGraph, node: Node, x: Node, dim: int, index: Node) -> str:
    shape = shape_of(x)
    if WEIGHT not in index.meta or shape[dim] < 0:
        return graph.call("Gather", graph.of(x), graph.reshape(graph.of(index), [-1]), axis=dim)
    return graph.reshape(_pick(graph, graph.of(x), shape, dim % len(shape), graph.weight(index)), shape_of(node))


def _pick(graph: OnnxGraph, x: str, shape: list[int], dim: int, places: Array) -> str:
    """The numbers at constant places, in some shape. Gather makes a call for each, so runs are taken whole."""
    places = places.ravel().astype("int64")
    breaks = np.flatnonzero(np.diff(places, prepend=-2) != 1)
    run = math.gcd(shape[dim], len(places), *breaks.tolist(), *places[breaks].tolist())
    if run * math.prod(shape[dim + 1 :]) == 1 and len(places) >= _MANY:
        flat = graph.reshape(x, [-1, shape[dim]])
        rows = graph.call("Concat", graph.call("Shape", flat, end=1), graph.constant([1]), axis=0)
        return graph.call("GatherElements", flat, graph.call("Expand", graph.constant(places), rows), axis=1)
    runs = graph.reshape(x, [*shape[:dim], shape[dim] // run, run, *shape[dim + 1 :]])
    return graph.call("Gather", runs, graph.constant(places[::run] // run), axis=dim)


@rule("gather.default")
def _gather(graph: OnnxGraph, node: Node, x: Node, dim: int, index: Node, *_: Any) -> str:
    return graph.call("GatherElements", graph.of(x), graph.of(index), axis=dim)


@rule("index.Tensor")
def _index(graph: OnnxGraph, node: Node, x: Node, indices: Sequence[Node | None]) -> str:
    """One index, or constant ones for neighbouring dimensions, such as pick a triangle of a matrix."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    first, last, shape = min(given), max(given), shape_of(x)
    require(len(given) == last + 1 - first and all(dtype_of(index) != "bool" for index in given.values()))
    if first == last:
        return graph.call("Gather", graph.of(x), graph.of(given[first]), axis=first)
    require(-1 not in shape[first : last + 1])
    places, count = np.zeros((), "int64"), 1
    for dim, index in given.items():
        places, count = places * shape[dim] + graph.weight(index).astype("int64") % shape[dim], count * shape[dim]
    flat = [*shape[:first], count, *shape[last + 1 :]]
    return graph.reshape(_pick(graph, graph.of(x), flat, first, places), shape_of(node))
