"""`serrate doctor`, with faults planted in a rung."""

import re
import subprocess
from dataclasses import replace

import pytest
import torch
from torch import nn

from serrate.cli import doctor
from serrate.cli.main import DEMO
from serrate.core.settings import Settings
from serrate.engine.backends.onnx.backend import OnnxBackend
from serrate.errors import DeviceLost
from tests.exports import Model, save
from tests.servers import SERRATE

pytestmark = pytest.mark.slow

WRONG_IN_LARGE_BATCHES = """
from dataclasses import replace

from serrate.engine.backends.onnx.backend import OnnxBackend

def compile(self, stage, real=OnnxBackend.compile):
    kernel = real(self, stage)
    return replace(kernel, run=lambda *given: [each + 0.01 * (len(each) > 1000) for each in kernel.run(*given)])

OnnxBackend.compile = compile
"""


def run(*words, **options):
    command = [*SERRATE, "doctor", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, check=False, **options)


def table(output):
    """Each line's cells, by its first."""
    return {cells[0]: cells[1:] for cells in (re.split(r"  +", line) for line in output.splitlines())}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_reports_the_host_and_checks_and_times_each_level_of_the_demo(device):
    done = run("--device", device, "--no-compile")
    assert done.returncode == 0, done.stdout + done.stderr
    lines = table(done.stdout)
    assert lines.keys() >= {"driver", "extension", "Triton", "C compiler", "CUDA toolkit"}
    assert all(cell.endswith(" us") for cell in lines["eager torch"][2:5])
    for level in ("eager", "onnx") if device == "cpu" else ("eager", "triton", "cuda graphs"):
        assert lines[level][0] == "right"
        assert all(cell.endswith("x)") for cell in lines[level][2:5])


def test_a_wrong_score_exits_1_and_names_its_level(tmp_path):
    (tmp_path / "planted.py").write_text(WRONG_IN_LARGE_BATCHES)
    model = Model(lambda m, x, item: m.head(m.table(item) * x), table=nn.Embedding(9, 3), head=nn.Linear(3, 1))
    path = save(tmp_path / "model.pt2", model, {"x": torch.rand(4, 3), "item": torch.arange(4)})
    done = run(path, "--device", "cpu", "--import", "planted", cwd=tmp_path)
    lines = table(done.stdout)
    assert (done.returncode, lines["eager"][0], lines["onnx"][:2]) == (1, "right", ["WRONG", "0.01"])
    assert "onnx" in done.stderr


@pytest.mark.parametrize(
    ("error", "verdict", "fatal"), [(RuntimeError, "failed", False), (DeviceLost, "FAULTED", True)]
)
def test_a_level_that_raises_shows_its_cause_and_is_fatal_only_if_the_device_is_lost(
    monkeypatch, capsys, error, verdict, fatal
):
    def fail(*_):
        raise error("planted")

    real = OnnxBackend.compile
    monkeypatch.setattr(OnnxBackend, "compile", lambda self, stage: replace(real(self, stage), run=fail))
    problem = doctor.examine(DEMO, Settings(device="cpu", threads=torch.get_num_threads()))
    line = table(capsys.readouterr().out)["onnx"]
    assert (bool(problem), line[0], line[-1]) == (fatal, verdict, f"{error.__name__}: planted")
