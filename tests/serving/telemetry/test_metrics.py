import re
from dataclasses import replace
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from serrate.core.settings import Settings
from serrate.serving.catalogue import Catalogue
from serrate.serving.description import describe
from serrate.serving.model import Model, ModelInfo
from serrate.serving.telemetry.metrics import METRICS, ModelMetrics, add_up, counters_of
from serrate.serving.telemetry.prometheus import exposition
from tests.serving.batching.toy import REPORT, ToyEngine, toy_signature


def scraped(snapshot):
    text = exposition(snapshot).decode()
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def test_buckets_are_cumulative_and_include_their_bound():
    metrics = ModelMetrics("ads", "1")
    for seconds in (0.0001, 0.00011, 99):
        metrics.record_request(200, seconds)
    samples = [
        sample for sample in scraped(metrics.snapshot()) if sample.name.startswith("serrate_request_duration_seconds")
    ]
    found = {sample.labels.get("le", sample.name.rpartition("_")[2]): sample.value for sample in samples}
    assert [found[key] for key in ("0.0001", "0.00025", "30.0", "+Inf", "count")] == [1, 2, 2, 3, 3]
    assert found["sum"] == 0.0001 + 0.00011 + 99


def test_over_processes_counts_add_up_and_facts_count_once_under_any_model_name():
    labels = ('a "b"\n', "1")
    metrics = ModelMetrics(*labels)
    metrics.record_request(200, 0.5)
    one = metrics.snapshot() | {("serrate_queue_depth", *labels): [7], ("serrate_model_weight_bytes", *labels): [9]}
    samples = {sample.name: sample for sample in scraped(add_up([one, one, counters_of(one)]))}
    assert samples["serrate_queue_depth"][1:3] == ({"model": labels[0], "version": "1"}, 14)
    assert samples["serrate_model_weight_bytes"].value == 9
    assert samples["serrate_requests_total"].value == 3
    assert samples["serrate_request_duration_seconds_sum"].value == 1.5
    assert samples["serrate_build_info"].labels.keys() == {"serrate", "torch", "python"}


def test_the_manual_lists_exactly_the_metrics_that_there_are():
    page = (Path(__file__).parents[3] / "docs/reference/metrics.md").read_text()
    assert set(re.findall(r"^\| `((?:serrate|process)_\w+)`", page, re.MULTILINE)) == {*METRICS, "serrate_build_info"}


def test_device_time_padding_and_fallbacks_are_exported_and_described():
    report = replace(REPORT, fallbacks={"graphs": "the capture failed"})
    signature, catalogue = toy_signature(), Catalogue()
    model = Model.around(ModelInfo("toy", "1", signature, report), ToyEngine(signature), Settings())
    catalogue.update({model: 1.0}, [])
    for _ in range(2):
        model.metrics.record_batch(1, 7, 0, 1, 0.5, 0.25)
    samples = {sample.name: sample for sample in scraped(catalogue.snapshot())}
    assert samples["serrate_device_busy_seconds_total"].value == 0.5
    assert samples["serrate_padding_rows_total"].value == 2
    assert samples["serrate_model_fallback"][1:3] == ({"model": "toy", "version": "1", "rung": "graphs"}, 1)
    assert describe(model)["engine"]["fallbacks"] == report.fallbacks
