"""The dashboard and the alert rules, against Prometheus's own programs."""

import json
import math
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import yaml

from serrate.cli.main import DEMO, DEMO_MODELS
from serrate.serving.telemetry.metrics import METRICS
from tests.programs import program
from tests.servers import serving

DOCKER = Path(__file__).resolve().parents[2] / "docker"
ALERT_TESTS = Path(__file__).with_name("alerts_test.yml")
DASHBOARD = json.loads((DOCKER / "grafana/dashboards/serrate.json").read_text())
TARGETS = [(panel["title"], target) for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
RULES = yaml.safe_load((DOCKER / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]
VARIABLES = {"job": "serrate", "instance": ".*", "model": ".*", "__rate_interval": "1m", "__range": "30m"}


def promtool(*arguments):
    done = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_prometheus_accepts_its_config():
    promtool("check", "config", DOCKER / "prometheus/prometheus.yml")


def test_every_alert_fires_when_it_should_and_only_then():
    promtool("test", "rules", ALERT_TESTS)
    checks = [check for test in yaml.safe_load(ALERT_TESTS.read_text())["tests"] for check in test["alert_rule_test"]]
    assert {check["alertname"] for check in checks if "exp_alerts" in check} == {rule["alert"] for rule in RULES}


def test_panels_and_alerts_name_only_metrics_that_serrate_has():
    """This reaches the GPU's metrics too, which no server here can show."""
    queries = " ".join(entry["expr"] for entry in [*RULES, *(target for _, target in TARGETS)])
    names = {re.sub("_(bucket|sum|count)$", "", name) for name in re.findall(r"\b(?:serrate|process)_\w+", queries)}
    assert names
    assert names <= METRICS.keys()


@contextmanager
def running(command, log):
    with log.open("wb") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            yield
        finally:
            process.kill()


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """A server with a rule, a shadow, a broken version and a pipeline, under the demo's traffic, and its Prometheus."""
    prometheus, folder = program("prometheus"), tmp_path_factory.mktemp("monitoring")
    good, broken = folder / "models/demo/1", folder / "models/demo/2"
    for version in (good, broken):
        version.mkdir(parents=True)
    shutil.copy(DEMO, good)
    (good / "model.toml").write_text('[features.history]\nmax_length = 5\nkeep = "last"\n')
    shutil.copytree(good, folder / "models/demo/3")
    (folder / "models/demo/versions.toml").write_text("shadow = 3\nshadow_share = 1")
    (broken / "model.pt2").write_text("not an archive")
    shutil.copytree(DEMO_MODELS, folder / "models", dirs_exist_ok=True, ignore=shutil.ignore_patterns("demo.*"))
    (folder / "models/feed/pipeline.toml").write_text('format = 1\n[[stage]]\nmodel = "retrieval"\n')

    with serving(folder / "models", "--feature-metrics", "--default-model", "demo") as server:
        config = shutil.copytree(DOCKER / "prometheus", folder / "prometheus") / "prometheus.yml"
        text = config.read_text().replace("serrate:8000", f"127.0.0.1:{server.port}")
        config.write_text(re.sub(r"_interval: \w+", "_interval: 1s", text))
        flags = [f"--config.file={config}", f"--storage.tsdb.path={folder}/data", "--web.listen-address=127.0.0.1:0"]
        log = folder / "prometheus.log"
        with (
            running([prometheus, *flags], log),
            running([sys.executable, DOCKER / "traffic.py", server.url], folder / "traffic.log"),
        ):
            address = server.wait_for(lambda: re.search(r'"Listening on" .*address=(\S+)', log.read_text()))[1]
            with httpx.Client(base_url=f"http://{address}", timeout=60, trust_env=False) as client:
                server.wait_for(lambda: client.get("/-/ready").is_success)
                server.wait_for(lambda: results(client, "sum(rate(serrate_errors_total[1m])) > 0"))
                server.wait_for(lambda: results(client, "sum(rate(serrate_feature_ids_total[1m])) > 0"))
                server.wait_for(lambda: results(client, "sum(rate(serrate_shadow_difference_count[1m])) > 0"))
                server.wait_for(lambda: results(client, "rate(serrate_pipeline_stage_duration_seconds_count[1m]) > 0"))
                yield server, client


def results(client, query):
    """The labels of each series that has a number. A ratio or a quantile of nothing is NaN."""
    reply = client.get("/api/v1/query", params={"query": re.sub(r"\$(\w+)", lambda name: VARIABLES[name[1]], query)})
    assert reply.is_success, reply.text
    return [series["metric"] for series in reply.json()["data"]["result"] if math.isfinite(float(series["value"][1]))]


@pytest.mark.slow
@pytest.mark.parametrize(("title", "target"), TARGETS, ids=[f"{title} {target['refId']}" for title, target in TARGETS])
def test_every_panel_has_data_with_the_labels_that_its_legend_shows(watched, title, target):
    found = results(watched[1], target["expr"])
    if not title.startswith("GPU"):
        legend = set(re.findall(r"{{(\w+)}}", target.get("legendFormat", "")))
        assert any(legend <= labels.keys() for labels in found), found


@pytest.mark.slow
def test_every_variable_of_the_dashboard_has_a_value(watched):
    queries = {entry["name"]: entry["query"] for entry in DASHBOARD["templating"]["list"] if entry["type"] == "query"}
    assert queries.keys() == {name for name in VARIABLES if not name.startswith("__")}
    for query in queries.values():
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", query).groups()
        assert any(label in labels for labels in results(watched[1], series)), query


@pytest.mark.slow
def test_a_broken_version_raises_its_alert(watched):
    server, client = watched
    (alert,) = server.wait_for(lambda: results(client, 'ALERTS{alertname="SerrateVersionBroken"}'), seconds=30)
    assert (alert["model"], alert["version"]) == ("demo", "2")
