"""The engine on a GPU, for any archives: from made-up rows on the host to their scores on the host."""

from argparse import Namespace
from functools import partial
from statistics import median
from timeit import Timer

import numpy as np
import torch

from benchmarks.report import Failures, say, table
from benchmarks.store import Store
from serrate.config import Settings
from serrate.prepare.job import job_for
from serrate.prepare.load import load
from serrate.traffic.samples import sample

_CALLS = 20


def run(options: Namespace, store: Store, failures: Failures) -> None:
    """Loading holds every route to the scores of the unchanged graph on the CPU."""
    say(f"{torch.cuda.get_device_name()}. Microseconds a batch, one at a time; medians of {options.rounds} rounds.")
    lines = []
    for archive in options.archives:
        with failures.apart(str(archive)):
            cells = [str(archive)]
            for graphs in (False, True):
                loaded = load(job_for(archive, Settings(device="cuda", cuda_graphs=graphs)))
                for count in options.rows:
                    score = partial(loaded.engine.score, sample(loaded.signature, np.random.default_rng(0), count))
                    _, *seconds = Timer(score).repeat(options.rounds + 1, _CALLS)
                    cells.append(f"{1e6 * median(seconds) / _CALLS:,.0f}")
            lines.append(cells)
    table(["model", *(f"{count:,} rows{flag}" for flag in ("", ", graphs") for count in options.rows)], lines)
