"""Real TorchRec inputs, the examples and the wheel, against a real server and the eager models."""

import json
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import serrate
from serrate_client import Client, InvalidRequest
from tests.exports import Model, assert_close, flat, offsets
from tests.programs import program
from tests.servers import serving

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[2]
PRICE = torch.tensor([10.0, 55.0, 90.0])
HISTORY, ITEM = [[13, 23, 53], [], [7, 7]], [[73], [78], [5]]
WEIGHTS = torch.tensor([0.5, 2, -1, 3, 0.25, 1.5, 4, -2])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue("gpu") if request.param == "cuda" else "cpu"


@pytest.fixture(scope="module")
def torchrec():
    with warnings.catch_warnings(action="ignore"):
        return pytest.importorskip("torchrec")


@pytest.fixture(scope="module")
def kjt(torchrec):
    def make(history=HISTORY, item=ITEM, spans=("lengths",), **more):
        lists = history + item
        parts = {"lengths": offsets(lists).diff(), "offsets": offsets(lists)}
        more = {"values": flat(lists)} | {name: parts[name] for name in spans} | more
        return torchrec.KeyedJaggedTensor(["history", "item"], **more)

    return make


@pytest.fixture(scope="module")
def models(torchrec):
    """Both have the demo model's features."""

    def forward(model, price, ids):
        return {"click": model.head(model.bags(ids).values()).squeeze(1) + price / 100}

    def model(weighted):
        tables = [torchrec.EmbeddingBagConfig(100, 4, key, feature_names=[key]) for key in ("history", "item")]
        made = Model(forward, bags=torchrec.EmbeddingBagCollection(tables, weighted), head=torch.nn.Linear(8, 1))
        for weights in made.parameters():
            torch.nn.init.normal_(weights)
        return made

    torch.manual_seed(0)
    return {"plain": model(False), "weighted": model(True)}


@pytest.fixture(scope="module")
def server(models, kjt, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    with warnings.catch_warnings(action="ignore"):
        serrate.export(models["plain"], (PRICE, kjt()), folder / "plain.pt2")
        serrate.export(models["weighted"], (PRICE, kjt(weights=WEIGHTS)), folder / "weighted.pt2")
    with serving(folder, "--default-model", "plain", "--workers", 1, env={"SERRATE_API_KEY": "sesame"}) as server:
        key = {"X-API-Key": "sesame"}
        server.wait_for(lambda: len(server.client.get("/models", headers=key).json()["models"]) == 2)
        yield server


@pytest.fixture(scope="module")
def eager(models):
    def run(price, ids, model="plain"):
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            return models[model](price, ids)["click"]

    return run


@pytest.fixture(scope="module")
def served(server):
    with Client(server.url, api_key="sesame", timeout=60) as client:
        yield lambda model="plain", **columns: client.predict({"price": PRICE, **columns}, model=model)["click"]


@pytest.mark.parametrize("spans", [("lengths",), ("offsets",), ("lengths", "offsets")])
@pytest.mark.parametrize(("model", "weights"), [("plain", None), ("weighted", WEIGHTS)])
def test_a_kjt_scores_as_in_the_eager_model_whole_or_key_by_key(served, eager, kjt, model, weights, spans, device):
    ids, expected = kjt(spans=spans, weights=weights).to(device), eager(PRICE, kjt(weights=weights), model)
    assert_close(served(model, ids=ids), expected)
    assert_close(served(model, history=ids["history"], item=ids["item"]), expected)
    assert_close(served(model, **ids.to_dict()), expected)


def test_an_empty_kjt_scores_as_empty_lists_padded_or_not(served, eager, kjt, torchrec):
    none = [[], [], []]
    expected, padded = eager(PRICE, kjt(none, none)), kjt(none, none, values=torch.tensor([1, 2]))
    for ids in (kjt(none, none), padded, kjt(none, none, values=torch.tensor([]))):
        assert_close(served(ids=ids), expected)
    weighted = kjt(none, none, weights=torch.tensor([]))
    assert_close(served("weighted", ids=weighted), eager(PRICE, weighted, "weighted"))
    assert_close(served(ids=torchrec.KeyedJaggedTensor.empty()), expected)


@pytest.mark.parametrize(("model", "weights"), [("plain", None), ("weighted", WEIGHTS[:6])])
def test_a_variable_batch_follows_its_inverse_indices_by_their_own_keys(served, eager, kjt, model, weights):
    inverse = (["other", "item", "history"], torch.tensor([[0, 0, 0], [2, 0, 1], [0, 1, 0]]))
    ids = kjt(HISTORY[:2], ITEM, weights=weights, stride_per_key_per_rank=[[1, 1], [1, 2]], inverse_indices=inverse)
    assert_close(served(model, ids=ids), eager(PRICE, ids, model))


def test_a_kjt_that_contradicts_itself_is_refused(served, kjt):
    with pytest.raises(InvalidRequest, match="lengths and offsets disagree"):
        served(ids=kjt(offsets=torch.tensor([0, 1, 3, 5, 6, 7, 8])))
    with pytest.raises(InvalidRequest, match="no inverse indices for key 'item'"):
        served(ids=kjt(stride_per_key_per_rank=[[3], [3]], inverse_indices=(["history"], torch.tensor([[0, 1, 2]]))))


def test_a_narrowed_tensor_scores_without_its_holes(served, eager, kjt, device):
    padded = torch.tensor([[99, 13, 23, 53], [99, 99, 99, 99], [7, 7, -1, 99]], device=device)
    starts, lengths = torch.tensor([[1, 2, 0], [3, 0, 2]], device=device)
    history = torch.nested.narrow(padded, 1, starts, lengths, layout=torch.jagged)
    assert not history.is_contiguous()
    assert_close(served(history=history, item=flat(ITEM)), eager(PRICE, kjt()))


@pytest.fixture(scope="module")
def example_scores(eager, kjt):
    """For the request that every example sends."""
    return eager(torch.tensor([10.0, 10.0]), kjt([HISTORY[0]] * 2, ITEM[:2]))


@pytest.mark.parametrize(("needs", "runner", "script"), [("curl", "sh", "predict.sh"), ("node", "node", "predict.mjs")])
def test_an_example_prints_scores_or_fails_with_the_servers_error(server, example_scores, needs, runner, script):
    def run(key):
        command = [program(runner), ROOT / "clients" / needs / script, server.url]
        return subprocess.run(command, env=os.environ | {"SERRATE_API_KEY": key}, capture_output=True, text=True)

    program(needs)
    done, refused = run("sesame"), run("")
    assert done.returncode == 0, done.stderr
    assert_close(json.loads(done.stdout)["outputs"]["click"], example_scores)
    assert refused.returncode != 0
    assert "unauthorized" in refused.stdout + refused.stderr


def test_the_wheel_installs_alone_and_runs_the_manuals_first_example(server, example_scores, tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    python = tmp_path / "alone/bin/python"
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT / "clients/python")
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "alone")
    install = ("install", "--no-compile", "--constraint", ROOT / "constraints.txt", *tmp_path.glob("*.whl"))
    run(sys.executable, "-m", "pip", "--python", python, *install)
    installed = {path.name for path in tmp_path.glob("alone/lib/*/site-packages/*")}
    assert not installed & {"torch", "serrate", "pandas", "pyarrow"}
    assert list(tmp_path.glob("alone/lib/*/site-packages/serrate_client/py.typed"))

    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/guides/clients.md").read_text(), re.DOTALL)[1]
    example = example.replace('"http://localhost:8000"', f"{server.url!r}, api_key='sesame', timeout=60")
    assert_close(json.loads(run(python, "-I", "-c", example)), example_scores)
