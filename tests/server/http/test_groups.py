"""Small requests of one turn are decoded and answered together, and each still ends as it would have alone."""

import json
import socket
from contextlib import ExitStack, contextmanager

import pyarrow.parquet as pq
import pytest

from serrate.serving.routing import pick_version
from tests.server.http.gated import FAIL, HOLD, copy_toy, gated
from tests.server.http.test_crowds import on_the_wire, read, row

pytestmark = pytest.mark.slow

FIRST = "/models/toy/versions/1/predict"


@pytest.fixture(scope="module", params=["whole", "split"])
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("groups")
    for version in "12":
        copy_toy(folder / f"models/toy/{version}/model.pt2")
    (folder / "models/toy/versions.toml").write_text('[weights]\n"1" = 1\n"2" = 1\n')
    flags = "--max-queue", 12, "--target-ms", 1e6, "--prediction-log", folder / "log", "--prediction-log-share", 1
    with gated(folder, *flags, "--layout", request.param, source=folder / "models") as own:
        own.reader, own.log = own.children()[{"whole": "worker-0", "split": "front-0"}[request.param]], folder / "log"
        yield own


@contextmanager
def in_one_turn(server, requests):
    """Yields their connections."""
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 60)) for _ in requests]
        for own in sockets:
            own.sendall(on_the_wire("/nowhere", {}, {}))
            read(own)
        server.reader.suspend()
        try:
            server.wait_for(lambda: server.reader.status() == "stopped")
            for own, request in zip(sockets, requests, strict=True):
                own.sendall(on_the_wire(*request))
        finally:
            server.reader.resume()
        yield sockets


@contextmanager
def engine_held(server):
    server.gate.write_text("shut")
    before = server.output.count("holding")
    with in_one_turn(server, [(FIRST, {}, row(HOLD))]) as (stuck,):
        try:
            server.wait_for(lambda: server.output.count("holding") > before)
            yield
        finally:
            server.gate.write_text("open")
        assert read(stuck)[0] == 200


def outcome(connection):
    status, _, body = read(connection)
    return json.loads(body)["outputs"]["score"][0] - 5008 if status == 200 else status


def test_members_share_their_steps_and_keep_their_own_ids_scores_and_log_records(server):
    with in_one_turn(server, [(FIRST, {"X-Request-Id": f"r{x}"}, row(x)) for x in range(10)]) as sockets:
        replies = [own.recv(10_000).split(b"\r\n") for own in sockets]
    assert len({line for lines in replies for line in lines if line.startswith(b"server-timing")}) == 1
    for x, lines in enumerate(replies):
        assert b"x-request-id: r%d" % x in lines
        assert json.loads(lines[-1])["outputs"] == {"score": [5008 + x], "doubled": [[2, 4]]}

    def logged():
        rows = [row for file in server.log.glob("toy/**/*.parquet") for row in pq.read_table(file).to_pylist()]
        return {row["request_id"]: row["outputs"]["score"] for row in rows if row["request_id"].startswith("r")}

    server.wait_for(lambda: len(logged()) == 10)
    assert logged() == {f"r{x}": 5008 + x for x in range(10)}


def test_each_member_goes_to_the_version_of_its_route_key_even_if_it_then_leaves(server):
    keys = [f"user{x}" for x in range(12)]
    requests = [
        ("/predict", {"x-route-key": key}, row(1, **[{}, {"explain": True}][x % 2])) for x, key in enumerate(keys)
    ]
    with in_one_turn(server, requests) as sockets:
        versions = [json.loads(read(own)[2])["version"] for own in sockets]
    assert versions == [pick_version("toy", {"1": 0.5, "2": 0.5}, key.encode()) for key in keys]
    assert set(versions) == {"1", "2"}


def test_a_member_whose_caller_leaves_is_not_scored_and_the_others_are(server):
    before = server.metric("serrate_batch_rows_sum"), server.metric("serrate_errors_total", code="caller_left")
    with ExitStack() as stack:
        with engine_held(server):
            sockets = stack.enter_context(in_one_turn(server, [(FIRST, {}, row(x)) for x in range(4)]))
            server.wait_for(lambda: server.metric("serrate_queue_depth") == 4)
            sockets.pop(1).close()
            server.wait_for(lambda: server.metric("serrate_queue_depth") == 3)
        assert list(map(outcome, sockets)) == [0, 2, 3]
    assert server.metric("serrate_batch_rows_sum") - before[0] == 1 + 3
    assert server.metric("serrate_errors_total", code="caller_left") - before[1] == 1


