"""serrate and its peers take turns on the same model, requests and cores."""

from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx

from benchmarks import curves
from benchmarks.entrants import BASELINE, PEERS
from benchmarks.figures import Figures
from benchmarks.limits import Limits
from benchmarks.report import Failures, progress, say
from benchmarks.servers import Serrate, Server
from benchmarks.standings import Standings
from benchmarks.store import Store
from benchmarks.stored import Stored
from benchmarks.tuning import best_settings, entering
from benchmarks.workloads import WORKLOADS, Workload

CONTENDING = 0.75
"""After the first round, a peer goes on with a measure only if it has this share of the best peer's result."""


def run(options: Namespace, store: Store, failures: Failures) -> None:
    say(
        f"Figures are medians of {options.rounds} interleaved rounds of {options.seconds:g} s "
        f"({options.single_seconds:g} s at one connection), with the lowest and the highest. "
        f"A peer that is under {CONTENDING:.0%} of the best peer on a measure has only one round of it. "
        "serrate has its default settings, and each peer those that gave it the highest rate. "
        "Memory is the summed PSS that a server would have with no other running."
    )
    standings, workloads = Standings(), [WORKLOADS[name] for name in options.workloads]
    limits = Limits() if "serrate" in options.servers and PEERS.keys() & options.servers else None
    for name in dict.fromkeys(workload.model for workload in workloads):
        progress(f"starting on {name}")
        with failures.apart(name), ExitStack() as stack:
            model = store.onnx_model(name) if PEERS.keys() & options.servers else store.model(name)
            chosen = [workload for workload in workloads if workload.model == name]
            ours = {"serrate": stack.enter_context(Serrate(model))} if "serrate" in options.servers else {}
            baseline = _start_baseline(model, chosen, options.baseline, store, stack) if options.baseline else {}
            for workload in chosen:
                with failures.apart(workload.name), ExitStack() as peers:
                    servers = _start_peers(model, workload, options, peers, failures) | ours
                    if workload.name in baseline:
                        servers[BASELINE] = baseline[workload.name]
                    figures = _take_turns(servers, workload, options, failures)
                    standings.show(workload, figures)
                    if limits:
                        limits.add(figures["serrate"])
                    if workload.name == "point" and options.rates:
                        curves.run(figures, options, failures)
    standings.summarise()
    if limits:
        limits.summarise()


def _start_baseline(
    model: Stored, workloads: list[Workload], checkout: Path, store: Store, stack: ExitStack
) -> dict[str, Server]:
    """The other checkout's server, under the name of each workload that it can serve."""
    try:
        cache = store.folder / "baseline-cache"
        server = stack.enter_context(Serrate(model, "--cache-dir", str(cache), checkout=checkout.resolve()))
    except RuntimeError as error:
        say(f"The baseline does not serve {model.shape.name}: {str(error).strip().splitlines()[-1]}")
        return {}
    served = {}
    for workload in workloads:
        try:
            server.scores(model.bodies(workload)[0], server.route_of(workload))
            served[workload.name] = server
        except httpx.HTTPStatusError as error:
            say(f"The baseline does not serve {workload.name}: {error.response.text:.200}")
    return served


def _start_peers(
    model: Stored, workload: Workload, options: Namespace, stack: ExitStack, failures: Failures
) -> dict[str, Server]:
    servers = {}
    settings = {name: best_settings(name, model, workload) for name in entering(options.servers, workload)}
    with ThreadPoolExecutor() as pool:
        starting = {name: pool.submit(PEERS[name].start, model, workload, own) for name, own in settings.items()}
        for name, started in starting.items():
            with failures.apart(f"Starting {name} for {workload.name}"):
                servers[name] = stack.enter_context(started.result())
    return servers


def _take_turns(
    servers: dict[str, Server], workload: Workload, options: Namespace, failures: Failures
) -> dict[str, Figures]:
    """Servers alternate, so that a noisy minute falls on all of them."""
    figures: dict[str, Figures] = {}
    for name, server in servers.items():
        with failures.apart(f"Round 1 of {name} on {workload.name}"):
            first = Figures(server, workload)
            first.take_single(options.single_seconds)
            first.take_busy(options.seconds)
            figures[name] = first
    quick = _contenders({name: 1 / entrant.median_ms for name, entrant in figures.items()})
    busy = _contenders({name: entrant.busy_rate for name, entrant in figures.items()})
    for turn in range(2, options.rounds + 1):
        for name, entrant in figures.items():
            with failures.apart(f"Round {turn} of {name} on {workload.name}"):
                if name in quick:
                    entrant.take_single(options.single_seconds)
                if name in busy:
                    entrant.take_busy(options.seconds)
    progress(f"{workload.name} is done")
    return figures


def _contenders(speeds: dict[str, float]) -> set[str]:
    best = max((speed for name, speed in speeds.items() if name in PEERS), default=0)
    return {name for name, speed in speeds.items() if name not in PEERS or speed >= CONTENDING * best}
