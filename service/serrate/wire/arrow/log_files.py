"""The prediction log's files: a Parquet row for each row that was scored."""

import os
import secrets
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from serrate.core.collate import concatenate
from serrate.core.items import ItemTable
from serrate.core.rows import Ints, Scores, ranges
from serrate.core.rules import NO_RULES, Rules
from serrate.core.signature import DenseFeature, Signature, SparseFeature
from serrate.core.writing import replacing
from serrate.wire.arrow.columns import ID_TYPES, feature_column, score_column
from serrate.wire.columns import Columns

FORMAT = 2
"""Format 1 has no `revision`."""
FORMAT_KEY = b"serrate.prediction_log.format"
FEATURES, ROW = "features", "row"


class Record(NamedTuple):
    time: float
    request_id: str
    revision: str
    features: dict[str, list[Any]]
    """A cell for each row."""
    scores: Scores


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
        feature, rules = spec.features[name], spec.rules[name]
        left_out: Any = [] if isinstance(feature, SparseFeature) else None
        if isinstance(feature, DenseFeature) and rules.default and not (rules.takes_words or rules.base or rules.pad):
            left_out = np.array(rules.default, object).reshape(feature.shape).tolist()
        for row, cell in zip(rows, items[name].to_pylist(), strict=True):
            if sent[rules.length_of or name][row] is None:
                cells[name][row] = left_out if cell is None else cell
    return cells


def log_table(name: str, version: str, signature: Signature, rules: Rules, records: Sequence[Record]) -> pa.Table:
    times, ids, revisions, requests, scores = zip(*records, strict=True)
    counts = np.array([len(next(iter(request.values()))) for request in requests])
    outputs = {output: score_column(column) for output, column in concatenate(scores).items()}
    features = {feature: _feature(feature, requests, signature, rules) for feature in signature.features}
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
    return pa.table(columns, metadata={FORMAT_KEY: str(FORMAT)})


def write_log(folder: Path, tables: Sequence[pa.Table]) -> None:
    """A file appears whole or not at all. Raises `OSError`."""
    name = f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{os.getpid()}-{secrets.token_hex(3)}.parquet"
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / name) as draft:
        pq.write_table(pa.concat_tables(tables), draft, compression="zstd")


def _feature(name: str, requests: Sequence[dict[str, list[Any]]], signature: Signature, rules: Rules) -> pa.Array:
    feature, own = signature.features[name], rules.get(name, NO_RULES)
    cells = [cell for request in requests for cell in request[name]]
    for id_type in ID_TYPES[:-1]:
        try:
            return feature_column(cells, feature, own, id_type)
        except OverflowError:
            continue
    return feature_column(cells, feature, own, ID_TYPES[-1])
