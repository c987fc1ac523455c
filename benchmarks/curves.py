"""Latency against load under Poisson arrivals, as a table and a plot."""

from argparse import Namespace
from pathlib import Path

from benchmarks.entrants import TITLES
from benchmarks.figures import Figures
from benchmarks.report import Failures, percentile, say, table
from serrate.cli.replay.outcome import Outcome

Curves = dict[str, dict[int, Outcome]]
"""By entrant, and by the requests a second that it was offered."""


def run(figures: dict[str, Figures], options: Namespace, failures: Failures) -> None:
    curves: Curves = {name: {} for name in figures}
    for rate in sorted(options.rates):
        for name, own in figures.items():
            if rate < own.busy_rate:  # past its capacity a queue only grows
                with failures.apart(f"{name} at {rate} a second"), own.server.awake():
                    bodies = own.server.traffic().bodies(own.workload)
                    curves[name][rate] = own.server.offer(bodies, rate, options.seconds)
    say("Poisson arrivals, timed from when each request was due, at the rates that are within a server's capacity.")
    header = ["server", "offered/s", "requests", "unscored", "median ms", "p99 ms"]
    table(
        [*header, "generator: p99 ms late", "generator: share of a core"],
        [[TITLES.get(name, name), f"{rate:,}", *_cells(own[rate])] for name, own in curves.items() for rate in own],
    )
    _plot(curves, options.plot)
    say(f"![Latency against load]({options.plot.name})")


def _cells(found: Outcome) -> list[str]:
    times = [percentile(found.latencies, 50), percentile(found.latencies, 99), percentile(found.late, 99)]
    counts = [f"{len(found.late):,}", str(found.errors.total())]
    return [*counts, *(f"{1e3 * seconds:.2f}" for seconds in times), f"{found.cpu_share:.0%}"]


def _plot(curves: Curves, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.5), layout="constrained")
    rates = sorted({rate for runs in curves.values() for rate in runs})
    panels = figure.subplots(1, 2, sharey=True)
    for panel, rank, title in zip(panels, (50, 99), ("Median", "p99"), strict=True):
        for name, runs in curves.items():
            latencies = [1e3 * percentile(found.latencies, rank) for found in runs.values()]
            panel.loglog(list(runs), latencies, marker="o", label=TITLES.get(name, name))
        panel.set(title=title, xlabel="one-row requests a second, Poisson arrivals")
        panel.grid(which="both", alpha=0.2)
        panel.set_xticks(rates, [f"{rate:,}" for rate in rates])
        panel.set_xticks([], minor=True)
        panel.yaxis.set_major_formatter("{x:,g}")
    panels[0].set_ylabel("latency, ms")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
