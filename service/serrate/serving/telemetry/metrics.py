"""The metrics, kept as plain numbers that only the event loop writes, so that the hot path takes no lock."""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from serrate.core.rows import Scores
from serrate.core.rules import RuleUses
from serrate.serving.telemetry.distributions import Distributions

SECONDS = (1e-4, 2.5e-4, 5e-4, 1e-3, 2e-3, 3e-3, 5e-3, 7.5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
ROWS = tuple(2**n for n in range(14))
IDS = tuple(4**n for n in range(13))
_PROBABILITIES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
SCORES = (-100, -10, -5, -3, -2, -1, -0.5, -0.1, 0, *_PROBABILITIES, 1, 2, 3, 4, 5, 10, 100, 1000)
DIFFERENCES = (0, 1e-6, 1e-5, 1e-4, 3e-4, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 100)
MOST_UNCOUNTED = 1024


class Metric(NamedTuple):
    """Over several processes, a `fact` is the same in each and counts once. Of a `least` and a `most`, the
    extreme counts. All others add up.
    """

    kind: Literal["counter", "gauge", "fact", "least", "most", "histogram"]
    help: str
    labels: tuple[str, ...] = ("model", "version")
    buckets: tuple[float, ...] = ()


def _by(*labels: str) -> tuple[str, ...]:
    return "model", "version", *labels


METRICS = {
    "serrate_requests_total": Metric("counter", "Predict requests, by HTTP status.", _by("status")),
    "serrate_errors_total": Metric("counter", "Predict requests that got no scores, by error code.", _by("code")),
    "serrate_request_duration_seconds": Metric("histogram", "From a request's headers to its answer.", _by(), SECONDS),
    "serrate_stage_duration_seconds": Metric("histogram", "A scored request's time by stage.", _by("stage"), SECONDS),
    "serrate_pipeline_stage_duration_seconds": Metric(
        "histogram", "A pipeline's time in each of its stages.", _by("stage", "stage_model"), SECONDS
    ),
    "serrate_pipeline_missing_items_total": Metric(
        "counter", "Items that a stage left out, since it does not have them.", _by("stage", "stage_model")
    ),
    "serrate_score": Metric("histogram", "An output's finite scores.", _by("output"), SCORES),
    "serrate_nonfinite_scores_total": Metric("counter", "An output's scores that were NaN or infinite.", _by("output")),
    "serrate_shadow_requests_total": Metric("counter", "Requests drawn for a shadow version.", _by("outcome")),
    "serrate_shadow_difference": Metric("histogram", "A shadow's distance from a score.", _by("output"), DIFFERENCES),
    "serrate_audits_total": Metric("counter", "Answers drawn for a check against the exported graph.", _by("outcome")),
    "serrate_audit_cpu_seconds_total": Metric("counter", "The CPU time that audits were charged."),
    "serrate_feature_rules_total": Metric("counter", "Values that a feature's rule acted on.", _by("feature", "rule")),
    "serrate_unknown_features_total": Metric("counter", "Scored requests in which a feature was ignored.", _by()),
    "serrate_feature_smallest": Metric("least", "The smallest value sampled in the last minute.", _by("feature")),
    "serrate_feature_largest": Metric("most", "The largest value sampled in the last minute.", _by("feature")),
    "serrate_feature_lists_total": Metric("counter", "A feature's lists, from a sample.", _by("feature")),
    "serrate_feature_empty_lists_total": Metric("counter", "Those of them that were empty.", _by("feature")),
    "serrate_feature_ids_total": Metric("counter", "The ids in them.", _by("feature")),
    "serrate_batch_requests": Metric("histogram", "Requests in a batch.", _by(), ROWS),
    "serrate_batch_rows": Metric("histogram", "Rows in a batch, without padding.", _by(), ROWS),
    "serrate_batch_ids": Metric("histogram", "Ids looked up for a batch.", _by(), IDS),
    "serrate_padding_rows_total": Metric("counter", "Rows added to reach a bucket, or a shape that the model takes."),
    "serrate_engine_busy_seconds_total": Metric("counter", "Time spent collating and running batches."),
    "serrate_device_busy_seconds_total": Metric("counter", "Time that a GPU spent on batches, by its own clock."),
    "serrate_queue_depth": Metric("gauge", "Requests waiting for the engine."),
    "serrate_model_info": Metric("fact", "1 for each version that serves.", _by("device", "path", "exported_by_torch")),
    "serrate_model_fallback": Metric("fact", "1 for each rung that failed its check and was dropped.", _by("rung")),
    "serrate_model_weight_bytes": Metric("fact", "The size of the model's weights, tables included."),
    "serrate_model_traffic_share": Metric("fact", "The version's share of the requests that name no version."),
    "serrate_model_shadow_share": Metric("fact", "The share of the requests that a shadow version scores too."),
    "serrate_model_items": Metric("fact", "The version's stored items."),
    "serrate_model_delta_age_seconds": Metric("fact", "Since the last delta applied was written.", _by("delta")),
    "serrate_model_load_failed": Metric("fact", "1 for each version, or policy file, that can't be used."),
    "serrate_store_failing": Metric("fact", "1 while the repository is empty or can't be listed.", ()),
    "serrate_prediction_log_rows_total": Metric("counter", "Sampled rows: written, or dropped.", ("model", "outcome")),
    "serrate_ready": Metric("fact", "1 while /health/ready passes.", ()),
    "serrate_gpu_memory_used_bytes": Metric("fact", "The GPU's memory in use, by any process.", ("device",)),
    "serrate_gpu_memory_total_bytes": Metric("fact", "All the GPU's memory.", ("device",)),
    "serrate_process_restarts_total": Metric("counter", "Times that a process was replaced.", ("process",)),
    "serrate_process_proportional_memory_bytes": Metric("gauge", "PSS, which adds up over processes.", ("process",)),
    "process_resident_memory_bytes": Metric("gauge", "RSS, in which shared tables count in full.", ("process",)),
    "process_cpu_seconds_total": Metric("counter", "User and system time.", ("process",)),
}

Snapshot: TypeAlias = dict[tuple[str, ...], list[float]]
"""From a metric's name and label values to its value or, for a histogram, its count in each bucket and its sum."""

_MERGES: dict[str, Callable[[float, float], float]] = {"fact": max, "most": max, "least": min}


def add_up(snapshots: Iterable[Snapshot]) -> Snapshot:
    total: Snapshot = {}
    for snapshot in snapshots:
        for key, numbers in snapshot.items():
            merge = _MERGES.get(METRICS[key[0]].kind, operator.add)
            total[key] = list(map(merge, total[key], numbers)) if key in total else numbers
    return total


def counters_of(snapshot: Snapshot) -> Snapshot:
    """What still holds once the process that made the snapshot has gone."""
    return {key: numbers for key, numbers in snapshot.items() if METRICS[key[0]].kind in ("counter", "histogram")}


class Stages(NamedTuple):
    """A request's seconds in each stage."""

    decode: float
    queue: float
    collate: float
    run: float
    encode: float


class Histograms:
    """Several with the same buckets, observed together. Values go to their buckets in bulk, at a tenth of the cost."""

    def __init__(self, bounds: tuple[float, ...], count: int = 1) -> None:
        self._bounds, self._new = np.array(bounds), list[float]()
        self._numbers = np.zeros((count, len(bounds) + 2))  # each bucket by itself, then those above, then the sum

    def observe(self, values: Iterable[float]) -> None:
        self._new += values
        if len(self._new) > MOST_UNCOUNTED:
            self._count()

    def numbers(self) -> list[list[float]]:
        self._count()
        return list(self._numbers.tolist())

    def _count(self) -> None:
        columns, self._new = np.reshape(self._new, (-1, len(self._numbers))).T, []
        for numbers, values in zip(self._numbers, columns, strict=True):
            numbers += np.bincount(self._bounds.searchsorted(values), minlength=len(numbers))
            numbers[-1] += values.sum()


class RequestMetrics:
    """How predict requests ended. Those that reached no model have an empty name and version."""

    def __init__(self, model: str = "", version: str = "") -> None:
        self._labels = model, version
        self._statuses = defaultdict(int, {200: 0})
        self._errors: Counter[str] = Counter()
        self._duration = Histograms(SECONDS)

    def record_request(self, status: int, seconds: float, code: str | None = None, count: int = 1) -> None:
        self._statuses[status] += count
        self._duration.observe((seconds,) * count)
        if code:
            self._errors[code] += count

    def snapshot(self) -> Snapshot:
        return {(name, *self._labels, *labels): numbers for name, labels, numbers in self._series()}

    def _series(self) -> Iterator[tuple[str, tuple[str, ...], list[float]]]:
        for status, count in self._statuses.items():
            yield "serrate_requests_total", (str(status),), [count]
        for code, count in self._errors.items():
            yield "serrate_errors_total", (code,), [count]
        yield "serrate_request_duration_seconds", (), self._duration.numbers()[0]


class ModelMetrics(RequestMetrics):
    """All the metrics of one version of a model."""

    def __init__(self, model: str, version: str, is_audited: bool = False) -> None:
        super().__init__(model, version)
        self._stages = Histograms(SECONDS, len(Stages._fields))
        self._sizes, self._ids = Histograms(ROWS, 2), Histograms(IDS)
        self._padding, self._busy, self._on_device = 0, 0.0, 0.0
        self._rule_uses: Counter[tuple[str, str]] = Counter()
        self.had_unknown = 0
        self._scores, self._differences = Distributions(SCORES), Distributions(DIFFERENCES)
        self._shadowed: Counter[str] = Counter()
        self._audits = Counter({"agreed": 0, "disagreed": 0} if is_audited else {})  # a rate needs the zero
        self._audit_seconds = 0.0
        self._pipeline_stages = defaultdict[tuple[str, str], Histograms](lambda: Histograms(SECONDS))
        self._missing_items: Counter[tuple[str, str]] = Counter()

    def record_answer(self, stages: Stages, uses: RuleUses | None, had_unknown: bool, count: int = 1) -> None:
        """`uses` are those of all `count` requests."""
        self._stages.observe(stages * count)
        if uses:
            self._rule_uses.update(uses)
        self.had_unknown += had_unknown * count

    def record_pipeline_stage(self, number: int, model: str, seconds: float, missing_items: int) -> None:
        self._pipeline_stages[labels := (str(number), model)].observe((seconds,))
        self._missing_items[labels] += missing_items

    def record_scores(self, scores: Scores) -> None:
        self._scores.observe(scores)

    def record_shadow(self, outcome: str, differences: Scores | None = None) -> None:
        self._shadowed[outcome] += 1
        if differences:
            self._differences.observe(differences)

    def record_audit(self, outcome: str, seconds: float) -> None:
        self._audits[outcome] += 1
        self._audit_seconds += seconds

    def record_batch(self, requests: int, rows: int, ids: int, padding: int, seconds: float, on_device: float) -> None:
        self._sizes.observe((requests, rows))
        self._ids.observe((ids,))
        self._padding += padding
        self._busy += seconds
        self._on_device += on_device

    def _series(self) -> Iterator[tuple[str, tuple[str, ...], list[float]]]:
        yield from super()._series()
        for stage, numbers in zip(Stages._fields, self._stages.numbers(), strict=True):
            yield "serrate_stage_duration_seconds", (stage,), numbers
        for labels, seconds in self._pipeline_stages.items():
            yield "serrate_pipeline_stage_duration_seconds", labels, seconds.numbers()[0]
            yield "serrate_pipeline_missing_items_total", labels, [self._missing_items[labels]]
        for output, numbers, nonfinite in self._scores.totals():
            yield "serrate_score", (output,), numbers
            yield "serrate_nonfinite_scores_total", (output,), [nonfinite]
        for output, numbers, _ in self._differences.totals():
            yield "serrate_shadow_difference", (output,), numbers
        for outcome, count in self._shadowed.items():
            yield "serrate_shadow_requests_total", (outcome,), [count]
        for outcome, count in self._audits.items():
            yield "serrate_audits_total", (outcome,), [count]
        if self._audits:
            yield "serrate_audit_cpu_seconds_total", (), [self._audit_seconds]
        for feature_and_rule, count in self._rule_uses.items():
            yield "serrate_feature_rules_total", feature_and_rule, [count]
        yield "serrate_unknown_features_total", (), [self.had_unknown]
        for counted, numbers in zip(
            ("requests", "rows", "ids"), self._sizes.numbers() + self._ids.numbers(), strict=True
        ):
            yield f"serrate_batch_{counted}", (), numbers
        yield "serrate_padding_rows_total", (), [self._padding]
        yield "serrate_engine_busy_seconds_total", (), [self._busy]
        yield "serrate_device_busy_seconds_total", (), [self._on_device]
