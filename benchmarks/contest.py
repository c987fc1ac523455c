"""serrate and its peers take turns on the same model, requests and cores."""

from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from benchmarks import curves
from benchmarks.entrants import PEERS
from benchmarks.figures import Figures
from benchmarks.report import Failures, progress, say
from benchmarks.servers import Serrate, Server
from benchmarks.standings import Standings
from benchmarks.store import Store
from benchmarks.stored import Stored
from benchmarks.tuning import best_settings, entering
from benchmarks.workloads import WORKLOADS, Workload


def run(options: Namespace, store: Store, failures: Failures) -> None:
    say(
        f"Figures are medians of {options.rounds} interleaved rounds of {options.seconds} s "
        f"({options.single_seconds} s at one connection), with the lowest and the highest. "
        "serrate has its default settings, and each peer those that gave it the highest rate. "
        "Memory is the summed PSS that a server would have with no other running."
    )
    standings, workloads = Standings(), [WORKLOADS[name] for name in options.workloads]
    for name in dict.fromkeys(workload.model for workload in workloads):
        progress(f"starting on {name}")
        with failures.apart(name), ExitStack() as stack:
            model = store.onnx_model(name) if PEERS.keys() & options.servers else store.model(name)
            ours = {"serrate": stack.enter_context(Serrate(model))} if "serrate" in options.servers else {}
            for workload in (workload for workload in workloads if workload.model == name):
                with failures.apart(workload.name), ExitStack() as peers:
                    servers = _start_peers(model, workload, options, peers, failures) | ours
                    figures = _take_turns(servers, workload, options, failures)
                    standings.show(workload, figures)
                    if workload.name == "point" and options.rates:
                        curves.run(figures, options, failures)
    standings.summarise()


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
    figures = {name: Figures(server, workload) for name, server in servers.items()}
    for turn in range(1, options.rounds + 1):
        for name, own in figures.items():
            with failures.apart(f"Round {turn} of {name} on {workload.name}"):
                own.take_round(options.seconds, options.single_seconds)
                progress(f"{workload.name}, {name}: {own.single[-1].median_ms} ms, {own.busy[-1].per_second:,.0f}/s")
    return {name: own for name, own in figures.items() if own.busy}
