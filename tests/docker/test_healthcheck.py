"""The image's health check, against a real server outside the image."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.programs import program
from tests.servers import serving

pytestmark = pytest.mark.slow

CHECK = Path(__file__).resolve().parents[2] / "docker/healthcheck.py"


def check(*arguments, **env):
    """Asks about a stand-in for the container's first process, which has only tini's arguments in common with it."""
    first = [sys.executable, "-c", "input()", "-s", "--", "entrypoint.sh", *map(str, arguments)]
    with subprocess.Popen(first, stdin=subprocess.PIPE) as process:
        command = [sys.executable, CHECK, str(process.pid)]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | env, check=False)
        process.communicate(b"\n")
    return done.returncode, done.stdout + done.stderr


def test_it_follows_flags_variables_and_the_config_file_to_a_server_with_keys_and_tls(tmp_path):
    pem, config = tmp_path / "server.pem", tmp_path / "serrate.toml"
    request = ["req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=ranker.test"]
    subprocess.run([program("openssl"), *request, "-keyout", pem, "-out", pem], check=True, capture_output=True)
    with serving("--demo", "--tls-cert", pem, "--api-key", "secret", "--lame-duck-seconds", 60) as server:
        config.write_text(f'port = {server.port}\ntls_cert = "server.pem"\n')
        assert check("serve", "--demo", "--api-key", "secret", "--port", server.port, f"--tls-cert={pem}")[0] == 0
        assert check(SERRATE_PORT=str(server.port), SERRATE_TLS_CERT=str(pem))[0] == 0
        assert check("/models", "--config", config)[0] == 0

        server.process.terminate()
        server.wait_for(lambda: (answer := check("--config", config))[0] == 1 and "shutting down" in answer[1], 30)
        server.process.kill()


def test_it_fails_where_nothing_listens():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        status, said = check("--port", unheard.getsockname()[1])
    assert status == 1
    assert said.startswith("no answer from 127.0.0.1")
