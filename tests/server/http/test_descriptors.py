"""A real server with few file descriptors."""

import socket
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import psutil
import pytest

from tests.server.http.gated import gated
from tests.server.http.test_predict import refusal, row

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not hasattr(psutil, "RLIMIT_NOFILE"), reason="needs prlimit")]

LIMIT = 128
PROBES = ("/health/live", "/health/ready", "/metrics")


def limit(process, count):
    process.rlimit(psutil.RLIMIT_NOFILE, (count, process.rlimit(psutil.RLIMIT_NOFILE)[1]))


@contextmanager
def crowd(server):
    """Far more connections than it can hold, which say nothing."""
    with ExitStack() as stack:
        yield [stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 60)) for _ in range(3 * LIMIT)]


def predict_anew(server):
    return httpx.post(f"{server.url}/predict", json=row(1), trust_env=False, timeout=60)


@pytest.mark.parametrize(("layout", "name"), [("whole", "worker-0"), ("split", "front-0")])
def test_a_worker_refuses_new_callers_but_serves_its_old_ones_and_the_probes(tmp_path, layout, name):
    with gated(tmp_path, "--layout", layout) as server:
        worker = server.children()[name]
        limit(worker, LIMIT)
        server.predict(row(1))
        with crowd(server):
            assert [server.status(path) for path in PROBES] == [200, 200, 200]
            reply = predict_anew(server)
            assert (refusal(reply), reply.headers["Connection"]) == ((429, "overloaded"), "close")
            assert server.predict(row(2))["score"] == [2]
        server.wait_for(lambda: predict_anew(server).status_code == 200)
        assert 1 <= server.output.count(f"{name}: out of file descriptors") <= 2

        # With none left at all, as after a leak in a model's own code, a probe still gets through.
        server.client.close()
        server.wait_for(lambda: not worker.net_connections("tcp"))
        limit(worker, first_free(worker))
        assert [server.status(path) for path in PROBES] == [200, 200, 200]
        assert server.children()[name] == worker


def first_free(process):
    return min(set(range(LIMIT)) - {int(path.name) for path in Path(f"/proc/{process.pid}/fd").iterdir()})


def test_the_supervisor_answers_probes_through_a_crowd_while_the_model_loads(tmp_path):
    with gated(tmp_path, loaded=False) as server:
        limit(psutil.Process(server.process.pid), LIMIT)
        with crowd(server):
            assert [server.status(path) for path in PROBES] == [200, 503, 200]
            assert 1 <= server.output.count("supervisor: out of file descriptors") <= 2
            server.gate.write_text("open")
            server.wait_for(lambda: predict_anew(server).status_code == 200)
