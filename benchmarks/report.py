"""Markdown on stdout, as soon as it is known, and progress on stderr."""

import os
import platform
import shlex
import sys
import time
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from statistics import median

import numpy as np
import psutil

CORES = len(os.sched_getaffinity(0))


def say(text: str) -> None:
    print(text, end="\n\n", flush=True)


def progress(text: str) -> None:
    print(time.strftime("%X"), text, file=sys.stderr, flush=True)


def table(header: list[str], rows: Iterable[list[str]]) -> None:
    say("\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows]))


def spread(samples: list[float], spec: str) -> str:
    extremes = f" ({min(samples):{spec}} to {max(samples):{spec}})" if len(samples) > 1 else ""
    return f"{median(samples):{spec}}{extremes}"


def percentile(samples: Sequence[float], rank: float) -> float:
    return float(np.percentile(samples, rank)) if samples else float("nan")


class Failures:
    """A part that fails is reported, and the others go on."""

    def __init__(self) -> None:
        self.count = 0

    @contextmanager
    def apart(self, part: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.count += 1
            traceback.print_exc()
            say(f"**{part} failed**: {type(error).__name__}: {' '.join(str(error).split()):.200}")


def heading() -> None:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    software = [f"Python {platform.python_version()}"]
    packages = ("torch", "torchrec", "torch-rechub", "onnxruntime", "openvino", "faiss-cpu", "fastapi", "mosec", "ray")
    for package in packages:
        with suppress(PackageNotFoundError):
            software.append(f"{package} {version(package)}")
    say(f"Command: `python -m benchmarks {shlex.join(sys.argv[1:])}`")
    say(
        f"Hardware: {cpu}, {CORES} cores shared with the load, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB; {', '.join(software)}."
    )
