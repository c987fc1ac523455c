"""A model's stored items, decoded and checked, and the way that they join a request's rows. Plain data."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from serrate.dense import DenseBlocks
from serrate.flat import FlatTable
from serrate.rows import Array, Ints, Rows, offsets_of, ranges
from serrate.signature import Shapes, Signature
from serrate.vocabulary import Vocabulary, Word

_ALIGNMENT = 64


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
        self._spelled = Vocabulary(self._arrays["spelled"].data) if "spelled" in self._arrays else self.positions

    @staticmethod
    def laid_out(header: Header, parts: Sequence[Rows], keys: bytes, spelled: bytes | None) -> bytes:
        """`keys` is a vocabulary's table. So is `spelled`, where answers spell the keys another way."""
        bags = [(part, part.index.ravel()) for part in parts]
        arrays: dict[str, Array] = {
            "keys": np.frombuffer(keys, np.uint8),
            "offsets": offsets_of(np.concatenate([part.lengths[own] for part, own in bags])),
            "values": np.concatenate([part.values[part.positions(own)] for part, own in bags]),
        }
        if weights := [part.weights[part.positions(own)] for part, own in bags if part.weights is not None]:
            arrays["weights"] = np.concatenate(weights)
        if spelled:
            arrays["spelled"] = np.frombuffer(spelled, np.uint8)
        for at, name in enumerate(header.dense):
            arrays[f"dense {name}"] = np.concatenate([part.dense[at] for part in parts])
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

    def dense(self, name: str) -> Array:
        return self._arrays[f"dense {name}"]


def only(signature: Signature, names: Collection[str]) -> Signature:
    """For decoding those features by themselves."""
    sparse, dense = (tuple(f for f in group if f.name in names) for group in (signature.sparse, signature.dense))
    return replace(signature, sparse=sparse, dense=dense, shapes=Shapes())  # type: ignore[arg-type]


class Join:
    """Makes rows of the `whole` signature from stored items, and from rows that have the features of `given`."""

    def __init__(self, table: ItemTable, given: Signature, whole: Signature) -> None:
        places = {feature.name: at for at, feature in enumerate(whole.sparse)}
        self.table, self._whole = table, whole
        self._given = np.array([places[feature.name] for feature in given.sparse], np.int64)
        self._stored = np.array([places[name] for name in table.header.sparse], np.int64)
        self._dense = {feature.name: at for at, feature in enumerate(given.dense)}

    def __call__(self, rows: Rows, positions: Ints, gaps: Mapping[str, Array] | None = None) -> Rows:
        """`gaps` say which rows take each stored feature from their item. By default all do."""
        table, count = self.table, len(positions)
        starts, lengths = table.spans(positions)
        values, weights = table.ids(starts, lengths)
        index = np.empty((count, len(self._whole.sparse)), np.int64)
        index[:, self._given] = rows.index
        bags = np.arange(len(rows.lengths), len(rows.lengths) + len(lengths)).reshape(count, len(self._stored))
        if gaps is not None and bags.size:
            bags = np.where(np.stack([gaps[name] for name in table.header.sparse], 1), bags, index[:, self._stored])
        index[:, self._stored] = bags
        if self._whole.weighted:
            pairs = (rows.weights, rows.values), (weights, values)
            weights = np.concatenate([np.ones(len(ids), np.float32) if own is None else own for own, ids in pairs])
        dense = []
        for name in (feature.name for feature in self._whole.dense):
            dense.append(
                table.dense(name).take(positions, 0) if name in table.features else rows.dense[self._dense[name]]
            )
            if gaps is not None and name in table.features:
                dense[-1][~gaps[name]] = rows.dense[self._dense[name]][~gaps[name]]
        return Rows(
            np.concatenate([rows.values, values]),
            weights,
            np.concatenate([rows.lengths, lengths]),
            np.concatenate([self._given[rows.features], np.tile(self._stored, count)]),
            index,
            DenseBlocks.of(dense),
            rows.shared - {name for name in table.features if gaps is None or gaps[name].any()},
        )

    def for_one_row(self, row: Rows, positions: Ints) -> Rows:
        """Each of those items, with the other features of the first of `row`."""
        firsts = np.zeros(len(positions), np.int64)
        dense = row.dense.map(lambda block: np.broadcast_to(block[:1], (len(firsts), *block.shape[1:])))
        shared = frozenset(feature.name for feature in self._whole.features.values())
        return self(replace(row, index=row.index[firsts], dense=dense, shared=shared), positions)
