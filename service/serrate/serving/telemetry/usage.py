"""What a process uses, as Linux tells it. Elsewhere there are no such figures."""

import os
import re
from contextlib import suppress
from pathlib import Path

from serrate.serving.telemetry.metrics import Snapshot

_MEMORY = {"Rss": "process_resident_memory_bytes", "Pss": "serrate_process_proportional_memory_bytes"}


def usage_of(name: str, pid: int | None, restarts: int) -> Snapshot:
    """`pid` is None while the process is down."""
    snapshot: Snapshot = {("serrate_process_restarts_total", name): [restarts]}
    with suppress(OSError):
        folder = Path(f"/proc/{pid}")
        user, system = (folder / "stat").read_text().rpartition(")")[2].split()[11:13]
        snapshot["process_cpu_seconds_total", name] = [(int(user) + int(system)) / os.sysconf("SC_CLK_TCK")]
        for kind, kilobytes in re.findall(r"(?m)^(Rss|Pss): +(\d+)", (folder / "smaps_rollup").read_text()):
            snapshot[_MEMORY[kind], name] = [1024 * int(kilobytes)]
    return snapshot
