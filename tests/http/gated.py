"""`serrate` around a toy engine, which a test can hold, fail or lose through a request's `x`.

The archive given on the command line is a gate: loading, and a held batch, go on only while it reads "open".
"""

import sys
import time
from contextlib import contextmanager

from serrate.cli import main, serve
from serrate.engine import DeviceLost
from serrate.serving.model import Model
from tests.batching.toy import REPORT, ToyEngine, toy_signature
from tests.server import serving

HOLD, FAIL, LOSE = -1, -2, -3


@contextmanager
def gated(folder, *flags, loaded=True):
    """A server, whose `gate` is a file."""
    gate = folder / "gate"
    gate.write_text("open" if loaded else "shut")
    command, env = (sys.executable, "-m", __name__), {"PYTHONPATH": __file__.rpartition("/tests/")[0]}
    with serving(gate, "--inline-ms", 0, *flags, command=command, env=env, ready=loaded) as server:
        server.gate = gate
        try:
            yield server
        finally:
            gate.write_text("open")


def load_toy(gate, settings, progress):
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
    return Model("toy", "1", signature, ToyEngine(signature, obey), REPORT, settings)


if __name__ == "__main__":
    serve.load_model = load_toy
    serve.PROGRESS_EVERY_SECONDS = 0.05
    main.main()
