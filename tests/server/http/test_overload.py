"""A real server with two models, one of which is flooded."""

import json
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from select import select

import pytest

from tests.server.http.gated import HOLD, copy_toy, gated
from tests.server.http.test_predict import answer, refusal, row

BODY = 100_000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("overload")
    for name in ("slow", "other"):
        copy_toy(folder / f"models/{name}.pt2")
    limits = ("--max-body-bytes", BODY, "--max-bodies-bytes", 5 * BODY, "--stall-seconds", 600)
    env = {"TEST_SECONDS_PER_ROW": "0.0001"}  # the warm-up finds this, so about 10,000 queued rows reach the target
    with gated(folder, *limits, "--target-ms", 1000, source=folder / "models", env=env) as server:
        yield server


def begin(stack, server, body, withheld=0):
    connection = stack.enter_context(closing(HTTPConnection("127.0.0.1", server.port, timeout=60)))
    connection.request("POST", "/models/slow/predict", body[: len(body) - withheld], {"Content-Length": len(body)})
    return connection


def test_past_capacity_a_model_refuses_before_decoding_and_the_other_goes_on(server):
    def post(model, **headers):
        return server.client.post(f"/models/{model}/predict", content=b"{ no JSON", headers=headers)

    with ExitStack() as stack:
        server.gate.write_text("shut")
        stack.callback(server.gate.write_text, "open")
        begin(stack, server, json.dumps(row(HOLD)).encode())
        server.wait_for(lambda: "holding" in server.output)
        flood = []
        while post("slow").status_code == 400:
            assert len(flood) < 100
            if len(flood) == 1:
                assert refusal(post("slow", **{"X-Timeout-Ms": "5"})) == (429, "overloaded")
            flood.append(begin(stack, server, json.dumps({"inputs": {"x": [3] * 400}}).encode()))
            server.wait_for(lambda: server.metric("serrate_queue_depth") == len(flood))
        assert refusal(post("slow")) == (429, "overloaded")
        assert server.client.post("/models/other/predict", json=row(4)).json()["outputs"]["score"] == [4]
        server.gate.write_text("open")
        assert all(answer(connection)[1]["outputs"]["score"] == [3] * 400 for connection in flood)
    assert post("slow").status_code == 400


def test_bodies_in_flight_share_a_budget_of_which_each_model_keeps_a_part(server):
    def status(model):
        return server.client.post(f"/models/{model}/predict", content=body).status_code

    body = json.dumps(row(1)).encode().ljust(BODY)
    with ExitStack() as stack:
        uploads = [begin(stack, server, body, withheld=1) for _ in range(3)]
        refused, _, _ = select([upload.sock for upload in uploads], [], [], 60)
        assert [answer(upload)[0] for upload in uploads if upload.sock in refused] == [429]
        server.wait_for(lambda: status("slow") == 429)
        assert status("other") == 200
    server.wait_for(lambda: status("slow") == 200)
