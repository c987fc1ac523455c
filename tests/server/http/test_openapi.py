"""schemathesis, with every check that it has, against a real server and its own OpenAPI document."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers import serving
from tests.shared import shared_export

CONFIG = """
seed = 1
continue-on-failure = true
request-timeout = 60
suppress-health-check = ["all"]
auth.openapi.header.api_key = "key"
auth.openapi.bearer.bearer = "key"
generation = { max-examples = 40, database = "none", no-shrink = true }
phases.stateful.enabled = false

# A random X-Timeout-Ms may earn 429 or 504, and a random name 404. The hooks hold 400 and 422 to a list of causes.
checks.not_a_server_error.expected-statuses = ["2xx", "3xx", "4xx", 504]
checks.positive_data_acceptance.expected-statuses = [200, 400, 404, 413, 422, 429, 504]
checks.negative_data_rejection.expected-statuses = ["4xx", 504]
"""


@pytest.mark.slow
def test_schemathesis_finds_no_500_and_no_mismatch(tmp_path):
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    hooks = {"SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("schemathesis_hooks.py")), "NO_PROXY": "127.0.0.1"}
    archive = tmp_path / "ranker.pt2"
    archive.symlink_to(shared_export("ir_weighted_mean")[0])
    # With a default, a random body is not refused for want of the dense feature, which would hide all else in it.
    archive.with_suffix(".toml").write_text("[features.context]\ndefault = 0.0")
    with serving(archive, "--workers", 1, "--target-ms", 60_000, env={"SERRATE_API_KEY": "key"}) as server:
        (tmp_path / "openapi.json").write_bytes(
            server.client.get("/openapi.json", headers={"X-API-Key": "key"}).content
        )
        command = [Path(sys.executable).with_name("schemathesis"), "run", "openapi.json", "--url", server.url]
        # The other routes that score have the same schemas as the two that are left.
        command += ["--checks", "all", "--exclude-path-regex", "^/models/.*/predict$|/versions/1/infer$"]
        run = subprocess.run(command, cwd=tmp_path, env=os.environ | hooks, capture_output=True, text=True, timeout=600)
        assert run.returncode == 0, run.stdout + run.stderr
        assert server.metric("serrate_requests_total", status="500") == 0
        assert server.metric("serrate_requests_total", status="200") > 20  # it got past the key and the decoder
