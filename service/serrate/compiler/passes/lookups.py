"""Puts a `lookup` node in place of each read of a table by a feature's ids, however the model wrote it."""

import operator
from bisect import bisect_right
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from serrate.compiler.analysis.analyse import first_columns
from serrate.compiler.analysis.facts import constant_of, facts
from serrate.compiler.analysis.lists import PADDINGS
from serrate.graph.lookup import Lookup, LookupGroup, Source, lookup
from serrate.graph.nodes import WEIGHT, argument, aten, call_before, calls, nodes_in, packet, place_of
from serrate.graph.operators import guard, key_values
from serrate.graph.program import Draft, Program
from serrate.graph.quantised import dequantise, quantised_bag
from serrate.graph.tables.formats import Format
from serrate.graph.tables.table import POOLINGS, Table
from serrate.graph.traits import MOVES, Kind, kind_of
from serrate.graph.values import CONSTANT, ROW

_PACKED: dict[str, Format] = {
    "embedding_bag_byte_rowwise_offsets": "int8",
    "embedding_bag_4bit_rowwise_offsets": "int4",
}


class NotFused(Exception):
    """Why a read of a table stays as it was exported."""


def find_lookups(program: Program) -> Program:
    draft, found = Draft(program), {}
    for node in filter(ids_read_by, calls(draft.graph)):
        try:
            found[node] = lookup_for(node, program)
        except NotFused:
            continue
    for node, spec in found.items():
        for result in _vectors_of(node):
            for padding in [user for user in result.users if spec.jagged and _pads_with_zeros(user)]:
                _replace(padding, replace(spec, pad_to=facts(padding).shape[1]))
            _replace(result, spec)
    return draft.finish() if found else program


def ids_read_by(node: fx.Node) -> fx.Node | None:
    """Where the node reads rows of a matrix of weights, the node that says which."""
    args: Any = node.args
    if node.target is aten.embedding.default or kind_of(node) is Kind.BAG:
        ids = args[1]
    elif node.target is aten.index_select.default and args[1] in (0, -2):
        ids = args[2]
    elif node.target is aten.index.Tensor and len(args[1]) == 1:
        ids = args[1][0]
    else:
        return None
    table, index = facts(args[0]), facts(ids)
    is_table = table.axis == CONSTANT and len(table.shape) == 2 and index.dtype not in ("bool", "uint8")
    return ids if is_table and ("float" in str(table.dtype) or _format_of(node) != "exact") else None


def lookup_for(node: fx.Node, program: Program) -> Lookup:
    """Raises `NotFused`."""
    ids = ids_read_by(node)
    assert ids is not None
    table, index = _table(node), facts(ids)
    if index.axis.dim or index.axis.outer != 1 or len(index.axis.lists) > 1:
        raise NotFused("its ids do not lie row after row")
    sources = _sources(ids, program)
    if packet(node) is aten.index:  # a negative id counts from the end
        if any(each.offset for each in sources):
            raise NotFused("it adds to its ids, and then indexes by them in a way that wraps")
        sources = tuple(each if each.modulus else replace(each, modulus=table.rows) for each in sources)
    stream = index.streams[0] if index.streams else None
    if kind_of(node) is not Kind.BAG:
        if stream and stream.pad_to:
            return Lookup(table, sources, "none", pad_to=stream.pad_to, pad_row=stream.pad_id % table.rows)
        return Lookup(table, sources, "sum" if stream and index.axis == ROW else "none")
    if (facts(node).parts or [facts(node)])[0].axis != ROW or (stream and stream.pad_to):
        raise NotFused("its bags are not the rows' own lists")
    if facts(node).parts and any(user.target is not operator.getitem or user.args[1] for user in node.users):
        raise NotFused("the model reads more of the operator's results than the pooled vectors")
    if argument(node, "compressed_indices_mapping"):
        raise NotFused("its rows are pruned")
    skipped = argument(node, "padding_idx")
    skipped = None if skipped is None or (skipped == -1 and packet(node) is not aten.embedding_bag) else skipped
    pooling = POOLINGS[0 if packet(node).__name__ in _PACKED else argument(node, "mode")]  # those sum regardless
    spec = Lookup(table, sources, pooling, skipped_row=None if skipped is None else skipped % table.rows)
    return _weighted(spec, weights) if (weights := argument(node, "per_sample_weights")) else spec


def _format_of(node: fx.Node) -> Format:
    """Of the rows that it reads."""
    reader = next(iter(node.users)) if len(node.users) == 1 else node
    stating = reader if reader.target is dequantise else node
    if stating.target in (dequantise, quantised_bag):
        stated: Format = argument(stating, "format")
        return stated
    return _PACKED.get(packet(node).__name__, "exact")


