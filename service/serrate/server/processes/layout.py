"""Which processes a server has, from its settings and the host's GPUs and cores."""

import re
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen, TimeoutExpired

from serrate.core.host import child_environment
from serrate.core.processes.child import describe_exit
from serrate.core.settings import ProcessLayout, Settings
from serrate.errors import ConfigError
from serrate.server.processes.messages import Role

MOST_DEFAULT_WORKERS = 8  # for each device
DRIVER_NODES = ("/dev/nvidiactl", "/dev/dxg")  # on Linux, and under WSL
PROBE_SECONDS = 300.0  # importing torch from a cold disk can take minutes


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
        return self.role != "front" and not self.settings.device.startswith("cuda")


def lay_out(settings: Settings, cpus: int, gpus: int) -> list[ProcessSpec]:
    """By default each device gets an equal share of the cores, and the same number of processes.

    That is a whole worker for each core of its share, or fronts for half of them and the rest as its engine's threads.
    """
    every_gpu = gpus and settings.device in ("auto", "cuda")
    devices = [f"cuda:{index}" for index in range(gpus)] if every_gpu else [settings.device]
    whole = settings.layout == "whole" or (settings.layout == "auto" and not devices[0].startswith("cuda"))
    per_device = cpus // len(devices) // (1 if whole else 2)
    count = settings.workers or len(devices) * max(1, min(per_device, MOST_DEFAULT_WORKERS))
    if whole:
        own = replace(settings, workers=count, threads=settings.threads or max(1, cpus // count - 1))
        return [
            ProcessSpec(f"worker-{n}", "worker", replace(own, device=devices[n % len(devices)])) for n in range(count)
        ]
    count = max(count, len(devices))
    threads = settings.threads or max(1, (cpus - count) // len(devices))
    own = replace(settings, layout=ProcessLayout.SPLIT, workers=count, threads=threads)
    engines = [ProcessSpec(f"engine-{n}", "engine", replace(own, device=device)) for n, device in enumerate(devices)]
    return engines + [ProcessSpec(f"front-{n}", "front", own, engines[n % len(engines)].name) for n in range(count)]


def count_gpus(device: str) -> int:
    """Asks torch in a process of its own, since a supervisor never imports it. Raises `ConfigError` if that fails."""
    if device not in ("auto", "cuda") or not any(Path(node).exists() for node in DRIVER_NODES):
        return 0
    asking = [sys.executable, "-P", "-c", "from serrate.engine.device import count_gpus; print('GPUs:', count_gpus())"]
    probe = Popen(asking, stdout=PIPE, stderr=STDOUT, text=True, errors="replace", env=child_environment())
    try:
        output = probe.communicate(timeout=PROBE_SECONDS)[0]
    except TimeoutExpired:
        probe.kill()
        with suppress(TimeoutExpired):  # a process that is stuck in the driver can't be killed
            probe.communicate(timeout=5)
        cause = f"gave no answer in {PROBE_SECONDS:g} s"
    else:
        if not probe.returncode and (answer := re.search(r"GPUs: (\d+)$", output, re.MULTILINE)):
            return int(answer[1])
        cause = describe_exit(probe.returncode) if probe.returncode else "gave no count"
        cause += "".join(f" ({line:.300})" for line in output.strip().splitlines()[-1:])
    raise ConfigError(f"the process that counts this host's GPUs {cause}: check nvidia-smi, or use --device cpu")
