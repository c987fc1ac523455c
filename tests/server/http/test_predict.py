"""Limits, faults and the end of life, on a real server around a model that the test controls."""

import gzip
import json
import signal
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection

import msgpack
import pytest

from tests.server.http.gated import CROWD, FAIL, HOLD, MIN_ROWS, ROWS_THAT_FIT, gated

BODY_LIMIT = 300_000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with gated(tmp_path_factory.mktemp("gated"), "--max-queue", 3, "--max-body-bytes", BODY_LIMIT) as server:
        yield server


def row(x):
    return {"instances": [{"x": x}]}


def start(server, x):
    """Sends a request, and leaves its answer unread."""
    connection = HTTPConnection("127.0.0.1", server.port, timeout=60)
    connection.request("POST", "/predict", json.dumps(row(x)))
    return closing(connection)


def answer(connection):
    reply = connection.getresponse()
    return reply.status, json.loads(reply.read())


def scored(x):
    return 200, {"model": "toy", "version": "1", "outputs": {"score": [x], "doubled": [[]]}}


def refusal(reply):
    return reply.status_code, reply.json()["code"]


@contextmanager
def held(server, *queued):
    """The engine is stuck in one batch, with requests behind it. Yields their connections, the stuck one first."""
    server.gate.write_text("shut")
    before = server.output.count("holding")
    with ExitStack() as stack:
        stack.callback(server.gate.write_text, "open")
        connections = [stack.enter_context(start(server, HOLD))]
        server.wait_for(lambda: server.output.count("holding") > before)
        connections += [stack.enter_context(start(server, x)) for x in queued]
        server.wait_for(lambda: server.metric("serrate_queue_depth") == len(queued))
        yield connections


def test_a_full_queue_gets_429_and_those_in_it_get_their_scores(server):
    with held(server, 1, 2, 3) as connections:
        reply = server.client.post("/predict", json=row(4))
        assert (refusal(reply), reply.headers["Retry-After"]) == ((429, "overloaded"), "1")
        server.gate.write_text("open")
        assert [answer(connection) for connection in connections] == [scored(x) for x in (HOLD, 1, 2, 3)]


def test_a_timeout_gets_504_while_the_engine_is_still_busy(server):
    with held(server):
        reply = server.client.post("/predict", json=row(1), headers={"X-Timeout-Ms": "50"})
        assert refusal(reply) == (504, "deadline_exceeded")
        assert server.metric("serrate_queue_depth") == 0
    assert server.client.post("/predict", json=row(1), headers={"X-Timeout-Ms": "30000.5"}).status_code == 200


@pytest.mark.parametrize("timeout", ["soon", "-1", "nan", "inf", "", "9" * 400])
def test_a_timeout_that_is_no_number_of_milliseconds_is_refused(server, timeout):
    reply = server.client.post("/predict", json=row(1), headers={"X-Timeout-Ms": timeout})
    assert refusal(reply) == (422, "invalid_request")
    assert "X-Timeout-Ms" in reply.text


def test_a_caller_who_leaves_is_not_scored(server):
    left = server.metric("serrate_errors_total", code="caller_left")
    with held(server, 1, 2) as (_, leaving, staying):
        rows = server.metric("serrate_batch_rows_sum")
        leaving.close()
        server.wait_for(lambda: server.metric("serrate_errors_total", code="caller_left") == left + 1)
        server.gate.write_text("open")
        assert answer(staying) == scored(2)
    assert server.metric("serrate_batch_rows_sum") == rows + 2  # the stuck one, and the one who stayed


def test_only_the_request_that_breaks_the_model_gets_500(server):
    with held(server, 1, FAIL, 2) as (_, *connections):
        server.gate.write_text("open")
        first, (status, error), last = map(answer, connections)
    assert (first, last) == (scored(1), scored(2))
    assert (status, error["code"]) == (500, "model_error")
    assert "told to fail" in error["error"]


@pytest.mark.parametrize("way", ["declared", "chunked", "gzipped"])
def test_the_body_limit_is_exact_however_the_body_comes(server, way):
    def post(size):
        body = json.dumps(row(1)).encode().ljust(size)
        content = {"declared": body, "chunked": iter([body[:9], body[9:]]), "gzipped": gzip.compress(body)}[way]
        return server.client.post(
            "/predict", content=content, headers={"Content-Encoding": "gzip"} if way == "gzipped" else {}
        )

    assert post(BODY_LIMIT).json() == scored(1)[1]
    assert refusal(post(BODY_LIMIT + 1)) == (413, "too_large")


