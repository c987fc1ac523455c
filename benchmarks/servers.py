"""The servers that are measured, each a tree of processes on loopback with a scratch HOME."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, Self

import httpx
import numpy as np
import psutil

from benchmarks.flattening import content_type, parse
from benchmarks.memory import Memory, memory_of
from benchmarks.stored import Stored
from benchmarks.workloads import Workload
from serrate.cli.replay.load import LoadTest, Watcher
from serrate.cli.replay.outcome import Outcome
from serrate.cli.replay.target import Target
from serrate.core.host import raise_open_file_limit

START_SECONDS = 300
ROOT = Path(__file__).parent.parent
# A new connection each time, so that every worker gets its turn.
CLIENT = httpx.Client(timeout=60, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))
CLIENT.headers["Accept-Encoding"] = "identity"  # as wrk does

Scores = Sequence[object] | dict[str, float]
"""A score for each row, or the best items' keys with their scores, best first."""


def require_same(found: Scores, expected: Scores) -> None:
    """Items whose scores agree within the tolerance may change places."""
    if isinstance(expected, dict):
        np.testing.assert_equal(sorted(found), sorted(expected))
        found, expected = [[*found.values()], [found[key] for key in expected]], [[*expected.values()]] * 2
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4, strict=True)


class Server:
    route = "/predict"
    headers: ClassVar[dict[str, str]] = {}

    def __init__(self, model: Stored) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port: int = probe.getsockname()[1]
        self.model, self.url = model, f"http://127.0.0.1:{self.port}"
        self._scratch = TemporaryDirectory(prefix="bench", ignore_cleanup_errors=True)
        self.home = Path(self._scratch.name)

    def _start(self, arguments: list[str], variables: dict[str, str], is_ready: Callable[[], bool]) -> None:
        """Run a Python module."""
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        self._spawn([sys.executable, "-m", *arguments], {"PYTHONPATH": path} | variables, is_ready)

    def _spawn(self, command: list[str], variables: dict[str, str], is_ready: Callable[[], bool]) -> None:
        with (self.home / "log").open("w") as log:
            self._process = psutil.Popen(
                command,
                env=os.environ | {"HOME": str(self.home)} | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        try:
            self.wait_until(is_ready)
        except BaseException:
            self.stop()
            raise

    def wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.HTTPError):
                if condition():
                    return
            time.sleep(0.05)
        raise RuntimeError(f"the server ended or did not get ready:\n{(self.home / 'log').read_text()[-3000:]}")

    def traffic(self) -> Stored:
        """Where the bodies lie, in the form that this server takes."""
        return self.model

    def route_of(self, _: Workload) -> str:
        return self.route

    def scores(self, body: bytes, route: str = "/predict") -> Scores:
        response = CLIENT.post(self.url + route, content=body, headers={"Content-Type": content_type(body)})
        answer = parse(response.raise_for_status().content)
        scores = answer["outputs"]["output"]
        return dict(zip(answer["items"], scores, strict=True)) if "items" in answer else scores

    def check_scores(self, workload: Workload) -> None:
        """One request alone, then several at once so that they share batches."""
        expected = self.model.facts[workload.name]["expected"]
        bodies = self.traffic().bodies(workload)[: len(expected)]
        with ThreadPoolExecutor(len(bodies)) as pool:
            score = partial(self.scores, route=self.route_of(workload))
            found = [score(bodies[0]), *pool.map(score, bodies)]
        for answer, eager in zip(found, [expected[0], *expected], strict=True):
            require_same(answer, eager)

    def offer(
        self,
        bodies: list[bytes],
        rate: float,
        seconds: float,
        headers: dict[str, str] | None = None,
        watch: Watcher = lambda *_: None,
    ) -> Outcome:
        """Poisson arrivals, from the generator of `serrate replay`. wrk has no such mode."""
        raise_open_file_limit()
        headers = {"Host": "127.0.0.1"} | self.headers | (headers or {})
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        head = f"POST {self.route} HTTP/1.1\r\n{head}Content-Type: {content_type(bodies[0])}\r\n"
        requests = [f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body for body in bodies]
        return LoadTest(Target(self.url), cycle(requests), seconds, timeout=10, connections=2000, seed=0).offer(
            rate, watch
        )

    def set_paused(self, paused: bool) -> None:
        for process in self._processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGSTOP if paused else signal.SIGCONT)

    def memory(self) -> Memory:
        return memory_of(self._processes())

    @contextmanager
    def awake(self) -> Iterator[None]:
        yield

    def stop(self) -> None:
        for process in (processes := self._processes()):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # the orphans of a server that crashed
        psutil.wait_procs(processes[:1], 10)
        self._scratch.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _processes(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            return [self._process, *self._process.children(recursive=True)]
        return []


class Serrate(Server):
    def __init__(self, model: Stored, *flags: str, source: Path | None = None, checkout: Path | None = None) -> None:
        """`checkout` is another copy of the project, with its extension built, to run in place of this one."""
        super().__init__(model)
        arguments = ["serrate", "serve", str(source or model.source), "--port", str(self.port), *flags]
        self._start(arguments, {"PYTHONPATH": str(checkout / "service")} if checkout else {}, self.is_settled)

    def route_of(self, workload: Workload) -> str:
        return f"/models/{workload.served}/predict" if workload.served else self.route

    def is_settled(self) -> bool:
        """Ready, and done with compiling. It asks several times, since any one worker may answer."""
        CLIENT.get(f"{self.url}/health/ready").raise_for_status()
        names = {model["name"] for model in CLIENT.get(f"{self.url}/models").json()["models"]}
        engines = map(self._engine, list(names) * 8)
        return all(engine.get("unused", {}).get("inductor") != "compiling" for engine in engines)

    def _engine(self, name: str) -> dict[str, Any]:
        return CLIENT.get(f"{self.url}/models/{name}").raise_for_status().json().get("engine") or {}
