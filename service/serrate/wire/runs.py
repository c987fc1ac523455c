"""Gathers the strict reader's sparse values as bytes, so that NumPy is called once a request, not once a feature."""

import operator
import struct
from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np
from msgspec.structs import astuple

from serrate.rows import Array, Ints, offsets_of
from serrate.wire.numbers import FLOAT32, INT64, PACKED_DTYPES, Unsigned, nowhere, pack_ids, to_floats
from serrate.wire.structs import Weighted

ONE = struct.pack("q", 1)
UNIT_WEIGHT = struct.pack("f", 1.0)


class Unusual(Exception):
    """The request is wrong, or spelled in a way that only the general reader takes."""


def flatten(lists: Iterable[Any]) -> list[Any]:
    return reduce(operator.iadd, lists, [])


def unpacked(packed: Any) -> Array:
    array = np.frombuffer(packed.data, PACKED_DTYPES[packed.dtype])
    if packed.shape is not None and packed.shape != [len(array)]:
        raise Unusual
    return array


def int64_bytes(integers: Any) -> bytes:
    """A list or a packed array of integers."""
    if type(integers) is list:
        return pack_ids(integers)
    data: bytes = integers.data
    if integers.dtype == "int64" and not len(data) % 8 and integers.shape in (None, [len(data) // 8]):
        return data
    return widened(unpacked(integers))


def widened(integers: Array) -> bytes:
    return Unsigned(integers.data) if integers.dtype == np.uint64 else integers.astype(INT64).tobytes()


class Runs:
    """Bags, in the order in which they are added."""

    __slots__ = ("claims", "lengths", "values", "weights")

    def __init__(self, weighted: bool) -> None:
        self.values: list[bytes] = []  # int64
        self.lengths: list[bytes] = []  # int64, a run for each of `values`
        self.weights: list[bytes] | None = [] if weighted else None  # float32, likewise
        self.claims = False  # whether any lengths are the caller's word, and not counted here

    def add_cells(self, cells: Sequence[Any]) -> None:
        """A bag from each cell, which is one row's value."""
        if not cells or type(cells[0]) is int:
            try:
                return self._add(pack_ids(cells), ONE * len(cells))
            except struct.error:
                pass  # not all of them are bare ids
        weights = None
        try:
            lengths = list(map(len, cells))
        except TypeError:
            cells = [(cell,) if type(cell) is int else () if cell is None else cell for cell in cells]
            if self.weights is not None:
                cells, weights = split_weights(cells)
            lengths = list(map(len, cells))
        packed_lengths = ONE * len(lengths) if lengths.count(1) == len(lengths) else pack_ids(lengths)
        return self._add(pack_ids(flatten(cells)), packed_lengths, weights)

    def add_empty(self, bags: int) -> None:
        self._add(b"", bytes(8 * bags))

    def add_packed_columns(self, columns: Sequence[Any]) -> int | None:
        """Columns of one id a row, all packed alike, in one step. Returns their rows, or None if they are not such."""
        if not columns or type(columns[0]) is list or columns[0].dtype is None or list in set(map(type, columns)):
            return None
        *flat_fields, dtypes, data, shapes = zip(*map(astuple, columns), strict=True)
        count = len(columns)
        if flat_fields.count((None,) * count) != len(flat_fields) or dtypes.count(dtypes[0]) != count:
            return None
        dtype = PACKED_DTYPES[dtypes[0]]
        if None in data:
            raise Unusual
        rows, spare = divmod(len(data[0]), dtype.itemsize)
        if spare or len(set(map(len, data))) != 1 or shapes.count(None) + shapes.count([rows]) != count:
            raise Unusual
        values = b"".join(data)
        self._add(values if dtype == INT64 else widened(np.frombuffer(values, dtype)), ONE * rows * count)
        return rows

    def add_column(self, column: Any, weighted: bool) -> int:
        """A flat form or a packed column. Returns its number of rows."""
        if column.values is None:
            if not (column.lengths is column.offsets is column.weights is None) or None in (column.dtype, column.data):
                raise Unusual
            values = int64_bytes(column)
            self._add(values, ONE * (len(values) // 8))
            return len(values) // 8
        if not (column.dtype is column.data is column.shape is None):
            raise Unusual
        values, weights = int64_bytes(column.values), None
        if column.offsets is None:
            if column.lengths is None:
                raise Unusual
            lengths = int64_bytes(column.lengths)
        else:
            offsets = np.frombuffer(int64_bytes(column.offsets), INT64)
            if column.lengths is not None or not len(offsets) or offsets[0]:
                raise Unusual
            lengths = (offsets[1:] - offsets[:-1]).tobytes()
        if column.weights is not None:
            sent = column.weights if type(column.weights) is list else unpacked(column.weights)
            if not weighted or len(sent) != len(values) // 8:
                raise Unusual
            weights = pack_weights(sent) if type(sent) is list else to_floats(sent, "float32", nowhere).tobytes()
        self._add(values, lengths, weights)
        self.claims = True
        return len(lengths) // 8

    def arrays(self) -> tuple[Ints, Array | None, Ints]:
        """Values, weights and lengths."""
        values, lengths = np.frombuffer(b"".join(self.values), INT64), np.frombuffer(b"".join(self.lengths), INT64)
        if self.claims:
            # Read as unsigned, a negative length is a huge one. With those gone, no sum overflows.
            if np.count_nonzero(lengths.view(np.uint64) > len(values)):
                raise Unusual
            ends = [end // 8 for end in accumulate(map(len, self.lengths))]
            if (offsets_of(lengths).take(ends) * 8).tolist() != list(accumulate(map(len, self.values))):
                raise Unusual
        if self.weights is None:
            return values, None, lengths
        return values, to_floats(np.frombuffer(b"".join(self.weights), FLOAT32), "float32", nowhere), lengths

    def unsigned(self) -> Array | None:
        """(ids,): which values were sent as unsigned numbers. None if none were."""
        marks = [type(run) is Unsigned for run in self.values]
        return np.array(marks).repeat([len(run) // 8 for run in self.values]) if any(marks) else None

    def _add(self, values: bytes, lengths: bytes, weights: bytes | None = None) -> None:
        self.values.append(values)
        self.lengths.append(lengths)
        if self.weights is not None:
            self.weights.append(weights or UNIT_WEIGHT * (len(values) // 8))


def pack_weights(weights: Sequence[float]) -> bytes:
    return struct.pack(f"{len(weights)}f", *weights)


def split_weights(cells: Sequence[Any]) -> tuple[list[Any], bytes]:
    """Each cell's ids, and the weights of all of them."""
    ids = [cell.values if type(cell) is Weighted else cell for cell in cells]
    weights = [cell.weights if type(cell) is Weighted else (1.0,) * len(cell) for cell in cells]
    if list(map(len, ids)) != list(map(len, weights)):
        raise Unusual
    return ids, pack_weights(flatten(weights))
