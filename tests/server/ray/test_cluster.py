"""Ray Serve on real clusters. Ray runs only in processes of its own, so that its handlers stay out of pytest."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import psutil
import pytest
import yaml

from serrate.core.report import TableReport
from serrate.engine.shards.placement import place
from tests.servers import serving
from tests.shared import shared_export

pytestmark = pytest.mark.slow

SERRATE = (sys.executable, "-m", "serrate")  # SERRATE_TEST_PYTHON has no Ray
MODELS = ("movielens", "ir_weighted_mean")
SHARDS = 2
PATIENCE = {  # for a busy machine
    "RAY_raylet_start_wait_time_s": "120",
    "RAY_agent_register_timeout_ms": "180000",
    "RAY_worker_register_timeout_seconds": "180",
    "RAY_worker_niceness": "0",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "120",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "120",
}


@pytest.fixture(scope="module", autouse=True)
def _no_workers_setting():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("SERRATE_WORKERS", raising=False)
        yield


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name in MODELS:
        (folder / f"{name}.pt2").write_bytes(shared_export(name)[0].read_bytes())
    return folder


@pytest.fixture(scope="module")
def cluster():
    command = [sys.executable, Path(__file__).with_name("two_nodes.py")]
    env = os.environ | PATIENCE | {"RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING": "0"}  # so that both replicas answer
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env) as process:
        yield SimpleNamespace(**json.loads(process.stdout.readline()), process=psutil.Process(process.pid))


def actors(cluster, title):
    """This cluster's processes with that title."""
    found = []
    for process in cluster.process.children(recursive=True):
        with suppress(psutil.Error):
            found += [process] * " ".join(process.cmdline()).startswith(f"ray::{title}")
    return found


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)


def assert_right(outputs, case, spec):
    for name, expected in case["outputs"].items():
        np.testing.assert_allclose(outputs[name], expected, rtol=spec["tolerance"], atol=spec["tolerance"])


def try_cases(client, name):
    """Sends every case at once, and gives the statuses. Any scores must be the eager model's."""
    _, spec = shared_export(name)

    def send(case):
        reply = client.post(f"/models/{name}/predict", json={"instances": case["instances"]})
        if reply.status_code == 200:
            assert_right(reply.json()["outputs"], case, spec)
        return reply.status_code

    with ThreadPoolExecutor(4) as threads:
        return set(threads.map(send, spec["cases"]))


@contextmanager
def traffic(client):
    """Yields the statuses so far."""
    statuses, done = set(), threading.Event()

    def send():
        while not done.wait(0.2):
            for name in MODELS:
                statuses.update(try_cases(client, name))

    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(send)
        try:
            wait_for(lambda: statuses or sending.done())
            yield statuses
        finally:
            done.set()
        sending.result()


def all_score(client):
    return all(try_cases(client, name) == {200} for name in MODELS)


class TestTheCommandOnTwoNodes:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(cluster, repository):
        flags = ["--ray", cluster.address, "--min-replicas", 2]
        with serving(repository, *flags, command=SERRATE, env=cluster.variables) as server:
            yield server

    @pytest.mark.parametrize("name", MODELS)
    def test_scores_are_the_eager_models(self, server, name):
        assert try_cases(server.client, name) == {200}

    def test_errors_are_serrates_own(self, server):
        row = shared_export("ir_weighted_mean")[1]["cases"][0]["instances"][0] | {"item": [300]}
        headers = {"X-Request-Id": "abc"}
        reply = server.client.post("/models/ir_weighted_mean/predict", json={"instances": [row]}, headers=headers)
        assert (reply.status_code, reply.json()["code"]) == (422, "id_out_of_range")
        assert reply.headers["x-request-id"] == "abc"
        assert server.client.get("/nowhere").json()["code"] == "route_not_found"

    def test_one_scrape_counts_every_replicas_requests(self, server):
        def counted():
            return server.metric("serrate_requests_total", model="movielens", status="200")

        before, body = counted(), {"instances": shared_export("movielens")[1]["cases"][0]["instances"]}
        for _ in range(30):
            server.client.post("/models/movielens/predict", json=body).raise_for_status()
        assert [counted() - before for _ in range(4)] == [30] * 4
        assert len(set(re.findall(r'replica="(\w+)"', server.client.get("/metrics").text))) == 2

    def test_each_node_has_a_replica_and_a_killed_one_is_replaced_with_no_wrong_score(self, server, cluster):
        seen = set()

        def scraped(count):
            seen.update(re.findall(r'replica="(\w+)"', server.client.get("/metrics").text))
            return len(seen) == count

        replicas = actors(cluster, "ServeReplica")
        assert len({replica.ppid() for replica in replicas}) == 2
        wait_for(lambda: scraped(2))
        with traffic(server.client) as statuses:
            replicas[0].kill()
            wait_for(lambda: scraped(3))
        assert statuses <= {200, 500, 503}  # 500 is Ray's, for a request that the replica had in hand
        assert all_score(server.client)

    def test_sigterm_lets_an_accepted_request_finish_and_leaves_only_the_cluster(self, server, cluster):
        _, spec = shared_export("movielens")
        body = json.dumps({"instances": spec["cases"][0]["instances"]}).encode()

        def slowly():
            yield body[:10]
            time.sleep(2)
            server.process.terminate()
            wait_for(lambda: server.status("/health/ready") != 200)
            time.sleep(2)
            yield body[10:]

        reply = server.client.post("/models/movielens/predict", content=slowly())
        assert_right(reply.raise_for_status().json()["outputs"], spec["cases"][0], spec)
        assert server.process.wait(60) == 0
        wait_for(lambda: not actors(cluster, "ServeReplica") and not actors(cluster, "ProxyActor"))


