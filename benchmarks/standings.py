"""Each workload's figures, and serrate's ratios over the best peer."""

from statistics import geometric_mean, median
from typing import NamedTuple

from benchmarks.entrants import PEERS, TITLES, Peer
from benchmarks.figures import Figures
from benchmarks.memory import MB
from benchmarks.report import say, spread, table
from benchmarks.workloads import Workload


class Ratios(NamedTuple):
    """Above 1, serrate is ahead of the peer that did best on that measure."""

    workload: Workload
    latency: float
    latency_peer: str
    rate: float
    rate_peer: str


class Standings:
    def __init__(self) -> None:
        self._ratios: list[Ratios] = []

    def show(self, workload: Workload, figures: dict[str, Figures]) -> None:
        say(f"### {workload.name}\n\n{workload.description}.")
        header = ["server", "settings", "median ms, 1 connection", f"requests/s, {workload.connections} connections"]
        lines = [[TITLES[name], *_cells(own)] for name, own in figures.items()]
        table([*header, "its p99 ms", "memory MB"], lines)
        if (ours := figures.get("serrate")) and (peers := figures.keys() & PEERS):
            quickest = min(peers, key=lambda name: figures[name].median_ms)
            busiest = max(peers, key=lambda name: figures[name].busy_rate)
            latency, rate = figures[quickest].median_ms / ours.median_ms, ours.busy_rate / figures[busiest].busy_rate
            self._ratios.append(Ratios(workload, latency, PEERS[quickest].title, rate, PEERS[busiest].title))
            say(f"Over the best peer: {latency:.2f} in latency, and {rate:.2f} in rate.")

    def summarise(self) -> None:
        if not (ratios := self._ratios):
            return
        say("### serrate over the best peer")
        table(
            ["workload", "median latency, times lower", "than", "requests/s, times higher", "than"],
            [[r.workload.name, f"{r.latency:.2f}", r.latency_peer, f"{r.rate:.2f}", r.rate_peer] for r in ratios],
        )
        measures = {
            "latency, one row": [own.latency for own in ratios if own.workload.rows == 1],
            "latency, many rows": [own.latency for own in ratios if own.workload.rows > 1],
            "rate, one row": [own.rate for own in ratios if own.workload.rows == 1],
            "rate, many rows": [own.rate for own in ratios if own.workload.rows > 1],
            "all": [ratio for own in ratios for ratio in (own.latency, own.rate)],
        }
        lines = [[name, f"{geometric_mean(own):.2f}", f"{min(own):.2f}"] for name, own in measures.items() if own]
        table(["measure", "geometric mean", "worst"], lines)


def _cells(own: Figures) -> list[str]:
    return [
        str(own.server.settings) if isinstance(own.server, Peer) else "default",
        spread([sample.median_ms for sample in own.single], ".2f"),
        spread([sample.per_second for sample in own.busy], ",.0f"),
        f"{median(sample.p99_ms for sample in own.busy):.0f}",
        f"{own.server.memory().alone / MB:,.0f}",
    ]
