"""Exports made on the spot with torch alone, and a way to score them without a server."""

from itertools import accumulate

import numpy as np
import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

from serrate.compiler.load import load as load_job
from serrate.core.collate import collate
from serrate.core.settings import Batching, Settings
from serrate.engine.job import job_for
from serrate.wire.decode import Decoder
from serrate.wire.request import Limits


class Model(torch.nn.Module):
    """`Model(lambda m, x: m.head(x), head=Linear(...))`, with the function's argument names kept for export."""

    def __new__(cls, forward=None, **_members):
        return super().__new__(type("Model", (cls,), {"forward": forward}) if forward else cls)

    def __init__(self, _forward, **members):
        super().__init__()
        for name, member in members.items():
            setattr(self, name, member)
        self.eval()


def save(path, model, example, dynamic=True):
    """Export on the keyword arguments `example`, with every first dimension dynamic unless told otherwise."""
    shapes = dynamic or None
    if dynamic is True:
        shapes = pytree.tree_map(lambda t: {0: Dim.AUTO} if torch.is_tensor(t) and t.dim() else None, example)
    torch.export.save(torch.export.export(model, (), example, dynamic_shapes=shapes, strict=False), path)
    return path


def load(path, batching="auto", start=None, **settings):
    """In this process. The keywords are settings of `serrate serve`, and the device is the CPU unless they say."""
    return load_job(job_for(path, Settings(**{"device": "cpu"} | settings), Batching(batching)), start=start)


def loaded(tmp_path, model, example, dynamic=True, **settings):
    return load(save(tmp_path / "model.pt2", model, example, dynamic), **settings)


def score(model, *bodies):
    """Each body's outputs as lists, from one batch."""
    decoder = Decoder(model.signature, Limits())
    batch = collate([decoder.decode_document(body).rows for body in bodies], model.signature)
    parts = batch.split(model.engine.run(model.engine.prepare(batch.rows)))
    return [{name: _lists(*column) for name, column in part.items()} for part in parts]


def _lists(values, lengths):
    return values.tolist() if lengths is None else [row.tolist() for row in np.split(values, lengths.cumsum()[:-1])]


def flat(lists, dtype=torch.int64):
    return torch.tensor([item for row in lists for item in row], dtype=dtype)


def starts(lists, dtype=torch.int64):
    return offsets(lists, dtype)[:-1].clone()


def offsets(lists, dtype=torch.int64):
    return torch.tensor(list(accumulate(map(len, lists), initial=0)), dtype=dtype)


def assert_close(found, expected, tolerance=1e-5):
    expected = expected.detach().float() if torch.is_tensor(expected) else expected
    np.testing.assert_allclose(found, np.asarray(expected), rtol=tolerance, atol=tolerance)
