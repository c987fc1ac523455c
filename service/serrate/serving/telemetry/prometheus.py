"""A snapshot of the metrics as Prometheus text."""

import platform
from collections.abc import Iterator
from functools import cache
from importlib.metadata import version
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from serrate import __version__
from serrate.serving.telemetry.metrics import METRICS, Snapshot

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def exposition(snapshot: Snapshot) -> bytes:
    """What `/metrics` shows."""
    return generate_latest(Families(snapshot))


@cache
def _build() -> dict[str, str]:
    return {"serrate": __version__, "torch": version("torch"), "python": platform.python_version()}


class Families(Collector):
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def collect(self) -> Iterator[Metric]:
        snapshot = self._snapshot
        yield InfoMetricFamily("serrate_build", "The versions of serrate, torch and Python.", _build())
        for name, metric in METRICS.items():
            labels = metric.labels
            series = [(key[1:], numbers) for key, numbers in snapshot.items() if key[0] == name]
            if metric.kind == "histogram":
                histogram = HistogramMetricFamily(name, metric.help, labels=labels)
                bounds = [*map(floatToGoString, metric.buckets), "+Inf"]
                for values, (*counts, total) in series:
                    histogram.add_metric(values, list(zip(bounds, accumulate(counts), strict=True)), total)
                    if metric.buckets[0] < 0:  # the library then leaves these out, but a mean score needs them
                        for suffix, number in (("_count", sum(counts)), ("_sum", total)):
                            histogram.add_sample(name + suffix, dict(zip(labels, values, strict=True)), number)
                yield histogram
            else:
                kind = CounterMetricFamily if metric.kind == "counter" else GaugeMetricFamily
                family = kind(name, metric.help, labels=labels)
                for values, (number,) in series:
                    family.add_metric(values, number)
                yield family
