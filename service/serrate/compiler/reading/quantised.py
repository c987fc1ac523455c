"""Replaces the operator that reads all of a quantised collection's tables with a read for each feature.

`serrate.export` writes a placeholder, on tables that it has repacked. Plain `torch.export` writes fbgemm's own
operator, on one buffer of tables, which are repacked here.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor, fx

from serrate.compiler.reading.graph import GraphReader, Lowering
from serrate.errors import LoadError
from serrate.graph.nodes import DTYPE, RANK, WEIGHT, aten, placeholder
from serrate.graph.operators import from_zero, key_offsets, key_values
from serrate.graph.pt2 import schema
from serrate.graph.pt2.archive import Archive
from serrate.graph.quantised import dequantise, quantised_bag
from serrate.graph.tables.fbgemm import (
    MEAN,
    PRUNED,
    SUM,
    UNPOOLED,
    SparseType,
    format_of,
    repacked,
    result_dtype,
    row_bytes,
)
from serrate.graph.tables.formats import Format

_ROW_ALIGNMENT = 1  # where the call states none


class _Read(NamedTuple):
    table: fx.Node
    format: Format


class QuantisedCollections:
    """The tables that it repacks go into `weights`."""

    def __init__(self, archive: Archive, weights: dict[str, Any]) -> None:
        self._archive, self._weights = archive, weights
        self._heights: dict[fx.Node, list[int]] = {}  # of each feature's table, by the ids that were checked
        self._tables: dict[tuple[str, int], fx.Node] = {}  # by their buffer, and their first byte in it

    @property
    def lowerings(self) -> dict[str, Lowering]:
        return {
            "torch.ops.serrate.quantised_lookup.default": self._placeholder,
            "torch.ops.fbgemm.bounds_check_indices.default": self._bounds_check,
            "torch.ops.fbgemm.int_nbit_split_embedding_codegen_lookup_function.default": self._fbgemm_lookup,
            "torch.ops.fbgemm.pruned_array_lookup.default": _refuse_pruning,
            "torch.ops.fbgemm.pruned_hashmap_lookup.default": _refuse_pruning,
        }

    def _placeholder(self, reader: GraphReader, node: schema.Node) -> fx.Node:
        given = _arguments(reader, node)
        if not set(given["formats"]) <= set(get_args(Format)):
            raise LoadError("it has a table in a format that this serrate does not know: upgrade serrate")
        return _read_each(reader.graph, list(map(_Read, given["tables"], given["formats"])), given)

    def _bounds_check(self, reader: GraphReader, node: schema.Node) -> None:
        """It would put id 0 in place of one that is out of range. A guard refuses that id instead."""
        given = _arguments(reader, node)
        self._heights[given["indices"]] = self._constant(given["rows_per_table"]).tolist()

    def _fbgemm_lookup(self, reader: GraphReader, node: schema.Node) -> fx.Node:
        given = _arguments(reader, node)
        if given["indices"] not in self._heights:
            raise LoadError(
                "its quantised tables check no bounds, so it does not state their sizes: use serrate.export"
            )
        if self._constant(given["uvm_weights"]).numel():
            raise LoadError("its quantised tables are in a GPU's managed memory: quantise the model on the CPU")
        starts, types, edges = (self._constant(given[name]) for name in ("weights_offsets", "weights_tys", "D_offsets"))
        kinds, widths = list(map(SparseType, types.tolist())), edges.diff().tolist()
        alignment, name = given.get("row_alignment") or _ROW_ALIGNMENT, _name_of(given["dev_weights"])
        buffer, reads = None, []
        for start, height, kind, width in zip(
            starts.tolist(), self._heights[given["indices"]], kinds, widths, strict=True
        ):
            if (name, start) not in self._tables:
                buffer = self._constant(given["dev_weights"]) if buffer is None else buffer
                stride = -(-row_bytes(kind, width) // alignment) * alignment
                rows = buffer[start : start + height * stride].view(height, stride)
                self._tables[name, start] = self._add(reader.graph, name, repacked(rows, kind, width))
            reads.append(_Read(self._tables[name, start], format_of(kind)))
        return _read_each(reader.graph, reads, given)

    def _add(self, graph: fx.Graph, buffer: str, table: Tensor) -> fx.Node:
        name = f"{buffer}[{sum(own == buffer for own, _ in self._tables)}]"
        self._weights[name] = table
        return placeholder(graph, **{WEIGHT: name, DTYPE: table.dtype, RANK: 2})

    def _constant(self, node: fx.Node) -> Tensor:
        return self._archive.read(self._archive.stored(_name_of(node)))


def _arguments(reader: GraphReader, node: schema.Node) -> dict[str, Any]:
    return {argument.name: reader.value(argument.arg) for argument in node.inputs}


def _name_of(node: fx.Node) -> str:
    if WEIGHT not in node.meta:
        raise LoadError("it computes its quantised tables or their layout in forward: store them in the model")
    return str(node.meta[WEIGHT])


def _refuse_pruning(_reader: GraphReader, _node: schema.Node) -> None:
    raise LoadError(PRUNED)


def _read_each(graph: fx.Graph, reads: Sequence[_Read], given: dict[str, Any]) -> fx.Node:
    """The features' lists lie end to end. Pooled results go side by side, and unpooled ones end to end."""
    call, mode, weights = graph.call_function, given["pooling_mode"], given.get("indice_weights")
    dtype = result_dtype(SparseType(given.get("output_dtype", SparseType.FP16)))
    by_feature, results = call(key_offsets, (None, given["offsets"], None, len(reads))), []
    for feature, read in enumerate(reads):
        spans = call(operator.getitem, (by_feature, feature))
        ids = call(aten.to.dtype, (call(key_values, (given["indices"], spans)), torch.int64))
        if mode == UNPOOLED:
            results.append(_vectors(graph, read, ids))
        else:
            scales = weights and call(aten.to.dtype, (call(key_values, (weights, spans)), torch.float32))
            results.append(_pooled(graph, read, ids, call(from_zero, (spans,)), scales, mode))
    return call(aten.to.dtype, (call(aten.cat.default, (results, 0 if mode == UNPOOLED else 1)), dtype))


