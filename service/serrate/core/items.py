"""A model's stored items, decoded and checked, and the way that they join a request's rows. Plain data."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from serrate.core.dense import DenseBlocks, layout_of
from serrate.core.flat import FlatTable
from serrate.core.rows import Array, Ints, Rows, offsets_of, ranges
from serrate.core.signature import Shapes, Signature
from serrate.core.vocabulary import Vocabulary, Word

_ALIGNMENT = 64
_HOLES = 8  # for each item, in an array by id

Gaps = Mapping[str, Array] | None


class Header(msgspec.Struct):
    key: str
    sparse: list[str]
    dense: list[str]
    """Both in the model's order. The key is among them."""
    count: int
    unsigned: bool = False
    """Whether integer keys are spelled from 0 to 2^64."""
    stand_in: int | None = None
    """The row for an unknown key, if the key's rule gives one. It may be one more row, after all the items."""
    columns: list[tuple[str, list[int]]] = []
    """Each dense feature's dtype and shape. An item has them all in one record, so that is one read from memory."""
    arrays: dict[str, tuple[int, str, list[int]]] = {}
    """Where each starts after the header, its dtype and its shape."""


class ItemTable(FlatTable):
    """The size of its header, the header, and then its arrays. Bags lie item after item."""

    def __init__(self, table: Any) -> None:
        super().__init__(table)
        size = int.from_bytes(self.table[:8], "little")
        self.header = header = msgspec.json.decode(self.table[8 : 8 + size], type=Header)
        self._arrays = {
            name: np.frombuffer(self.table, dtype, math.prod(shape), 8 + size + start).reshape(shape)
            for name, (start, dtype, shape) in header.arrays.items()
        }
        self.features = frozenset([*header.sparse, *header.dense])
        self.positions = Vocabulary(self._arrays["keys"].data)
        """From a key, as it is sent, to its item."""
        self.positions_by_id = self._arrays.get("by id")
        """The same as an array with -1 in its holes, where the keys are small integers."""
        self._record = _record_of(header)
        self.row_values = sum(math.prod(shape) for _, shape in header.columns)
        """How many dense values an item has."""
        self.as_in_the_file = self._arrays["file"].data
        """Its rows before any rule, as an Arrow stream."""
        self._spelled = Vocabulary(self._arrays["spelled"].data) if "spelled" in self._arrays else self.positions

    @staticmethod
    def laid_out(
        header: Header, parts: Sequence[Rows], keys: Sequence[Word], spelled: Sequence[Word], file: Any
    ) -> bytes:
        """`keys` are distinct. Answers have them as they are `spelled`."""
        bags = [(part, part.index.ravel()) for part in parts]
        arrays: dict[str, Array] = {
            "keys": np.frombuffer(Vocabulary.of(keys).table, np.uint8),
            "file": np.frombuffer(file, np.uint8),
            "offsets": offsets_of(np.concatenate([part.lengths[own] for part, own in bags])),
            "values": np.concatenate([part.values[part.positions(own)] for part, own in bags]),
        }
        if weights := [part.weights[part.positions(own)] for part, own in bags if part.weights is not None]:
            arrays["weights"] = np.concatenate(weights)
        if isinstance(spelled[0], str) and not isinstance(keys[0], str):
            arrays["spelled"] = np.frombuffer(Vocabulary.of(spelled).table, np.uint8)
        elif isinstance(keys[0], int) and 0 <= int(min(keys)) <= int(max(keys)) < _HOLES * len(keys) + 2**20:
            arrays["by id"] = np.full(int(max(keys)) + 1, -1, np.int32)
            arrays["by id"][np.array(keys)] = np.arange(len(keys))
        header.columns = [(column.dtype.str, list(column.shape[1:])) for column in parts[0].dense]
        records = np.zeros(sum(map(len, parts)), _record_of(header))
        for at in range(len(header.dense)):
            records[str(at)] = np.concatenate([part.dense[at] for part in parts])
        arrays["records"] = records.view(np.uint8).reshape(len(records), -1)
        chunks, size = list[Any](), 0
        for name, array in arrays.items():
            header.arrays[name] = size, array.dtype.str, list(array.shape)
            chunks += array.ravel().view(np.uint8).data, bytes(-array.nbytes % _ALIGNMENT)
            size += array.nbytes + len(chunks[-1])
        text = msgspec.json.encode(header)
        text += b" " * (-(8 + len(text)) % _ALIGNMENT)
        return b"".join([len(text).to_bytes(8, "little"), text, *chunks])

    def __len__(self) -> int:
        return self.header.count

    def described(self, places: Mapping[str, int]) -> dict[str, Any]:
        """For the extension, which knows a feature by its place."""
        header = self.header
        fields: Any = self._record.fields
        return {
            "key": places[header.key],
            "stand_in": header.stand_in,
            "sparse": [places[name] for name in header.sparse],
            "dense": [(places[name], fields[str(at)][1]) for at, name in enumerate(header.dense)],
            **{name: self._arrays.get(name) for name in ("by id", "offsets", "values", "weights", "records")},
        }

    def keys_at(self, positions: Ints) -> list[Word]:
        keys = list(map(self._spelled.word, positions.tolist()))
        return [int(key) % 2**64 for key in keys] if self.header.unsigned else keys

    def positions_of(self, keys: Sequence[Word]) -> Ints:
        """Of those that it has."""
        return np.array([at for at in map(self.positions.find, keys) if at is not None], np.int64)

    def spans(self, positions: Ints) -> tuple[Ints, Ints]:
        """(items x sparse features,) where each bag starts, and its length."""
        width, offsets = len(self.header.sparse), self._arrays["offsets"]
        bags = (positions[:, None] * width + np.arange(width)).ravel()
        return (starts := offsets[bags]), offsets[bags + 1] - starts

    def ids(self, starts: Ints, lengths: Ints) -> tuple[Ints, Array | None]:
        """With their weights."""
        at, weights = ranges(starts, lengths), self._arrays.get("weights")
        return self._arrays["values"][at], None if weights is None else weights[at]

    def dense(self, positions: Ints | None = None) -> dict[str, Array]:
        """Each dense feature of those items, or of all, as a view that need not be contiguous."""
        held = self._arrays["records"]
        records = (held[: len(self)] if positions is None else held.take(positions, 0)).view(self._record)[:, 0]
        return {name: records[str(at)] for at, name in enumerate(self.header.dense)}


