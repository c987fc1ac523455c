"""`--precision`, forced by way of `--backend onnx`, so that the tests hold on any processor."""

import numpy as np
import pytest
import torch
from torch import nn

import serrate
from serrate.core.settings import Settings
from serrate.engine.precision import TOLERANCES
from serrate.repository.steps import job_of
from tests.exports import Model, assert_close, load, save, score

X = torch.linspace(-9, 9, 6 * 128).sin().view(6, 128)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    torch.manual_seed(0)
    model = Model(lambda m, x: m.head(m.layer(x).relu()).sigmoid(), layer=nn.Linear(128, 128), head=nn.Linear(128, 1))
    return model, save(tmp_path_factory.mktemp("precision") / "model.pt2", model, {"x": X})


@pytest.mark.parametrize(("precision", "stages"), [("bf16", ("eager bf16", "onnx")), ("int8", ("onnx int8",))])
def test_scores_move_a_little_and_the_report_says_so_and_no_caller_moves_anothers(wide, precision, stages):
    served, body = load(wide[1], backend="onnx", precision=precision), {"inputs": {"x": X.tolist()}}
    assert {route.stages for route in served.report.routes} == {stages}
    scores = score(served, body)[0]["output"]
    moved = np.abs(scores - wide[0](X).detach().numpy()).max()
    [warning] = served.report.warnings
    assert 1e-6 < moved < 10 * float(warning.split()[-1]) < TOLERANCES[precision]
    assert_close(score(served, body, {"inputs": {"x": (X * 1000).tolist()}})[0]["output"], scores, moved / 3)


def test_a_precision_that_moves_scores_too_far_is_not_used(wide, tmp_path, monkeypatch):
    monkeypatch.setitem(TOLERANCES, "int8", 1e-9)
    served = load(wide[1], precision="int8", cache_dir=tmp_path)
    assert "int8" not in str(served.report.routes)
    assert len(served.report.warnings) == 1
    assert_close(score(served, {"inputs": {"x": X.tolist()}})[0]["output"], wide[0](X))


def test_a_models_own_file_wins_and_load_checks_its_keyword(wide, tmp_path):
    (path := tmp_path / "model.pt2").write_bytes(wide[1].read_bytes())
    path.with_suffix(".toml").write_text('precision = "bf16"')
    assert job_of(path, Settings(precision="int8")).settings.precision == "bf16"
    with pytest.raises(serrate.ConfigError, match="precision must be one of"):
        serrate.load(path, precision="fp8")


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_a_gpus_precision_changes_nothing_on_a_cpu_and_the_report_says_so(wide, precision):
    served = load(wide[1], precision=precision)
    assert precision not in str(served.report.routes)
    assert len(served.report.warnings) == 1
    assert_close(score(served, {"inputs": {"x": X.tolist()}})[0]["output"], wide[0](X))
