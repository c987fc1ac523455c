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
from serrate.core.rows import Scores, ranges
from serrate.core.rules import NO_RULES, Rules
from serrate.core.signature import Signature
from serrate.core.writing import replacing
from serrate.wire.arrow.columns import ID_TYPES, feature_column, score_column

FORMAT = 2
"""Format 1 has no `revision`."""
FORMAT_KEY = b"serrate.prediction_log.format"
FEATURES, ROW = "features", "row"


class Record(NamedTuple):
    time: float
    request_id: str
    revision: str
    rows: list[dict[str, Any]]
    scores: Scores


def log_table(name: str, version: str, signature: Signature, rules: Rules, records: Sequence[Record]) -> pa.Table:
    times, ids, revisions, requests, scores = zip(*records, strict=True)
    counts, rows = np.array(list(map(len, requests))), [row for own in requests for row in own]
    outputs = {output: score_column(column) for output, column in concatenate(scores).items()}
    features = {feature: _feature(feature, rows, signature, rules) for feature in signature.features}
    owners = np.arange(len(ids)).repeat(counts)
    columns = {
        "time": pa.array((np.repeat(times, counts) * 1e6).astype(np.int64), pa.timestamp("us", "UTC")),
        "request_id": pa.array(ids).take(owners),
        "model": pa.repeat(name, len(rows)),
        "version": pa.repeat(version, len(rows)),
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


def _feature(name: str, rows: list[dict[str, Any]], signature: Signature, rules: Rules) -> pa.Array:
    feature, own = signature.features[name], rules.get(name, NO_RULES)
    cells = [row.get(name) for row in rows]
    for id_type in ID_TYPES[:-1]:
        try:
            return feature_column(cells, feature, own, id_type)
        except OverflowError:
            continue
    return feature_column(cells, feature, own, ID_TYPES[-1])
