"""`serrate inspect` and `serrate predict`, as a shell runs them."""

import json
import os
import pty
import runpy
import subprocess
import termios
from dataclasses import replace
from subprocess import PIPE

import pytest
import torch

import serrate
from serrate.cli.inspection import inspection
from serrate.cli.main import DEMO
from serrate.cli.summary import summary
from serrate.core.settings import Settings
from serrate.core.signature import DenseFeature
from serrate.serving.model import Model, ModelInfo
from tests import exports
from tests.servers import SERRATE
from tests.serving.batching.toy import REPORT, ToyEngine, toy_signature
from tests.shared import shared_export

ROW = b'{"price": 10, "item": 73}\n'
OPERATORS = """
import torch

@torch.library.custom_op("commands::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return 3 * x

triple.register_fake(torch.empty_like)
"""


def run(*words, **options):
    options = {"stdout": PIPE, "stderr": PIPE, "timeout": 120} | options
    return subprocess.run([*SERRATE, *map(str, words)], **options)


def test_inspect_shows_ranges_tables_and_a_fixed_batch():
    archive, _ = shared_export("ir_static_offsets")
    page = " ".join(run("inspect", archive, "--out-of-range", "drop").stdout.decode().split())
    for fact in ("path fused", "exactly 4 rows", "warning the batch is fixed", "f2 0 to 11", "30 6 float32 720 B yes"):
        assert fact in page
    assert "f3 out_of_range = drop" in page


def test_inspect_speaks_json():
    described = json.loads(run("inspect", DEMO, "--json").stdout)
    assert (described["features"]["item"]["ids"], described["engine"]["path"]) == (1000, "fused")


def test_names_from_an_archive_reach_the_terminal_as_text():
    name = "\x1b[2J\x9b\n\u202e"
    signature = replace(toy_signature(), dense=(DenseFeature(name),))
    model = Model.around(
        ModelInfo(name, "1", signature, replace(REPORT, warnings=(name,))), ToyEngine(signature), Settings()
    )
    for page in (inspection(model), summary([model.info], "http://localhost", 1.0, [], Settings())):
        assert page.count(r"\x1b[2J\x9b\n\u202e") == 3
        assert page.replace("\n", "").isprintable()


def test_a_command_shows_only_its_own_settings():
    inspect, predict = (run(command, "--help").stdout.decode() for command in ("inspect", "predict"))
    assert "--import" in inspect
    assert "--batch-rows" in predict
    assert "--batch-rows" not in inspect
    assert "--port" not in inspect + predict


def test_a_file_gets_the_eager_scores_and_a_bar_and_a_bad_line_fails_the_command(tmp_path):
    archive, spec = shared_export("ir_weighted_mean")
    rows = [row for case in spec["cases"] for row in case["instances"]]
    (tmp_path / "in").write_text("\r\n".join([*map(json.dumps, rows), "", "oops"]), "utf-8-sig")
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    with os.fdopen(screen, "rb", 0) as shown, os.fdopen(terminal, "wb") as stderr:
        assert run("predict", archive, tmp_path / "in", "-o", tmp_path / "out", stderr=stderr).returncode == 1
        said = shown.read(4096).decode()
    assert "100%" in said
    assert f"1 of {len(rows) + 2} lines failed" in said
    *answers, blank, bad = (tmp_path / "out").read_text().splitlines()
    assert (blank, json.loads(bad)["line"]) == ("", len(rows) + 2)
    for name in spec["cases"][0]["outputs"]:
        expected = [row for case in spec["cases"] for row in case["outputs"][name]]
        exports.assert_close([json.loads(answer)["outputs"][name] for answer in answers], expected, spec["tolerance"])


def test_a_pipe_is_answered_as_it_goes_and_a_closed_one_ends_it_quietly():
    with subprocess.Popen([*SERRATE, "predict", DEMO, "-"], bufsize=0, stdin=PIPE, stdout=PIPE, stderr=PIPE) as process:
        process.stdin.write(ROW)
        assert 0 < json.loads(process.stdout.readline())["outputs"]["click"] < 1
        process.stdout.close()
        process.stdin.write(ROW)
        assert process.stderr.read() == b""


def test_the_output_never_replaces_the_input_or_the_model(tmp_path):
    rows, link, model = tmp_path / "rows", tmp_path / "link", tmp_path / "model.pt2"
    rows.write_bytes(ROW)
    model.write_bytes(b"weights")
    link.hardlink_to(rows)
    assert b"same file as the input" in run("predict", model, rows, "-o", link).stderr
    assert b"same file as the model" in run("predict", model, rows, "-o", model).stderr
    with rows.open("rb") as reader, rows.open("ab") as writer:
        assert b"same file as the input" in run("predict", model, "-", stdin=reader, stdout=writer).stderr
    assert b"missing: No such file" in run("predict", model, tmp_path / "missing", "-o", rows).stderr
    assert (rows.read_bytes(), model.read_bytes()) == (ROW, b"weights")


@pytest.mark.slow
def test_a_model_with_its_own_operator_exports_and_runs_with_import(tmp_path):
    (tmp_path / "my_operators.py").write_text(OPERATORS)
    triple = runpy.run_path(str(tmp_path / "my_operators.py"))["triple"]
    with pytest.warns(serrate.ExportWarning, match="--import"):
        archive = serrate.export(exports.Model(lambda m, x: triple(x) + 1), (torch.ones(2),), tmp_path / "model.pt2")
    options = {"input": b'{"x": 2}', "env": os.environ | {"PYTHONPATH": str(tmp_path)}}
    assert b"--import" in run("predict", archive, "-", **options).stderr
    result = run("predict", archive, "-", "--import", "my_operators", "--import", "json", **options)
    assert (result.returncode, json.loads(result.stdout)) == (0, {"outputs": {"output": 7}})
