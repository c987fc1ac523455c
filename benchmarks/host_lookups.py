"""The host's share of a batch whose tables a GPU has no room for, on one thread and on several."""

from argparse import Namespace
from statistics import median
from time import perf_counter

import numpy as np
import torch

from benchmarks.report import CORES, Failures, say, spread, table
from benchmarks.store import Store
from serrate.core.dense import DenseBlocks
from serrate.core.rows import Rows
from serrate.engine.backends.native.lookups import NativeLookups
from serrate.graph.lookup import Lookup, LookupGroup, Source, lookup
from serrate.graph.tables.matrices import Matrix, page_in
from serrate.graph.tables.table import Table, first_rows

TABLES, WIDTH, ROWS, BATCHES = 26, 128, 4096, 8


def run(options: Namespace, store: Store, failures: Failures) -> None:
    height = 2000 if options.quick else 200_000
    tables = [Table(f"t{at}", height, WIDTH, "float32") for at in range(TABLES)]
    data = torch.empty(TABLES * height, WIDTH)
    page_in(data)
    weights = dict(zip((each.name for each in tables), data.uniform_().split(height), strict=True))
    group = LookupGroup(tuple(Lookup(each, (Source(at),), "sum") for at, each in enumerate(tables)))
    matrices, counts = {tables[0].kind: Matrix(data, tables[0].kind)}, sorted({1, 2, CORES})
    pools = [NativeLookups(matrices, first_rows(tables), count).pooling(group, weights) for count in counts]
    into, lines = np.empty((ROWS, group.width), np.float32), []
    for length in (1, 8):
        batches, samples = [_batch(seed, height, length) for seed in range(BATCHES)], [list[float]() for _ in pools]
        for pool in pools:
            np.testing.assert_allclose(pool(batches[0], into), lookup(group, batches[0], weights), rtol=1e-5)
        for _ in range(options.rounds):
            for pool, own in zip(pools, samples, strict=True):
                start = perf_counter()
                for rows in batches:
                    pool(rows, into)
                own.append(1000 * (perf_counter() - start) / BATCHES)
        gain = median(samples[0]) / median(samples[1])
        lines.append([str(TABLES * length), *(spread(own, ".2f") for own in samples), f"{gain:.2f}"])
    say(
        f"{ROWS:,} rows, from their ids to their vectors in one buffer. There are {TABLES} tables of width {WIDTH}, "
        f"{data.nbytes / 1e9:.1f} GB in all, and the ids are uniform. Medians of {options.rounds} alternating rounds."
    )
    table(["ids in a row", *(f"{count} at once, ms" for count in counts), "times quicker on two"], lines)


def _batch(seed: int, height: int, length: int) -> Rows:
    bags = ROWS * TABLES
    ids, index = np.random.default_rng(seed).integers(height, size=bags * length), np.arange(bags).reshape(ROWS, -1)
    return Rows(ids, None, np.full(bags, length), np.arange(bags) % TABLES, index, DenseBlocks.of([]))
