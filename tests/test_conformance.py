"""The wire contract, checked from outside by the scripts in `../shared/conformance`."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers import SERRATE
from tests.shared import shared

EVERY_LAYER = "--import tests.narrow_layers --backend onnx --precision"
QUICK = ["ir_weighted_mean"]
SLOW = [
    *("movielens", "ir_dlrm", "ir_position_weighted", "ir_static_offsets", "ir_vbe"),
    *("jagged_output", "listwise", "plain_dlrm", "plain_sequence", "torch_embedding_bag"),
]


def check(script, *arguments, flags=""):
    command = shlex.join(SERRATE) + " serve {model} --port {port} " + flags
    words = [sys.executable, "-B", shared("conformance", script), *arguments, "--command", command]
    result = subprocess.run(words, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("export", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_the_server_keeps_the_wire_contract(export):
    check("check.py", export)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("export", "flags"),
    [("ir_vbe", "--layout split"), ("jagged_output", "--layout split --workers 2"), ("ir_dlrm", "--workers 2")],
)
def test_every_layout_keeps_the_wire_contract(export, flags):
    check("check.py", export, flags=flags)


@pytest.mark.slow
def test_held_out_ratings_get_the_eager_models_auc():
    check("movielens.py")


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--table-dtype int8", f"{EVERY_LAYER} bf16", f"{EVERY_LAYER} int8"])
def test_lower_precision_moves_that_auc_by_under_a_thousandth(flags, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=":")
    check("movielens.py", "--tolerance", "0.001", flags=flags)


@pytest.mark.slow
def test_the_compiled_engine_keeps_the_wire_contract():
    archive = shared("exports", "ir_dlrm", "model.pt2")
    done = subprocess.run([*SERRATE, "compile", archive, "--no-native"], capture_output=True, text=True, check=True)
    assert "Compiled: for batches of" in done.stdout
    check("check.py", "ir_dlrm", flags="--compile --no-native")


@pytest.mark.slow
@pytest.mark.parametrize("export", ["ir_weighted_mean", "plain_dlrm"])
def test_the_eager_engine_and_the_decoders_in_python_keep_the_wire_contract(export):
    check("check.py", export, flags="--no-native")