def test_an_answer_too_big_to_encode_on_the_loop_is_whole(server):
    assert server.predict({"inputs": {"x": list(range(25_000))}})["score"] == list(range(25_000))


def test_a_request_id_comes_back_printable_and_short(server):
    reply = server.client.post("/predict", json={}, headers={b"X-Request-Id": b"a\xff\tb" + b"c" * 500})
    assert reply.headers["X-Request-Id"] == "a??b" + "c" * 196


def test_server_timing_names_each_stage(server):
    timing = server.client.post("/predict", json=row(1)).headers["Server-Timing"]
    stages = dict(entry.split(";dur=") for entry in timing.split(", "))
    assert list(stages) == ["decode", "queue", "collate", "run", "encode"]
    assert all(float(milliseconds) > 0 for milliseconds in stages.values())


@pytest.mark.parametrize(
    ("method", "path", "expected"),
    [
        ("GET", "/nowhere", (404, "route_not_found")),
        ("GET", "/predict", (405, "method_not_allowed")),
        ("POST", "/metrics", (405, "method_not_allowed")),
        ("GET", "/models/other", (404, "model_not_found")),
        ("POST", "/models/toy/versions/2/predict", (404, "model_not_found")),
    ],
)
def test_a_wrong_route_gets_an_error_in_the_wire_format(server, method, path, expected):
    assert refusal(server.client.request(method, path)) == expected
    packed = server.client.request(method, path, headers={"Accept": "application/msgpack"})
    assert msgpack.unpackb(packed.content)["code"] == expected[1]


def test_metrics_count_what_happened_and_hold_no_callers_text(server):
    def counts():
        return [
            server.metric("serrate_requests_total", model="toy", version="1", status="200"),
            server.metric("serrate_errors_total", model="", code="model_not_found"),
            server.metric("serrate_request_duration_seconds_count"),
            server.metric("serrate_stage_duration_seconds_count", stage="run"),
            server.metric("serrate_batch_ids_sum"),
            server.metric("serrate_padding_rows_total"),
        ]

    before = counts()
    server.predict({"instances": [{"x": 1, "history": [1, 2, 3]}]})
    server.client.post("/models/chosen-by-the-caller/predict", json=row(1))
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [1, 1, 2, 1, 3, MIN_ROWS - 1]
    assert "chosen-by-the-caller" not in server.client.get("/metrics").text


def test_a_batch_that_finds_no_memory_is_halved_until_it_fits_and_the_scores_stay_right(tmp_path):
    xs = [CROWD if n % 3 else n for n in range(40)]
    with gated(tmp_path) as server:
        assert server.predict({"inputs": {"x": xs}})["score"] == xs
        assert f"batches now end at {ROWS_THAT_FIT}" in server.output
        assert server.metric("serrate_batch_rows_count") == 40 / ROWS_THAT_FIT


@pytest.mark.parametrize("stop", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)])
def test_a_signal_ends_the_server_only_after_every_accepted_request(tmp_path, stop):
    def refuses_connections():
        with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
            try:
                connection.connect()
            except ConnectionError:
                return True
        return False

    with gated(tmp_path) as server, held(server, 1, 2) as connections:
        server.process.send_signal(stop)
        server.wait_for(refuses_connections)
        server.gate.write_text("open")
        assert [answer(connection) for connection in connections] == [scored(x) for x in (HOLD, 1, 2)]
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.output


def test_while_it_loads_the_server_is_live_but_not_ready(tmp_path):
    with gated(tmp_path, loaded=False) as server:
        assert server.client.get("/health/live").status_code == 200
        assert refusal(server.client.get("/health/ready")) == (503, "not_ready")
        assert refusal(server.client.post("/predict", json=row(1))) == (503, "not_ready")
        assert "/predict" not in server.client.get("/openapi.json").json()["paths"]
        server.gate.write_text("open")
        server.wait_for(lambda: server.client.get("/health/ready").status_code == 200)
        assert "/predict" in server.client.get("/openapi.json").json()["paths"]


def test_a_signal_while_loading_ends_the_server_cleanly(tmp_path):
    with gated(tmp_path, loaded=False) as server:
        server.process.terminate()
        assert server.process.wait(30) == 0


def test_a_tiny_gzipped_column_of_too_many_rows_gets_413(server):
    body = gzip.compress(msgpack.packb({"inputs": {"x": [[]] * (BODY_LIMIT - 100)}}))
    reply = server.client.post("/predict", content=body, headers={"Content-Encoding": "gzip"})
    assert refusal(reply) == (413, "too_large")
    assert f"{BODY_LIMIT - 100} rows" in reply.json()["error"]
