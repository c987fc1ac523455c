"""Runs an engine on batches of several sizes before any caller does, and notes how long they take."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from time import perf_counter

import numpy as np

from serrate.batching.cost import Costs
from serrate.engine import Engine
from serrate.loading.guards import forgiving
from serrate.rows import Rows
from serrate.signature import Signature
from serrate.traffic.samples import sample_lengths, sample_rows

_SIZES = ((1, 2), (8, 2), (8, 100), (64, 2), (256, 2))  # rows, and the longest list
_ENOUGH_SECONDS = 0.05


def warm_up(signature: Signature, engine: Engine, typical: Iterable[Rows] = ()) -> Costs:
    """`typical` are ever larger batches like those that callers will send. Made-up ones cover the other sizes."""
    costs = Costs()
    for batches in (_made_up(signature), typical):
        for rows in batches:
            with forgiving(), suppress(Exception):  # a size that the model fails on is only one point fewer
                seconds = min(_time(engine, rows) for _ in range(3))
                costs.record(len(rows), rows.lookups(signature), seconds)
                if seconds > _ENOUGH_SECONDS:
                    break
    return costs


def _made_up(signature: Signature) -> Iterator[Rows]:
    rng = np.random.default_rng(0)
    for count, longest in _SIZES:
        yield sample_rows(signature, rng, sample_lengths(signature, rng, count, longest), positive=True)


def _time(engine: Engine, rows: Rows) -> float:
    start = perf_counter()
    engine.run(engine.prepare(rows))
    return perf_counter() - start
