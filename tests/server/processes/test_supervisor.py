"""Real servers whose processes are signalled, killed, stopped and lost, around a toy model."""

import re
import shutil
import signal
import time
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection

import httpx
import psutil
import pytest

from serrate.core.settings import Settings
from serrate.server.processes.supervisor import lame_duck_seconds
from tests.callers import traffic, wait_for_more
from tests.server.http.gated import HOLD, LOSE, copy_toy, gated
from tests.server.http.test_predict import answer, row, scored, start

pytestmark = pytest.mark.slow

layouts = pytest.mark.parametrize("layout", ["whole", pytest.param("split", marks=pytest.mark.slow)])


def ask(server, x):
    with start(server, x) as connection:
        return answer(connection)


def wait_for_status(server, path, status):
    def has_it():
        with suppress(httpx.TransportError):  # the probe was dealt to a process that then died
            return server.status(path) == status

    server.wait_for(has_it)


def assert_right(outcomes):
    assert [(o.status, o.answer) for o in outcomes] == [scored(o.number) for o in outcomes]


@layouts
def test_metrics_count_exactly_the_requests_sent_to_two_workers_and_no_child_outlives_the_supervisor(tmp_path, layout):
    with gated(tmp_path, "--workers", 2, "--layout", layout, "--access-log") as server:
        with traffic(server, row) as outcomes:
            wait_for_more(server, outcomes, 300)
        assert_right(outcomes)
        for name in ("serrate_requests_total", "serrate_request_duration_seconds_count", "serrate_batch_rows_sum"):
            assert server.metric(name) == len(outcomes)
        assert server.metric("serrate_model_info") == server.metric("serrate_ready") == 1
        assert all(f"-{n}: predict" in server.output for n in (0, 1))

        assert len(server.children()) == {"whole": 2, "split": 3}[layout]
        children = psutil.Process(server.process.pid).children()
        server.process.kill()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                deadline = time.monotonic() + 60
                while child.status() != psutil.STATUS_ZOMBIE:
                    assert time.monotonic() < deadline
                    time.sleep(0.02)


@pytest.mark.parametrize(
    ("is_pod", "address", "given", "seconds"),
    [(True, "::", None, 5), (True, "127.0.0.1", None, 0), (False, "0.0.0.0", None, 0), (True, "0.0.0.0", 0.0, 0)],
)
def test_a_pod_is_a_lame_duck_for_a_while_by_default(monkeypatch, is_pod, address, given, seconds):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    if not is_pod:
        monkeypatch.delenv("KUBERNETES_SERVICE_HOST")
    assert lame_duck_seconds(Settings(lame_duck_seconds=given), address) == seconds


@layouts
def test_sigterm_under_load_fails_readiness_loses_no_request_and_exits_0(tmp_path, layout):
    with gated(tmp_path, "--workers", 2, "--layout", layout, "--lame-duck-seconds", 4) as server:
        with traffic(server, row, callers=8) as outcomes:
            wait_for_more(server, outcomes)
            server.process.terminate()
            wait_for_status(server, "/health/ready", 503)
            assert ask(server, 7) == scored(7)
            assert server.process.wait(60) == 0
        # No server can help a connection that the kernel completes in the instant before the port closes.
        unanswered = [outcome for outcome in outcomes if outcome.status is None]
        assert len(unanswered) <= 1
        assert all(type(outcome.answer) is ConnectionResetError for outcome in unanswered)
        assert_right([outcome for outcome in outcomes if outcome.status])
        assert "ERROR" not in server.output


def test_connections_that_wait_in_the_kernel_when_the_signal_comes_are_served(tmp_path):
    with gated(tmp_path) as server, ExitStack() as stack:
        server.process.send_signal(signal.SIGSTOP)
        stack.callback(server.process.send_signal, signal.SIGCONT)
        connections = [stack.enter_context(start(server, x)) for x in range(50)]
        stack.enter_context(closing(HTTPConnection("127.0.0.1", server.port))).connect()  # and never speaks
        server.process.terminate()
        server.process.send_signal(signal.SIGCONT)
        assert [answer(connection) for connection in connections] == [scored(x) for x in range(50)]
        assert server.process.wait(20) == 0


