"""The servers that are compared, each in a process of its own on loopback."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from benchmarks.workloads import Instances

START_SECONDS = 300
SERRATE, BASELINE = "serrate", "FastAPI route around eager TorchRec"

# Python's arguments for a server, from the workload's name, its archive and a port.
COMMANDS: dict[str, Callable[[str, Path, str], list[str]]] = {
    BASELINE: lambda workload, _, port: ["-m", "benchmarks.fastapi_route", workload, port],
    SERRATE: lambda _, archive, port: ["-m", "serrate", "serve", str(archive), "--host", "127.0.0.1", "--port", port],
}


@dataclass(frozen=True)
class Memory:
    """Bytes, summed over a server's processes. Mapped files count as far as they have been read."""

    resident: int
    peak: int


@dataclass(frozen=True)
class Server:
    url: str
    pid: int

    def scores(self, instances: Instances) -> list[object]:
        response = httpx.post(f"{self.url}/predict", json={"instances": instances}, timeout=60, trust_env=False)
        return response.raise_for_status().json()["outputs"]["output"]

    def memory(self) -> Memory:
        """Linux only."""
        pids = [self.pid, *(child.pid for child in psutil.Process(self.pid).children(recursive=True))]
        lines = [line.split() for pid in pids for line in Path(f"/proc/{pid}/status").read_text().splitlines()]
        return Memory(*(sum(1024 * int(line[1]) for line in lines if line[0] == key) for key in ("VmRSS:", "VmHWM:")))


@contextmanager
def running(name: str, workload: str, archive: Path) -> Iterator[Server]:
    """Its cache starts empty, so its peak memory is that of a first start."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    log = archive.with_name(f"{port}.log")
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, *COMMANDS[name](workload, archive, port)],
            env=os.environ | {"XDG_CACHE_HOME": str(archive.with_name(f"{port}.cache"))},
            stdout=output,
            stderr=output,
        )
    try:
        server = Server(f"http://127.0.0.1:{port}", process.pid)
        deadline = time.monotonic() + START_SECONDS
        while not _is_ready(server):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{name} did not start:\n{log.read_text()}")
            time.sleep(0.2)
        yield server
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        process.kill()
        process.wait()


def _is_ready(server: Server) -> bool:
    try:
        return httpx.get(f"{server.url}/health/ready", trust_env=False).is_success
    except httpx.TransportError:
        return False
