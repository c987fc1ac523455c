"""Check that each server gives the eager model's scores, then measure them all and print Markdown."""

import argparse
import os
import shutil
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import nn

from benchmarks import archives, in_process, load, report, servers
from benchmarks.workloads import WORKLOADS, Workload

CONNECTIONS = 64


def check_scores(name: str, server: servers.Server, workload: Workload, model: nn.Module) -> None:
    for rows in (1, 100):
        instances = workload.instances(rows, seed=2)
        with torch.inference_mode():
            expected = model(*workload.arguments(instances))
        found = torch.tensor(server.scores(instances))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, msg=lambda text: f"{name}: {text}")


def take_turns(
    running: dict[str, servers.Server], bodies: Path, rounds: int, seconds: int
) -> dict[str, report.Figures]:
    """Servers alternate, so that a noisy minute falls on all of them."""
    figures = {name: report.Figures() for name in running}
    for server in running.values():
        load.measure(server.url, bodies, 1, seconds=1)  # warms it up
    for turn in range(rounds):
        for name, server in running.items():
            print(f"round {turn + 1} of {rounds}: {name}", file=sys.stderr)
            figures[name].latency_ms.append(load.measure(server.url, bodies, 1, seconds).median_ms)
            figures[name].per_second.append(load.measure(server.url, bodies, CONNECTIONS, seconds).per_second)
            time.sleep(1)  # lets it finish the requests that wrk left behind
    return figures


def run(name: str, folder: Path, rounds: int, seconds: int) -> list[str]:
    workload = WORKLOADS[name]
    model = workload.model()
    print("exporting", file=sys.stderr)
    ir = archives.export_ir(workload, model, folder / "ir.pt2")
    plain = archives.export_plain(workload, model, folder / "plain.pt2")
    bodies = load.write_bodies(workload, folder / "bodies.jsonl")
    with ExitStack() as stack:
        running = {server: stack.enter_context(servers.running(server, name, ir)) for server in servers.COMMANDS}
        for title, server in running.items():
            check_scores(title, server, workload, model)
        figures = take_turns(running, bodies, rounds, seconds)
        memory = {title: server.memory() for title, server in running.items()}
    return [
        f"{workload.description}. Medians of {rounds} rounds of {seconds} s, with the lowest and the highest.",
        report.over_http(figures, memory, CONNECTIONS),
        report.memory_budget(memory, sum(parameter.nbytes for parameter in model.parameters())),
        report.in_process(in_process.compare(workload, model, ir, plain, rounds)),
        f"Hardware: {report.hardware()}.",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="criteo")
    parser.add_argument("--rounds", type=int, default=5, help="how often each figure is taken (default: 5)")
    parser.add_argument("--seconds", type=int, default=5, help="how long each run of wrk lasts (default: 5)")
    options = parser.parse_args()
    if not shutil.which("wrk"):
        parser.error("the load comes from wrk, which is not on PATH; on Debian, `apt-get install wrk`")
    torch.set_num_threads(1)
    with TemporaryDirectory(prefix="serrate-benchmark-") as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        print(*run(options.workload, Path(folder), options.rounds, options.seconds), sep="\n\n")


if __name__ == "__main__":
    main()
