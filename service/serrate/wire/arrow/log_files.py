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
from serrate.core.items.stored import Items
from serrate.core.ranking import Ranking
from serrate.core.rows import Ints, Scores, offsets_of, ranges
from serrate.core.rules import NO_RULES, OutOfRange, Rules
from serrate.core.signature import Signature
from serrate.core.writing import replacing
from serrate.wire.arrow.columns import ID_TYPES, feature_column, score_column
from serrate.wire.columns import Columns
from serrate.wire.items import fallback_key
from serrate.wire.spec import InputSpec
from serrate.wire.words import word_of

FORMAT = 2
"""Format 1 has no `revision`, `sent_key` or `item`."""
FORMAT_KEY = b"serrate.prediction_log.format"
STORED_KEY = b"serrate.prediction_log.stored"
"""The features that stored items have filled. A null in one of those was a null in the items file too."""
FEATURES, ROW, ITEM = "features", "row", "item"


class Record(NamedTuple):
    time: float
    request_id: str
    revision: str
    columns: Columns
    stored: tuple[Items, Ints] | None
    scores: Scores
    size: int = 0
    """About how many bytes its features take, once each row has its own."""
    ranking: Ranking | None = None

    @property
    def places(self) -> Ints:
        """(rows,) for each row that was scored, the one among the `columns` that it comes from."""
        places = self.ranking.places if self.ranking else None
        return np.arange(self.columns.rows) if places is None else places


def repeated_bytes(columns: Columns, places: Ints) -> int:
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
        total += int(
            np.diff(offsets_of(sizes)[offsets_of(column.lengths)])[column.cells_of(columns.rows)[places]].sum()
        )
    return total


def has_stored_values(schema: pa.Schema, features: Collection[str]) -> bool:
    """Whether a log has what the items file held of all those features, so that today's file must fill no gap."""
    return set(features) <= set(json.loads((schema.metadata or {}).get(STORED_KEY, b"[]")))


def logged_features(record: Record) -> dict[str, list[Any]]:
    """As they were sent and, in the gaps, as the items file had them then, so that they give the same scores later."""
    sent = _as_sent(record, (spec := record.columns.spec).features)
    if record.stored is None or not record.stored[0].features:
        return sent
    (items, positions), cells = record.stored, {name: list(own) for name, own in sent.items()}
    rows = np.flatnonzero(positions >= 0)
    for table, at, own in items.split(positions[rows]):
        found = table.as_in_the_file.take(own[is_item := own < table.header.count])
        for name in items.features.intersection(found.column_names) - {items.key}:
            for row, cell in zip(rows[at[is_item]].tolist(), found[name].to_pylist(), strict=True):
                if sent[spec.rules[name].length_of or name][row] is None:
                    cells[name][row] = cell
    return cells | {items.key: _keys_scored(sent[items.key], spec, items, positions)}


def _keys_scored(sent: list[Any], spec: InputSpec, items: Items, positions: Ints) -> list[Any]:
    """The model gets the key of the item that was found, which may have stood in for the one that was sent."""
    keys, name, is_blank = (
        list(sent),
        items.key,
        (positions >= items.files[0].header.count) & (positions < items.starts[1]),
    )
    rules, rows = spec.rules[name], np.flatnonzero((positions >= 0) & ~is_blank)
    for row, key in zip(rows.tolist(), items.keys_at(positions[rows]), strict=True):
        cell = keys[row]  # a weight stays with its own key
        if not isinstance(cell, dict) or items.find(word_of(cell["values"][0], name, rules)) is None:
            keys[row] = [key]
    for row in np.flatnonzero(is_blank).tolist():  # its stand-in is not in the file
        keys[row] = [] if rules.out_of_range is OutOfRange.DROP else [fallback_key(spec.features[name], rules)]
    return keys


def log_table(name: str, version: str, signature: Signature, rules: Rules, records: Sequence[Record]) -> pa.Table:
    """The records have the same outputs, and either all are retrievals or none is."""
    times, ids, revisions, _, stored, scores, *_ = zip(*records, strict=True)
    requests, counts = list(map(logged_features, records)), np.array([len(record.places) for record in records])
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
    if items := records[0].columns.spec.items:
        columns["sent_key"] = _feature(
            items.key, [_as_sent(record, [items.key]) for record in records], signature, rules
        )
    elif records[0].columns.retrieves:
        columns[ITEM] = pa.array(
            [str(key) for found in stored if found for key in found[0].keys_at(found[1])], pa.string()
        )
    return pa.table(columns, metadata={FORMAT_KEY: str(FORMAT), STORED_KEY: json.dumps(sorted(filled))})


def write_log(folder: Path, tables: Sequence[pa.Table]) -> None:
    """A file appears whole or not at all. Raises `OSError`."""
    name = f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{os.getpid()}-{secrets.token_hex(3)}.parquet"
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / name) as draft:
        pq.write_table(pa.concat_tables(tables), draft, compression="zstd", write_page_checksum=True)


def _as_sent(record: Record, names: Collection[str]) -> dict[str, list[Any]]:
    """Those features, with a cell for each row that was scored."""
    columns, places = record.columns, record.places.tolist()
    return {name: list(map(columns[name].as_lists(columns.rows).__getitem__, places)) for name in names}


def _feature(name: str, requests: Sequence[dict[str, list[Any]]], signature: Signature, rules: Rules) -> pa.Array:
    feature, own = signature.features[name], rules.get(name, NO_RULES)
    cells = [cell for request in requests for cell in request[name]]
    for id_type in ID_TYPES[:-1]:
        try:
            return feature_column(cells, feature, own, id_type)
        except OverflowError:
            continue
    return feature_column(cells, feature, own, ID_TYPES[-1])
