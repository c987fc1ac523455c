"""`serrate` around a toy engine, which a test can hold, fail or lose through a request's `x`.

The archive given on the command line is a gate: loading, and a held batch, go on only while it reads "open".
"""

import os
import sys
import time
from contextlib import contextmanager

from serrate.engine import DeviceLost
from serrate.serving import archive, follower
from serrate.serving.model import Card, Model
from tests.batching.toy import REPORT, ToyEngine, toy_signature
from tests.server import serving

HOLD, FAIL, LOSE = -1, -2, -3


@contextmanager
def gated(folder, *flags, loaded=True):
    """A server, whose `gate` is a file."""
    gate = folder / "gate"
    gate.write_text("open" if loaded else "shut")
    (folder / "sitecustomize.py").write_text(f"from {__name__} import install; install()")  # runs in every process
    path = [str(folder), __file__.rpartition("/tests/")[0], *filter(None, [os.environ.get("PYTHONPATH")])]
    flags = ("--inline-ms", 0, "--poll-seconds", 3600, *flags)
    with serving(
        gate, *flags, command=(sys.executable, "-m", "serrate"), env={"PYTHONPATH": ":".join(path)}, ready=loaded
    ) as server:
        server.gate = gate
        try:
            yield server
        finally:
            gate.write_text("open")


def load_toy(gate, settings, progress, _name, version):
    def obey(rows):
        if HOLD in rows.dense[0]:
            print("holding", flush=True)
            while gate.read_text() != "open":
                time.sleep(0.01)
        if FAIL in rows.dense[0]:
            raise RuntimeError("told to fail")
        if LOSE in rows.dense[0]:
            raise DeviceLost("told to get lost")

    while gate.read_text() != "open":
        progress(1500, 3_000_000_000)
        time.sleep(0.01)
    signature = toy_signature(min_rows=2)
    return Model.around(Card("toy", version, signature, REPORT), ToyEngine(signature, obey), settings)


def install():
    archive.load_model, archive.import_torch = load_toy, lambda _: None
    follower.PROGRESS_EVERY_SECONDS = 0.05
