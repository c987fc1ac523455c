"""Moves the check of an index from its guard to the decoder, wherever the index is a feature's own id."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from serrate.errors import LoadError
from serrate.ir.nodes import calls
from serrate.ir.operators import guard
from serrate.ir.program import Draft, Program, Results, results_of, set_results
from serrate.passes.analysis.analyse import batches_of, first_columns
from serrate.passes.analysis.facts import Facts, constant_of, facts, size_of
from serrate.passes.analysis.sizes import ROWS
from serrate.passes.guards import flag_of
from serrate.signature import IdRange, Signature, SparseFeature


def derive_ranges(program: Program) -> Program:
    """A guard goes once decoding, or the graph's own arithmetic, keeps all of its index in range."""
    draft, limits = Draft(program), _Limits()
    for node in [node for node in calls(draft.graph) if node.target is guard]:
        args: Any = node.args
        index, size = facts(args[0]), constant_of(args[1])
        numbered = index.row_numbers and index.row_numbers[1] == 1
        own_rows = numbered and batches_of(program.graph).same(size_of(args[1]), ROWS)
        if own_rows or (size and limits.cover(index, IdRange(-size if args[2] else 0, size - 1))):
            tensors, flags = results_of(draft.graph)
            set_results(draft.graph, Results(tensors, tuple(flag for flag in flags if flag is not flag_of(node))))
            node.replace_all_uses_with(args[0])
    return draft.finish(signature=limits.applied_to(program.signature))


class _Limits:
    def __init__(self) -> None:
        self._lists: dict[int, list[IdRange]] = defaultdict(list)
        self._columns: dict[int, list[IdRange]] = defaultdict(list)
        self._lengths: dict[int, list[int]] = defaultdict(list)

    def cover(self, index: Facts, valid: IdRange) -> bool:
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
        return bool(covered) and all(covered)

    def applied_to(self, signature: Signature) -> Signature:
        dense = []
        for feature, first, end in zip(signature.dense, firsts := first_columns(signature), firsts[1:], strict=False):
            dense.append(feature.with_ranges([_common(self._columns[at], feature.name) for at in range(first, end)]))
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


def _common(ranges: list[IdRange], name: str) -> IdRange | None:
    if not ranges:
        return None
    common = IdRange(max(each.min for each in ranges), min(each.max for each in ranges))
    if common.max < max(common.min, 0):
        raise LoadError(f"no id of {name!r} from 0 up is in range for all the tables that it reaches")
    return common
