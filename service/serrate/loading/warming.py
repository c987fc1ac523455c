"""Runs an engine on batches of several sizes before any caller does, and notes how long they take."""

from contextlib import suppress
from time import perf_counter

import numpy as np

from serrate.batching.cost import Costs
from serrate.engine import Engine
from serrate.loading.guards import forgiving
from serrate.loading.samples import sample_lengths, sample_rows
from serrate.signature import Signature

_SIZES = ((1, 2), (8, 2), (8, 100), (64, 2), (256, 2))  # rows, and the longest list
_ENOUGH_SECONDS = 0.05


def warm_up(signature: Signature, engine: Engine) -> Costs:
    costs, rng = Costs(), np.random.default_rng(0)
    for count, longest in _SIZES:
        rows = sample_rows(signature, rng, sample_lengths(signature, rng, count, longest), positive=True)
        with forgiving(), suppress(Exception):  # a size that the model fails on is only one point fewer
            times = []
            for _ in range(3):
                start = perf_counter()
                engine.run(engine.prepare(rows))
                times.append(perf_counter() - start)
            costs.record(len(rows), rows.lookups(signature), min(times))
            if min(times) > _ENOUGH_SECONDS:
                break
    return costs
