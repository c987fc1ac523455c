"""The shared exports and the zoo, all in one server on the stand-in device."""

import json
import shutil

import pytest

from tests.gpu.checks import check_counts, check_scores, check_under_load, count_batches, on_stand_in, wait_for_load
from tests.shared import SHARED, shared

pytestmark = pytest.mark.slow

FOLDERS = {path.parent.name: path.parent for kind in ("exports", "zoo") for path in SHARED.glob(f"{kind}/*/cases.json")}
SPECS = {name: json.loads((FOLDERS[name] / "cases.json").read_text()) for name in sorted(FOLDERS)}
BY_ID = ["fbdlrm-DLRM_QR", "torchrec-BERT4Rec"]
"""These compute on a list's ids themselves, in tensors whose length no bucket fixes. All others have fixed widths."""
BY_ROW = [name for name, spec in SPECS.items() if FOLDERS[name].parent.name == "zoo" and spec["rows_independent"]]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    for archive in (*shared("exports").glob("*/model.pt2"), *shared("zoo").glob("*/model.pt2")):
        shutil.copy2(archive, models / f"{archive.parent.name}.pt2")
    with on_stand_in(models, "--poll-seconds", 3600) as server:
        for name in SPECS:
            wait_for_load(server, name)  # or the loading of one would show in the counts of another
        yield server


@pytest.mark.parametrize("name", SPECS)
def test_scores_are_the_eager_models_alone_and_in_company_with_no_fallback(server, name):
    check_scores(server, name, SPECS[name])
    check_under_load(server, {name: SPECS[name]}, repeats=4)
    assert not server.client.get(f"/models/{name}").json()["engine"]["fallbacks"]


@pytest.mark.parametrize("name", [name for name in BY_ROW if name not in BY_ID])
def test_a_batch_is_one_copy_in_one_graph_launch_one_copy_out_and_one_wait(server, name):
    check_counts(server, name, SPECS[name])


@pytest.mark.parametrize("name", BY_ID)
def test_work_on_each_id_runs_beside_the_graphs_with_no_more_copies_or_waits(server, name):
    counted = count_batches(server, name, SPECS[name])
    assert counted.pop("launches") > 0
    assert 1 <= counted.pop("graph_launches") <= 2
    assert counted == {"copies_in": 1, "copies_out": 1, "waits": 1}


def test_all_the_models_share_the_device_at_once(server):
    check_under_load(server, SPECS, repeats=2)
    assert server.metric("serrate_batch_requests_sum") > server.metric("serrate_batch_requests_count")
    assert server.metric("serrate_process_restarts_total") == 0


def test_tables_on_the_host_need_no_fallback_and_no_more_copies(tmp_path):
    (models := tmp_path / "models").mkdir()
    specs = {name: SPECS[name] for name in ("ir_weighted_mean", "jagged_output") if shared("exports", name)}
    for name in specs:
        shutil.copy2(shared("exports", name, "model.pt2"), models / f"{name}.pt2")
    with on_stand_in(models, "--tables-on-host") as server:
        check_under_load(server, specs, repeats=4)
        check_counts(server, "ir_weighted_mean", specs["ir_weighted_mean"])
        engine = server.client.get("/models/jagged_output").json()["engine"]
        assert (engine["routes"][0]["stages"][0], engine["fallbacks"]) == ("native lookup", {})
