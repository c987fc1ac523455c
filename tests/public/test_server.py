"""Routes, `/models`, metrics and stored files, on a real server. A release may add to them.

The tests in this folder hold across any change inside serrate, so they use none of its modules but `serrate.errors`.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import serrate
from tests.servers import SERRATE, serving

pytestmark = pytest.mark.slow

STORED = Path(__file__).with_name("stored")
CASES = json.loads((STORED / "scores.json").read_text())
REPOSITORY = {
    "ranker/1/model.pt2": "ranker.pt2",
    "ranker/1/model.profile.json": "profile.json",
    "ranker/2/model.pt2": "ranker.pt2",
    "ranker/2/model.toml": "rules.toml",
    "ranker/2/countries.txt": "countries.txt",
    "ranker/versions.toml": "weights.versions.toml",
    "bounded/1/model.pt2": "bounded.pt2",
    "bounded/2/model.pt2": "bounded.pt2",
    "bounded/versions.toml": "pin.versions.toml",
    **{f"shop/1/{path.relative_to(STORED / 'shop')}": path for path in STORED.glob("shop/**/*.*")},
    "absent/versions.toml": "pin.versions.toml",
}
RANKER, RANKER_WITH_RULES = "/models/ranker/versions/1", "/models/ranker/versions/2"

# The pages as patterns: a type stands for any value of it, and a dict may have more keys.
TABLE = {"name": str, "rows": int, "width": int, "dtype": str, "bytes": int, "features": list, "fused": bool}
MODEL = {
    "name": str,
    "version": str,
    "revision": str,
    "features": dict,
    "outputs": dict,
    "batch": {"min_rows": int, "max_rows": int | None, "rows_independent": bool, "ids": dict},
    "limits": {"max_rows": int, "max_ids": int, "max_depth": int},
    "engine": {
        "device": "cpu",
        "path": str,
        "reason": str,
        "tables": list,
        "weight_bytes": int,
        "torch_version": "2.13.0+cpu",
        "warnings": list,
        "routes": list,
        "unused": dict,
    },
    "example": dict,
}
SPARSE = {
    "kind": "sparse",
    "weighted": False,
    "dtype": "int64",
    "min_length": 0,
    "max_length": None,
    "pooled_once": bool,
    "rules": dict,
}

BY_VERSION = "model version"
METRICS = {
    "serrate_requests_total": ("counter", f"{BY_VERSION} status"),
    "serrate_errors_total": ("counter", f"{BY_VERSION} code"),
    "serrate_request_duration_seconds": ("histogram", BY_VERSION),
    "serrate_stage_duration_seconds": ("histogram", f"{BY_VERSION} stage"),
    "serrate_feature_rules_total": ("counter", f"{BY_VERSION} feature rule"),
    "serrate_feature_smallest": ("gauge", f"{BY_VERSION} feature"),
    "serrate_feature_largest": ("gauge", f"{BY_VERSION} feature"),
    "serrate_feature_lists_total": ("counter", f"{BY_VERSION} feature"),
    "serrate_feature_empty_lists_total": ("counter", f"{BY_VERSION} feature"),
    "serrate_feature_ids_total": ("counter", f"{BY_VERSION} feature"),
    "serrate_batch_requests": ("histogram", BY_VERSION),
    "serrate_batch_rows": ("histogram", BY_VERSION),
    "serrate_batch_ids": ("histogram", BY_VERSION),
    "serrate_padding_rows_total": ("counter", BY_VERSION),
    "serrate_engine_busy_seconds_total": ("counter", BY_VERSION),
    "serrate_queue_depth": ("gauge", BY_VERSION),
    "serrate_model_info": ("gauge", f"{BY_VERSION} device path exported_by_torch"),
    "serrate_model_weight_bytes": ("gauge", BY_VERSION),
    "serrate_model_traffic_share": ("gauge", BY_VERSION),
    "serrate_model_load_failed": ("gauge", BY_VERSION),
    "serrate_ready": ("gauge", ""),
    "serrate_build_info": ("gauge", "serrate torch python"),
    "serrate_process_restarts_total": ("counter", "process"),
    "serrate_process_proportional_memory_bytes": ("gauge", "process"),
    "process_resident_memory_bytes": ("gauge", "process"),
    "process_cpu_seconds_total": ("counter", "process"),
    "serrate_gpu_memory_used_bytes": ("gauge", None),  # None: it has no series on a CPU
    "serrate_gpu_memory_total_bytes": ("gauge", None),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("public")
    for target, source in REPOSITORY.items():
        (folder / target).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(STORED / source, folder / target)
    flags = ("--device", "cpu", "--default-model", "bounded", "--feature-metrics", "--target-ms", 60_000)
    with serving(folder, *flags, command=(sys.executable, "-m", "serrate")) as server:
        yield server


def assert_fits(value, pattern, place="page"):
    if isinstance(pattern, dict):
        assert pattern.keys() - value.keys() == set(), place
        for key in pattern:
            assert_fits(value[key], pattern[key], f"{place}.{key}")
    elif isinstance(pattern, type | type(int | None)):
        assert isinstance(value, pattern), place
    else:
        assert (value, type(value)) == (pattern, type(pattern)), place


def get(server, path):
    reply = server.client.get(path)
    assert reply.status_code == 200, reply.text
    return reply.json()


def post(server, path, body):
    reply = server.client.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def output_of(*words):
    return subprocess.check_output([*SERRATE, *map(str, words)], text=True, timeout=120)


def clicks(case):
    return pytest.approx(CASES[case]["outputs"]["click"], abs=1e-5)


@pytest.mark.parametrize(
    "path",
    [
        "/health/live",
        "/health/ready",
        "/metrics",
        "/docs",
        "/openapi.json",
        "/models",
        "/models/bounded",
        "/models/bounded/example",
        "/models/bounded/versions/1",
        "/v2",
        "/v2/",
        "/v2/health/live",
        "/v2/health/ready",
        "/v2/models/bounded",
        "/v2/models/bounded/ready",
        "/v2/models/bounded/versions/1",
        "/v2/models/bounded/versions/1/ready",
    ],
)
def test_a_route_answers(server, path):
    assert server.client.get(path).status_code == 200


@pytest.mark.parametrize("stem", ["", "/models/bounded", "/models/bounded/versions/1"])
def test_a_predict_route_scores(server, stem):
    answer = post(server, f"{stem}/predict", {"instances": CASES["bounded"]["instances"]})
    assert_fits(answer, {"model": "bounded", "version": "1", "outputs": CASES["bounded"]["outputs"]})


@pytest.mark.parametrize("path", ["/v2/models/bounded/infer", "/v2/models/bounded/versions/1/infer"])
def test_an_infer_route_scores_the_documents_example(server, path):
    content = get(server, "/openapi.json")["paths"][path]["post"]["requestBody"]["content"]
    answer = post(server, path, content["application/json"]["example"])
    assert_fits(answer, {"model_name": "bounded", "model_version": "1", "outputs": list})


@pytest.mark.parametrize(
    ("path", "request_", "status", "error"),
    [
        ("/predict", {"content": b"{"}, 400, {"code": "malformed_body"}),
        ("/models/other/predict", {}, 404, {"code": "model_not_found"}),
        ("/nowhere", {}, 404, {"code": "route_not_found"}),
        ("/metrics", {}, 405, {"code": "method_not_allowed"}),
        ("/predict", {"json": {"shared": {}, "inputs": {}, "rows": 10**7}}, 413, {"code": "too_large"}),
        ("/predict", {"headers": {"Content-Type": "text/csv"}}, 415, {"code": "unsupported_media_type"}),
        ("/predict", {"json": {}}, 422, {"code": "invalid_request"}),
        ("/predict", {"json": {"inputs": {"y": [1]}}}, 422, {"code": "unknown_feature", "path": "inputs.y"}),
        (f"{RANKER}/predict", {"json": {"instances": [{}]}}, 422, {"code": "missing_feature", "path": str}),
        (
            f"{RANKER}/predict",
            {"json": {"instances": [{"price": [0, 0], "country": 0, "item": [0, 20]}]}},
            422,
            {"code": "id_out_of_range", "path": "instances[0].item[1]"},
        ),
        ("/models/absent/predict", {}, 503, {"code": "not_ready"}),
    ],
)
def test_an_error_has_its_status_and_code(server, path, request_, status, error):
    reply = server.client.post(path, **request_)
    assert reply.status_code == status
    assert_fits(reply.json(), {"error": str} | error)


def test_models_lists_what_the_version_policies_choose(server):
    page = get(server, "/models")
    for model in page["models"]:
        assert_fits(model, MODEL | {"traffic_share": float})
        assert model["engine"]["path"] in ("fused", "partly fused", "plain")
    shares = {(model["name"], model["version"]): model["traffic_share"] for model in page["models"]}
    assert shares == {("ranker", "1"): 0.75, ("ranker", "2"): 0.25, ("bounded", "1"): 1, ("shop", "1"): 1}
    (problem,) = page["problems"]
    assert_fits(problem, {"name": "absent", "version": "1", "error": str})


def test_a_models_page_describes_its_features_outputs_and_tables(server):
    page = get(server, RANKER)
    assert_fits(page, MODEL)
    features = {
        "history": SPARSE | {"ids": 20, "kjt": "ids", "key": "history"},
        "tags": SPARSE | {"ids": 10, "kjt": "ids", "key": "tags"},
        "price": {"kind": "dense", "shape": [2], "dtype": "float32", "ids": None, "rules": dict},
        "country": {"kind": "dense", "shape": [], "dtype": "int64", "ids": 5, "rules": dict},
    }
    outputs = {"click": {"shape": [], "dtype": "float32", "jagged": False}}
    assert_fits(page, {"features": features, "outputs": outputs, "batch": {"rows_independent": True}})
    for table in page["engine"]["tables"]:
        assert_fits(table, TABLE)
    tables = {table["rows"]: table for table in page["engine"]["tables"]}
    assert_fits(tables, {20: {"width": 4, "dtype": "float32", "bytes": 320, "fused": True}, 10: dict, 5: dict})
    assert sorted(tables[20]["features"]) == ["history", "item"]
    assert post(server, f"{RANKER}/predict", page["example"])["outputs"]["click"]


def test_a_models_page_shows_the_bounds_on_a_batchs_ids(server):
    page = get(server, "/models/bounded")
    assert_fits(page, MODEL)
    assert_fits(page["batch"]["ids"], {"seen": {"least": int, "most": 1000}})
    assert_fits(page["features"], {"seen": SPARSE | {"ids": None, "kjt": None, "key": None}})
    assert_fits(page["outputs"], {"next": {"shape": [], "dtype": "int64", "jagged": True}})


def test_a_models_page_shows_its_rules(server):
    rules = {name: feature["rules"] for name, feature in get(server, RANKER_WITH_RULES)["features"].items()}
    expected = {
        "history": {"out_of_range": "drop", "max_length": 2, "keep": "last"},
        "item": {"out_of_range": "modulo"},
        "query": {"hash": "sha256"},
        "tags": {"max_length": 2, "keep": "first"},
        "country": {"out_of_range": "fallback", "fallback_id": 1, "vocabulary_size": 3},
        "price": {"default": [1.5, -2.0]},
    }
    assert_fits(rules, expected)


@pytest.mark.parametrize(("stem", "case"), [(RANKER, "ranker"), (RANKER_WITH_RULES, "ranker with rules")])
def test_a_stored_archive_gives_the_eager_models_scores(server, stem, case):
    assert post(server, f"{stem}/predict", {"instances": CASES[case]["instances"]})["outputs"]["click"] == clicks(case)


def test_a_stored_archive_gives_them_in_the_callers_process_too():
    with serrate.load(STORED / "ranker.pt2", device="cpu") as model:
        assert isinstance(model, serrate.Predictor)
        assert model.predict(instances=CASES["ranker"]["instances"])["click"].tolist() == clicks("ranker")


def test_stored_rules_items_and_deltas_give_the_eager_models_scores(server):
    reply = server.client.post("/models/shop/predict", json={"instances": CASES["shop"]["instances"]})
    assert reply.json()["outputs"]["output"] == pytest.approx(CASES["shop"]["outputs"]["output"], abs=1e-5)
    page = get(server, "/models/shop")
    assert (page["delta"]["applied"], page["items"]["count"]) == (2, 3)
    assert page["revision"] == reply.headers["x-model-revision"]


def test_a_stored_prediction_log_is_scored_again():
    command = [sys.executable, "-m", "serrate", "predict", STORED / "shop/model.pt2", STORED / "log.parquet"]
    lines = subprocess.check_output(command, text=True, timeout=120).splitlines()
    scores = [json.loads(line)["outputs"]["output"] for line in lines]
    assert scores == pytest.approx(CASES["shop"]["outputs"]["output"], abs=1e-5)


def test_a_stored_profile_warms_a_model_up_and_can_be_replayed(server):
    def counts():
        names = ("serrate_batch_requests_sum", "serrate_batch_rows_sum")
        return [server.metric(name, model="ranker", version="1") for name in names]

    assert not [warning for warning in get(server, RANKER)["engine"]["warnings"] if "profile.json" in warning]
    requests, rows = counts()
    flags = ("--profile", STORED / "profile.json", "--seconds", 0.5, "--timeout", 60, "--json")
    summary = json.loads(output_of("replay", f"{server.url}{RANKER}/predict", *flags))
    assert (summary["rate"], summary["errors"]) == (50, {})
    assert summary["sent"] == summary["scored"] > 0
    more_requests, more_rows = counts()
    assert more_rows - rows == 3 * (more_requests - requests) > 0


def test_a_stored_settings_file_is_read(tmp_path):
    settings = shutil.copy(STORED / "settings.toml", tmp_path)  # its paths count from its folder
    page = json.loads(output_of("inspect", STORED / "ranker.pt2", "--json", "--config", settings))
    assert_fits(page, MODEL)
    assert_fits(page["limits"], {"max_rows": 123, "max_ids": 4567, "max_depth": 12})
    assert_fits(page["features"]["item"]["rules"], {"out_of_range": "modulo"})


def test_the_metrics_keep_their_names_types_and_labels(server):
    def has_sampled():
        post(server, f"{RANKER_WITH_RULES}/predict", {"instances": CASES["ranker with rules"]["instances"]})
        return server.metric("serrate_feature_largest") and server.metric("serrate_feature_lists_total")

    server.client.post("/predict", json={})
    server.wait_for(has_sampled)
    families = {
        family.name + "_total" * (family.type == "counter"): family
        for family in text_string_to_metric_families(server.client.get("/metrics").text)
    }
    for name, (kind, labels) in METRICS.items():
        assert families[name].type == kind, name
        if labels is not None:
            assert families[name].samples, name
            assert all(sample.labels.keys() >= set(labels.split()) for sample in families[name].samples), name
    stages = {sample.labels["stage"] for sample in families["serrate_stage_duration_seconds"].samples}
    assert stages >= {"decode", "queue", "collate", "run", "encode"}
