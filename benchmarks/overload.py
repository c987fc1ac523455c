"""serrate past its capacity. The load has the last core to itself, and the server has the others."""

import os
import shutil
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

from benchmarks import closed_loop
from benchmarks.memory import MB
from benchmarks.report import percentile, say, spread, table
from benchmarks.servers import Serrate
from benchmarks.store import Store
from benchmarks.stored import Stored
from benchmarks.workloads import WORKLOADS
from serrate.cli.replay.outcome import Outcome

POINT = WORKLOADS["point"]
FLOODS = {1: (100, 600), 100: (100, 600), 500: (100, 600), 5000: (1000, 1000)}
"""By a request's rows: its X-Timeout-Ms, and the connections that send it again as soon as they are answered."""
STALL_SECONDS, STALL_LOAD, SLOW_SECONDS = 0.5, 0.7, 0.05
WITHOUT_SCORE_METRICS = """
from serrate.serving.telemetry.metrics import ModelMetrics
ModelMetrics.record_scores = id
"""
_CORES = sorted(os.sched_getaffinity(0))


def floods(options: Namespace, store: Store) -> None:
    say("### Overload")
    say(
        "Capacity is by wrk at 4 connections (64 for one row), before and after each run. A multiple of it comes as "
        "Poisson arrivals, counted after the first third of the run. A number of connections is wrk's, which try "
        "again at once."
    )
    model, lines = store.model(POINT.model), []
    for rows in options.rows:
        timeout, connections = FLOODS[rows]
        workload = replace(POINT, name=f"{rows} rows", rows=rows)
        draw = np.random.default_rng(rows)
        bodies = [workload.body(model.shape, draw) for _ in range(max(1, 8000 // rows))]
        file = model.write_bodies(workload, bodies)
        with apart(model) as server:
            before = _capacity(server, file, rows, options.seconds)
            for headers in ({}, {"X-Timeout-Ms": str(timeout)}):
                for load in (3, 10, None):
                    if load:
                        found = server.offer(bodies, load * before, 2 * options.seconds, headers)
                        scored, p99 = steady_rate(found), f"{1e3 * percentile(found.latencies, 99):,.0f}"
                        offered, late = len(found.late) / found.seconds, found.errors["deadline_exceeded"]
                    else:
                        flood = closed_loop.measure(server.url, file, connections, 2 * options.seconds, headers)
                        scored, p99, late = flood.per_second, "", None
                        offered = scored + flood.errors / (2 * options.seconds)
                    after = _capacity(server, file, rows, options.seconds)
                    capacity, before = (before + after) / 2, after
                    lines.append(
                        [
                            f"{rows:,} row{'s' * (rows > 1)}, {len(bodies[0]) / 1e3:,.0f} kB",
                            headers.get("X-Timeout-Ms", "none"),
                            f"{load} times" if load else f"{connections:,} connections",
                            *(f"{rate:,.0f}" for rate in (capacity, offered, scored)),
                            f"{scored / capacity:.0%}",
                            p99,
                            "" if late is None else str(late),
                            f"{server.memory().peak_rss / MB:,.0f}",
                        ]
                    )
    header = ["body", "timeout ms", "load", "capacity/s", "offered/s", "scored/s", "of capacity"]
    table([*header, "scored: p99 ms", "504s", "summed peak RSS MB"], lines)


def one_row(options: Namespace, store: Store) -> None:
    say("### One row")
    model = store.model(POINT.model)
    with TemporaryDirectory(dir=store.folder) as repository:
        versions = Path(repository, model.shape.name)
        for version in "12":
            (versions / version).mkdir(parents=True)
            shutil.copy(model.archive, versions / version)
        (versions / "versions.toml").write_text('[weights]\n"1" = 90\n"2" = 10\n')
        with apart(model) as server, apart(model, Path(repository)) as canary:
            server.check_scores(POINT)
            kinds = {"plain": (server, {}), "`X-Timeout-Ms`": (server, {"X-Timeout-Ms": "100"}), "canary": (canary, {})}
            rates: dict[str, list[float]] = {kind: [] for kind in kinds}
            for kind, (own, headers) in [*kinds.items()] * options.rounds:
                sample = closed_loop.measure(own.url, model.bodies_file(POINT), 64, options.seconds, headers)
                rates[kind].append(sample.per_second)
            table(["requests/s at 64 connections", *kinds], [["", *(spread(own, ",.0f") for own in rates.values())]])
            _stall(server, STALL_LOAD * median(rates["plain"]))


def logging(options: Namespace, store: Store) -> None:
    say("### Score metrics and a prediction log")
    model = store.model(POINT.model)
    with TemporaryDirectory(dir=store.folder) as folder:
        Path(folder, "sitecustomize.py").write_text(WITHOUT_SCORE_METRICS)
        with patch.dict(os.environ, PYTHONPATH=os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))):
            bare = (stack := ExitStack()).enter_context(apart(model))
            os.sched_setaffinity(0, _CORES)
        with stack, apart(model, None, "--prediction-log", f"{folder}/log") as logged:
            logged.check_scores(POINT)
            rates: list[list[float]] = [[], []]
            for server, own in [*zip((bare, logged), rates, strict=True)] * options.rounds:
                own.append(closed_loop.measure(server.url, model.bodies_file(POINT), 64, options.seconds).per_second)
    cells = [*(spread(own, ",.0f") for own in rates), spread(np.divide(rates[1], rates[0]).tolist(), ".3f")]
    table(["one-row requests/s, with neither", "with both, at a share of 1%", "ratio, round by round"], [cells])


def _stall(server: Serrate, rate: float) -> None:
    times: list[float] = []

    def stop_for_a_moment(_: Outcome, now: float) -> None:
        if len(times) < 2 and now > (times[0] + STALL_SECONDS if times else 1):
            server.set_paused(not times)
            times.append(now)

    found = server.offer(server.model.bodies(POINT), rate, 6, watch=stop_for_a_moment)
    slow = [due for due, seconds in zip(found.due, found.latencies, strict=True) if seconds > SLOW_SECONDS]
    say(
        f"At {len(found.late) / found.seconds:,.0f} requests/s, the server stopped for {times[1] - times[0]:.1f} s. "
        f"The last request that failed or took over {1e3 * SLOW_SECONDS:.0f} ms was due "
        f"{max([*slow, *found.failed_due]) - times[1]:.2f} s after that. Failures: {dict(found.errors) or 'none'}. "
        f"{found.warning or ''}"
    )


def steady_rate(found: Outcome) -> float:
    ends, start = np.add(found.due, found.latencies), found.seconds / 3
    return np.count_nonzero((start <= ends) & (ends < found.seconds)) / (found.seconds - start)


def _capacity(server: Serrate, bodies: Path, rows: int, seconds: int) -> float:
    closed_loop.measure(server.url, bodies, 1, 2)  # meanwhile the last flood's connections close
    return closed_loop.measure(server.url, bodies, 64 if rows == 1 else 4, seconds).per_second


@contextmanager
def apart(model: Stored, source: Path | None = None, *flags: str) -> Iterator[Serrate]:
    """A child inherits its parent's cores."""
    cores = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, _CORES[:-1] or _CORES)
        with Serrate(model, *flags, source=source) as server:
            os.sched_setaffinity(0, _CORES[-1:])
            yield server
    finally:
        os.sched_setaffinity(0, cores)
