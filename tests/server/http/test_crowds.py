"""Requests of every kind that arrive in one turn of the loop get the answers that they get alone."""

import json
import re
import socket
import time
from contextlib import ExitStack, closing
from http.client import HTTPResponse

import msgspec
import numpy as np
import pytest

from tests.server.http.gated import FAIL, gated

pytestmark = pytest.mark.slow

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
    *[("/predict", KEY, {"shared": {"x": x}, "inputs": {"items": [x, 9, 6]}, "top_k": 2}) for x in (3, 7, 11)],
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
def server(tmp_path_factory):
    with gated(tmp_path_factory.mktemp("crowd"), "--api-key", "sesame", "--target-ms", 1e6, "--inline-ms", 1e5) as own:
        yield own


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
            server.wait_for(lambda: worker.status() == "stopped")  # the signal only asks for that
            for own, request in zip(sockets, requests, strict=True):
                own.sendall(on_the_wire(*request))
        finally:
            worker.resume()
        return list(map(read, sockets))


def read(connection):
    """What must not depend on the company."""
    with closing(HTTPResponse(connection)) as reply:
        reply.begin()
        headers = {name: name in ("date", "server-timing") or value for name, value in reply.getheaders()}
        return reply.status, headers, reply.read()


def counts(server):
    names = ["requests_total", "errors_total", "stage_duration_seconds_count", "batch_requests_sum", "batch_rows_sum"]
    return np.array([server.metric(f"serrate_{name}") for name in names])


@pytest.mark.parametrize("culprits", [[], [("/predict", KEY | {"x-request-id": "1"}, row(FAIL))]])
def test_a_crowd_of_good_and_bad_requests_gets_the_answers_and_counts_that_each_gets_alone(server, culprits):
    before, together = counts(server), answers(server, REQUESTS + culprits)
    between, alone = counts(server), [answers(server, [request])[0] for request in REQUESTS + culprits]
    assert together == alone
    assert [json.loads(body)["outputs"]["score"] for _, _, body in together[:6]] == [[5008 + x] for x in range(6)]
    assert (between - before).tolist() == (counts(server) - between).tolist()
    assert (between - before).all()


def test_a_crowd_is_one_batch_whatever_its_headers_and_protocols(server):
    tensors = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}]}
    kinds = [{"x-timeout-ms": "60000"}, {"content-type": MSGPACK}, {"accept": MSGPACK}, {}]
    requests = [*(("/predict", KEY | own, row(1)) for own in kinds), ("/v2/models/toy/infer", KEY, tensors)]
    before = server.metric("serrate_batch_requests_count")
    assert [status for status, _, _ in answers(server, requests)] == [200] * len(requests)
    assert server.metric("serrate_batch_requests_count") - before == len(requests) + 1  # each connection's first too


def test_pipelined_requests_are_answered_in_order_whether_scored_or_refused(server):
    requests = [REQUESTS[at] for at in (0, 16, 1, 17, 2)]
    last = ("/predict", KEY | {"connection": "close"}, row(3))
    with socket.create_connection(("127.0.0.1", server.port), 60) as connection, connection.makefile("rb") as file:
        connection.sendall(b"".join(on_the_wire(*request) for request in [*requests, last]))
        found = re.findall(rb'"score":\[(\d+)|(id_out_of_range)', file.read())
    assert list(map(b"".join, found)) == [b"5008", b"8014", b"5009", b"id_out_of_range", b"5010", b"5011"]


@pytest.mark.parametrize("pause", [0.001, 0.2])
def test_a_body_may_follow_its_head_soon_or_late(server, pause):
    request = on_the_wire(*REQUESTS[1])
    with socket.create_connection(("127.0.0.1", server.port), 60) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for _ in range(3):
            connection.sendall(request[:-20])
            time.sleep(pause)
            connection.sendall(request[-20:])
            _, _, body = read(connection)
            assert json.loads(body)["outputs"]["score"] == [5009]


def test_a_length_may_have_any_number_of_leading_zeros(server):
    request = on_the_wire(*REQUESTS[1]).replace(b"content-length: ", b"content-length: " + b"0" * 5000)
    with socket.create_connection(("127.0.0.1", server.port), 60) as connection:
        connection.sendall(request)
        assert json.loads(read(connection)[2])["outputs"]["score"] == [5009]
