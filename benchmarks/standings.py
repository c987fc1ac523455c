"""One workload's figures, and serrate's ratios to the best peer."""

from statistics import median

from benchmarks.entrants import ENTRANTS, Figures
from benchmarks.machine import Limits
from benchmarks.memory import MB
from benchmarks.report import say, spread, table
from benchmarks.servers import Serrate
from benchmarks.workloads import Workload


def show(workload: Workload, figures: dict[str, Figures], limits: Limits) -> None:
    say(f"{workload.description}.")
    header = ["server", "workers", "median ms, 1 connection", "p99 ms, 1 connection"]
    header += [f"requests/s, {workload.connections} connections", f"requests/s, p99 under {workload.p99_limit_ms} ms"]
    header += ["its p99 ms", "memory MB", "of matrix limit", "of memory limit"]
    table(header, [[ENTRANTS[name].title, *_cells(own, limits)] for name, own in figures.items()])
    ours = {name: own for name, own in figures.items() if isinstance(own.server, Serrate)}
    peers = {name: own for name, own in figures.items() if ENTRANTS[name].eager}
    if ours and peers:
        rows = [[ENTRANTS[name].title, *row] for name, own in ours.items() for row in _ratios(own, peers)]
        table(["server", "measure", "best peer", "ratio (by round)"], rows)
    if "serrate" in figures:
        _beside_the_route(figures["serrate"], figures.get("fastapi"))


def _cells(own: Figures, limits: Limits) -> list[str]:
    facts, p99 = own.server.model.facts[own.workload.name], median(sample.p99_ms for sample in own.limited)
    return [
        str(own.workers or "default"),
        spread([sample.median_ms for sample in own.single], ".2f"),
        f"{median(sample.p99_ms for sample in own.single):.2f}",
        spread([sample.per_second for sample in own.busy], ",.0f"),
        spread([sample.per_second for sample in own.limited], ",.0f"),
        f"{p99:.0f}" + (", past the limit" if p99 > own.workload.p99_limit_ms else ""),
        f"{own.server.memory().alone / MB:,.0f}",
        f"{_matrix_share(own, limits):.1%}",
        f"{own.limited_rate * facts['table_bytes'] / limits.bytes:.1%}",
    ]


def _matrix_share(own: Figures, limits: Limits) -> float:
    return own.limited_rate * own.server.model.facts[own.workload.name]["flops"] / limits.flops


def _ratios(own: Figures, peers: dict[str, Figures]) -> list[list[str]]:
    workload, fastest = own.workload, max(peers, key=lambda name: peers[name].limited_rate)
    ratio = own.limited_rate / peers[fastest].limited_rate
    shown = _by_round(ratio, [[sample.per_second for sample in each.limited] for each in (own, peers[fastest])])
    rows = [["requests/s under the limit", ENTRANTS[fastest].title, shown]]
    # Stepping down to the limit is coarse, and may cost a peer more than the limit does.
    busiest = max(peers, key=lambda name: peers[name].busy_rate)
    ratio = own.busy_rate / peers[busiest].busy_rate
    rows.append([f"requests/s at {workload.connections} connections", ENTRANTS[busiest].title, f"{ratio:.2f}"])
    if workload.name == "point":
        quickest = min(peers, key=lambda name: peers[name].median_ms)
        ratio = peers[quickest].median_ms / own.median_ms
        shown = _by_round(ratio, [[sample.median_ms for sample in each.single] for each in (peers[quickest], own)])
        rows.append(["median latency, times lower", ENTRANTS[quickest].title, shown])
    return rows


def _by_round(ratio: float, rounds: list[list[float]]) -> str:
    """The ratio of the medians, with the lowest and the highest that any one round had."""
    ratios = [above / below for above, below in zip(*rounds, strict=False)]
    return f"{ratio:.2f} ({min(ratios):.1f} to {max(ratios):.1f})"


def _beside_the_route(own: Figures, route: Figures | None) -> None:
    if route:
        say(
            f"Beside the FastAPI route, default serrate has a median {route.median_ms / own.median_ms:.1f} times lower "
            f"at one connection, and {own.busy_rate / route.busy_rate:.1f} times the requests a second at "
            f"{own.workload.connections}."
        )
    engine = own.server.engine()
    memory, weights = own.server.memory(), own.server.model.facts["weight_bytes"]
    say(
        f"Default serrate (native: {engine['native']}; compiled: {engine['compiled']}) has a summed PSS of "
        f"{memory.alone / MB:,.0f} MB and a summed RSS of {memory.rss / MB:,.0f} MB. Its summed peak RSS is "
        f"{memory.peak_rss / MB:,.0f} MB, for {weights / MB:,.0f} MB of weights."
    )
