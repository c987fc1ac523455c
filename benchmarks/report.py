"""The figures as Markdown."""

import os
import platform
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from statistics import median

import psutil

from benchmarks.in_process import Timings
from benchmarks.servers import BASELINE, SERRATE, Memory

MB = 1e6
ALLOWANCE = 450 * MB


@dataclass
class Figures:
    """One server's, with a sample for each round."""

    latency_ms: list[float] = field(default_factory=list)
    per_second: list[float] = field(default_factory=list)


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    return (
        f"{cpu}, {len(os.sched_getaffinity(0))} cores shared with wrk, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB; Python {platform.python_version()}, "
        f"torch {version('torch')}, TorchRec {version('torchrec')}"
    )


def over_http(figures: dict[str, Figures], memory: dict[str, Memory], connections: int) -> str:
    baseline = figures[BASELINE]
    header = ["server", "median ms, one row, one connection", "times lower"]
    header += [f"one-row requests/s, {connections} connections", "times higher", "resident MB", "peak MB"]
    rows = [
        [
            name,
            _spread(own.latency_ms, ".2f"),
            f"{median(baseline.latency_ms) / median(own.latency_ms):.1f}",
            _spread(own.per_second, ",.0f"),
            f"{median(own.per_second) / median(baseline.per_second):.1f}",
            f"{memory[name].resident / MB:.0f}",
            f"{memory[name].peak / MB:.0f}",
        ]
        for name, own in figures.items()
    ]
    return _table(header, rows)


def memory_budget(memory: dict[str, Memory], weight_bytes: int) -> str:
    budget, peak = weight_bytes + ALLOWANCE, memory[SERRATE].peak
    verdict = "within" if peak <= budget else "over"
    return (
        f"The weights take {weight_bytes / MB:.0f} MB. serrate's peak of {peak / MB:.0f} MB is "
        f"{verdict} the budget of weights + {ALLOWANCE / MB:.0f} MB = {budget / MB:.0f} MB."
    )


def in_process(timings: Timings) -> str:
    rows = [
        [str(count), _spread(ir, ",.0f"), _spread(plain, ",.0f"), f"{median(plain) / median(ir):.2f}"]
        for count, (ir, plain) in timings.microseconds.items()
    ]
    header = ["rows", *(f"{name} export ({path}), µs a batch" for name, path in timings.paths.items()), "plain / IR"]
    return _table(header, rows)


def _spread(samples: list[float], spec: str) -> str:
    return f"{median(samples):{spec}} ({min(samples):{spec}} to {max(samples):{spec}})"


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])
