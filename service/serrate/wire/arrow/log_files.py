"""The prediction log's files: a Parquet row for each row that was scored."""

import json
import os
import secrets
from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from serrate.core.collate import concatenate
from serrate.core.items import ItemTable
from serrate.core.rows import Ints, Scores, offsets_of, ranges
from serrate.core.rules import NO_RULES, OutOfRange, Rules
from serrate.core.signature import Signature
from serrate.core.writing import replacing
from serrate.wire.arrow.columns import ID_TYPES, feature_column, score_column
from serrate.wire.columns import Columns
from serrate.wire.items import fallback_key
from serrate.wire.spec import InputSpec
from serrate.wire.words import look_up, word_of

FORMAT = 2
"""Format 1 has no `revision` and no `sent_key`."""
FORMAT_KEY = b"serrate.prediction_log.format"
STORED_KEY = b"serrate.prediction_log.stored"
"""The features that stored items have filled. A null in one of those was a null in the items file too."""
FEATURES, ROW = "features", "row"


class Record(NamedTuple):
    time: float
    request_id: str
    revision: str
    columns: Columns
    stored: tuple[ItemTable, Ints] | None
    scores: Scores
    size: int = 0
    """About how many bytes its features take, once each row has its own."""


def repeated_bytes(columns: Columns) -> int:
    """About what the rows take of the values that may have been sent once for several of them."""
    total = 0
    for column in columns.by_name.values():
        values = column.values
        if isinstance(values, np.ndarray) and values.dtype != object:
            sizes = np.full(len(values), 8 * values[:1].size)
        elif column.shared or column.index is not None or isinstance(values, np.ndarray):
            sizes = np.array([8 + len(str(item)) for item in values], np.int64)
        else:
            continue
        total += int(np.diff(offsets_of(sizes)[offsets_of(column.lengths)])[column.cells_of(columns.rows)].sum())
    return total


def has_stored_values(schema: pa.Schema, features: Collection[str]) -> bool:
    """Whether a log has what the items file held of all those features, so that today's file must fill no gap."""
    return set(features) <= set(json.loads((schema.metadata or {}).get(STORED_KEY, b"[]")))


def logged_features(columns: Columns, stored: tuple[ItemTable, Ints] | None) -> dict[str, list[Any]]:
    """As they were sent and, in the gaps, as the items file had them then, so that they give the same scores later."""
    spec = columns.spec
    cells = {name: columns[name].as_lists(columns.rows) for name in spec.features}
    if stored is None:
        return cells
    table, positions = stored
    rows = np.flatnonzero((positions >= 0) & (positions < len(table))).tolist()
    items = pa.ipc.open_stream(pa.py_buffer(table.as_in_the_file)).read_all().take(positions[rows])
    sent = {name: list(own) for name, own in cells.items()}
    for name in set(items.column_names) - {table.header.key}:
        for row, cell in zip(rows, items[name].to_pylist(), strict=True):
            if sent[spec.rules[name].length_of or name][row] is None:
                cells[name][row] = cell
    cells[table.header.key] = _keys_scored(sent[table.header.key], spec, table, positions)
    return cells


def _keys_scored(sent: list[Any], spec: InputSpec, table: ItemTable, positions: Ints) -> list[Any]:
    """The model gets the key of the item that was found, which may have stood in for the one that was sent."""
    keys, name = list(sent), table.header.key
    rules, rows = spec.rules[name], np.flatnonzero((positions >= 0) & (positions < len(table)))
    for row, key in zip(rows.tolist(), table.keys_at(positions[rows]), strict=True):
        cell = keys[row]  # a weight stays with its own key
        if not isinstance(cell, dict) or look_up(word_of(cell["values"][0], name, rules), table.positions) is None:
            keys[row] = [key]
    if unknown := np.flatnonzero(positions == len(table)).tolist():  # their stand-in is not in the file
        stand_in = [] if rules.out_of_range is OutOfRange.DROP else [fallback_key(spec.features[name], rules)]
        for row in unknown:
            keys[row] = stand_in
    return keys


def log_table(name: str, version: str, signature: Signature, rules: Rules, records: Sequence[Record]) -> pa.Table:
    times, ids, revisions, sent, stored, scores, _ = zip(*records, strict=True)
    requests, counts = list(map(logged_features, sent, stored)), np.array([columns.rows for columns in sent])
    outputs = {output: score_column(column) for output, column in concatenate(scores).items()}
    features = {feature: _feature(feature, requests, signature, rules) for feature in signature.features}
    filled = {name for found in stored if found for name in found[0].features}
    owners = np.arange(len(ids)).repeat(counts)
    columns = {
        "time": pa.array((np.repeat(times, counts) * 1e6).astype(np.int64), pa.timestamp("us", "UTC")),
        "request_id": pa.array(ids).take(owners),
        "model": pa.repeat(name, len(owners)),
        "version": pa.repeat(version, len(owners)),
        "revision": pa.array(revisions).take(owners),
        ROW: ranges(np.zeros_like(counts), counts),
        FEATURES: pa.StructArray.from_arrays(list(features.values()), list(features)),
        "outputs": pa.StructArray.from_arrays(list(outputs.values()), list(outputs)),
    }
    if items := sent[0].spec.items:
        key = items.header.key
        columns["sent_key"] = _feature(key, [{key: each[key].as_lists(each.rows)} for each in sent], signature, rules)
    return pa.table(columns, metadata={FORMAT_KEY: str(FORMAT), STORED_KEY: json.dumps(sorted(filled))})


def write_log(folder: Path, tables: Sequence[pa.Table]) -> None:
    """A file appears whole or not at all. Raises `OSError`."""
    name = f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{os.getpid()}-{secrets.token_hex(3)}.parquet"
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / name) as draft:
        pq.write_table(pa.concat_tables(tables), draft, compression="zstd", write_page_checksum=True)


def _feature(name: str, requests: Sequence[dict[str, list[Any]]], signature: Signature, rules: Rules) -> pa.Array:
    feature, own = signature.features[name], rules.get(name, NO_RULES)
    cells = [cell for request in requests for cell in request[name]]
    for id_type in ID_TYPES[:-1]:
        try:
            return feature_column(cells, feature, own, id_type)
        except OverflowError:
            continue
    return feature_column(cells, feature, own, ID_TYPES[-1])
