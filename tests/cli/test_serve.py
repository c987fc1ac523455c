import csv
import json
import os
import shutil
import socket
import subprocess
from dataclasses import fields

import pytest

from serrate.cli import summary
from serrate.cli.main import DEMO_MODELS
from serrate.core.settings import Settings, flag_of, variable_of
from serrate.core.signature import Signature
from serrate.repository.pipelines import PipelineStage
from serrate.serving.model import ModelInfo
from tests.servers import PYTHON, SERRATE, serving
from tests.serving.batching.toy import REPORT, toy_signature

pytestmark = pytest.mark.slow

needs_curl = pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")


def run(*words, **env):
    return subprocess.run(
        [*SERRATE, *map(str, words)], capture_output=True, text=True, env=os.environ | env, timeout=120
    )


def complaint(*words, **env):
    """The one line with which `serrate serve` fails."""
    result = run("serve", *words, **env)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


def answer_to(printed, number=0):
    """Runs one of the calls that end a summary."""
    line = printed.partition("Try it:\n")[2].splitlines()[number]
    return json.loads(subprocess.check_output(line, shell=True, env=os.environ | {"no_proxy": "127.0.0.1"}))


@pytest.fixture(scope="module")
def demo():
    with serving("--demo-feed") as server:
        server.summary = server.output
        yield server


@needs_curl
def test_the_demo_prints_a_curl_line_that_works(demo):
    answer = answer_to(demo.summary)
    assert answer["model"] == "demo"
    assert all(answer["outputs"].values())


@needs_curl
def test_the_demo_prints_a_filtered_feed_that_works(demo):
    with (DEMO_MODELS / "items.csv").open() as file:
        in_stock = {int(item["item"]) for item in csv.DictReader(file) if item["in_stock"] == "true"}
    answer = answer_to(demo.summary, 1)
    assert '"filter": {"in_stock": true}' in demo.summary
    assert (answer["model"], len(answer["items"])) == ("feed", 3)
    assert set(answer["items"]) <= in_stock


@needs_curl
def test_a_pipeline_is_shown_by_its_stages_and_its_example_is_fetched_where_their_items_are_elsewhere(demo):
    stages = PipelineStage("retrieval", top_k=100), PipelineStage("demo", 1, rank_by={"click": 0.5})
    infos = [ModelInfo(name, "1", toy_signature(), REPORT) for name in ("demo", "retrieval")]
    feed = ModelInfo("feed", "1", Signature(), REPORT, stages=stages)
    printed = summary.summary([feed, *infos], demo.url, 1.0, [], Settings())
    assert printed.splitlines()[3:6] == [
        "  stage 1  retrieval: the best 100",
        "  stage 2  demo, version 1: the best top_k by 0.5 * click",
        "Serving demo, version 1",
    ]
    assert len(answer_to(printed, 1)["items"]) == 3


def test_replay_sends_a_pipeline_made_up_users_or_a_file(demo, tmp_path):
    (tmp_path / "feeds.jsonl").write_bytes(demo.client.get("/models/feed/example").content)
    for source in (["--packed"], ["--file", tmp_path / "feeds.jsonl"]):
        before = demo.metric("serrate_requests_total", model="feed", status="200")
        result = run("replay", demo.url, "--model", "feed", *source, "--seconds", 0.3, "--json")
        assert result.returncode == 0, result.stderr
        assert json.loads(result.stdout)["errors"].keys() <= {"overloaded"}
        demo.wait_for(lambda before=before: demo.metric("serrate_requests_total", model="feed", status="200") > before)


@pytest.mark.parametrize("command", ["serve", "inspect", "predict", "compile", "doctor"])
def test_a_command_that_cannot_take_a_pipeline_says_so_in_one_line(command):
    for path in (DEMO_MODELS / "feed", DEMO_MODELS / "feed/pipeline.toml"):
        (line,) = run(command, path, *["-"] * (command == "predict")).stderr.splitlines()
        assert f"{path} is a pipeline" in line


def test_without_pyarrow_the_plain_demo_serves_and_the_feed_says_what_to_install(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['pyarrow'] = None\n")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    with serving("--demo", "--workers", 1, env={"PYTHONPATH": path}) as server:
        assert [model["name"] for model in server.client.get("/models").json()["models"]] == ["demo"]
        assert server.predict({"instances": [{"history": [13, 23, 53], "item": 73, "price": 10}]})["click"][0] > 0.5
    assert "--demo-feed needs pyarrow" in complaint("--demo-feed", PYTHONPATH=path)


@needs_curl
def test_an_example_too_long_to_print_is_fetched_by_the_curl_line(demo, monkeypatch):
    monkeypatch.setattr(summary, "EXAMPLE_CHARACTERS", 10)
    printed = summary.summary([ModelInfo("demo", "1", toy_signature(), REPORT)], demo.url, 1.0, [], Settings())
    assert "/example" in printed
    assert answer_to(printed)["outputs"]["click"]


def test_every_setting_has_a_flag_and_a_variable():
    page = "".join(run("serve", "--help").stdout.split())
    for field in fields(Settings):
        assert flag_of(field.name) in page
        assert variable_of(field.name) in page


def test_a_flag_beats_its_variable_and_both_are_checked():
    assert complaint("--demo", SERRATE_MAX_ROWS="0").endswith("(SERRATE_MAX_ROWS) must be at least 1, not 0")
    assert complaint("--demo", "--port", 70000, SERRATE_PORT="1").endswith("must be 0 to 65535, not 70000")


def test_it_says_what_to_serve_when_given_nothing_or_no_file(tmp_path):
    assert "--demo" in complaint()
    assert "missing.pt2 does not exist" in complaint(tmp_path / "missing.pt2")


def test_a_busy_port_is_one_clear_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in complaint("--demo", "--port", port)


def test_an_archive_that_cannot_load_is_one_clear_line(tmp_path):
    (tmp_path / "broken.pt2").write_bytes(b"not an archive")
    assert "broken.pt2" in complaint(tmp_path / "broken.pt2", "--port", 0)


def test_the_front_imports_no_torch():
    code = "import sys, serrate.cli.main, serrate.cli.serve; print('torch' in sys.modules)"
    assert subprocess.check_output([PYTHON, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize(
    ("missing", "native", "cause"),
    [(None, True, None), (None, False, "--no-native"), ("no compiler", True, "no compiler")],
)
def test_the_summary_says_what_it_costs_to_lack_the_extension(missing, native, cause, monkeypatch):
    monkeypatch.setattr(summary.extension, "MISSING", missing)
    infos = [ModelInfo("demo", "1", toy_signature(), REPORT)]
    lines = summary.summary(infos, "http://localhost", 1.0, [], Settings(native=native)).splitlines()
    assert [cause in line for line in lines if "to decode" in line] == ([True] if cause else [])