def _vectors_of(node: fx.Node) -> list[fx.Node]:
    """The nodes that hold what it reads, as floats."""
    if facts(node).parts:
        return [user for user in node.users if user.args[1] == 0]
    return [user for user in node.users if user.target is dequantise] or [node]


def _table(node: fx.Node) -> Table:
    weight = node.all_input_nodes[0]
    rows, columns = facts(weight).shape
    if WEIGHT not in weight.meta:
        raise NotFused(f"the table is computed by {place_of(weight)}, and is too large to store")
    if not rows * columns:
        raise NotFused("the table is empty")
    if (format := _format_of(node)) != "exact":
        return Table(weight.meta[WEIGHT], rows, facts(_vectors_of(node)[0]).shape[1], "float32", format)
    return Table(weight.meta[WEIGHT], rows, columns, str(facts(weight).dtype))


def _sources(ids: fx.Node, program: Program) -> tuple[Source, ...]:
    index = facts(ids)
    if len(index.streams) == 1 and (stream := index.streams[0]) and stream.holds == "ids":
        return (Source(stream.feature, None, stream.offset, stream.modulus),)
    if index.cells and index.axis.kind == "row" and index.cells.columns.all():
        firsts, sources = first_columns(program.signature), []
        by_row = torch.stack(index.cells, -1).reshape(program.example_rows, -1, 3)
        for column, offset, modulus in by_row[0].tolist():
            feature = bisect_right(firsts, column) - 1
            sources.append(Source(feature, column - firsts[feature], offset, modulus))
        return tuple(sources)
    raise NotFused(_why_unknown(ids))


def _why_unknown(ids: fx.Node) -> str:
    """Goes back from ids that are no feature's own, to the operator at which they ceased to be."""
    if _same_for_all(ids):
        return "its ids are the same for every request"
    if _holds_ids(ids):
        return "its ids may lie outside the table, whatever the request's are"
    if ids.op == "placeholder":
        return "its ids are not a feature's own: they are lengths, offsets or truth values, or are written in place"
    if not (sources := _moved_from(ids)):
        return f"its ids are computed by {place_of(ids)}"
    unknown = [each for each in sources if ids.target is guard or not (_holds_ids(each) or _same_for_all(each))]
    if unknown:
        return _why_unknown(unknown[0])
    return f"its ids are a feature's, but are cast, cut or joined with others by {place_of(ids)}"


def _moved_from(node: fx.Node) -> list[fx.Node]:
    """The nodes whose entries it holds. Empty where it computes them, or where the request says which it takes."""
    steered = kind_of(node) is Kind.GATHER and not all(map(_same_for_all, nodes_in(node.args[1:])))
    moves = kind_of(node) in (*MOVES, Kind.CAST) or node.target in (guard, key_values)
    return nodes_in(node.args[:1]) if moves and not steered else []


def _same_for_all(node: fx.Node) -> bool:
    if facts(node).axis == CONSTANT or (facts(node).axis.batched and not facts(node).features):
        return True
    return bool(sources := _moved_from(node)) and all(map(_same_for_all, sources))


def _holds_ids(node: fx.Node) -> bool:
    known = facts(node)
    if known.parts:
        return any(part.streams or part.cells for part in known.parts)
    listed = bool(known.streams) and all(stream and stream.holds == "ids" for stream in known.streams)
    return listed or bool(known.cells and known.cells.columns.all())


def _weighted(spec: Lookup, weights: fx.Node) -> Lookup:
    known = facts(weights)
    stream = known.streams[0] if len(known.streams) == 1 else None
    rounded_anyway = not known.narrowed or known.dtype in ("float16", "bfloat16")
    if stream and spec.reads_lists and stream.feature == spec.sources[0].feature and rounded_anyway:
        return replace(spec, weighted=True, position_weights=stream.table)
    raise NotFused("its weights are neither the request's nor by position")


def _pads_with_zeros(node: fx.Node) -> bool:
    return (
        node.target in PADDINGS
        and facts(node).axis == ROW
        and len(facts(node).shape) == 3
        and facts(node).shape[1] > 0
        and constant_of(argument(node, "padding_value") or 0) == 0
    )


def _replace(node: fx.Node, spec: Lookup) -> None:
    made, shape = call_before(node, lookup, LookupGroup((spec,))), facts(node).shape
    rows_first = facts(node).axis.inner == 1 and len(shape) == 2 and shape[1] == spec.slots * spec.table.width
    node.replace_all_uses_with(made if rows_first else call_before(node, aten.reshape.default, made, [-1, *shape[1:]]))
