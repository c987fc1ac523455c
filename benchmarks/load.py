"""Load from wrk."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

from benchmarks.workloads import Workload

SCRIPT = Path(__file__).with_name("requests.lua")
# Enough different requests that the lookups reach all over the tables, not just a few cached rows.
BODIES = 10_000


@dataclass(frozen=True)
class Sample:
    median_ms: float
    per_second: float


def write_bodies(workload: Workload, path: Path) -> Path:
    """One-row requests, one on each line."""
    path.write_text("".join(json.dumps({"instances": [row]}) + "\n" for row in workload.instances(BODIES, seed=1)))
    return path


def measure(url: str, bodies: Path, connections: int, seconds: int) -> Sample:
    """A run in which any request fails is no measurement."""
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=60s", f"--script={SCRIPT}"]
    output = subprocess.run([*command, f"{url}/predict", "--", bodies], capture_output=True, text=True, check=True)
    summary = json.loads(output.stdout.splitlines()[-1])
    if summary["errors"] or not summary["requests"]:
        raise RuntimeError(f"requests to {url} failed or got no answer:\n{output.stdout}")
    return Sample(summary["median"] / 1e3, summary["requests"] / summary["microseconds"] * 1e6)
