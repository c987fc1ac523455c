"""Moves the check of an index from its guard to the decoder, wherever the index is a feature's own value."""

from collections import defaultdict
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import fx

from serrate.compiler.analysis.analyse import batches_of, first_columns
from serrate.compiler.analysis.facts import Facts, constant_of, facts, size_of
from serrate.compiler.analysis.sizes import ROWS
from serrate.compiler.passes.guards import flag_of
from serrate.core.bounds import overlap
from serrate.core.signature import IdRange, Signature, SparseFeature
from serrate.errors import LoadError
from serrate.graph import jagged
from serrate.graph.nodes import aten, calls, nodes_in, packet
from serrate.graph.operators import guard
from serrate.graph.program import Draft, Program, Results, results_of, set_results
from serrate.graph.traits import Kind, kind_of

_CUMSUMS = (aten.cumsum, jagged.asynchronous_complete_cumsum, jagged.asynchronous_inclusive_cumsum)
_UNPADS: dict[Any, int] = {  # where each has its padded tensor; its offsets come second
    jagged.dense_to_jagged: 0,
    jagged.dense_to_jagged_forward: 0,
    jagged.jagged_dense_elementwise_add_jagged_output: 2,
    jagged.jagged_dense_elementwise_mul: 2,
}


def derive_ranges(program: Program) -> Program:
    """A guard goes once decoding, or the graph's own arithmetic, keeps all of its index in range."""
    draft, limits = Draft(program), _Limits()
    for node in [node for node in calls(draft.graph) if node.target is guard]:
        args: Any = node.args
        index, size = facts(args[0]), constant_of(args[1])
        numbered = index.row_numbers and index.row_numbers[1] == 1
        own_rows = numbered and batches_of(program.graph).same(size_of(args[1]), ROWS)
        positional = isinstance(args[1], fx.Node) and any(facts(n).features for n in args[1].all_input_nodes)
        if own_rows or (size and limits.cover(index, IdRange(-size if args[2] else 0, size - 1), positional)):
            tensors, flags = results_of(draft.graph)
            set_results(draft.graph, Results(tensors, tuple(flag for flag in flags if flag is not flag_of(node))))
            node.replace_all_uses_with(args[0])
    for node in [node for node in calls(draft.graph) if node.target in _UNPADS]:
        args = node.args
        if any(program.signature.dense[at].name in facts(node).features for at in program.signature.free_widths):
            continue  # the example's width is only one of many
        if len(args[1]) == 1 and (lengths := _summed_lengths(args[1][0])) and facts(lengths).cells:
            limits.cover(facts(lengths), IdRange(0, facts(args[_UNPADS[node.target]]).shape[1]), positional=True)
    return draft.finish(signature=limits.applied_to(program.signature))


def _summed_lengths(offsets: fx.Node) -> fx.Node | None:
    """What the offsets are the running total of, where the graph computes them so."""
    if packet(offsets) in _CUMSUMS:
        return offsets.all_input_nodes[0]
    sources = [
        node for node in nodes_in(offsets.args[:1]) if facts(node).features and kind_of(node) is not Kind.FACTORY
    ]
    kept = kind_of(offsets) in (Kind.CAST, Kind.JOIN) or packet(offsets) in (aten.pad, aten.constant_pad_nd)
    return _summed_lengths(sources[0]) if kept and len(sources) == 1 else None


class _Limits:
    def __init__(self) -> None:
        self._lists: dict[int, list[IdRange]] = defaultdict(list)
        self._columns: dict[int, list[IdRange]] = defaultdict(list)
        self._lengths: dict[int, list[int]] = defaultdict(list)
        self._id_columns: set[int] = set()
        self._fields: list[dict[int, IdRange]] = []  # for each lookup

    def cover(self, index: Facts, valid: IdRange, positional: bool) -> bool:
        """Note what `index` needs of the request, and say whether that is all that it needs."""
        if index.bounds and valid.min <= index.bounds[0] and index.bounds[1] <= valid.max:
            return True
        covered = []
        for stream in index.streams:
            if stream and stream.holds == "positions":
                self._lengths[stream.feature].append(valid.max + 1)
            fits = stream and (
                stream.holds == "positions" or _note(self._lists[stream.feature], valid, stream.offset, stream.modulus)
            )
            covered.append(stream and fits and (stream.pad_to is None or valid.min <= stream.pad_id <= valid.max))
        if index.cells:
            kinds = np.unique(torch.stack(index.cells).flatten(1).numpy(), axis=1).T.tolist()
            covered += [column and _note(self._columns[column], valid, *rest) for column, *rest in kinds]
            if not positional:
                self._id_columns |= {column for column, *_ in kinds}
                self._fields.append(_fields(kinds, valid))
        return bool(covered) and all(covered)

    def applied_to(self, signature: Signature) -> Signature:
        dense = []
        for feature, first, end in zip(signature.dense, firsts := first_columns(signature), firsts[1:], strict=False):
            ranges = [_common(self._columns[at], feature.name) for at in range(first, end)]
            positional = any(self._columns[at] and at not in self._id_columns for at in range(first, end))
            own = [each for each in self._fields if each.keys() <= set(range(first, end))]  # of this feature alone
            fields = tuple(reduce(overlap, [each[at] for each in own if at in each], None) for at in range(first, end))
            feature = replace(feature, positional=positional, fields=fields if any(fields) else ())
            dense.append(feature.with_ranges(ranges))
        sparse = tuple(self._limited(feature, at) for at, feature in enumerate(signature.sparse))
        return replace(signature, sparse=sparse, dense=tuple(dense))

    def _limited(self, feature: SparseFeature, at: int) -> SparseFeature:
        if ids := _common(self._lists[at], feature.name):
            feature = replace(feature, min_id=ids.min, ids=ids.max + 1)
        return replace(feature, max_length=min(filter(None, [feature.max_length, *self._lengths[at]]), default=None))


def _note(ranges: list[IdRange], valid: IdRange, offset: int, modulus: int) -> bool:
    """Of `id % modulus + offset`. With a modulus, every id has to do."""
    if modulus:
        return valid.min <= offset and offset + modulus - 1 <= valid.max
    ranges.append(IdRange(valid.min - offset, valid.max - offset))
    return True


def _fields(kinds: list[list[int]], rows: IdRange) -> dict[int, IdRange]:
    """By column, where one lookup reads `columns + offsets`: each field's ids end where the next one's begin.

    Columns that share an offset, or whose offsets are one apart, may only be shifted past special rows, and are then
    no fields. The least offset may be such a shift in every field.
    """
    starts = sorted(offset for column, offset, modulus in kinds if column and not modulus)
    if len({column for column, *_ in kinds}) != len(kinds) or len(starts) != len(kinds) or len(starts) < 2:
        return {}
    ends = dict(pairwise([*starts, rows.max + 1]))
    if starts[0] < 0 or any(after - before < 2 for before, after in pairwise(starts)):
        return {}
    return {column: IdRange(-starts[0], ends[start] - 1 - start) for column, start, _ in kinds}


def _common(ranges: list[IdRange], name: str) -> IdRange | None:
    if not ranges:
        return None
    common = IdRange(max(each.min for each in ranges), min(each.max for each in ranges))
    if common.max < max(common.min, 0):
        raise LoadError(f"no id of {name!r} from 0 up is in range for all the tables that it reaches")
    return common
