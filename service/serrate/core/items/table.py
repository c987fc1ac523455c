"""One table of items, decoded and checked: a file's, or what some deltas have changed. Plain data."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal, TypeAlias

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from serrate.core.flat import FlatTable
from serrate.core.rows import Array, Ints, Rows, offsets_of, ranges
from serrate.core.vocabulary import Vocabulary, Word

_ALIGNMENT = 64
_HOLES = 8  # for each item, in an array by id

ColumnKind: TypeAlias = Literal["number", "boolean", "text", "time", "null"]
"""What a column or its lists hold. One that has only nulls has no type of its own."""


class Header(msgspec.Struct):
    key: str
    sparse: list[str]
    dense: list[str]
    """Both in the model's order. The key is among them, unless the items are the columns of an output."""
    count: int
    unsigned: bool = False
    """Whether integer keys are spelled from 0 to 2^64."""
    is_csv: bool = False
    stand_in: int | None = None
    """The row for an unknown key, if the key's rule gives one. It may be one more row, after all the items."""
    kinds: dict[str, ColumnKind] = {}
    """The file's columns that a filter may name, but for the key."""
    next_order: int = 0
    """In a table of changes, the `order` that the next new item gets."""
    keys_digest: int | None = None
    """Two tables that agree in it have the same keys in the same rows."""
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
        self.rows = len(self._arrays["records"])
        """The stand-in included."""
        self.positions = Vocabulary(self._arrays["keys"].data)
        """From a key, as it is sent, to its row."""
        self.ids = self._arrays.get("ids")
        """(rows,) for a next-item model, each one's column of the output, or -1 where it has none."""
        self.hidden = self._arrays.get("hidden")
        """In a table of changes, the positions in earlier tables of the items that it replaces or removes."""
        self.order = self._arrays.get("order")
        """Likewise, (rows,) each one's place among all the items. One that was changed keeps its own."""
        self._record = _record_of(header)
        self.is_hexadecimal = "spelled" in self._arrays
        self._spelled = Vocabulary(self._arrays["spelled"].data) if self.is_hexadecimal else self.positions

    @staticmethod
    def laid_out(
        header: Header, parts: Sequence[Rows], keys: Vocabulary, spelled: Sequence[Word], file: Any, **more: Ints
    ) -> bytes:
        """Answers have hexadecimal keys as they are `spelled`. `more` are `ids`, `hidden` and `order`."""
        bags = [(part, part.index.ravel()) for part in parts]
        arrays: dict[str, Array] = {
            "keys": np.frombuffer(keys.table, np.uint8),
            "file": np.frombuffer(file, np.uint8),
            "offsets": offsets_of(np.concatenate([part.lengths[own] for part, own in bags])),
            "values": np.concatenate([part.values[part.positions(own)] for part, own in bags]),
            **more,
        }
        if weights := [part.weights[part.positions(own)] for part, own in bags if part.weights is not None]:
            arrays["weights"] = np.concatenate(weights)
        if spelled:
            arrays["spelled"] = np.frombuffer(Vocabulary.of(spelled).table, np.uint8)
        elif keys.integers and "order" not in more:
            ids = keys.as_integers()
            if ids.min() >= 0 and ids.max() < _HOLES * len(ids) + 2**20:
                arrays["by id"] = np.full(ids.max() + 1, -1, np.int32)
                arrays["by id"][ids] = np.arange(len(ids))
        header.keys_digest = xxh3_64_intdigest(
            arrays["keys"].data, xxh3_64_intdigest(arrays.get("spelled", arrays["keys"][:0]).data)
        )
        header.columns = [(column.dtype.str, list(column.shape[1:])) for column in parts[0].dense]
        records = np.zeros(sum(map(len, parts)), _record_of(header))
        for at in range(len(header.dense)):
            records[str(at)] = np.concatenate([part.dense[at] for part in parts])
        arrays["records"] = records.view(np.uint8).reshape(len(records), records.itemsize)
        chunks, size = list[Any](), 0
        for name, array in arrays.items():
            header.arrays[name] = size, array.dtype.str, list(array.shape)
            chunks += array.ravel().view(np.uint8).data, bytes(-array.nbytes % _ALIGNMENT)
            size += array.nbytes + len(chunks[-1])
        text = msgspec.json.encode(header)
        text += b" " * (-(8 + len(text)) % _ALIGNMENT)
        return b"".join([len(text).to_bytes(8, "little"), text, *chunks])

    def described(self) -> dict[str, Any]:
        """For the extension."""
        return {name: self._arrays.get(name) for name in ("by id", "offsets", "values", "weights", "records")}

    @property
    def record_offsets(self) -> list[int]:
        """Where each dense feature lies in an item's record."""
        fields: Any = self._record.fields
        return [fields[str(at)][1] for at in range(len(self.header.dense))]

    @cached_property
    def as_in_the_file(self) -> Any:
        """Its rows before any rule, as an Arrow table. It copies nothing."""
        import pyarrow as pa

        return pa.ipc.open_stream(pa.py_buffer(self._arrays["file"].data)).read_all()

    def find(self, word: Word) -> int | None:
        return self.positions.find_in_any_form(word)

    def find_all(self, words: Sequence[Word]) -> Ints:
        return self.positions.find_all(words)

    def keys_at(self, rows: Ints) -> list[Word]:
        return self._spelled.words(rows)

    @property
    def integer_keys(self) -> Ints:
        return self.positions.as_integers()

    def spans(self, rows: Ints) -> tuple[Ints, Ints]:
        """(rows, sparse features) where each bag starts, and its length."""
        width, offsets = len(self.header.sparse), self._arrays["offsets"]
        bags = rows[:, None] * width + np.arange(width)
        return (starts := offsets[bags]), offsets[bags + 1] - starts

    def ids_in(self, starts: Ints, lengths: Ints) -> tuple[Ints, Array | None]:
        """Those of some bags, with their weights."""
        at, weights = ranges(starts, lengths), self._arrays.get("weights")
        return self._arrays["values"][at], None if weights is None else weights[at]

    def records(self, rows: Ints | slice) -> Array:
        """(rows,) each with a field for each dense feature, which is named by its place in `Header.dense`."""
        held = self._arrays["records"]
        return (held[rows] if isinstance(rows, slice) else held.take(rows, 0)).view(self._record)[:, 0]


