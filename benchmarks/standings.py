"""Each workload's figures, and serrate's ratios over the best peer and over a baseline."""

from collections import defaultdict
from statistics import geometric_mean, median
from typing import NamedTuple

from benchmarks.entrants import BASELINE, PEERS, Peer, title
from benchmarks.figures import Figures
from benchmarks.memory import MB
from benchmarks.report import say, spread, table
from benchmarks.workloads import Workload


class Ratios(NamedTuple):
    """Above 1, serrate is ahead of the rival that did best on that measure."""

    workload: Workload
    latency: float
    latency_rival: str
    rate: float
    rate_rival: str


class Standings:
    def __init__(self) -> None:
        self._ratios: dict[str, list[Ratios]] = defaultdict(list)

    def show(self, workload: Workload, figures: dict[str, Figures]) -> None:
        say(f"### {workload.name}\n\n{workload.description}.")
        header = ["server", "settings", "median ms, 1 connection", f"requests/s, {workload.connections} connections"]
        lines = [[title(name, workload), *_cells(own)] for name, own in figures.items()]
        table([*header, "its p99 ms", "memory MB"], lines)
        for group, names in {"the best peer": [*PEERS], "the baseline": [BASELINE]}.items():
            if (ours := figures.get("serrate")) and (rivals := figures.keys() & names):
                quickest = min(rivals, key=lambda name: figures[name].median_ms)
                busiest = max(rivals, key=lambda name: figures[name].busy_rate)
                latency = figures[quickest].median_ms / ours.median_ms
                rate = ours.busy_rate / figures[busiest].busy_rate
                self._ratios[group].append(
                    Ratios(workload, latency, title(quickest, workload), rate, title(busiest, workload))
                )
                say(f"Over {group}: {latency:.2f} in latency, and {rate:.2f} in rate.")

    def summarise(self) -> None:
        for group, ratios in self._ratios.items():
            say(f"### serrate over {group}")
            _summarise(ratios)


def _summarise(ratios: list[Ratios]) -> None:
    table(
        ["workload", "median latency, times lower", "than", "requests/s, times higher", "than"],
        [[r.workload.name, f"{r.latency:.2f}", r.latency_rival, f"{r.rate:.2f}", r.rate_rival] for r in ratios],
    )
    measures = {
        "latency, one row": [own.latency for own in ratios if own.workload.rows == 1],
        "latency, many rows": [own.latency for own in ratios if own.workload.rows > 1],
        "rate, one row": [own.rate for own in ratios if own.workload.rows == 1],
        "rate, many rows": [own.rate for own in ratios if own.workload.rows > 1],
        "all": [ratio for own in ratios for ratio in (own.latency, own.rate)],
    }
    summaries = (geometric_mean, median, min)
    lines = [[name, *(f"{summary(own):.2f}" for summary in summaries)] for name, own in measures.items() if own]
    table(["measure", "geometric mean", "median", "worst"], lines)


def _cells(own: Figures) -> list[str]:
    return [
        str(own.server.settings) if isinstance(own.server, Peer) else "default",
        spread([sample.median_ms for sample in own.single], ".2f"),
        spread([sample.per_second for sample in own.busy], ",.0f"),
        f"{median(sample.p99_ms for sample in own.busy):.0f}",
        f"{own.server.memory().alone / MB:,.0f}",
    ]
