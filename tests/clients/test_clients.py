"""Both clients against a real server, and against a scripted one for what a real one can't be told to do."""

import asyncio
import math
import multiprocessing
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import msgpack
import numpy as np
import pytest

import serrate_client as sc
from tests.server.http.gated import FAIL, HOLD

ROW = [{"x": 1}]


def test_scores_come_back_as_arrays(toy, connect):
    predict = connect(toy.url, **toy.access)
    found = predict([{"items": [1, 2]}, {}], shared={"x": 5, "history": [3]}, request_id="order 66")
    np.testing.assert_array_equal(found["score"], np.array([5009, 9], np.float32), strict=True)
    assert [row.tolist() for row in found["doubled"]] == [[2, 4], []]
    assert (found.model, found.version, found.request_id) == ("toy", "1", "order 66")
    toy.wait_for(lambda: "order 66" in toy.output)

    found = predict({}, shared={"x": 5}, rows=2, outputs=["score"], model="toy", version=1, timeout=math.inf)
    assert {name: output.tolist() for name, output in found.items()} == {"score": [5, 5]}
    found = predict([])
    assert (found["score"].shape, found["doubled"]) == ((0,), [])


def test_the_servers_errors_are_typed_and_leave_the_client_usable(toy, connect):
    predict = connect(toy.url, **toy.access)
    for inputs, options, kind, path in [
        ({"x": [0, 0], "items": [1, 100]}, {}, sc.IdOutOfRange, "inputs.items[1]"),
        ([{"x": 0, "item": 1}], {}, sc.UnknownFeature, "instances[0].item"),
        ([{}], {}, sc.MissingFeature, "instances[0].x"),
        ([{"x": FAIL}], {}, sc.ModelError, None),
        ({"x": np.zeros(1_000_000)}, {}, sc.TooLarge, None),
        (ROW, {"model": "toy?#"}, sc.ModelNotFound, None),
        (ROW, {"model": "toy", "version": 0}, sc.ModelNotFound, None),
    ]:
        with pytest.raises(kind) as caught:
            predict(inputs, request_id="mine", **options)
        assert (caught.value.path, caught.value.request_id) == (path, "mine")
    assert predict(ROW)["score"].tolist() == [1]


def test_a_wrong_key_is_refused(toy, connect):
    with pytest.raises(sc.Unauthorized):
        connect(toy.url, **toy.access | {"api_key": "barley"})(ROW)


def test_an_untrusted_certificate_is_refused_and_not_tried_again(toy, connect, monkeypatch):
    monkeypatch.setattr("serrate_client.retries.Budget.take_pause", lambda *_: pytest.fail("it retried"))
    with pytest.raises(sc.ConnectionFailed, match="CERTIFICATE_VERIFY_FAILED"):
        connect(toy.url)(ROW)


def test_a_held_request_meets_its_deadline(toy, connect):
    predict = connect(toy.url, **toy.access)
    toy.gate.write_text("shut")
    try:
        with pytest.raises(sc.DeadlineExceeded):
            predict([{"x": HOLD}], timeout=0.2)
    finally:
        toy.gate.write_text("open")
    assert predict(ROW)["score"].tolist() == [1]


def test_threads_and_tasks_that_share_a_client_each_get_their_own_score(toy):
    async def together():
        async with sc.AsyncClient(toy.url, **toy.access, max_connections=3) as client:
            return await asyncio.gather(*(client.predict([{"x": x}]) for x in range(30)))

    with sc.Client(toy.url, **toy.access, max_connections=3) as client, ThreadPoolExecutor(8) as threads:
        by_threads = list(threads.map(lambda x: client.predict([{"x": x}]), range(30)))
    for answers in (by_threads, asyncio.run(together())):
        assert [answer["score"].item() for answer in answers] == list(range(30))


class Scripted(BaseHTTPRequestHandler):
    """Each request gets the script's next step: a status, or a way to fail."""

    protocol_version = "HTTP/1.1"
    BODY = msgpack.packb({"model": "stub", "version": "1", "outputs": {}})

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.seen.append({"path": self.path, "port": self.client_address[1], **self.headers})
        step = self.server.script.pop(0)
        self.close_connection = step in ("drop", "cut", "hang", "trickle", "slow head")
        if step == "hang":
            self.server.over.wait()
        elif step == "slow head":
            with suppress(OSError):
                self.wfile.write(b"HTTP/1.1 200 OK\r\nX-Slow: ")
                while not self.server.over.wait(0.01):
                    self.wfile.write(b".")
        elif step != "drop":
            self.send_response({"cut": 200, "trickle": 200, "later": 429}.get(step, step))
            self.send_header("Retry-After", "3600" if step == "later" else "0.02")
            self.send_header("Content-Length", "1000000" if self.close_connection else str(len(self.BODY)))
            self.end_headers()
            self.wfile.write(self.BODY)
            with suppress(OSError):
                while step == "trickle" and not self.server.over.wait(0.01):
                    self.wfile.write(b".")

    def log_message(self, *_):
        pass


