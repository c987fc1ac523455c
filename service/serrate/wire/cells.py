"""A request that was found valid, as a value for each row and feature, with no rule applied."""

import codecs
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from serrate.core.bounds import Feature
from serrate.core.rows import Ints, offsets_of
from serrate.core.signature import DenseFeature, SparseFeature
from serrate.wire.convert import Converter
from serrate.wire.general import GeneralReader
from serrate.wire.jagged import Bags, read_flat_column
from serrate.wire.kjt import read_kjt
from serrate.wire.numbers import Locate, Numbers, is_array, unpack
from serrate.wire.parse import parse
from serrate.wire.request import Encoding

_ANY_DEPTH = 200


def parse_document(body: bytes, encoding: Encoding) -> dict[str, Any]:
    body = body.removeprefix(codecs.BOM_UTF8) if encoding is Encoding.JSON else body
    document: dict[str, Any] = parse(body, encoding, Any, _ANY_DEPTH)
    return document


def rows_as_sent(document: dict[str, Any], count: int, reader: GeneralReader) -> list[dict[str, Any]]:
    """As `instances` would spell them, with the shared values in each. Names that the model lacks may be among them."""
    rows: list[dict[str, Any]] = document.get("instances") or [{} for _ in range(count)]
    for name, cells in _columns(document.get("inputs") or {}, count, reader):
        for row, cell in zip(rows, cells, strict=True):
            row[name] = cell
    return [row | shared for row in rows] if (shared := document.get("shared")) else rows


class _AsSent(Converter):
    """Its ids are positions in `sent`."""

    def __init__(self) -> None:
        super().__init__({}, _admit)
        self.sent: list[Any] = []

    @property
    def is_plain(self) -> bool:
        return False

    def ids(self, sent: Numbers, feature: Feature, locate: Locate, positions: Ints | None = None) -> Ints:
        self.sent += sent.tolist() if isinstance(sent, np.ndarray) else sent
        return np.arange(len(self.sent) - len(sent), len(self.sent))

    def cells(self, bags: Bags) -> list[Any]:
        values, spans = [self.sent[at] for at in bags.values.tolist()], pairwise(offsets_of(bags.lengths).tolist())
        weights = None if bags.weights is None else bags.weights.tolist()
        cells = [values[a:b] if weights is None else {"values": values[a:b], "weights": weights[a:b]} for a, b in spans]
        return cells if bags.index is None else [cells[bag] for bag in bags.index.tolist()]


def _columns(inputs: dict[str, Any], count: int, reader: GeneralReader) -> Iterator[tuple[str, list[Any]]]:
    as_sent = _AsSent()
    for name, column in inputs.items():
        if column is None or reader.ignores(name):
            continue
        if isinstance(column, list | tuple):
            yield name, list(column)
        elif is_array(column):
            array, feature = unpack(column, name), reader.features[name]
            if isinstance(feature, DenseFeature) and feature.shape and array.size:
                array = array.reshape(count, -1, *feature.shape[1:])
            yield name, array.tolist()
        elif "keys" in column:
            for own, bags in read_kjt(column, reader.kjts[name], name, _admit, as_sent, reader.ignores):
                yield own.name, as_sent.cells(bags)
        else:
            yield (
                name,
                as_sent.cells(read_flat_column(column, SparseFeature(name, weighted=True), name, _admit, as_sent)),
            )


def _admit(_: int) -> None:
    """The request was within its limits."""
