"""HTTP itself, byte by byte, over a raw socket."""

import json
import socket
import time
from contextlib import suppress
from http.client import HTTPResponse

import pytest

from tests.servers import serving

BODY = json.dumps({"instances": [{"price": 1, "item": 2}]}).encode()
LARGE = json.dumps({"shared": {"price": 1}, "inputs": {}, "rows": 100_000}).encode()


@pytest.fixture(scope="module")
def server():
    with serving("--demo", "--stall-seconds", 0.5, "--max-body-bytes", 4_000_000) as running:
        yield running
        assert "Traceback" not in running.output


@pytest.fixture
def line(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=20) as connection:
        yield connection


def post(*headers, body=BODY, length=None):
    lines = ["POST /predict HTTP/1.1", "Host: here", f"Content-Length: {length or len(body)}", *headers, "", ""]
    return "\r\n".join(lines).encode() + body


def answer(line):
    with HTTPResponse(line) as response:
        response.begin()
        return response.status, json.loads(response.read())


def all_of(line):
    """Everything until the server closes."""
    return b"".join(iter(lambda: line.recv(1 << 16), b""))


def test_a_request_may_arrive_a_byte_at_a_time(line):
    line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for byte in post():
        line.sendall(bytes([byte]))
    assert answer(line)[0] == 200


def test_pipelined_requests_are_answered_in_order(line):
    requests = [post(f"X-Request-Id: <{n}>", body=BODY if n % 3 else b"{") for n in range(300)]
    line.sendall(b"".join(requests) + post("Connection: close"))
    answers = all_of(line).split(b"HTTP/1.1 ")[1:]
    assert len(answers) == 301
    for n, found in enumerate(answers[:-1]):
        assert found.startswith(b"200" if n % 3 else b"400")
        assert b"<%d>" % n in found


def test_a_chunked_body_with_trailers_is_read(line):
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in (BODY[:9], BODY[9:]))
    line.sendall(
        b"POST /predict HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n%b0\r\nX-Timeout-Ms: no\r\n\r\n" % chunks
    )
    assert answer(line)[0] == 200


def test_a_caller_who_expects_100_is_asked_for_the_body_only_if_it_is_wanted(line):
    line.sendall(post("Expect: 100-continue", body=b"", length=len(BODY)))
    assert line.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    line.sendall(BODY)
    assert answer(line)[0] == 200
    line.sendall(post("Expect: 100-continue", body=b"", length=10**9))
    assert all_of(line).startswith(b"HTTP/1.1 413")


def test_a_refused_body_is_skipped_and_the_connection_goes_on(line):
    line.sendall(post(body=bytes(5_000_000)))
    assert answer(line)[0] == 413
    line.sendall(post(body=BODY + b" " * 3_000_000))
    assert answer(line)[0] == 200


def test_an_offer_of_http_2_is_declined_and_the_body_kept(line):
    for _ in range(2):
        line.sendall(post("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AA"))
        assert answer(line)[0] == 200


def test_head_gets_no_body_and_http_1_0_is_closed(line):
    line.sendall(b"HEAD /predict HTTP/1.0\r\n\r\n")
    assert all_of(line).endswith(b"connection: close\r\n\r\n")


@pytest.mark.parametrize(
    "sent",
    [
        b"hello\r\n\r\n",
        post("Content-Length: 3"),
        post("Transfer-Encoding: chunked"),
        b"CONNECT here:1 HTTP/1.1\r\n\r\n",
    ],
)
def test_what_is_not_http_gets_400_and_is_closed(line, sent):
    line.sendall(sent)
    status, body = answer(line)
    assert (status, body["code"], line.recv(1)) == (400, "malformed_body", b"")


def test_endless_headers_get_413_and_are_cut_off(line):
    line.sendall(b"POST /predict HTTP/1.1\r\nX-Long: " + b"x" * 500_000)
    assert answer(line)[0] == 413
    with pytest.raises(ConnectionError):  # noqa: PT012
        while True:
            line.sendall(b"x" * 16384)


