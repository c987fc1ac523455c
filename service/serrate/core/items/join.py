"""Makes a model's rows from stored items and from what a request sent."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from operator import itemgetter

import numpy as np

from serrate.core.dense import DenseBlocks
from serrate.core.items.stored import Items
from serrate.core.items.table import ItemTable
from serrate.core.rows import Array, Ints, Rows, WholeItems
from serrate.core.signature import Shapes, Signature

Gaps = Mapping[str, Array] | None


def only(signature: Signature, names: Collection[str]) -> Signature:
    """For decoding those features by themselves."""
    sparse, dense = (tuple(f for f in group if f.name in names) for group in (signature.sparse, signature.dense))
    return replace(signature, sparse=sparse, dense=dense, shapes=Shapes())  # type: ignore[arg-type]


class Join:
    def __init__(self, items: Items, signature: Signature, admit_ids: Callable[[int], object] = int) -> None:
        """`admit_ids` may refuse the number of stored ids before they are gathered."""
        self.items, self._signature, self._admit_ids = items, signature, admit_ids
        self._header, places = items.tables[0].header, {feature.name: at for at, feature in enumerate(signature.sparse)}
        self._stored = np.array([places[name] for name in self._header.sparse], np.int64)
        fields = {name: str(at) for at, name in enumerate(self._header.dense)}
        self._fields = {at: (f.name, fields[f.name]) for at, f in enumerate(signature.dense) if f.name in fields}
        """By place in `Signature.dense`, each stored feature's name and its field in a record."""
        self._of_user = frozenset(signature.features) - items.features

    def __call__(self, rows: Rows, positions: Ints, gaps: Gaps = None) -> Rows:
        """`gaps` say which rows take each stored feature from their item. By default all do."""
        stored = self.items.features
        kept = () if gaps is None else [name for name in stored if not gaps[name].any()]
        shared = rows.shared - stored.difference(kept)
        return Rows(*self._bags(rows, positions, gaps), self._blocks(rows, positions, gaps), shared)

    def for_one_row(self, row: Rows, positions: Ints) -> Rows:
        """Each of those items, with the other features of the first of `row`."""
        index, dense = row.index[:1].repeat(len(positions), 0), row.dense.map(partial(_repeated, count=len(positions)))
        rows = Rows(row.values, row.weights, row.lengths, row.features, index, dense)
        bags, dense = self._bags(rows, positions, None), self._blocks(rows, positions, None)
        return Rows(*bags, dense, self._of_user, items=WholeItems(self.items.names, positions))

    def for_pairs(self, rows: Rows, users: Ints, positions: Ints) -> Rows:
        """Each of those items, with the other features of its own user among `rows`."""
        dense = rows.dense.map(itemgetter(users))
        return self(replace(rows, index=rows.index[users], dense=dense, shared=frozenset()), positions)

    def _bags(self, rows: Rows, positions: Ints, gaps: Gaps) -> tuple[Ints, Array | None, Ints, Ints, Ints]:
        if not self._header.sparse:
            return rows.values, rows.weights, rows.lengths, rows.features, rows.index
        taken = np.ones((len(positions), len(self._stored)), np.bool_)
        if gaps is not None:
            taken = np.stack([gaps[name] for name in self._header.sparse], 1)
        parts, bags, ids = [(rows.values, rows.weights, rows.lengths)], np.empty(taken.shape, np.int64), 0
        for table, at, own in self.items.split(positions):
            starts, lengths = table.spans(own)
            lengths = (lengths * taken[at]).ravel()
            self._admit_ids(ids := ids + int(lengths.sum()))
            bags[at] = sum(len(part[2]) for part in parts) + np.arange(len(lengths)).reshape(starts.shape)
            parts.append((*table.ids_in(starts.ravel(), lengths), lengths))
        index, weights = rows.index.copy(), None
        index[:, self._stored] = np.where(taken, bags, index[:, self._stored])
        if self._signature.weighted:
            weights = np.concatenate([np.ones(len(own), np.float32) if w is None else w for own, w, _ in parts])
        features = np.concatenate([rows.features, np.tile(self._stored, len(positions))])
        values, _, all_lengths = zip(*parts, strict=True)
        return np.concatenate(values), weights, np.concatenate(all_lengths), features, index

    def _blocks(self, rows: Rows, positions: Ints, gaps: Gaps) -> DenseBlocks:
        if not self._header.dense:
            return rows.dense
        records, blocks = self.items.gather(positions, ItemTable.records), list(rows.dense.blocks)
        dense = DenseBlocks(blocks, rows.dense.layout)
        for block in {dense.layout.places[at][0] for at in self._fields}:
            blocks[block] = blocks[block].copy()
        for at, (name, field) in self._fields.items():
            taken = ... if gaps is None else gaps[name]
            dense[at][taken] = records[field][taken]
        return dense


def _repeated(block: Array, count: int) -> Array:
    """Its first row, which is not copied. `np.broadcast_to` takes several times as long."""
    row = np.ascontiguousarray(block[:1])
    view: Array = np.ndarray((count, *row.shape[1:]), row.dtype, row, 0, (0, *row.strides[1:]))
    view.flags.writeable = False
    return view
