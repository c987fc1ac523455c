"""The fast reader. It takes the common spellings and explains nothing: the general reader gets whatever it refuses."""

import math
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import chain, compress
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import astuple

from serrate.errors import IdOutOfRange, InvalidRequest
from serrate.rows import Array, Ints, Rows
from serrate.rules import RuleUses
from serrate.signature import DenseFeature, Signature
from serrate.wire.assemble import NO_PATHS, Assembler
from serrate.wire.convert import Converter
from serrate.wire.numbers import INT64, PACKED_DTYPES, Locate, Numbers, Unsigned, nowhere, pack_ids, to_dense
from serrate.wire.request import Encoding, Request
from serrate.wire.runs import Runs, Unusual, flatten
from serrate.wire.structs import ABSENT, Weighted, dense_columns, envelope

WIDE = 64  # sparse features past which rows mostly leave them out, and a dict beats a struct
CACHED_CELLS = 8192  # layouts up to this size are kept
FEW_NUMBERS = 64
FLOAT16_MAX = 65504
NO_NAMES: frozenset[str] = frozenset()
# What msgspec, struct and NumPy raise on a value of the wrong kind, beside our own refusals.
REFUSALS = (
    *(msgspec.DecodeError, struct.error, ValueError, TypeError, OverflowError, RecursionError),
    *(Unusual, InvalidRequest, IdOutOfRange),
)


class StrictReader:
    def __init__(self, signature: Signature, assembler: Assembler) -> None:
        """Raises `ValueError` where a feature's name holds a quote, a backslash or a control character."""
        self._signature, self._assembler = signature, assembler
        self._width = len(signature.sparse)
        self._names = [feature.name for feature in signature.sparse] + [feature.name for feature in signature.dense]
        self._everything = tuple(range(self._width))
        self._packed_everything = pack_ids(self._everything)
        self._one_row = layout(self._everything, self._width, 1)
        self._nothing = (ABSENT,) * len(self._names)
        # Loose rows tell ids from booleans only by having none, and leave empty bags that no row may use.
        self._loose = (
            self._width > WIDE
            and all(feature.dtype != "bool" for feature in signature.dense)
            and not any(feature.min_length for feature in signature.sparse)
        )
        self._positions = {feature.name: f for f, feature in enumerate(signature.sparse)}
        # Words and gaps never get this far, so this converter counts nothing and threads may share it.
        self._to_dense = Converter(assembler.rules, assembler.admit_defaults).dense if assembler.rules else to_dense
        self._dense_columns = dense_columns(signature)
        json, msgpack = (envelope(signature, assembler.limits, encoding, self._loose) for encoding in Encoding)
        self._parse_json = msgspec.json.Decoder(json).decode
        self._parse_msgpack = msgspec.msgpack.Decoder(msgpack).decode

    def read(self, body: bytes, encoding: Encoding) -> Request | None:
        """None where the body needs the general reader. Raises only `TooLarge`."""
        uses: RuleUses = {}
        try:
            sent = self._parse_json(body) if encoding is Encoding.JSON else self._parse_msgpack(body)
            runs = Runs(self._signature.weighted)
            rows = self._rows(sent, runs)
            self._assembler.assemble(rows, NO_PATHS, uses, runs.unsigned() if self._assembler.rules else None)
            outputs = None if sent.outputs is None else self._assembler.pick_outputs(sent.outputs)
        except REFUSALS:
            return None
        return Request(rows, outputs, sent.packed is True, uses)

    def _rows(self, sent: Any, runs: Runs) -> Rows:
        shared, names = self._nothing, NO_NAMES
        if sent.shared is not None:
            shared = astuple(sent.shared)
            names = frozenset(compress(self._names, [cell is not ABSENT for cell in shared]))
        if sent.instances is None and sent.inputs is not None:
            features, index, dense = self._read_inputs(astuple(sent.inputs), shared, runs)
        elif sent.instances and sent.inputs is None:
            self._assembler.admit_rows(len(sent.instances))
            read = self._read_loose_instances if self._loose else self._read_instances
            features, index, dense = read(sent.instances, shared, runs)
        else:
            raise Unusual
        rows = len(index)
        if sent.rows not in (None, rows):
            raise Unusual
        arrays = []
        for feature, column, cell in zip(self._signature.dense, dense, shared[self._width :], strict=True):
            if cell is not ABSENT and column is not ABSENT:
                raise Unusual
            column, height = (column, rows) if cell is ABSENT else ([cell], 1)
            arrays.append(dense_array(feature, column, height, self._to_dense))
        return Rows(*runs.arrays(), features, index, tuple(arrays), names)

    def _read_instances(self, instances: list[Any], shared: Sequence[Any], runs: Runs) -> tuple[Ints, Ints, list[Any]]:
        rows, width = len(instances), self._width
        if rows == 1 and shared is self._nothing:  # a lone row needs no turning into columns
            cells = astuple(instances[0])
            runs.add_cells(cells[:width])
            return *self._one_row, [(cell,) for cell in cells[width:]]
        columns: list[Any] = list(zip(*map(astuple, instances), strict=True))
        own = self._everything
        if shared is not self._nothing:
            for f, cell in enumerate(shared):
                if cell is not ABSENT:
                    if columns[f].count(ABSENT) != rows:
                        raise Unusual
                    columns[f] = ABSENT
            own = tuple(compress(own, columns))
        runs.add_cells(flatten(columns[:width]))
        return *self._lay_out(own, rows, shared, runs), columns[width:]

    def _read_loose_instances(
        self, instances: list[dict[str, Any]], shared: Sequence[Any], runs: Runs
    ) -> tuple[Ints, Ints, list[Any]]:
        """A bag per feature, shared or empty, then one for each value that a row names."""
        rows, width, sparse = len(instances), self._width, self._signature.sparse
        popped = [[row.pop(f.name) for row in instances if f.name in row] for f in self._signature.dense]
        dense = [column or ABSENT for column in astuple(msgspec.convert(popped, self._dense_columns))]
        named = list(map(self._positions.get, chain.from_iterable(instances)))
        features = np.frombuffer(self._packed_everything + pack_ids(named), INT64)
        cells = flatten(map(dict.values, instances))
        if shared is not self._nothing and any(shared[f] is not ABSENT for f in set(features[width:].tolist())):
            raise Unusual
        if self._signature.weighted:
            with_weights = features[width:][np.array([type(cell) is Weighted for cell in cells], np.bool_)]
            if not all(sparse[f].weighted for f in set(with_weights.tolist())):
                raise Unusual
        if shared is self._nothing:
            runs.add_empty(width)
        else:
            runs.add_cells(shared[:width])
        runs.add_cells(cells)
        index = np.empty((rows, width), INT64)
        index[:] = features[:width]
        index[np.arange(rows).repeat(list(map(len, instances))), features[width:]] = np.arange(width, len(features))
        return features, index, dense

    def _read_inputs(self, columns: Sequence[Any], shared: Sequence[Any], runs: Runs) -> tuple[Ints, Ints, list[Any]]:
        own, sparse = self._everything, columns[: self._width]
        if not all(sparse):
            own = tuple(f for f in own if sparse[f] is not ABSENT)
            sparse = [sparse[f] for f in own]
        if shared is not self._nothing and any(shared[f] is not ABSENT for f in own):
            raise Unusual
        packed_rows = runs.add_packed_columns(sparse)
        heights = self._add_columns(own, sparse, runs) if packed_rows is None else {packed_rows}
        dense = list(columns[self._width :])
        if not own:
            given = zip(self._signature.dense, dense, strict=True)
            heights = {dense_height(feature, column) for feature, column in given if column is not ABSENT}
        if len(heights) != 1 or 0 in heights:
            raise Unusual
        rows = heights.pop()
        self._assembler.admit_rows(rows)
        return *self._lay_out(own, rows, shared, runs), dense

    def _add_columns(self, own: tuple[int, ...], columns: Sequence[Any], runs: Runs) -> set[int]:
        """Returns the heights that they have."""
        heights = set()
        cells: list[Any] = []  # of neighbouring columns that are lists, which are added together
        for f, column in zip(own, columns, strict=True):
            if type(column) is list:
                heights.add(len(column))
                cells += column
                continue
            if cells:
                runs.add_cells(cells)
                cells = []
            heights.add(runs.add_column(column, self._signature.sparse[f].weighted))
        if cells:
            runs.add_cells(cells)
        return heights

    def _lay_out(self, own: tuple[int, ...], rows: int, shared: Sequence[Any], runs: Runs) -> tuple[Ints, Ints]:
        """After the bags of the `own` features, adds one for each of the others: shared, or else empty."""
        width = self._width
        if len(own) < width and shared is self._nothing:
            runs.add_empty(width - len(own))
        elif len(own) < width:
            taken = set(own)
            runs.add_cells([shared[f] for f in self._everything if f not in taken])
        return (cached_layout if rows * width <= CACHED_CELLS else layout)(own, width, rows)


