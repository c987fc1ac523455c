"""An inference meets the same keys, limits, queue and metrics as a prediction, on a server that the test controls."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.http.gated import FAIL, HOLD, gated
from tests.server.http.test_predict import refusal

ROUTE = "/v2/models/toy/infer"
BODY_LIMIT = 400_000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ("--max-queue", 1, "--max-body-bytes", BODY_LIMIT, "--target-ms", 60_000)
    env = {"SERRATE_API_KEY": "key", "SERRATE_ACCESS_LOG": "true"}
    with gated(tmp_path_factory.mktemp("infer"), *flags, loaded=False, env=env) as server:
        server.client.headers["X-API-Key"] = "key"
        server.wait_for(lambda: server.status("/v2/health/live") == 200)
        paths = ("/v2/health/ready", "/v2/models/toy/ready")
        server.while_loading = [server.client.get(path).status_code for path in paths]
        server.gate.write_text("open")
        server.wait_for(lambda: server.status("/v2/health/ready") == 200)
        yield server


def body(*xs):
    return {"inputs": [{"name": "x", "datatype": "FP32", "shape": [len(xs)], "data": xs}]}


def test_nothing_is_ready_while_the_model_loads(server):
    assert server.while_loading == [503, 503]


def test_only_the_servers_health_is_open_without_a_key(server):
    assert [server.status(f"/v2/health/{probe}") for probe in ("live", "ready")] == [200, 200]
    for path in ("/v2", "/v2/models/toy", "/v2/models/toy/ready", "/v2/models/toy/versions/1"):
        assert (server.status(path), server.client.get(path).status_code) == (401, 200)
    assert refusal(server.client.post(ROUTE, json=body(1), headers={"X-API-Key": "other"})) == (401, "unauthorized")


def test_an_inference_is_counted_timed_and_logged(server):
    def counts():
        by_status = [server.metric("serrate_requests_total", model="toy", status=s) for s in ("200", "500")]
        return [*by_status, server.metric("serrate_stage_duration_seconds_count", stage="encode")]

    before = counts()
    reply = server.client.post(ROUTE, json=body(7), headers={"X-Request-Id": "traced"})
    assert reply.json()["outputs"][0]["data"] == [7]
    assert "queue;dur=" in reply.headers["Server-Timing"]
    assert "traced" in server.output
    assert refusal(server.client.post(ROUTE, json=body(FAIL))) == (500, "model_error")
    assert counts() == [count + 1 for count in before]


def test_a_large_body_is_scored_up_to_the_limit(server):
    text = json.dumps(body(*range(25_000))).encode()
    assert server.client.post(ROUTE, content=text.ljust(BODY_LIMIT)).json()["outputs"][0]["data"] == [*range(25_000)]
    assert refusal(server.client.post(ROUTE, content=text.ljust(BODY_LIMIT + 1))) == (413, "too_large")


def test_an_inference_waits_in_the_one_queue_until_its_timeout(server):
    with ThreadPoolExecutor() as callers:
        server.gate.write_text("shut")
        try:
            held = callers.submit(server.client.post, ROUTE, json=body(HOLD))
            server.wait_for(lambda: "holding" in server.output)
            late = server.client.post(ROUTE, json=body(1), headers={"X-Timeout-Ms": "200"})
            assert refusal(late) == (504, "deadline_exceeded")
            queued = callers.submit(server.predict, {"instances": [{"x": 2}]})
            server.wait_for(lambda: server.metric("serrate_queue_depth") == 1)
            assert refusal(server.client.post(ROUTE, json=body(3))) == (429, "overloaded")
        finally:
            server.gate.write_text("open")
        assert (held.result().status_code, queued.result()["score"]) == (200, [2])


def test_a_wrong_model_version_or_method_is_told_so(server):
    for path in ("/v2/models/other/infer", "/v2/models/toy/versions/2/infer"):
        assert refusal(server.client.post(path, json=body(1))) == (404, "model_not_found")
    assert refusal(server.client.get(ROUTE)) == (405, "method_not_allowed")
