import pytest
import torch
from torch import nn

from serrate.config import BackendName
from serrate.engine import routing
from serrate.engine.cuda_graphs import buckets_for
from serrate.prepare.opening import Opened
from serrate.signature import Shapes
from tests.exports import Model, assert_close, loaded, score


def record_on_cpu(work):
    """Like a CUDA graph, it reads and writes only the memory that it was recorded with."""
    results = work()
    return lambda: [old.copy_(new) for old, new in zip(results, work(), strict=True)], results


def test_buckets_stay_within_the_sizes_that_the_model_takes():
    assert buckets_for(Shapes(2, 100)) == [2, 4, 8, 16, 32, 64, 100]
    assert buckets_for(Shapes(4, 4)) == [4]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_any_batch_is_padded_to_a_bucket_and_what_earlier_ones_left_never_shows(tmp_path, monkeypatch, device):
    def inputs(rows):
        return {"x": torch.rand(rows, 3), "ids": torch.randint(9, (rows,))}

    model = Model(lambda m, x, ids: m.head(m.table(ids) * x).tanh(), table=nn.Embedding(9, 3), head=nn.Linear(3, 2))
    if device == "cpu":
        monkeypatch.setattr(routing, "GpuRecorder", lambda _: record_on_cpu)
        monkeypatch.setattr(Opened, "_recipe", lambda self, *_, **__: routing.Recipe([self._eager], cuda_graphs=True))
    served = loaded(tmp_path, model, inputs(4), device=device, backend=BackendName.EAGER, cuda_graphs=True)
    assert [route.stages for route in served.report.routes] == [("eager lookup", "eager in a CUDA graph")]
    for rows in (32, 1, 5, 9, 8, 2, 33, 2049):
        given = inputs(rows)
        body = {name: tensor.tolist() for name, tensor in given.items()}
        assert_close(score(served, {"inputs": body})[0]["output"], model(**given))
        score(served, {"inputs": body | {"x": [[3e38] * 3] * rows}})
