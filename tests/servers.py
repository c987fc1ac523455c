"""A real `serrate serve` in a subprocess, on a free port."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

httpx = pytest.importorskip("httpx")  # a GPU host may have little but torch

PYTHON = os.environ.get("SERRATE_TEST_PYTHON") or sys.executable
PATIENCE = float(os.environ.get("SERRATE_TEST_PATIENCE", 180))
SERRATE = (PYTHON, "-m", "serrate")
_ENDS_WITH_US = ("setpriv", "--pdeathsig=TERM") if shutil.which("setpriv") else ()


class Server:
    """`client` is an `httpx.Client` with the server as its base URL."""

    def __init__(self, process, log):
        self.process, self._log = process, log
        self.url = self.wait_for(lambda: re.search(r"Listening on (https?://\S+),", self.output))[1]
        self.port = int(self.url.rpartition(":")[2])
        self.client = httpx.Client(base_url=self.url, timeout=60, trust_env=False)

    @property
    def output(self):
        """All that it has printed so far, on either stream."""
        return self._log.read_text(errors="replace")

    @property
    def grpc_address(self):
        return re.search(r"gRPC at ([\d.]+:\d+)", self.output)[1]

    def wait_for(self, condition, seconds=PATIENCE):
        """The first true value of `condition()`."""
        deadline = time.monotonic() + seconds
        while not (found := condition()):
            assert self.process.poll() is None, f"the server exited:\n{self.output}"
            assert time.monotonic() < deadline, f"waited in vain; the server said:\n{self.output}"
            time.sleep(0.02)
        return found

    def predict(self, body):
        """The outputs for a JSON request that must succeed."""
        reply = self.client.post("/predict", json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()["outputs"]

    def status(self, path):
        """Asks on a new connection, as a probe does."""
        return httpx.get(self.url + path, timeout=60, trust_env=False, verify=False).status_code

    def children(self):
        """Its living workers, fronts and engines, by name."""
        found = {}
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.Error):
                if re.fullmatch(r"\w+-\d+", name := child.name()) and child.status() != psutil.STATUS_ZOMBIE:
                    found[name] = child
        return found

    def versions(self):
        """The share of each version that serves, and the error of each that can't."""
        page = self.client.get("/models").json()
        shares = {model["version"]: model["traffic_share"] for model in page["models"]}
        return shares, {problem["version"]: problem["error"] for problem in page["problems"]}

    def metric(self, name, **labels):
        """The sum of the samples called `name` that have these labels."""
        families = text_string_to_metric_families(self.client.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@contextmanager
def serving(*arguments, env=None, command=SERRATE, ready=True):
    """Runs `serrate serve *arguments`, and yields a `Server` once it is ready or, without `ready`, listening."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with log.open("wb") as file:
            words = [*command, "serve", *map(str, arguments), "--port", "0"]
            # Linux shares the cores equally among sessions. In the tests' session, the other tests would starve
            # whatever the server does at a low priority.
            process = subprocess.Popen(
                [*_ENDS_WITH_US, *words], stdout=file, stderr=file, env=os.environ | (env or {}), start_new_session=True
            )
        try:
            server = Server(process, log)
            with server.client:
                if ready:
                    server.wait_for(lambda: "Try it:" in server.output)
                yield server
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()
                process.wait()
