"""Which processes a server has, from its settings and the host's GPUs and cores."""

import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from serrate.core.settings import ProcessLayout, Settings
from serrate.server.processes.messages import Role

MOST_DEFAULT_WORKERS = 8


@dataclass(frozen=True)
class ProcessSpec:
    """What one child process is to be. A replacement for it is started from the same spec."""

    name: str
    role: Role
    settings: Settings
    engine: str | None = None
    """The engine that a front feeds."""

    @property
    def is_forked(self) -> bool:
        """Whether it comes from the fork server. A front has no torch to share, and CUDA gets a fresh process."""
        return self.role == "worker" and not self.settings.device.startswith("cuda")


def lay_out(settings: Settings, cpus: int, gpus: int) -> list[ProcessSpec]:
    """By default, there is a whole worker for each core, and fronts leave half of them to the engines."""
    every_gpu = gpus and settings.device in ("auto", "cuda")
    devices = [f"cuda:{index}" for index in range(gpus)] if every_gpu else [settings.device]
    on_gpu = devices[0].startswith("cuda")
    if settings.layout == "whole" or (settings.layout == "auto" and not on_gpu):
        count = settings.workers or max(1, min(cpus, MOST_DEFAULT_WORKERS))
        own = replace(settings, workers=count, threads=settings.threads or max(1, cpus // count - 1))
        return [
            ProcessSpec(f"worker-{n}", "worker", replace(own, device=devices[n % len(devices)])) for n in range(count)
        ]
    count = max(settings.workers or min(cpus // 2, MOST_DEFAULT_WORKERS), len(devices))
    threads = settings.threads or max(1, (cpus - count) // len(devices))
    own = replace(settings, layout=ProcessLayout.SPLIT, workers=count, threads=threads)
    engines = [ProcessSpec(f"engine-{n}", "engine", replace(own, device=device)) for n, device in enumerate(devices)]
    return engines + [ProcessSpec(f"front-{n}", "front", own, engines[n % len(engines)].name) for n in range(count)]


def count_gpus(device: str) -> int:
    """Asks torch in a process of its own, since a supervisor never imports it."""
    if device not in ("auto", "cuda") or not any(Path(node).exists() for node in ("/dev/nvidiactl", "/dev/dxg")):
        return 0
    asking = [sys.executable, "-P", "-c", "from serrate.engine.device import count_gpus; print(count_gpus())"]
    words = subprocess.run(asking, capture_output=True, text=True, check=False).stdout.split()
    return int(words[-1]) if words and words[-1].isdigit() else 0
