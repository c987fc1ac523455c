"""A real server around a tiny exported model, which a test can hold, fail or lose through a request's `x`."""

import atexit
import os
import shutil
import sys
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest
import torch
from torch import nn

import serrate
from serrate.exporting import ExportWarning
from tests.server.http import gate_operator
from tests.server.http.gate_operator import CROWD, FAIL, HOLD, LOSE, ROWS_THAT_FIT
from tests.servers import serving

__all__ = ["CROWD", "FAIL", "HOLD", "LOSE", "MIN_ROWS", "ROWS_THAT_FIT", "copy_toy", "gated"]

MIN_ROWS = 3  # so that a lone row is padded; a minimum of 2 is export's custom, and serrate drops it


class Toy(nn.Module):
    """Its scores are whole numbers, so they compare exactly. Of 100 ids, each counts as itself plus one."""

    def __init__(self):
        super().__init__()
        self.history, self.items = (
            nn.EmbeddingBag.from_pretrained(torch.arange(1.0, 101)[:, None], mode="sum", include_last_offset=True)
            for _ in range(2)
        )

    def forward(self, x, history, items):
        torch._check(x.shape[0] >= MIN_ROWS)
        pooled = self.history(history.values(), history.offsets(), history.weights())
        pooled = pooled + 1000 * self.items(items.values(), items.offsets())
        doubled = type(items)(2 * items.values().float(), offsets=items.offsets())
        return {"score": torch.ops.serrate_tests.gate(x) + pooled.squeeze(1), "doubled": doubled}


@cache
def _archive():
    from torchrec import JaggedTensor

    folder = tempfile.mkdtemp(prefix="serrate-toy-")
    atexit.register(shutil.rmtree, folder)
    ids, offsets = torch.arange(5), torch.tensor([0, 2, 2, 3, 5])
    history, items = JaggedTensor(ids, torch.ones(5), offsets=offsets), JaggedTensor(ids + 1, offsets=offsets.clone())
    with pytest.warns(ExportWarning, match="serrate_tests::gate"):
        return serrate.export(Toy(), (torch.ones(4), history, items), Path(folder, "toy.pt2"))


def copy_toy(path):
    """Every copy has one modification time, so that all servers share what the first put in the cache."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copy2(_archive(), path)


@contextmanager
def gated(folder, *flags, loaded=True, source=None, env=None):
    """A server of the model "toy", or of `source`. Its `gate` is a file: see `gate_operator`."""
    gate = folder / "gate"
    gate.write_text("open" if loaded else "shut")
    source = source or copy_toy(folder / "toy.pt2")
    path = [str(Path(__file__).parents[3]), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {"PYTHONPATH": os.pathsep.join(path), "TEST_GATE": str(gate)} | (env or {})
    flags = ("--inline-ms", 0, "--poll-seconds", 3600, "--workers", 1, "--device", "cpu", *flags)
    flags += ("--import", gate_operator.__name__)
    with serving(source, *flags, command=(sys.executable, "-m", "serrate"), env=env, ready=loaded) as server:
        server.gate = gate
        try:
            yield server
        finally:
            gate.write_text("open")