@pytest.fixture
def stub(monkeypatch):
    monkeypatch.setattr("serrate_client.retries.FIRST_BACKOFF", 0.001)
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.url, server.seen, server.over = f"http://127.0.0.1:{server.server_port}", [], threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.over.set()
        server.shutdown()


def test_the_route_key_goes_with_every_attempt(stub, connect):
    stub.script, predict = [503, 200, 200, 200], connect(stub.url)
    for key in ("zoë", 0, None):
        predict(ROW, route_key=key)
    sent = [request.get("X-Route-Key") for request in stub.seen]
    assert sent == ["zoë".encode().decode("latin-1")] * 2 + ["0", None]
    for key in ("", "a\nb", " a"):
        with pytest.raises(ValueError, match="route_key"):
            predict(ROW, route_key=key)


def test_passing_faults_are_retried_under_one_id_and_a_shrinking_timeout(stub, connect):
    stub.script = [429, 503, "drop", "cut", 200]
    found = connect(stub.url, retries=4, timeout=60)(ROW)
    assert [request["X-Request-Id"] for request in stub.seen] == [found.request_id] * 5
    timeouts = [int(request["X-Timeout-Ms"]) for request in stub.seen]
    assert 60_000 >= timeouts[0] > timeouts[1] > timeouts[2] >= timeouts[4] > 0


@pytest.mark.parametrize(
    ("script", "kind"),
    [
        ([503, 503, 429], sc.Overloaded),
        (["drop"] * 3, sc.ConnectionFailed),
        (["later"], sc.Overloaded),
        ([500], sc.UnexpectedResponse),
        ([307], sc.UnexpectedResponse),
        ([504], sc.DeadlineExceeded),
    ],
)
def test_the_last_error_is_raised_once_retrying_is_no_use(stub, connect, script, kind):
    stub.script = [*script, 200]
    with pytest.raises(kind):
        connect(stub.url, retries=2, timeout=60)(ROW)
    assert stub.script == [200]


def test_a_port_where_nothing_listens_is_named(connect):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(sc.ConnectionFailed, match=f"no answer from {address}"):
            connect(f"http://user:password@{address}", retries=1)(ROW)


@pytest.mark.parametrize("step", ["hang", "trickle", "slow head"])
def test_the_deadline_holds_when_the_server_ignores_it(stub, connect, step):
    stub.script = [200, step, 200]
    predict = connect(stub.url, max_connections=1, timeout=60)
    predict(ROW)
    with pytest.raises(sc.DeadlineExceeded):
        predict(ROW, timeout=0.2)
    stub.script = [200, 200]
    stub.over.set()
    assert predict(ROW).model == "stub"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_does_not_share_its_parents_connection(stub):
    stub.script = [200] * 3
    with sc.Client(stub.url, timeout=60) as client:
        client.predict(ROW)
        child = multiprocessing.get_context("fork").Process(target=client.predict, args=(ROW,))
        child.start()
        child.join()
        client.predict(ROW)
    before, forked, after = (request["port"] for request in stub.seen)
    assert (child.exitcode, before == after, before == forked) == (0, True, False)


def test_calls_reuse_a_connection_and_keep_the_urls_prefix(stub, connect):
    stub.script = [200, 200]
    predict = connect(stub.url + "/gateway", api_key="key\n", timeout=60)
    predict(ROW)
    predict(ROW, model="a b", version="v1.2")
    first, second = stub.seen
    assert (first["path"], second["path"]) == ("/gateway/predict", "/gateway/models/a%20b/versions/v1.2/predict")
    assert (first["port"], first["Authorization"]) == (second["port"], "Bearer key")


@pytest.mark.parametrize(
    "options", [{"model": ".."}, {"model": ""}, {"model": "a/versions/1"}, {"version": 1}, {"request_id": "a\nb"}]
)
def test_a_call_that_would_go_astray_is_not_sent(stub, options):
    with sc.Client(stub.url) as client, pytest.raises(ValueError, match=r"model|request_id"):
        client.predict(ROW, **options)
    assert not stub.seen


def test_a_wrong_argument_is_named_and_a_key_never_quoted(toy):
    for url, options, complaint in [
        ("127.0.0.1:8000", {}, "url"),
        ("http://127.0.0.1", {"tls": toy.access["tls"]}, "https"),
        ("http://127.0.0.1", {"api_key": "sesame\nseed"}, "api_key"),
        ("http://127.0.0.1", {"max_connections": 0}, "max_connections"),
    ]:
        with pytest.raises(ValueError, match=complaint) as caught:
            sc.Client(url, **options)
        assert "sesame" not in str(caught.value)


def test_encoding_imports_no_library_that_the_caller_has_not():
    script = (
        "import sys, numpy, serrate_client.bodies as b; b.encode_body({'a': range(2), 'b': numpy.ones(2)}, {}, 2, []);"
        "print(sorted({'torch', 'torchrec', 'pandas', 'pyarrow', 'serrate'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=Path(sc.__file__).parents[1]).strip() == b"[]"
