"""Models that share a GPU: what one does with its CUDA graphs harms no other."""

import gc

import pytest
import torch
from torch import nn

from serrate.core.host import release_memory
from serrate.engine import cuda_graphs, launching
from tests.exports import Model, assert_close, load, save, score

pytestmark = pytest.mark.gpu

X = torch.linspace(-1, 1, 4 * 64).view(4, 64)


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """Gives a new copy of one model, and a check of its scores that says whether a CUDA graph gave them."""
    model = Model(lambda m, x: m.head(x).tanh(), head=nn.Linear(64, 64))
    path = save(tmp_path_factory.mktemp("model") / "model.pt2", model, {"x": X})

    def open_one():
        served = load(path, device="cuda", backend="eager", batch_rows=4)

        def in_a_graph():
            assert_close(score(served, {"inputs": {"x": X.tolist()}})[0]["output"], model(X), 1e-4)
            return not served.report.fallbacks and bool(served.engine.buckets)

        return served, in_a_graph

    return open_one


def test_graphs_outlive_those_of_a_model_that_was_captured_before_them(opened):
    """As when one model captures late, for a new kind of batch, and then another is unloaded."""
    (served, in_a_graph), other = opened(), opened()
    for model in (served, other[0]):
        model.engine.plan.routes[-1].context.forget_graphs()
    assert other[1]()
    assert in_a_graph()
    del model, other
    release_memory()
    assert in_a_graph()


def test_no_two_pools_have_one_stream_and_a_model_that_gets_none_runs_without_graphs(opened, gpu):
    gc.collect()
    (_, first_in_a_graph), pools = opened(), []
    with pytest.raises(RuntimeError, match="no stream left"):
        pools.extend(cuda_graphs.GraphPool(gpu) for _ in range(1000))
    assert len({pool.stream for pool in pools}) == len(pools) > 32
    assert first_in_a_graph()
    served, in_a_graph = opened()
    assert not in_a_graph()
    assert "no stream left" in served.report.fallbacks["cuda graphs"]
    pools.clear()
    assert opened()[1]()


def test_a_failed_capture_leaves_no_memory_behind_and_the_next_one_works(opened, gpu, monkeypatch):
    api, run = torch.get_device_module(gpu), launching._Segment.run

    def waits_at_the_end(*arguments):
        results = run(*arguments)
        if api.is_current_stream_capturing():
            api.current_stream().synchronize()
        return results

    def reserved_after(expect_graphs):
        assert opened()[1]() == expect_graphs
        release_memory()
        return api.memory_reserved(gpu)

    before = reserved_after(expect_graphs=True)
    with monkeypatch.context() as patch:
        patch.setattr(launching._Segment, "run", waits_at_the_end)
        assert reserved_after(expect_graphs=False) <= before
    assert reserved_after(expect_graphs=True) <= before