@pytest.mark.parametrize("headers", [(), ("X-Timeout-Ms: 60000",), ("Connection: close",)])
@pytest.mark.parametrize("body", [BODY, BODY.ljust(1_000_000), LARGE], ids=["small", "long", "slow"])
def test_a_caller_who_half_closes_is_answered(line, headers, body):
    line.sendall(post(*headers, body=body))
    line.shutdown(socket.SHUT_WR)
    assert (answer(line)[0], line.recv(1)) == (200, b"")


def test_a_caller_who_pipelines_and_half_closes_gets_every_answer(line):
    line.sendall(post(body=LARGE) + b"GET /health/live HTTP/1.1\r\n\r\n" + post())
    line.shutdown(socket.SHUT_WR)
    assert [found[:3] for found in all_of(line).split(b"HTTP/1.1 ")] == [b"", b"200", b"200", b"200"]


@pytest.mark.parametrize(("path", "status"), [(b"/predict", 413), (b"/models/none/predict", 404), (b"/models", 405)])
def test_a_large_body_that_is_refused_gets_its_answer_though_the_connection_closes(line, path, status):
    line.sendall(post("Connection: close", body=bytes(20_000_000)).replace(b"/predict", path))
    assert (answer(line)[0], line.recv(1)) == (status, b"")


@pytest.mark.parametrize("pause", [0, 0.05], ids=["at once", "in two parts"])
@pytest.mark.parametrize("header", [b"Content-Length: 20\r\n", b"Content-Length: 0\r\n", b""])
def test_a_content_length_that_is_too_short_or_missing_is_named(line, header, pause):
    sent = b"POST /predict HTTP/1.1\r\n%b\r\n%b" % (header, BODY)
    first = len(sent) - len(BODY) + 20 * (b"20" in header) if pause else len(sent)
    line.sendall(sent[:first])
    time.sleep(pause)
    line.sendall(sent[first:])
    status, body = answer(line)
    assert (status, body["code"]) == (400, "malformed_body")
    assert "Content-Length" in body["error"]


def test_a_body_that_ends_before_its_content_length_is_told_so(line):
    line.sendall(post(length=len(BODY) + 1))
    line.shutdown(socket.SHUT_WR)
    status, body = answer(line)
    assert (status, body["code"]) == (400, "malformed_body")
    assert f"{len(BODY)} bytes" in body["error"]


def test_a_good_request_is_answered_before_the_nonsense_after_it(line):
    line.sendall(post() + b"hello\r\n\r\n")
    assert [found[:3] for found in all_of(line).split(b"HTTP/1.1 ")] == [b"", b"200", b"400"]


@pytest.mark.parametrize("path", ["/health/ready", "/health/live", "/v2/health/ready", "/models", "/models/none"])
def test_head_is_get_without_the_body(server, path):
    head, get = server.client.head(path), server.client.get(path)
    assert (head.status_code, head.content) == (get.status_code, b"")
    assert head.headers["Content-Length"] == get.headers["Content-Length"]


@pytest.mark.parametrize("sent", [b"POST /pre", post()[:-1]], ids=["in the head", "in the body"])
def test_a_stalled_upload_gets_408(line, sent):
    line.sendall(sent)
    status, body = answer(line)
    assert (status, body["code"], line.recv(1)) == (408, "upload_timeout", b"")


def test_a_trickle_gets_408_too(line):
    line.sendall(post(body=b"", length=1000))
    line.settimeout(0.05)
    for _ in range(999):
        with suppress(TimeoutError):
            assert line.recv(100).startswith(b"HTTP/1.1 408")
            return
        line.sendall(b" ")
    pytest.fail("the upload was never cut off")


def test_a_caller_who_never_reads_is_dropped(server, line):
    line.sendall(post(body=LARGE) * 20)
    state = lambda: line.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0]  # noqa: E731
    with suppress(ConnectionError):
        server.wait_for(lambda: line.send(b"\r\n") and state() != 1, seconds=30)
    assert state() != 1  # established
