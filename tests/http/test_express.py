"""The express lane gives the answers that the queue gives. `--inline-ms 0` closes it."""

import json
import re
import socket
import time
from contextlib import ExitStack, closing
from http.client import HTTPResponse

import msgspec
import numpy as np
import pytest

from tests.http.gated import FAIL, gated

JSON, MSGPACK, KEY = "application/json", "application/msgpack", {"x-api-key": "sesame"}


def row(x, **more):
    return {"instances": [{"x": x, "items": [1, 2], "history": {"values": [3], "weights": [2]}}]} | more


REQUESTS = [
    *[("/predict", KEY, row(x)) for x in range(6)],
    ("/predict", KEY | {"x-request-id": "caf\xe9 1"}, row(7, outputs=["doubled"])),
    ("/predict", KEY | {"accept": MSGPACK}, row(8, packed=True)),
    ("/predict", KEY | {"content-type": MSGPACK}, row(9)),
    ("/predict", KEY | {"content-type": "text/plain"}, row(10)),
    ("/predict", KEY | {"content-type": "text/csv"}, row(11)),
    ("/predict", KEY | {"x-timeout-ms": "soon"}, row(12)),
    ("/predict", KEY, {"shared": {"x": 13}, "inputs": {"items": [4, 5, 6]}}),
    ("/predict", KEY, {"instances": [{"x": 14, "items": "7"}]}),
    ("/predict", KEY, {"instances": [{"x": 15, "items": 100}]}),
    ("/predict", KEY, {"instances": []}),
    ("/predict", {}, row(16)),
    ("/predict", {"x-api-key": "guess"}, row(17)),
    ("/predict?a=/predict", KEY, row(18)),
    ("/models/toy/versions/1/predict", KEY, row(19)),
    ("/models/to%79/predict", KEY, row(20)),
    ("/models/other/predict", KEY, row(21)),
    ("/models", KEY, row(22)),
]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with ExitStack() as stack:
        flags = ["--api-key", "sesame", "--target-ms", 1e6, "--inline-ms"]
        yield [stack.enter_context(gated(tmp_path_factory.mktemp("lane"), *flags, ms)) for ms in (1e5, 0)]


def on_the_wire(path, headers, document):
    body = (msgspec.msgpack if headers.get("content-type") == MSGPACK else msgspec.json).encode(document)
    lines = [f"{name}: {value}\r\n" for name, value in ({"content-type": JSON} | headers).items()]
    return f"POST {path} HTTP/1.1\r\ncontent-length: {len(body)}\r\n{''.join(lines)}\r\n".encode("latin-1") + body


def answers(server, requests):
    """All are there in one turn of the server's loop, as it is stopped while they are sent."""
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 60)) for _ in requests]
        for own in sockets:
            own.sendall(on_the_wire("/predict", KEY, row(0)))
            read(own)
        worker = server.children()["worker-0"]
        worker.suspend()
        try:
            for own, request in zip(sockets, requests, strict=True):
                own.sendall(on_the_wire(*request))
        finally:
            worker.resume()
        return list(map(read, sockets))


def read(connection):
    """What must not depend on the lane, and the timing."""
    with closing(HTTPResponse(connection)) as reply:
        reply.begin()
        headers = {name: name in ("date", "server-timing") or value for name, value in reply.getheaders()}
        return (reply.status, headers, reply.read()), reply.getheader("server-timing")


def counts(server):
    names = ["requests_total", "errors_total", "stage_duration_seconds_count", "batch_requests_sum", "batch_rows_sum"]
    return np.array([server.metric(f"serrate_{name}") for name in names])


@pytest.mark.parametrize("culprits", [[], [("/predict", KEY | {"x-request-id": "1"}, row(FAIL))]])
def test_a_crowd_of_good_and_bad_requests_gets_the_same_answers_and_counts_in_either_lane(servers, culprits):
    before = list(map(counts, servers))
    express, queued = ([answer for answer, _ in answers(server, REQUESTS + culprits)] for server in servers)
    assert express == queued
    assert [json.loads(body)["outputs"]["score"] for _, _, body in express[:6]] == [[5008 + x] for x in range(6)]
    added = [counts(server) - earlier for server, earlier in zip(servers, before, strict=True)]
    assert added[0].tolist() == added[1].tolist()
    assert added[0].all()


def test_only_the_express_lane_gives_the_requests_of_one_turn_one_mean_timing(servers):
    for server, in_express in zip(servers, (True, False), strict=True):
        answers(server, REQUESTS[:6])  # so that the engine has run a batch of this size
        timings = {timing for _, timing in answers(server, REQUESTS[:6])}
        assert (len(timings) == 1) is in_express


def test_pipelined_requests_are_answered_in_order_whichever_lane_each_takes(servers):
    requests = [REQUESTS[at] for at in (0, 13, 1, 14, 2)]
    last = ("/predict", KEY | {"connection": "close"}, row(3))
    with socket.create_connection(("127.0.0.1", servers[0].port), 60) as connection, connection.makefile("rb") as file:
        connection.sendall(b"".join(on_the_wire(*request) for request in [*requests, last]))
        found = re.findall(rb'"score":\[(\d+)|(id_out_of_range)', file.read())
    assert list(map(b"".join, found)) == [b"5008", b"8014", b"5009", b"id_out_of_range", b"5010", b"5011"]


@pytest.mark.parametrize("pause", [0.001, 0.2])
def test_a_body_may_follow_its_head_soon_or_late(servers, pause):
    request = on_the_wire(*REQUESTS[1])
    with socket.create_connection(("127.0.0.1", servers[0].port), 60) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for _ in range(3):
            connection.sendall(request[:-20])
            time.sleep(pause)
            connection.sendall(request[-20:])
            (_, _, body), _ = read(connection)
            assert json.loads(body)["outputs"]["score"] == [5009]


def test_a_length_may_have_any_number_of_leading_zeros(servers):
    request = on_the_wire(*REQUESTS[1]).replace(b"content-length: ", b"content-length: " + b"0" * 5000)
    for server in servers:
        with socket.create_connection(("127.0.0.1", server.port), 60) as connection:
            connection.sendall(request)
            (_, _, body), _ = read(connection)
        assert json.loads(body)["outputs"]["score"] == [5009]


def test_callers_with_other_headers_dont_get_a_batch_each_once_the_lanes_time_is_up(tmp_path):
    requests = [("/predict", {"accept": f"*/*; n={n}"}, row(n)) for n in range(200)]
    with gated(tmp_path, "--inline-ms", 1e5, "--target-ms", 10) as server:
        found = answers(server, requests)
        batches = server.metric("serrate_batch_requests_count") - len(requests)  # less each connection's first
    assert {status for (status, _, _), _ in found} <= {200, 429}
    assert batches < 100
