"""Closed-loop load from wrk: each connection sends its next request when it has the last answer."""

import json
import signal
import subprocess
import time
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
    seconds: float,
    headers: dict[str, str] | None = None,
    route: str = "/predict",
) -> Sample:
    """wrk takes only whole seconds, so it is interrupted when the time is up. It notices within 0.1 s."""
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds + 5:.0f}s", "--timeout=20s", f"--script={SCRIPT}"]
    command += [f"--header={name}: {value}" for name, value in (headers or {}).items()]
    with subprocess.Popen([*command, url + route, "--", bodies], stdout=subprocess.PIPE, text=True) as wrk:
        if not wrk.stdout.readline():
            raise RuntimeError(f"wrk ended with status {wrk.wait()}")
        time.sleep(seconds - 0.03)
        wrk.send_signal(signal.SIGINT)
        found = json.loads(wrk.stdout.read().splitlines()[-1])
    rate = found["good"] / found["microseconds"] * 1e6
    return Sample(connections, found["median"] / 1e3, found["p99"] / 1e3, rate, found["errors"])