def test_a_group_runs_out_of_time_while_the_engine_is_busy(server):
    before = server.metric("serrate_requests_total", status="504")
    with engine_held(server), in_one_turn(server, [(FIRST, {"x-timeout-ms": 300}, row(1))] * 3) as sockets:
        assert list(map(outcome, sockets)) == [504] * 3
        server.wait_for(lambda: server.metric("serrate_queue_depth") == 0)
    assert server.metric("serrate_requests_total", status="504") - before == 3


def test_tritons_timeout_parameter_is_a_deadline_in_microseconds(server):
    def infer(timeout):
        tensors = [{"name": "x", "datatype": "FP32", "shape": [1], "data": [5009]}]
        return "/v2/models/toy/versions/1/infer", {}, {"inputs": tensors, "parameters": {"timeout": timeout}}

    with ExitStack() as stack:
        with engine_held(server):
            sockets = stack.enter_context(in_one_turn(server, list(map(infer, [300_000, "soon", 0, 60_000_000]))))
            assert [read(own)[0] for own in sockets[:2]] == [504, 422]
        assert [read(own)[0] for own in sockets[2:]] == [200, 200]


def test_a_group_fills_the_queue_and_the_rest_of_it_is_refused(server):
    with in_one_turn(server, [(FIRST, {}, row(x)) for x in range(40)]) as sockets:
        found = list(map(outcome, sockets))
    assert found.count(429) == 40 - 12
    assert all(own in (x, 429) for x, own in enumerate(found))


def failure_while_overloaded(server):
    """The status of a member that the model fails on, once an announced upload has used up the latency target."""
    with ExitStack() as stack:
        with engine_held(server):
            (member,) = stack.enter_context(in_one_turn(server, [(FIRST, {}, row(FAIL))]))
            server.wait_for(lambda: server.metric("serrate_queue_depth") == 1)
            upload = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 60))
            upload.sendall(b"POST /predict HTTP/1.1\r\nexpect: 100-continue\r\ncontent-length: 30000000\r\n\r\n")
            assert upload.recv(100).startswith(b"HTTP/1.1 100")
        return outcome(member)


def test_admission_takes_the_first_of_a_group_and_does_not_judge_them_again(tmp_path):
    kinds = [{}, {"explain": True}, *({"top_k": count} for count in range(1, 9))]
    bodies = [{"shared": {"x": 5008 + x}, "inputs": {"items": [None] * 50}} | kinds[x % 10] for x in range(60)]
    requests = [("/predict", {}, body) for body in bodies]  # of 5 ms each
    with gated(tmp_path, "--target-ms", 100, env={"TEST_SECONDS_PER_ROW": "0.0001"}) as server:
        server.reader = server.children()["worker-0"]
        with in_one_turn(server, requests) as sockets:
            found = list(map(outcome, sockets))[:-1]  # epoll may list it first, as it was the last to be read
        assert failure_while_overloaded(server) == 500
    scored = [own for own in found if own != 429]
    assert 2 <= len(scored) <= 45
    assert scored == list(range(len(scored)))


def test_a_request_that_follows_a_member_on_its_connection_is_answered_after_it(server):
    with ExitStack() as stack:
        with engine_held(server):
            (line,) = stack.enter_context(in_one_turn(server, [(FIRST, {}, row(1))]))
            server.wait_for(lambda: server.metric("serrate_queue_depth") == 1)
            line.sendall(on_the_wire(FIRST, {}, row(2)))
            line.shutdown(socket.SHUT_WR)
        first, second = stack.enter_context(line.makefile("rb")).read().split(b"HTTP/1.1 200 OK\r\n")[1:]
    assert (b"[5009.0]" in first, b"[5010.0]" in second, b"connection: close" in second) == (True, True, True)
