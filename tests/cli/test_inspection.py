from dataclasses import replace
from types import SimpleNamespace

import msgspec
import pytest
from typer.testing import CliRunner

from serrate.cli.inspection import inspection
from serrate.cli.main import app
from serrate.cli.replay.target import described
from serrate.core.bounds import ranges_of
from serrate.core.profile import Profile, RequestKind, Sparse, add_to_file
from serrate.core.report import Report
from serrate.core.signature import DenseFeature, IdRange, Signature, SparseFeature
from serrate.errors import ConfigError
from serrate.serving.description import describe
from serrate.serving.model import ModelInfo
from serrate.wire.request import Limits
from tests.configs import read_model_config
from tests.gpu.dlrm import dlrm

FIELDS = [IdRange(0, 29), IdRange(-5, 24), IdRange(-5, 24), None]
SIGNATURE = Signature(
    (SparseFeature('a "tag" 🙂', 20, min_id=-10),), (DenseFeature("user.fields", (2, 2)).with_ranges(FIELDS),)
)


@pytest.fixture
def model():
    report = Report("cpu", "fused", "", (), 0, "2.9", ())
    report = replace(report, suggested_ids={'a "tag" 🙂': (4,), "user.fields": (5, 10, 10, None)})
    info = ModelInfo("m", "1", SIGNATURE, report)
    return SimpleNamespace(**vars(info), info=info, limits=Limits())


def test_inspect_shows_each_range(model):
    assert "-10 to 19" in inspection(model)
    assert "[0] 0 to 29, [1-2] -5 to 24" in inspection(model)


def test_the_suggested_rules_can_be_pasted_and_are_then_not_suggested(model, tmp_path):
    text = inspection(model)
    (tmp_path / "m.toml").write_text(text[text.index("\n#") :], encoding="utf-8")
    model.signature, model.rules = read_model_config(tmp_path / "m.pt2").apply(SIGNATURE)
    assert ranges_of(model.signature.sparse[0]) == ((0, 3),)
    assert model.signature.dense[0].ranges == ((0, 4), (0, 9), (0, 9), None)
    assert "[features." not in inspection(model)


def test_replay_reads_the_ranges_back_from_the_description(model):
    assert described(msgspec.json.decode(msgspec.json.encode(describe(model)))).signature == SIGNATURE


def test_inspect_shows_where_the_tables_would_go_on_a_gpu_and_follows_the_profile(tmp_path):
    def inspect(memory):
        done = CliRunner().invoke(app, ["inspect", str(path), "--gpu-memory", memory], catch_exceptions=False)
        return {line.split()[0]: line.split()[-1] for line in done.output.splitlines() if line.startswith("bags.")}

    path = dlrm((50, 5000, 50, 50, 50, 6000)).save(tmp_path / "model.pt2")
    assert set(inspect("80GB").values()) == {"GPU"}
    assert [name for name, place in inspect("700kB").items() if place == "host"] == ["bags.f.weight"]
    seen = Profile(1, 0, 1, 1, 9, 0, 9, [RequestKind((), {1: 9})], {"b": Sparse(lengths={0.5: 9})}, {})
    add_to_file(tmp_path / "model.profile.json", seen)
    assert [name for name, place in inspect("700kB").items() if place == "host"] == ["bags.b.weight"]
    with pytest.raises(ConfigError, match="must be a size"):
        inspect("large")
