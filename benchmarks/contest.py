"""serrate and its peers take turns on the same model, bodies and cores."""

from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median

from benchmarks import curves, standings
from benchmarks.entrants import ENTRANTS, Figures
from benchmarks.machine import measure_limits
from benchmarks.report import CORES, Failures, progress, say
from benchmarks.servers import Server
from benchmarks.store import Store, Stored
from benchmarks.workloads import WORKLOADS, Workload

Running = dict[str, dict[int | None, Server]]
"""By entrant, and by its number of workers."""


def run(options: Namespace, store: Store, failures: Failures) -> None:
    limits = measure_limits()
    say(
        f"The machine multiplies matrices at {limits.flops / 1e9:.0f} GFLOPS and reads memory at "
        f"{limits.bytes / 1e9:.1f} GB/s. Figures are medians of {options.rounds} interleaved rounds of "
        f"{options.seconds} s ({options.single_seconds} s at one connection), with the lowest and the highest. "
        "Memory is the summed PSS that a server would have with no other running."
    )
    workloads = [WORKLOADS[name] for name in options.workloads]
    for name in dict.fromkeys(workload.model for workload in workloads):
        with failures.apart(name), ExitStack() as stack:
            running = _start(store.served_model(name), options, stack, failures)
            for workload in (workload for workload in workloads if workload.model == name):
                with failures.apart(workload.name):
                    say(f"### {workload.name}")
                    figures = _take_turns(_best_workers(running, workload, options, failures), options, failures)
                    standings.show(workload, figures, limits)
                    if workload.name == "point" and options.rates:
                        curves.run(figures, options, failures)


def _start(model: Stored, options: Namespace, stack: ExitStack, failures: Failures) -> Running:
    running: Running = {name: {} for name in options.servers}

    def start(name: str, workers: int | None) -> None:
        with failures.apart(f"Starting {name} on {model.shape.name} (workers: {workers})"):
            running[name][workers] = stack.enter_context(ENTRANTS[name].start(model, workers))
            progress(f"started {name} (workers: {workers})")

    progress(f"starting the servers of {model.shape.name}")
    with ThreadPoolExecutor(CORES) as pool:
        for name in options.servers:
            for workers in options.workers if ENTRANTS[name].tuned else [None]:
                pool.submit(start, name, workers)
    return running


def _best_workers(running: Running, workload: Workload, options: Namespace, failures: Failures) -> dict[str, Figures]:
    """The trial also checks the scores and warms up."""
    best = {}
    for name, servers in running.items():
        rates: dict[int | None, list[float]] = {}
        for workers, server in list(servers.items()) * (options.trials if len(servers) > 1 else 1):
            with failures.apart(f"{name} (workers: {workers})"):
                rate = Figures(server, workers, workload).trial(options.trial_seconds)
                rates.setdefault(workers, []).append(rate)
                progress(f"{workload.name}, trial of {name} (workers: {workers}): {rate:,.0f}/s")
        if rates:
            workers = max(rates, key=lambda workers: median(rates[workers]))
            best[name] = Figures(servers[workers], workers, workload)
    return best


def _take_turns(figures: dict[str, Figures], options: Namespace, failures: Failures) -> dict[str, Figures]:
    """Servers alternate, so that a noisy minute falls on all of them."""
    for turn in range(options.rounds):
        for name, own in figures.items():
            with failures.apart(f"Round {turn + 1} of {name}"):
                own.take_round(options.seconds, options.single_seconds)
                progress(f"round {turn + 1}, {name}: {own.single[-1].median_ms} ms, {own.busy[-1].per_second:,.0f}/s")
    return {name: own for name, own in figures.items() if own.single}
