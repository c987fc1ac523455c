"""Watches one model's scored requests in one process: it counts them all, and samples some. For the event loop only."""

from collections import defaultdict
from time import perf_counter, thread_time, time

import numpy as np

from serrate.core.profile import FORMAT, Profile, RequestKind, commonest
from serrate.core.rows import Rows
from serrate.core.signature import Signature
from serrate.serving.telemetry.metrics import Snapshot
from serrate.serving.traffic.sampling import Pace
from serrate.serving.traffic.tally import Tally, TrafficCounter

WINDOW_SECONDS = 30.0
"""A live range covers this window and the one before it."""


class Recorder:
    def __init__(self, signature: Signature, pace: Pace) -> None:
        """A process has one `pace`, however many models it serves."""
        self._signature, self._pace, self._surveyor = signature, pace, TrafficCounter(signature)
        self._gap, self._stride = 1, 1.0
        self._fresh, self._untaken, self._window, self._last_window = (Tally(signature) for _ in range(4))
        self._window_ends = 0.0
        self._totals = np.zeros((3, len(signature.sparse)))  # lists, empty lists and ids, by feature
        self._requests: defaultdict[tuple[frozenset[str], int], int] = defaultdict(int)  # by shared features and rows
        self._ids, self._first, self._last = 0, 0.0, 0.0

    def offer(self, rows: Rows) -> None:
        """`rows` may be several requests."""
        self._last, counts = time(), rows.requests or [len(rows.index)]
        self._first = self._first or self._last
        for count in set(counts):
            self._requests[rows.shared, count] += counts.count(count)
        self._ids += len(rows.values)
        self._gap -= len(counts)
        while self._gap <= 0:
            start = thread_time()  # on a busy host, the wall clock would count other processes' work
            if len(rows):
                drawn = rows.take_requests([len(counts) - 1 + self._gap]) if rows.requests else rows
                self._surveyor.add(self._fresh, drawn, self._stride)
            self._gap += self._pace.gap(perf_counter(), thread_time() - start)
            self._stride = self._pace.stride

    def tick(self, now: float) -> None:
        """Call about once a second, with `perf_counter`. A gap that was drawn under load would outlast the load."""
        self._gap, self._stride = self._pace.gap(now), self._pace.stride
        if now >= self._window_ends:
            self._window, self._last_window = Tally(self._signature), self._window
            self._window_ends = now + WINDOW_SECONDS
        self._settle()

    def take(self) -> Profile | None:
        """What has come since the last call, if anything has."""
        if not self._requests:
            return None
        self._settle()
        tally, requests, first, last = self._untaken, self._requests, self._first, max(self._first, self._last)
        kinds = commonest(
            RequestKind(tuple(sorted(shared)), {rows: count}) for (shared, rows), count in requests.items()
        )
        counts = sum(requests.values()), self._ids, tally.sampled
        self._untaken, self._requests, self._ids, self._first = Tally(self._signature), defaultdict(int), 0, 0.0
        return Profile(FORMAT, first, last, last - first, *counts, kinds, *tally.profiles())

    def snapshot(self, model: str, version: str) -> Snapshot:
        """The feature metrics, as of the last tick."""
        recent = Tally(self._signature)
        found: Snapshot = {}
        recent.absorb(self._last_window)
        recent.absorb(self._window)
        for name, (smallest, largest) in {**recent.id_ranges(), **recent.dense}.items():
            found["serrate_feature_smallest", model, version, name] = [smallest]
            found["serrate_feature_largest", model, version, name] = [largest]
        for counted, totals in zip(("lists", "empty_lists", "ids"), self._totals.tolist(), strict=True):
            for feature, total in zip(self._signature.sparse, totals, strict=True):
                found[f"serrate_feature_{counted}_total", model, version, feature.name] = [total]
        return found

    def _settle(self) -> None:
        if (fresh := self._fresh).sampled:
            self._fresh = Tally(self._signature)
            self._untaken.absorb(fresh)
            self._window.absorb(fresh)
            self._totals += fresh.lists.sum(1), fresh.lists[:, 0], fresh.ids.sum(1)