@pytest.mark.parametrize(
    ("layout", "victims"),
    [("whole", ["worker-0"]), pytest.param("split", ["front-1", "engine-0", "front-0"], marks=pytest.mark.slow)],
)
def test_after_kill_9_the_others_serve_and_the_server_is_whole_again(tmp_path, layout, victims):
    with gated(tmp_path, "--workers", 2, "--layout", layout, "--access-log") as server:
        for victim in victims:
            before = server.children()
            with traffic(server, row) as outcomes:
                wait_for_more(server, outcomes)
                server.gate.write_text("shut")  # a new worker or engine can't load yet
                before[victim].kill()
                server.wait_for(lambda victim=victim: f"{victim} ended with status -9" in server.output)
                if victim == "engine-0":
                    assert (server.status("/health/ready"), server.status("/health/live")) == (503, 200)
                else:
                    assert [ask(server, x) for x in range(4)] == [scored(x) for x in range(4)]
                server.gate.write_text("open")
                seen, speaker = len(server.output), victim.replace("engine", "front")
                server.wait_for(lambda n=seen, s=speaker: re.search(f"{s}: predict.*status=200", server.output[n:]))
                wait_for_more(server, outcomes)
            assert_right([outcome for outcome in outcomes if outcome.status == 200])
            assert {outcome.status for outcome in outcomes} <= {200, 503 if victim == "engine-0" else None}
            after = server.children()
            assert [name for name in before if before[name] != after[name]] == [victim]
        assert "Traceback" not in server.output


def test_workers_are_forked_and_outlive_a_fork_server_that_is_killed_or_frozen(tmp_path):
    def fork_server():
        (found,) = (child for child in psutil.Process(server.process.pid).children() if child.name() == "fork-server")
        return found

    def replace_worker():
        old = server.children()["worker-0"]
        old.kill()
        server.wait_for(lambda: server.children().get("worker-0", old) != old)
        return server.children()["worker-0"]

    with gated(tmp_path, "--workers", 2) as server:
        first, survivor = fork_server(), server.children()["worker-1"]
        assert survivor.cmdline() == replace_worker().cmdline() == first.cmdline()

        first.kill()
        server.wait_for(lambda: first.status() == psutil.STATUS_ZOMBIE)
        assert replace_worker().cmdline() == fork_server().cmdline()
        assert fork_server() != first

        fork_server().suspend()
        assert "worker-0" in replace_worker().cmdline()
        assert server.output.count("worker-0 ended with status -9") == 3
        assert server.output.count("can't fork worker-0") == 1
        assert server.children()["worker-1"] == survivor
        assert ask(server, 5) == scored(5)


@pytest.mark.parametrize(("layout", "engine"), [("whole", "worker-0"), ("split", "engine-0")])
def test_a_lost_hung_or_frozen_engine_fails_readiness_and_is_restarted(tmp_path, layout, engine):
    with gated(tmp_path, "--layout", layout, "--hang-seconds", 3) as server:
        for restarts, fault in enumerate([LOSE, HOLD, "freeze"], 1):
            server.gate.write_text("shut")
            if fault == "freeze":
                server.children()[engine].suspend()
            else:
                assert ask(server, fault)[1]["code"] == "not_ready"
            wait_for_status(server, "/health/ready", 503)
            server.wait_for(lambda restarts=restarts: server.output.count(f"{engine} ended") == restarts)
            server.gate.write_text("open")
            wait_for_status(server, "/health/ready", 200)
            assert ask(server, 5) == scored(5)
            assert server.metric("serrate_process_restarts_total") == restarts


@pytest.mark.parametrize("layout", ["whole", "split"])
def test_liveness_fails_while_restarting_does_not_help(tmp_path, layout):
    archive = copy_toy(tmp_path / "models/toy/1/model.pt2")
    with gated(tmp_path, "--layout", layout, "--cache-dir", tmp_path / "cache", source=tmp_path / "models") as server:
        archive.write_text("broken")
        shutil.rmtree(tmp_path / "cache")  # from which a new process would go on serving
        assert ask(server, LOSE)[0] == 503
        wait_for_status(server, "/health/live", 503)
        copy_toy(archive)
        wait_for_status(server, "/health/ready", 200)
        wait_for_status(server, "/health/live", 200)
