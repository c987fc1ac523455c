"""Versions that arrive under load: one that has diverged, a canary with a new feature, and a shadow."""

import math
import sys

import pyarrow.parquet as pq
import pytest
import torch

from serrate.core.profile import read_profile
from tests import exports
from tests.callers import traffic, wait_for_more
from tests.servers import serving

pytestmark = pytest.mark.slow


def ship(model, version, weight, forward=lambda m, x: x * m.weight, names="x"):
    (model / ".new").mkdir(parents=True)
    module = exports.Model(forward, weight=torch.nn.Parameter(torch.tensor(weight)))
    exports.save(model / ".new/model.pt2", module, {name: torch.ones(2) for name in names})
    (model / ".new").rename(model / str(version))


def tell(model, policy):
    (model / ".policy").write_text(policy)
    (model / ".policy").rename(model / "versions.toml")


@pytest.mark.parametrize("layout", ["whole", "split"])
def test_a_version_must_earn_its_traffic(tmp_path, layout):
    def answers():
        wait_for_more(server, outcomes)
        assert {outcome.status for outcome in outcomes} == {200}
        return {(each.answer["version"], *each.answer["outputs"]["output"]) for each in outcomes}

    ship(ads := tmp_path / "ads", 1, 2.0)
    flags = "--poll-seconds", 0.05, "--unknown-features", "ignore", "--layout", layout, "--device", "cpu"
    with (
        serving(tmp_path, *flags) as server,
        traffic(server, lambda _: {"inputs": {"x": [1], "y": [5]}}, 1) as outcomes,
    ):
        ship(ads, 2, math.nan)
        assert "NaN or infinite" in server.wait_for(lambda: server.versions()[1].get("2"))
        assert answers() == {("1", 2)}

        tell(ads, 'pin = 1\nshadow = "3"\nshadow_share = 1')
        ship(ads, 3, 2.0, lambda m, x, y: x * m.weight + y, "xy")
        server.wait_for(lambda: server.metric("serrate_shadow_difference_count", version="3") > 20)
        assert answers() == {("1", 2)}
        tell(ads, "weights = {1 = 9, 3 = 1}")
        server.wait_for(lambda: ("3", 7) in answers())
        compared = server.metric("serrate_shadow_requests_total", version="3", outcome="compared")
        assert server.metric("serrate_shadow_difference_sum", version="3") == 5 * compared

        changes = {model["version"]: model["changes"] for model in server.client.get("/models").json()["models"]}
        assert [(each["kind"], each["name"]) for each in changes["3"]] == [("feature_required", "y")]
        assert "adds the required feature 'y'" in server.output
        assert server.metric("serrate_unknown_features_total", version="1") >= 100
        assert server.metric("serrate_score_bucket", version="1", le="1.0") == 0
        assert server.metric("serrate_score_bucket", version="1", le="2.0") >= 100


def test_a_shadows_copies_reach_neither_the_profile_nor_the_log(tmp_path):
    ship(ads := tmp_path / "models/ads", 1, 2.0)
    ship(ads, 2, 3.0)
    tell(ads, 'pin = 1\nshadow = "2"\nshadow_share = 1')
    flags = "--profile-dir", tmp_path / "profiles", "--prediction-log", tmp_path / "log", "--prediction-log-share", 1
    with serving(ads.parent, *flags, "--workers", 1, command=(sys.executable, "-m", "serrate")) as server:
        sent = 0
        while server.metric("serrate_shadow_requests_total", outcome="compared") < 5:
            sent += len(server.predict({"inputs": {"x": [1]}})["output"])
            assert sent < 10_000, server.output
    assert read_profile(tmp_path / "profiles/ads.profile.json").requests == sent
    assert pq.read_table(tmp_path / "log")["version"].to_pylist() == ["1"] * sent
