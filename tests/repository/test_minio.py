"""A real server that follows a bucket in a real MinIO, on loopback and with explicit keys."""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress

import httpx
import pytest
import torch
from obstore.store import S3Store

from tests import exports
from tests.callers import traffic, wait_for_more
from tests.programs import program
from tests.servers import serving

pytestmark = pytest.mark.slow

USER, PASSWORD = "tester", "not-a-secret"
SERRATE = sys.executable, "-m", "serrate"  # this environment has the extra


class Minio:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._address = f"127.0.0.1:{probe.getsockname()[1]}"
        self._folder, self._url = folder, f"http://{self._address}"
        (folder / "data/bucket").mkdir(parents=True)
        keys = {"endpoint": self._url, "access_key_id": USER, "secret_access_key": PASSWORD, "region": "us-east-1"}
        self.env = {f"AWS_{name.upper()}": value for name, value in keys.items()}
        self.bucket = S3Store("bucket", prefix="models", client_options={"allow_http": True}, **keys)

    def start(self):
        quiet = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
        env = quiet | {"HOME": str(self._folder), "MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD}
        command = [program("minio"), "server", "--quiet", "--address", self._address, self._folder / "data"]
        self._process = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        for _ in range(600):
            with suppress(httpx.TransportError):
                if httpx.get(f"{self._url}/minio/health/cluster", trust_env=False).is_success:
                    return
            time.sleep(0.1)
        pytest.fail("MinIO did not start")

    def kill(self):
        self._process.kill()
        self._process.wait()


@pytest.fixture
def minio(tmp_path):
    store = Minio(tmp_path / "minio")
    store.start()
    yield store
    store.kill()


def archive(tmp_path, factor):
    model = exports.Model(lambda m, x: x * m.weight, weight=torch.nn.Parameter(torch.tensor(factor)))
    return exports.save(tmp_path / "model.pt2", model, {"x": torch.ones(2)}).read_bytes()


def test_a_store_that_is_killed_and_restarted_under_load_loses_no_request(minio, tmp_path):
    def failing():
        return server.metric("serrate_store_failing")

    put, second = minio.bucket.put, archive(tmp_path, 3.0)
    put("ads/1/model.pt2", archive(tmp_path, 2.0))
    flags = "s3://bucket/models", "--poll-seconds", 0.2, "--device", "cpu", "--cache-dir", tmp_path / "cache"
    with (
        serving(*flags, env=minio.env, command=SERRATE) as server,
        traffic(server, lambda _: {"inputs": {"x": [1]}}, 2) as outcomes,
    ):
        minio.kill()
        server.wait_for(failing)
        assert "can't list s3://bucket/models" in server.versions()[1][""]
        wait_for_more(server, outcomes)
        minio.start()
        server.wait_for(lambda: not failing())

        put("ads/2/model.pt2", second[: len(second) // 2])
        assert "cut short" in server.wait_for(lambda: server.versions()[1].get("2"))
        put("ads/2/model.toml", b"[features.x]\ndefault = 5")
        put("ads/2/model.pt2", second)
        server.wait_for(lambda: server.versions() == ({"2": 1}, {}))
        assert server.predict({"inputs": {"x": [None]}}) == {"output": [15]}
        wait_for_more(server, outcomes)

        put("ads/versions.toml", b"pin = 1")
        server.wait_for(lambda: server.versions() == ({"1": 1}, {}))
    assert {outcome.status for outcome in outcomes} == {200}
    assert {(each.answer["version"], *each.answer["outputs"]["output"]) for each in outcomes} == {("1", 2), ("2", 3)}

    minio.kill()
    with serving(*flags, env=minio.env, command=SERRATE) as server:  # from the cache alone
        assert server.predict({"inputs": {"x": [1]}}) == {"output": [2]}


@pytest.mark.parametrize(
    ("url", "env", "cause"),
    [
        ("s3://bucket/models", {}, "holds no model"),
        ("s3://other/models", {}, "there is no such bucket"),
        ("s3://bucket/models", {"AWS_SECRET_ACCESS_KEY": "wrong-password"}, "refuses the credentials"),
        ("ftp://bucket/models", {}, "can't serve from ftp://"),
    ],
)
def test_a_store_with_nothing_to_serve_ends_the_start_with_the_cause(minio, url, env, cause):
    command = [*SERRATE, "serve", url, "--port", "0", "--device", "cpu"]
    done = subprocess.run(command, env=os.environ | minio.env | env, capture_output=True, text=True, timeout=120)
    assert (done.returncode, cause in done.stderr, "Traceback" in done.stderr) == (1, True, False), done.stderr
