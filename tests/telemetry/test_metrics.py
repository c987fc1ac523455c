import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from serrate.telemetry.metrics import METRICS, ModelMetrics
from serrate.telemetry.prometheus import Exposition
from tests.batching.toy import REPORT


def scraped(metrics):
    text = Exposition(metrics.snapshot).text().decode()
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def test_buckets_are_cumulative_and_include_their_bound():
    metrics = ModelMetrics("ads", "1", REPORT, lambda: 0)
    for seconds in (0.0001, 0.00011, 99):
        metrics.record_request(200, seconds)
    samples = [sample for sample in scraped(metrics) if sample.name.startswith("serrate_request_duration_seconds")]
    found = {sample.labels.get("le", sample.name.rpartition("_")[2]): sample.value for sample in samples}
    assert [found[key] for key in ("0.0001", "0.00025", "30.0", "+Inf", "count")] == [1, 2, 2, 3, 3]
    assert found["sum"] == 0.0001 + 0.00011 + 99


def test_gauges_show_the_present_under_any_model_name():
    samples = {sample.name: sample for sample in scraped(ModelMetrics('a "b"\n', "1", REPORT, lambda: 7))}
    assert samples["serrate_queue_depth"][1:3] == ({"model": 'a "b"\n', "version": "1"}, 7)
    assert samples["serrate_model_weight_bytes"].value == REPORT.weight_bytes
    assert samples["serrate_model_info"].labels["device"] == "cpu"
    assert samples["serrate_build_info"].labels.keys() == {"serrate", "torch", "python"}


def test_the_manual_lists_exactly_the_metrics_that_there_are():
    page = (Path(__file__).parents[2] / "docs" / "metrics.md").read_text()
    assert set(re.findall(r"^\| `(serrate_\w+)`", page, re.MULTILINE)) == {*METRICS, "serrate_build_info"}