def _vectors(graph: fx.Graph, read: _Read, ids: fx.Node) -> fx.Node:
    rows = graph.call_function(aten.embedding.default, (read.table, ids))
    if read.format == "exact":
        return graph.call_function(aten.to.dtype, (rows, torch.float32))
    return graph.call_function(dequantise, (rows, read.format))


def _pooled(graph: fx.Graph, read: _Read, ids: fx.Node, offsets: fx.Node, scales: fx.Node | None, mode: int) -> fx.Node:
    call, halves = graph.call_function, read.table.meta[DTYPE] is torch.float16
    if mode == MEAN and (scales or halves):  # `embedding_bag` has no weighted mean
        counts = call(aten.clamp.default, (call(aten.diff.default, (offsets,)), 1))
        sums = _pooled(graph, read, ids, offsets, scales, SUM)
        return call(aten.div.Tensor, (sums, call(aten.unsqueeze.default, (counts, 1))))
    if halves:  # fbgemm's sum is float32, which `embedding_bag` would round
        vectors = _vectors(graph, read, ids)
        vectors = call(aten.mul.Tensor, (vectors, call(aten.unsqueeze.default, (scales, 1)))) if scales else vectors
        return call(aten.segment_reduce.default, (vectors, "sum"), {"offsets": offsets, "unsafe": True})
    if read.format != "exact":
        return call(quantised_bag, (read.table, ids, offsets, mode, scales, read.format))
    bags = call(aten.embedding_bag.default, (read.table, ids, offsets, False, mode, False, scales, True))
    return call(operator.getitem, (bags, 0))
