"""Each back end by force. A test fails if its back end did not run."""

import pytest
import torch
from torch import nn

from serrate.core.extension import NO_KERNELS
from tests.exports import Model, assert_close, flat, load, save, score, starts
from tests.servers import serving

pytestmark = pytest.mark.slow

BAGS, X = [[1, 2], [], [7], [3, 3, 3]], torch.linspace(-1, 1, 12).view(4, 3)
EXAMPLE = {"x": X, "ids_values": flat(BAGS), "ids_offsets": starts(BAGS)}


def forward(m, x, ids_values, ids_offsets):
    return m.top(torch.cat([m.bottom(x).relu(), m.table(ids_values, ids_offsets)], 1)).sigmoid()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    model = Model(forward, table=nn.EmbeddingBag(8, 4, mode="sum"), bottom=nn.Linear(3, 4), top=nn.Linear(8, 1))
    return model, save(tmp_path_factory.mktemp("model") / "model.pt2", model, EXAMPLE)


@pytest.mark.parametrize(
    ("flags", "stages"),
    [
        ("--device cpu --backend eager", ["eager lookup", "eager"]),
        ("--device cpu --backend native", ["native lookup", "native"]),
        ("--device cpu --backend onnx", ["native lookup", "onnx"]),
        pytest.param("--device cpu --backend inductor", ["native lookup", "inductor"], marks=pytest.mark.slow),
    ],
)
def test_a_forced_back_end_runs_every_batch_and_gives_the_eager_models_scores(exported, flags, stages):
    model, path = exported
    with serving(path, *flags.split()) as server:
        (described,) = server.client.get("/models").json()["models"]
        assert {tuple(route["stages"]) for route in described["engine"]["routes"] if not route["shared"]} == {
            (*stages,)
        }
        for copies in (1, 100):
            scores = server.predict({"inputs": {"x": X.tolist() * copies, "ids": BAGS * copies}})["output"]
            assert_close(scores, model(**EXAMPLE).repeat(copies, 1))
        assert_close(server.predict({"inputs": {"x": X[:1].tolist(), "ids": BAGS[:1]}})["output"], model(**EXAMPLE)[:1])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("settings", "stages"),
    [
        ({"backend": "eager", "cuda_graphs": False}, ("eager lookup", "eager")),
        ({"backend": "eager"}, ("eager lookup", "eager in a CUDA graph")),
        ({"backend": "native", "tables_on_host": True}, ("native lookup", "eager in a CUDA graph")),
        ({"backend": "inductor"}, ("triton lookup in a CUDA graph", "inductor in a CUDA graph")),
    ],
)
def test_so_does_one_on_a_gpu(exported, settings, stages):
    if NO_KERNELS and settings["backend"] == "native":
        pytest.skip(NO_KERNELS)
    model, path = exported
    served = load(path, device="cuda", batch_rows=512, **settings)
    assert {route.stages for route in served.report.routes if not route.shared} == {stages}
    for rows in (4, 400, 1):
        (found,) = score(served, {"inputs": {"x": (X.tolist() * 100)[:rows], "ids": (BAGS * 100)[:rows]}})
        assert_close(found["output"], model(**EXAMPLE).repeat(100, 1)[:rows])
