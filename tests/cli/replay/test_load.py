"""The generator, against a stand-in that misbehaves on demand, and its judgements as pure logic."""

import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle

import pytest

from serrate.cli.replay.capacity import find_capacity
from serrate.cli.replay.connections import TIMEOUT, Response
from serrate.cli.replay.load import LoadTest
from serrate.cli.replay.outcome import Outcome
from serrate.cli.replay.target import Target
from serrate.cli.replay.text import report
from serrate.errors import ConfigError

REPLIES = {
    b"slow": b"HTTP/1.1 200 OK\r\nServer-Timing: run;dur=1.5\r\nContent-Length: 0\r\n\r\n",
    b"busy": b'HTTP/1.1 429 No\r\nContent-Length: 41\r\n\r\n{"code":"overloaded","error":"\\u001b[2J"}',
    b"proxy": b"HTTP/1.1 502 No\r\nConnection: close\r\nContent-Length: 6\r\n\r\n<html>",
    b"noise": b"\xff\xfe nonsense",
    b"hang up": b"",
    b"silence": b"",
}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        wish = self.rfile.read(int(self.headers["Content-Length"]))
        time.sleep(0.05 * (wish == b"slow"))
        self.wfile.write(REPLIES[wish])
        self.close_connection = wish in (b"proxy", b"hang up")

    def do_GET(self):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n[]")


@pytest.fixture(scope="module")
def target():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket.listen(100)
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield Target(f"127.0.0.1:{server.server_port}")
        server.shutdown()


def offer(target, wishes, rate, timeout=60, connections=100):
    requests = cycle([target.request("m", wish, "text/plain") for wish in wishes])
    return LoadTest(target, requests, 0.2, timeout, connections, seed=0).offer(rate, lambda *_: None)


def test_a_slow_server_gets_as_many_requests_and_is_charged_for_their_wait(target):
    free, queued = (offer(target, [b"slow"], 100, connections=connections) for connections in (100, 1))
    assert len(queued.latencies) == len(free.latencies) > 10
    assert queued.latencies[-1] > 0.05 * len(queued.latencies) - 0.2
    assert (queued.held_back > 0, free.held_back) == (True, 0)
    assert free.summary()["stages_ms"]["run"]["p99"] == 1.5


def test_every_request_that_fails_is_counted_under_its_cause(target):
    outcome = offer(target, [b"busy", b"proxy", b"noise", b"hang up", b"silence"], 100, timeout=2)
    assert outcome.errors.keys() == {"overloaded", "http_502", "bad_answer", "connection_lost", "timeout"}
    assert outcome.errors.total() == len(outcome.late)
    assert (outcome.invalid, outcome.holds(1e6)) == (0, False)
    assert "overloaded: \\x1b[2J" in report(outcome.summary())


def test_another_kind_of_server_is_named_as_such(target):
    with pytest.raises(ConfigError, match="does not answer as a serrate server does"):
        target.describe()


@pytest.mark.parametrize("url", ["ftp://localhost", "http://", "http://localhost:port", "http://[::1"])
def test_a_url_that_cannot_work_is_refused(url):
    with pytest.raises(ConfigError, match="can't use the URL"):
        Target(url)


def test_a_url_may_have_a_prefix_and_name_a_version():
    request = Target("localhost:1/ml/models/a/versions/7/predict").request("a b", b"{}", "application/json")
    assert request.startswith(b"POST /ml/models/a%20b/versions/7/predict HTTP/1.1\r\nHost: localhost:1\r\n")


def outcome_with(latency=0.01, late=0.0, failures=0, **more):
    outcome = Outcome(100, 2, **more)
    for at in range(200):
        outcome.late.append(late)
        outcome.add(0, latency, TIMEOUT if at < failures else Response(200, b"", b""))
    return outcome


def test_the_generator_owns_up_to_being_the_bottleneck():
    assert outcome_with(late=0.001, cpu_share=0.5).warning is None
    assert outcome_with(latency=1, late=0.005).warning is None
    for signs in ({"late": 0.005}, {"cpu_share": 0.95}, {"unsent": 1}):
        assert "bottleneck" in outcome_with(**signs).warning
    assert "--connections" in outcome_with(held_back=3).warning


def test_a_rate_that_is_held_only_by_refusing_requests_is_not_held():
    assert [outcome_with(failures=failures).holds(20) for failures in (0, 2, 3)] == [True, True, False]
    assert not outcome_with().holds(9)


@pytest.mark.parametrize("capacity", [1, 7, 100, 1234, 48_000])
def test_the_search_ends_within_five_percent_despite_hiccups(capacity):
    tried = []

    def holds(rate):
        tried.append(rate)
        return rate <= capacity and len(tried) != 2

    assert capacity / 1.05 <= find_capacity(holds, 100) <= capacity
    assert len(tried) < 30


def test_the_search_gives_up_where_no_rate_holds():
    assert find_capacity(lambda rate: False, 100) is None
