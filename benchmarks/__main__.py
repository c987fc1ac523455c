"""Measure serrate, and print Markdown. Every score is checked against the eager model before anything is timed."""

import shutil
import signal
import sys
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path

from benchmarks import operations, report
from benchmarks.entrants import PEERS, TITLES
from benchmarks.overload import FLOODS
from benchmarks.store import Store
from benchmarks.workloads import SHAPES, WORKLOADS

QUICK = {"rounds": 1, "seconds": 1, "swaps": 3}
SERVED = dict.fromkeys(workload.model for workload in WORKLOADS.values())


def build_parser(quick: bool) -> ArgumentParser:
    parser = ArgumentParser(prog="python -m benchmarks", description=__doc__, allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, module: str | None, help: str) -> ArgumentParser:
        own = commands.add_parser(name, help=help, formatter_class=ArgumentDefaultsHelpFormatter, allow_abbrev=False)
        own.add_argument("--folder", type=Path, default=Path("build/benchmarks"), help="keeps models and bodies")
        own.add_argument("--quick", action="store_true", help="small tables and short runs, to see that it works")
        own.set_defaults(module=module)
        return own

    def number(own: ArgumentParser, name: str, default: float, help: str) -> None:
        shortened = min(default, QUICK.get(name, default)) if quick else default
        own.add_argument(f"--{name}", type=type(default), default=shortened, help=help)

    def some_of(own: ArgumentParser, name: str, choices: Iterable[str]) -> None:
        own.add_argument(f"--{name}", nargs="+", choices=list(choices), default=list(choices), help="which to run")

    some_of(command("prepare", None, "export and convert the models ahead of time"), "models", SERVED)

    own = command("peers", "contest", "serrate beside ONNX Runtime and faiss behind FastAPI, Mosec and Triton")
    some_of(own, "workloads", WORKLOADS)
    some_of(own, "servers", TITLES)
    number(own, "rounds", 3, "how often each figure is taken")
    number(own, "seconds", 2.0, "the length of a run under load")
    number(own, "single-seconds", 0.3, "the length of a run at one connection")
    own.add_argument("--baseline", type=Path, help="another checkout of serrate, built in place, that also takes part")
    own.add_argument("--rates", nargs="*", type=int, default=[], help="of Poisson arrivals, for the point workload")
    own.add_argument("--plot", type=Path, default=Path("build/latency.svg"), help="where the plot goes: .svg or .png")

    own = command("tune", "tuning", "choose the peers' settings anew; `peers` does so only where the store has none")
    some_of(own, "workloads", WORKLOADS)
    some_of(own, "servers", PEERS)

    own = command("libraries", "libraries", "serrate.load beside ONNX Runtime, OpenVINO and eager torch")
    some_of(own, "models", [name for name, shape in SHAPES.items() if shape.library == "torch-rechub"])
    number(own, "candidates", 500, "of one user, with the user shared and not; 0 leaves that out")
    number(own, "rounds", 5, "how often each figure is taken")
    number(own, "seconds", 0.1, "the length of a run")

    own = command("archives", "any_archive", "the engine against eager torch, for any archives")
    own.add_argument("archives", nargs="+", type=Path, help="the models")
    own.add_argument("--rows", nargs="+", type=int, default=[1, 256], help="the sizes of batch")
    number(own, "rounds", 5, "how often each figure is taken")
    number(own, "seconds", 0.03, "the length of a run")

    own = command("ablation", "ablation", "the engine without each back end, recipe and pass, for any archives")
    own.add_argument("archives", nargs="+", type=Path, help="the models")
    number(own, "rounds", 5, "how often each figure is taken")
    number(own, "seconds", 0.001, "the length of a run")

    own = command("operations", "operations", "overload, version swaps, and the memory of two workers")
    some_of(own, "parts", operations.PARTS)
    number(own, "rounds", 5, "how often each one-row rate is taken")
    number(own, "seconds", 3, "the length of a run that measures capacity; a flood is twice as long")
    own.add_argument("--rows", nargs="+", type=int, choices=FLOODS, default=[*FLOODS], help="of a flood's requests")
    number(own, "swaps", 50, "how many new versions arrive")
    number(own, "swap-rate", 300, "requests a second meanwhile")

    own = command("items", "items", "retrieval, candidates by key, and deltas, on a two-tower model")
    some_of(own, "parts", ["retrieval", "served", "by-key", "item-changes", "deltas"])
    number(own, "rounds", 5, "how often each figure is taken")
    number(own, "seconds", 1, "the length of a run")

    own = command("offline", "offline", "serrate predict on Parquet, beside the engine alone")
    number(own, "rounds", 3, "how often each figure is taken")

    own = command("sharding", "sharding", "a 4 GB model in one process, and with its tables sharded on Ray")
    number(own, "shards", 4, "how many actors hold the tables")
    number(own, "seconds", 2, "the length of a run")

    own = command("link", "link", "the engine process's own time for each request, in the split layout")
    own.add_argument("--connections", nargs="+", type=int, default=[64, 256], help="how many requests are in flight")
    number(own, "rounds", 3, "how often each figure is taken")
    number(own, "seconds", 2, "the length of a run")

    own = command("lookups", "host_lookups", "lookups on the host for a GPU's batch, on one thread and on several")
    number(own, "rounds", 15, "how often each figure is taken")

    own = command("engine", "in_process", "the decoder and engine with no HTTP")
    some_of(own, "parts", ["engines", "exports", "scaling"])
    number(own, "rounds", 5, "how often each figure is taken")
    number(own, "seconds", 0.5, "the length of a run")
    return parser


def main() -> None:
    parser = build_parser(quick="--quick" in sys.argv)
    options = parser.parse_args()
    if options.command in ("peers", "tune", "operations", "items", "sharding", "link") and not shutil.which("wrk"):
        parser.error("the load comes from wrk, which is not on PATH; on Debian, `apt-get install wrk`")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no suspended server is left behind
    store, failures = Store(options.folder, options.quick), report.Failures()
    if options.command == "prepare":
        for name in options.models:
            with failures.apart(name):
                store.onnx_model(name)
    else:
        report.heading()
        import_module(f"benchmarks.{options.module}").run(options, store, failures)  # late, as some import torch
    sys.exit(1 if failures.count else 0)


if __name__ == "__main__":
    main()
