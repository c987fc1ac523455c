"""A real server with keys, TLS and JSON logs."""

import json
import shutil
import ssl
import subprocess

import httpx
import pytest

from serrate.core.settings import Settings
from serrate.errors import ConfigError
from serrate.serving.keys import read_keys
from tests.cli.test_serve import complaint
from tests.server.http.gated import FAIL, gated
from tests.server.http.test_predict import refusal, row

pytestmark = pytest.mark.slow

KEY = {"X-API-Key": "from-file"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    folder = tmp_path_factory.mktemp("secure")
    request = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=serrate"
    subprocess.run([*request.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=folder, check=True)
    (folder / "keys").write_text("# ours\r\n\r\n from-file \r\n", "utf-8-sig")
    (folder / "serrate.toml").write_text(
        'tls_cert = "cert"\ntls_key = "key"\napi_keys_file = "keys"\nlog_format = "json"\naccess_log = true\n'
        "max_rows = 1\nmax_ids = 10\nmax_depth = 11"
    )
    env = {"SERRATE_API_KEY": "first,second", "SERRATE_MAX_ROWS": "2", "SERRATE_MAX_IDS": "20"}
    trust = ssl.create_default_context(cafile=folder / "cert")
    with (
        gated(folder, "--config", folder / "serrate.toml", "--max-rows", 3, env=env) as server,
        httpx.Client(base_url=server.url, verify=trust, trust_env=False, timeout=60) as server.client,
    ):
        yield server


def test_a_flag_beats_a_variable_which_beats_the_config_file(server):
    limits = server.client.get("/models/toy", headers=KEY).json()["limits"]
    assert limits == {"max_rows": 3, "max_ids": 20, "max_depth": 11}


@pytest.mark.parametrize("headers", [KEY, {"X-API-Key": "first"}, {"Authorization": "bearer second"}])
def test_any_key_gets_scores(server, headers):
    assert server.client.post("/predict", json=row(2), headers=headers).json()["outputs"]["score"] == [2]


@pytest.mark.parametrize("headers", [{}, {"X-API-Key": "# ours"}, {"X-API-Key": "firs"}, {"Authorization": "first"}])
def test_without_a_key_only_the_probes_and_metrics_answer(server, headers):
    assert refusal(server.client.post("/predict", json=row(2), headers=headers)) == (401, "unauthorized")
    for path in ("/models", "/models/toy", "/models/other/example", "/docs", "/openapi.json"):
        assert refusal(server.client.get(path, headers=headers)) == (401, "unauthorized")
    for path in ("/health/live", "/health/ready", "/metrics"):
        assert server.client.get(path, headers=headers).status_code == 200


def test_the_port_is_on_loopback_and_speaks_only_tls(server):
    assert server.url.startswith("https://127.0.0.1:")
    with pytest.raises(httpx.TransportError):
        httpx.get(server.url.replace("https", "http") + "/health/live", trust_env=False)
    assert server.client.get("/health/live").status_code == 200


def test_logs_are_json_with_request_ids_and_hold_no_feature_value_or_key(server):
    rows = [
        {"x": 0.8675309},
        {"x": 1, "items": [8675309]},
        {"x": FAIL, "history": {"values": [1], "weights": [8675309]}},
    ]
    replies = [server.client.post("/predict", json={"instances": [each]}, headers=KEY) for each in rows]
    replies.append(server.client.post("/predict", json=row(1), headers={"X-Request-Id": 'a"b'}))
    lines = [json.loads(line) for line in server.output.splitlines()]
    statuses = {line.get("request_id"): line.get("status") for line in lines}
    assert [statuses[reply.headers["X-Request-Id"]] for reply in replies] == [200, 422, 500, 401]
    assert statuses['a"b'] == 401
    assert "8675309" not in server.output
    assert "from-file" not in server.output


def test_a_file_with_no_key_does_not_leave_the_server_open(tmp_path):
    (tmp_path / "keys").write_text("# none yet\n")
    with pytest.raises(ConfigError, match="holds no key"):
        read_keys(Settings(api_keys_file=tmp_path / "keys"))


def test_a_certificate_that_is_none_is_one_clear_line(tmp_path):
    (tmp_path / "cert").write_text("no PEM")
    assert "give a PEM certificate" in complaint("--demo", "--tls-cert", tmp_path / "cert")