class NumberedTable:
    """Stands for the table of a next-item model that has no file: its items are the columns of an output."""

    hidden = order = None

    def __init__(self, key: str, columns: int, words: Vocabulary | None = None, is_hexadecimal: bool = False) -> None:
        self.rows = columns if words is None else min(columns, len(words))
        self.header, self._words, self.is_hexadecimal = Header(key, [], [], self.rows), words, is_hexadecimal

    @property
    def ids(self) -> Ints:
        return np.arange(self.rows)

    @property
    def integer_keys(self) -> Ints:
        return self.ids if self._words is None else self._words.as_integers()[: self.rows]

    def find(self, word: Word) -> int | None:
        row = word if self._words is None else self._words.find_in_any_form(word)
        return row if isinstance(row, int) and 0 <= row < self.rows else None

    def find_all(self, words: Sequence[Word]) -> Ints:
        if self._words is None:
            return np.array([-1 if (row := self.find(word)) is None else row for word in words], np.int64)
        return np.where((rows := self._words.find_all(words)) < self.rows, rows, -1)

    def keys_at(self, rows: Ints) -> list[Word]:
        keys: list[Any] = rows.tolist() if self._words is None else self._words.words(rows)
        return [f"{key % 2**64:x}" for key in keys] if self.is_hexadecimal else keys


def _record_of(header: Header) -> np.dtype[Any]:
    fields = [(str(at), dtype, tuple(shape)) for at, (dtype, shape) in enumerate(header.columns)]
    return np.dtype(fields or [("none", "u1", ())], align=True)
