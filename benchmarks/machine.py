"""What this machine can do at best, on all its cores."""

from dataclasses import dataclass
from timeit import repeat

import torch

from benchmarks.report import CORES


@dataclass(frozen=True)
class Limits:
    flops: float
    """A second, in a large float32 matrix product."""
    bytes: float
    """A second, in reading far more than the caches hold."""


def measure_limits() -> Limits:
    torch.set_num_threads(CORES)
    matrix, vector = torch.rand(1024, 1024), torch.ones(1 << 28)
    return Limits(
        2 * len(matrix) ** 3 / min(repeat(lambda: matrix @ matrix, number=1, repeat=20)),
        vector.nbytes / min(repeat(vector.sum, number=1, repeat=5)),
    )
