"""Closed-loop load from wrk: each connection sends its next request when it has the last answer."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

SCRIPT = Path(__file__).with_name("requests.lua")


@dataclass(frozen=True)
class Sample:
    connections: int
    median_ms: float
    p99_ms: float
    per_second: float
    """Only answers with a score count."""
    errors: int


def measure(
    url: str,
    bodies: Path,
    connections: int,
    seconds: int,
    headers: dict[str, str] | None = None,
    route: str = "/predict",
) -> Sample:
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=20s", f"--script={SCRIPT}"]
    command += [f"--header={name}: {value}" for name, value in (headers or {}).items()]
    output = subprocess.run([*command, url + route, "--", bodies], capture_output=True, text=True, check=True)
    found = json.loads(output.stdout.splitlines()[-1])
    rate = found["good"] / found["microseconds"] * 1e6
    return Sample(connections, found["median"] / 1e3, found["p99"] / 1e3, rate, found["errors"])