def _record_of(header: Header) -> np.dtype[Any]:
    fields = [(str(at), dtype, tuple(shape)) for at, (dtype, shape) in enumerate(header.columns)]
    return np.dtype(fields or [("none", "u1", ())], align=True)


def only(signature: Signature, names: Collection[str]) -> Signature:
    """For decoding those features by themselves."""
    sparse, dense = (tuple(f for f in group if f.name in names) for group in (signature.sparse, signature.dense))
    return replace(signature, sparse=sparse, dense=dense, shapes=Shapes())  # type: ignore[arg-type]


class Join:
    """Makes rows of the `whole` signature from stored items, and from rows that have the features of `given`."""

    def __init__(
        self, table: ItemTable, given: Signature, whole: Signature, admit_ids: Callable[[int], object] = int
    ) -> None:
        """`admit_ids` may refuse the number of stored ids before they are gathered."""
        self._admit_ids, self._layout = admit_ids, layout_of([(f.shape, f.array_dtype) for f in whole.dense])
        places = {feature.name: at for at, feature in enumerate(whole.sparse)}
        self.table, self._whole = table, whole
        self._given = np.array([places[feature.name] for feature in given.sparse], np.int64)
        self._stored = np.array([places[name] for name in table.header.sparse], np.int64)
        self._dense = {feature.name: at for at, feature in enumerate(given.dense)}

    def __call__(self, rows: Rows, positions: Ints, gaps: Gaps = None) -> Rows:
        """`gaps` say which rows take each stored feature from their item. By default all do."""
        stored = self.table.features
        kept = () if gaps is None else [name for name in stored if not gaps[name].any()]
        shared = rows.shared - stored.difference(kept)
        return Rows(*self._bags(rows, positions, gaps), self._blocks(rows, positions, gaps), shared)

    def _bags(self, rows: Rows, positions: Ints, gaps: Gaps) -> tuple[Ints, Array | None, Ints, Ints, Ints]:
        table, count = self.table, len(positions)
        if not table.header.sparse:
            return rows.values, rows.weights, rows.lengths, rows.features, rows.index
        starts, lengths = table.spans(positions)
        if gaps is not None:
            taken = np.stack([gaps[name] for name in table.header.sparse], 1)
            lengths = lengths * taken.ravel()
        self._admit_ids(int(lengths.sum()))
        values, weights = table.ids(starts, lengths)
        index = np.empty((count, len(self._whole.sparse)), np.int64)
        index[:, self._given] = rows.index
        bags = np.arange(len(rows.lengths), len(rows.lengths) + len(lengths)).reshape(count, len(self._stored))
        if gaps is not None:
            bags = np.where(taken, bags, index[:, self._stored])
        index[:, self._stored] = bags
        if self._whole.weighted:
            pairs = (rows.weights, rows.values), (weights, values)
            weights = np.concatenate([np.ones(len(ids), np.float32) if own is None else own for own, ids in pairs])
        features = np.concatenate([self._given[rows.features], np.tile(self._stored, count)])
        return np.concatenate([rows.values, values]), weights, np.concatenate([rows.lengths, lengths]), features, index

    def _blocks(self, rows: Rows, positions: Ints, gaps: Gaps) -> DenseBlocks:
        stored, dense = self.table.dense(positions), []
        for name in (feature.name for feature in self._whole.dense):
            dense.append(np.ascontiguousarray(stored[name]) if name in stored else rows.dense[self._dense[name]])
            if gaps is not None and name in stored:
                dense[-1][~gaps[name]] = rows.dense[self._dense[name]][~gaps[name]]
        return DenseBlocks.of(dense, None if self._whole.free_widths else self._layout)

    def for_one_row(self, row: Rows, positions: Ints) -> Rows:
        """Each of those items, with the other features of the first of `row`."""
        firsts = np.zeros(len(positions), np.int64)
        dense = row.dense.map(lambda block: np.broadcast_to(block[:1], (len(firsts), *block.shape[1:])))
        shared = frozenset(self._whole.features)
        return self(replace(row, index=row.index[firsts], dense=dense, shared=shared), positions)
