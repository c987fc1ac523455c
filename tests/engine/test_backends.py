"""Each back end by force, through a real server. A test fails if its back end did not run."""

import pytest
import torch
from torch import nn

from tests.exports import Model, assert_close, flat, save, starts
from tests.servers import serving

pytestmark = pytest.mark.slow

BAGS, X = [[1, 2], [], [7], [3, 3, 3]], torch.linspace(-1, 1, 12).view(4, 3)
ON_A_GPU = pytest.mark.gpu


def forward(m, x, ids_values, ids_offsets):
    return m.top(torch.cat([m.bottom(x).relu(), m.table(ids_values, ids_offsets)], 1)).sigmoid()


@pytest.mark.parametrize(
    ("flags", "stages"),
    [
        ("--device cpu --backend eager", ["eager lookup", "eager"]),
        ("--device cpu --backend native", ["native lookup", "native"]),
        ("--device cpu --backend onnx", ["native lookup", "onnx"]),
        pytest.param("--device cpu --backend inductor", ["native lookup", "inductor"], marks=pytest.mark.slow),
        pytest.param("--device cuda --backend eager", ["eager lookup", "eager"], marks=ON_A_GPU),
        pytest.param("--device cuda --backend native --tables-on-host", ["native lookup", "eager"], marks=ON_A_GPU),
        pytest.param(
            "--device cuda --backend eager --cuda-graphs", ["eager lookup", "eager in a CUDA graph"], marks=ON_A_GPU
        ),
        pytest.param(
            "--device cuda --backend inductor --cuda-graphs",
            ["eager lookup", "inductor in a CUDA graph"],
            marks=ON_A_GPU,
        ),
    ],
)
def test_a_forced_back_end_runs_every_batch_and_gives_the_eager_models_scores(tmp_path, flags, stages):
    model = Model(forward, table=nn.EmbeddingBag(8, 4, mode="sum"), bottom=nn.Linear(3, 4), top=nn.Linear(8, 1))
    example = {"x": X, "ids_values": flat(BAGS), "ids_offsets": starts(BAGS)}
    with serving(save(tmp_path / "model.pt2", model, example), *flags.split()) as server:
        (described,) = server.client.get("/models").json()["models"]
        assert {tuple(route["stages"]) for route in described["engine"]["routes"] if not route["shared"]} == {
            (*stages,)
        }
        for copies in (1, 100):
            scores = server.predict({"inputs": {"x": X.tolist() * copies, "ids": BAGS * copies}})["output"]
            assert_close(scores, model(**example).repeat(copies, 1))
        assert_close(server.predict({"inputs": {"x": X[:1].tolist(), "ids": BAGS[:1]}})["output"], model(**example)[:1])