def layout(own: tuple[int, ...], width: int, rows: int) -> tuple[Ints, Ints]:
    """`Rows.features` and `Rows.index`, where each `own` feature has a bag per row and each other one has one bag."""
    varying = np.array(own, INT64)
    others = np.array(sorted(set(range(width)).difference(own)), INT64)
    features = np.concatenate([varying.repeat(rows), others])
    firsts, steps = np.empty(width, INT64), np.zeros(width, INT64)
    firsts[varying], steps[varying] = np.arange(len(own)) * rows, 1
    firsts[others] = np.arange(len(own) * rows, len(features))
    index = np.arange(rows)[:, None] * steps
    index += firsts
    features.flags.writeable = index.flags.writeable = False
    return features, index


cached_layout = lru_cache(maxsize=128)(layout)


def dense_height(feature: DenseFeature, column: Any) -> int:
    if type(column) is list:
        return len(column)
    return len(column.data) // (PACKED_DTYPES[column.dtype].itemsize * math.prod(feature.shape) or 1)


def dense_array(
    feature: DenseFeature, column: Any, rows: int, convert: Callable[[Numbers, DenseFeature, Locate], Array]
) -> Array:
    """A dense column of `rows` rows, flat. msgspec has checked the shape of each cell."""
    shape, dtype = feature.shape, feature.array_dtype
    if not isinstance(column, (list, tuple)):
        array = np.frombuffer(column.data, PACKED_DTYPES[column.dtype])
        if not 0 < len(array) == rows * math.prod(shape) or column.shape not in (None, [rows, *shape], [len(array)]):
            raise Unusual
        return convert(array, feature, nowhere)
    if len(column) != rows or ABSENT in column:
        raise Unusual
    for depth, size in enumerate(shape, 1):
        if size == 1 and depth == len(shape):
            column = [cell[0] if type(cell) is list else cell for cell in column]
        else:
            column = flatten(column)
    if dtype.kind in "iu":
        packed = pack_ids(column)
        return convert(np.frombuffer(packed, np.uint64 if type(packed) is Unsigned else INT64), feature, nowhere)
    array = np.frombuffer(struct.pack(f"{len(column)}{dtype.char}", *column), dtype)
    # One sum shows that a few numbers are all finite in any dtype, far sooner than NumPy can.
    if convert is to_dense and len(column) <= FEW_NUMBERS and sum(map(abs, column)) < FLOAT16_MAX:
        return array
    return convert(array, feature, nowhere)
