"""Items and deltas that change under a real server, under load."""

import shutil
import signal
import sys

import jsonschema
import numpy as np
import pytest
import torch
import tritonclient.grpc as triton

import serrate
from serrate_client import Client
from tests import exports
from tests.callers import traffic, wait_for_more
from tests.exports import assert_close
from tests.repository.items import shop
from tests.repository.items.shop import ITEMS, USER, eager
from tests.servers import serving

pytestmark = pytest.mark.slow

SERRATE = sys.executable, "-m", "serrate"  # this environment has the extras
KEYS = [item["item"] for item in ITEMS]
FLAGS = "--device", "cpu", "--poll-seconds", 0.05


@pytest.mark.parametrize("layout", ["whole", "split"])
def test_every_protocol_ranks_and_a_new_file_is_swapped_in_whole(archive, tmp_path, layout):
    def body(number):
        asked = {"items": "all"} if number % 2 else {"inputs": {"item": KEYS}}
        return {"shared": USER, "top_k": 3, "outputs": ["dot"]} | asked

    shop.write_shop(archive, folder := tmp_path / "shop/1")
    larger = [item | {"size": [-3.0, 7.0]} for item in ITEMS]
    before, after = (eager(items)["dot"].topk(3) for items in (ITEMS, larger))
    with serving(tmp_path, *FLAGS, "--layout", layout, "--grpc-port", 0, "--batch-rows", 16, command=SERRATE) as server:
        with Client(server.url) as client:
            found = client.predict({"item": np.array(KEYS)}, shared=USER, top_k=3, rank_by="dot")
            assert found["indices"].tolist() == before.indices.tolist()
            found = client.predict(shared=USER, items="all", top_k=2, rank_by="dot", exclude=[KEYS[before.indices[0]]])
            assert found["items"].tolist() == [KEYS[at] for at in before.indices[1:]]
        arrays = {"item": np.array(KEYS), "age": np.full(40, 0.5), "history": np.tile(USER["history"], (40, 1))}
        kinds = {name: "FP64" if name == "age" else "INT64" for name in arrays}
        inputs = [{"name": n, "datatype": kinds[n], "shape": a.shape, "data": a.tolist()} for n, a in arrays.items()]
        asked = {"top_k": 3, "rank_by": "dot"}
        answer = server.client.post("/v2/models/shop/infer", json={"inputs": inputs, "parameters": asked}).json()
        assert {each["name"]: each["data"] for each in answer["outputs"]}["indices"] == before.indices.tolist()
        with triton.InferenceServerClient(server.grpc_address) as grpc:
            inputs = [triton.InferInput(n, a.shape, kinds[n]).set_data_from_numpy(a) for n, a in arrays.items()]
            assert_close(grpc.infer("shop", inputs, parameters=asked).as_numpy("dot"), before.values)
        schemas = server.client.get("/openapi.json").json()["components"]["schemas"]
        jsonschema.validate(body(1), schemas["Request"])
        jsonschema.validate(server.client.post("/predict", json=body(1)).json(), schemas["Response"])

        with traffic(server, body, 2) as outcomes:
            (folder / "items.parquet").write_text("cut short")
            assert "as Parquet" in server.wait_for(lambda: server.versions()[1].get("1"))
            wait_for_more(server, outcomes)
            shop.write_items(folder, larger)
            server.wait_for(lambda: not server.versions()[1])
            wait_for_more(server, outcomes)
        assert "now serves" not in server.output
    assert {outcome.status for outcome in outcomes} == {200}
    scores = np.array([outcome.answer["outputs"]["dot"] for outcome in outcomes])
    old, new = (np.isclose(scores, top.values, atol=1e-5).all(axis=1) for top in (before, after))
    assert ((old ^ new).all(), old.any(), new[-10:].all()) == (True, True, True)


def test_every_score_is_that_of_a_whole_number_of_deltas_before_and_after_a_worker_is_killed(tmp_path):
    """Delta n sets every row of both tables to n, so each row of an answer scores 101 n."""

    def write(number):
        rows = (torch.arange(200), torch.full((200, 4), float(number)))
        return serrate.export_delta(folder / f"deltas/{number:03}.safetensors", {"a.weight": rows, "b.weight": rows})

    def body(number):
        return {"shared": {"user": 1}} | ({"inputs": {"item": keys}} if number % 3 else {"items": "all", "top_k": 200})

    def wait_until_all_have(number):
        server.wait_for(
            lambda: (
                {each.answer["outputs"]["output"][0] for each in outcomes[-40:] if each.status == 200} == {101 * number}
            )
        )

    tables = {name: torch.nn.Embedding.from_pretrained(torch.zeros(200, 4)) for name in "ab"}
    model = exports.Model(lambda m, user, item: 100 * m.a(user).mean(1) + m.b(item).mean(1), **tables)
    archive = exports.save(tmp_path / "model.pt2", model, {"user": torch.arange(3), "item": torch.arange(3)})
    keys, folder = list(range(200)), tmp_path / "models/counter/1"
    shop.write_shop(archive, folder, items=[{"item": key} for key in keys])
    flags = *FLAGS, "--workers", 2, "--batch-rows", 4
    with serving(tmp_path / "models", *flags, command=SERRATE) as server, traffic(server, body) as outcomes:
        for number in range(1, 16):
            write(number)
            wait_until_all_have(number)
            if number == 8:
                next(iter(server.children().values())).send_signal(signal.SIGKILL)
        server.wait_for(lambda: server.metric("serrate_model_delta_age_seconds") and len(server.children()) == 2)
        server.wait_for(
            lambda: server.metric("process_cpu_seconds_total") and server.metric("serrate_process_restarts_total") == 1
        )

        serrate.export_delta(
            folder / "deltas/016.safetensors", {"a.weight": ([1], [[9.0] * 4]), "b.weight": ([200], [[9.0] * 4])}
        )
        write(17)
        server.wait_for(lambda: "no row 200" in server.output)
        wait_for_more(server, outcomes)
        wait_until_all_have(15)
        assert "016.safetensors, so later ones wait" in server.versions()[1]["1"]
        write(16)
        wait_until_all_have(17)
        delta = server.client.get("/models/counter").json()["delta"]
        assert (delta["name"], delta["applied"], 0 < delta["age_seconds"] < 600) == ("017.safetensors", 17, True)
        assert server.metric("serrate_model_delta_age_seconds", delta="017.safetensors") > 0

        shutil.rmtree(folder / "deltas")  # as a restart would have it
        wait_until_all_have(0)
    scored = [outcome.answer["outputs"]["output"] for outcome in outcomes if outcome.status == 200]
    assert len(outcomes) - len(scored) <= 8  # those that the killed worker held
    assert {(len(scores), len(set(scores)), scores[0] % 101) for scores in scored} == {(200, 1, 0)}
    assert len({scores[0] for scores in scored}) > 8
