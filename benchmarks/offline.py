"""Parquet in and out, beside the engine's rate on the same rows once they are decoded. Loading counts for neither."""

from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.report import Failures, say, spread, table
from benchmarks.store import Store
from benchmarks.workloads import DENSE, DENSE_WIDTH
from serrate.cli.predict.command import score_file
from serrate.core.settings import Settings
from serrate.serving.local import open_local
from serrate.wire.arrow.requests import decode_table

ROWS = 500_000


def run(options: Namespace, store: Store, _: Failures) -> None:
    say("### Offline scoring")
    stored, settings, draw = store.model("dlrm"), Settings(device="cpu"), np.random.default_rng(0)
    model, count = open_local(stored.archive, settings), ROWS // (10 if store.quick else 1)
    columns = {key: draw.integers(stored.shape.table_rows, size=count) for key in stored.shape.keys}
    columns[DENSE] = pa.FixedSizeListArray.from_arrays(draw.random(count * DENSE_WIDTH, np.float32), DENSE_WIDTH)
    rows, step = pa.table(columns), settings.batch_rows
    batches = [decode_table(model.decoder, rows[start : start + step]).rows for start in range(0, count, step)]
    engine, parquet = [], []
    with TemporaryDirectory(dir=store.folder) as folder:
        source, target = Path(folder, "rows.parquet"), Path(folder, "scores.parquet")
        pq.write_table(rows.append_column("request_id", pa.array(np.arange(count))), source)
        for _round in range(options.rounds):
            start = perf_counter()
            scores = [model.score(batch)["output"].values for batch in batches]
            engine.append(count / (perf_counter() - start))
            start = perf_counter()
            score_file(model, source, target, ["request_id"], settings)
            parquet.append(count / (perf_counter() - start))
        np.testing.assert_allclose(pq.read_table(target)["output"].to_pylist(), np.concatenate(scores), atol=1e-5)
    cells = [spread(engine, ",.0f"), spread(parquet, ",.0f"), spread(np.divide(parquet, engine).tolist(), ".2f")]
    table(["the engine's rows/s", "from Parquet to Parquet", "ratio, round by round"], [cells])