class TestAShardedApplicationFromAConfigFile:
    @pytest.fixture(scope="class")
    @staticmethod
    def client(cluster, repository, tmp_path_factory):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        args = {"model": str(repository), "shards": SHARDS, "max_replicas": 1, "compile": False}
        application = {"name": "ads", "route_prefix": "/ads", "import_path": "serrate.ray.app:build", "args": args}
        config = tmp_path_factory.mktemp("serve") / "serve.yaml"
        options = {"host": "127.0.0.1", "port": port}
        config.write_text(yaml.safe_dump({"http_options": options, "applications": [application]}))
        command = [Path(sys.executable).with_name("serve"), "run", "--address", cluster.address, "--non-blocking"]
        subprocess.run([*command, config], env=os.environ | cluster.variables, check=True, timeout=240)
        with httpx.Client(base_url=f"http://127.0.0.1:{port}/ads", timeout=400, trust_env=False) as client:
            wait_for(lambda: client.get("/health/ready").status_code == 200)
            yield client

    @pytest.mark.parametrize("name", MODELS)
    def test_scores_are_the_eager_models(self, client, name):
        assert f"sharded {SHARDS} ways" in client.get(f"/models/{name}").json()["engine"]["reason"]
        assert try_cases(client, name) == {200}

    def test_those_scores_came_from_a_table_that_is_split_by_rows_under_mean_pooling(self, client):
        tables = [TableReport(**table) for table in client.get("/models/ir_weighted_mean").json()["engine"]["tables"]]
        parts = Counter(part.table for shard in place(tables, SHARDS) for part in shard)
        (mean_pooled,) = (table for table in tables if "viewed" in table.features)
        assert parts[mean_pooled.name] > 1

    def test_a_killed_shard_means_503_until_it_is_back_and_no_wrong_score(self, client, cluster):
        shards = actors(cluster, "ShardActor")
        assert len(shards) == SHARDS * len(MODELS)
        with traffic(client) as statuses:
            shards[0].kill()
            wait_for(lambda: 503 in statuses)
            wait_for(lambda: all_score(client))
        assert statuses == {200, 503}

    def test_a_killed_replica_comes_back_to_the_same_shards(self, client, cluster):
        shards, (replica,) = actors(cluster, "ShardActor"), actors(cluster, "ServeReplica")
        with traffic(client):
            replica.kill()
            wait_for(lambda: all_score(client))
        assert set(actors(cluster, "ShardActor")) == set(shards)


def test_a_local_cluster_keeps_to_loopback_and_leaves_nothing_behind(tmp_path):
    archive, spec = shared_export("ir_weighted_mean")
    home = {"HOME": str(tmp_path)}
    with serving(archive, "--ray", "local", command=SERRATE, env=PATIENCE | home) as server:
        assert_right(server.predict({"instances": spec["cases"][0]["instances"]}), spec["cases"][0], spec)
        processes, addresses = psutil.Process(server.process.pid).children(recursive=True), set()
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                addresses |= {end.ip for each in process.net_connections() for end in (each.laddr, each.raddr) if end}
        assert {address.removeprefix("::ffff:") for address in addresses} - {"::1"} == {"127.0.0.1"}
        (raylet,) = (process for process in processes if is_alive(process) and process.name() == "raylet")
        assert raylet.environ()["RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD"] == "0"
        server.process.terminate()
        assert server.process.wait(60) == 0
    wait_for(lambda: not any(map(is_alive, processes)), 30)
    assert not list(tmp_path.iterdir())


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
