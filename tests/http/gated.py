"""`serrate` around a toy engine, which a test can hold, fail or lose through a request's `x`.

An archive is a gate: loading, and a held batch, wait while it reads "shut". One that reads "open" loads; any other
fails to.
"""

import os
import sys
import time
from contextlib import contextmanager

from serrate.batching.cost import Costs
from serrate.engine import DeviceLost
from serrate.errors import LoadError
from serrate.serving import archive, follower
from serrate.serving.model import Card, Model
from tests.batching.toy import REPORT, ToyEngine, toy_signature
from tests.server import serving

HOLD, FAIL, LOSE, CROWD = -1, -2, -3, -4
ROWS_THAT_FIT = 5  # in a batch that has a row of CROWD


@contextmanager
def gated(folder, *flags, loaded=True, source=None, env=None):
    """A server, whose `gate` is a file. It serves that as the model "toy", unless it is given another `source`."""
    gate = folder / "toy.pt2"
    gate.write_text("open" if loaded else "shut")
    (folder / "sitecustomize.py").write_text(f"from {__name__} import install; install()")  # runs in every process
    path = [str(folder), __file__.rpartition("/tests/")[0], *filter(None, [os.environ.get("PYTHONPATH")])]
    flags = ("--inline-ms", 0, "--poll-seconds", 3600, "--workers", 1, "--device", "cpu", *flags)
    env = {"PYTHONPATH": ":".join(path)} | (env or {})
    with serving(source or gate, *flags, command=(sys.executable, "-m", "serrate"), env=env, ready=loaded) as server:
        server.gate = gate
        try:
            yield server
        finally:
            gate.write_text("open")


def load_toy(gate, settings, progress, name, version):
    def obey(rows):
        if HOLD in rows.dense[0]:
            print("holding", flush=True)
            while gate.read_text() != "open":
                time.sleep(0.01)
        if FAIL in rows.dense[0]:
            raise RuntimeError("told to fail")
        if LOSE in rows.dense[0]:
            raise DeviceLost("told to get lost")
        if CROWD in rows.dense[0] and len(rows) > ROWS_THAT_FIT:
            raise MemoryError

    while (text := gate.read_text()) in ("shut", ""):
        progress(1500, 3_000_000_000)
        time.sleep(0.01)
    print(f"loading {name} {version}", flush=True)
    if text != "open":
        raise (LoadError if text == "broken" else ZeroDivisionError)(f"{gate} is {text}")
    signature = toy_signature(min_rows=2)
    return Model.around(
        Card(name, version, signature, REPORT),
        ToyEngine(signature, obey),
        settings,
        costs() if name == "slow" else None,
    )


def costs():
    """As if a warm-up had found that a row takes a millisecond."""
    found = Costs()
    for rows in (1, 1000, 1_000_000):
        found.record(rows, 0, rows / 1000)
    return found


def install():
    archive.load_model, archive.import_torch = load_toy, lambda _: None
    follower.PROGRESS_EVERY_SECONDS = 0.05
