"""serrate's engine with no HTTP: a plain export against an IR export of the same model."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from timeit import timeit

import numpy as np
import torch
from torch import nn

from benchmarks.workloads import Instances, Workload
from serrate.batching.collate import collate
from serrate.loading.load import Loaded, load
from serrate.rows import Rows, Scores, with_lengths
from serrate.signature import Signature

BATCH_ROWS = (1, 32, 128)
CALLS = 100


@dataclass(frozen=True)
class Timings:
    paths: dict[str, str]
    """The path on which each export runs."""
    microseconds: dict[int, tuple[list[float], list[float]]]
    """By rows in the batch: a sample for each round, of the IR export and of the plain one."""


def compare(workload: Workload, model: nn.Module, ir: Path, plain: Path, rounds: int) -> Timings:
    exports = {"IR": load(ir, device="cpu"), "plain": load(plain, device="cpu")}
    timings = Timings({name: loaded.report.path for name, loaded in exports.items()}, {})
    for rows in BATCH_ROWS:
        instances = workload.instances(rows, seed=3)
        with torch.inference_mode():
            expected = model(*workload.arguments(instances)).numpy()
        calls = [_scorer(loaded, instances) for loaded in exports.values()]
        for call in calls:
            np.testing.assert_allclose(call()["output"].values, expected, rtol=1e-4, atol=1e-5)
        samples = timings.microseconds[rows] = ([], [])
        for _ in range(rounds):
            for call, own in zip(calls, samples, strict=True):
                own.append(timeit(call, number=CALLS) / CALLS * 1e6)
    return timings


def _scorer(loaded: Loaded, instances: Instances) -> Callable[[], Scores]:
    rows = _rows(loaded.signature, instances)

    def score() -> Scores:
        batch = collate([rows], loaded.signature)
        return batch.split(loaded.engine.run(loaded.engine.prepare(batch.rows)))[0]

    return score


def _rows(signature: Signature, instances: Instances) -> Rows:
    bags = [row[feature.name] for row in instances for feature in signature.sparse]
    rows = with_lengths(signature, np.array([len(bag) for bag in bags]).reshape(len(instances), -1))
    rows.values = np.array([value for bag in bags for value in bag], np.int64)
    rows.dense = tuple(np.array([row[f.name] for row in instances], f.array_dtype) for f in signature.dense)
    return rows
