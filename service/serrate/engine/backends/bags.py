"""The host's share of a group of lookups: from a batch's ids to the rows of a matrix, bag by bag."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from serrate.core.dense import ColumnPicker
from serrate.core.rows import Array, Ints, Rows, offsets_of, ranges
from serrate.graph.lookup import LookupGroup
from serrate.graph.program import Program


class MatrixRead(NamedTuple):
    """The vectors that it gives lie in the order of the group's result."""

    ids: Ints  # (ids,) rows of the matrix
    offsets: Ints | None = None  # (bags + 1,); None where each id is a vector by itself
    weights: Array | None = None  # (ids,)
    bags: Ints | None = None  # (vectors,) each one's bag; None where that is each bag in turn


def reader(group: LookupGroup, program: Program, first_rows: Mapping[str, int]) -> Callable[[Rows], MatrixRead]:
    first = group.lookups[0]
    read: Callable[[Rows], MatrixRead]
    if not first.reads_lists:
        read = _Columns(group, first_rows)
    elif first.pooling == "none":
        read = _Sequence(group, first_rows[first.table.name])
    else:
        read = _PooledLists(group, program, first_rows)
    if first.skipped_row is None:
        return read
    skipped = first_rows[first.table.name] + first.skipped_row
    return lambda rows: _without(read(rows), skipped)


class _PooledLists:
    """Pools each distinct bag once, and then gives every row its bags with one gather."""

    def __init__(self, group: LookupGroup, program: Program, first_rows: Mapping[str, int]) -> None:
        features, sources = len(program.signature.sparse), [each.sources[0] for each in group.lookups]
        columns = [source.feature for source in sources]

        def by_feature(numbers: Any) -> Ints:
            spread = np.ones(features, np.int64)
            spread[columns] = numbers
            return spread

        self._weighted = group.lookups[0].weighted
        self._columns = slice(None) if columns == list(range(features)) else np.array(columns)
        self._reads = None if len(columns) == features else np.isin(np.arange(features), columns)
        self._shifts = by_feature([first_rows[each.table.name] + each.sources[0].offset for each in group.lookups])
        self._moduli = by_feature([source.modulus for source in sources]) if sources[0].modulus else None
        tables = [program.weights[name].float().numpy() for e in group.lookups if (name := e.position_weights)]
        self._position_weights = np.concatenate(tables) if tables else None
        self._first_weights = by_feature(offsets_of(np.array(list(map(len, tables))))[:-1] if tables else 0)

    def __call__(self, rows: Rows) -> MatrixRead:
        values, weights, lengths, features = rows.values, rows.weights, rows.lengths, rows.features
        index, weights = rows.index[:, self._columns], weights if self._weighted else None
        if self._reads is not None:
            read = self._reads[features]
            kept = read.repeat(lengths)
            values, lengths, features = values[kept], lengths[read], features[read]
            weights = None if weights is None else weights[kept]
            index = (read.cumsum() - 1)[index]
        if self._moduli is not None:
            values = values % self._moduli[features].repeat(lengths)
        if self._position_weights is not None:
            weights = self._position_weights[ranges(self._first_weights[features], lengths)]
        ids = values + self._shifts[features].repeat(lengths)
        return MatrixRead(ids, offsets_of(lengths), None if weights is None else np.array(weights), index.flatten())


class _Sequence:
    """One list feature, unpooled. A slot of zeros is an empty bag."""

    def __init__(self, group: LookupGroup, first_row: int) -> None:
        (self._spec,), self._first_row = group.lookups, first_row

    def __call__(self, rows: Rows) -> MatrixRead:
        spec, source = self._spec, self._spec.sources[0]
        bags = rows.index[:, source.feature]
        lengths = np.minimum(rows.lengths[bags], spec.pad_to) if spec.pad_to else rows.lengths[bags]
        ids = source.rows_for(rows.values[ranges(offsets_of(rows.lengths)[bags], lengths)]) + self._first_row
        if not spec.pad_to:
            return MatrixRead(ids)
        filled = (np.arange(spec.pad_to) < lengths[:, None]).ravel()
        if spec.pad_row is None:
            return MatrixRead(ids, offsets_of(filled))
        padded = np.full(len(filled), self._first_row + spec.pad_row)
        padded[filled] = ids
        return MatrixRead(padded)


class _Columns:
    def __init__(self, group: LookupGroup, first_rows: Mapping[str, int]) -> None:
        sources = [source for each in group.lookups for source in each.sources]
        self._pick = ColumnPicker([(source.feature, source.column or 0) for source in sources])
        self._shifts = np.array([first_rows[e.table.name] + s.offset for e in group.lookups for s in e.sources])
        self._moduli = np.array([source.modulus for source in sources])
        self._hashed = np.flatnonzero(self._moduli)
        pooled = group.lookups[0].pooling != "none"
        self._lengths = np.array([len(each.sources) for each in group.lookups]) if pooled else None

    def __call__(self, rows: Rows) -> MatrixRead:
        count, columns = len(rows.index), self._pick(rows.dense)
        ids = np.concatenate(columns, 1, dtype=np.int64, casting="unsafe")  # which cuts a float's fraction off
        if len(self._hashed):
            ids[:, self._hashed] %= self._moduli[self._hashed]
        ids += self._shifts
        return MatrixRead(ids.ravel(), None if self._lengths is None else offsets_of(np.tile(self._lengths, count)))


def _without(read: MatrixRead, row: int) -> MatrixRead:
    kept = read.ids != row
    weights = None if read.weights is None else read.weights[kept]
    return MatrixRead(read.ids[kept], offsets_of(kept)[read.offsets], weights, read.bags)
