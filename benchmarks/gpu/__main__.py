"""The engine on a GPU, beside eager torch and torch.compile. It prints Markdown, and each figure once it is known."""

import os
import shlex
import signal
import sys
import time
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, BooleanOptionalAction, Namespace
from contextlib import suppress
from multiprocessing import get_context
from multiprocessing.connection import wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from benchmarks.gpu.figures import Figure, show
from benchmarks.gpu.worker import work
from benchmarks.report import CORES, say

MODELS = ("dlrm", "dlrm-multi-hot", "din")


def parse() -> Namespace:
    parser = ArgumentParser("python -m benchmarks.gpu", None, __doc__, formatter_class=ArgumentDefaultsHelpFormatter)
    parser.add_argument("--device", default="cuda:0", help="cuda:N, or cpu to see that it works")
    parser.add_argument("--models", nargs="*", choices=MODELS, default=MODELS, help="which to run")
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 256, 4096], help="the sizes of batch")
    parser.add_argument("--compile", action=BooleanOptionalAction, default=True, help="torch.compile's and serrate's")
    parser.add_argument("--lookups", action=BooleanOptionalAction, default=True, help="their share of the bandwidth")
    parser.add_argument("--seconds", type=float, default=0.2, help="for each figure")
    parser.add_argument("--limit", type=float, default=240, help="seconds after which unfinished parts are ended")
    parser.add_argument("--processes", type=int, default=CORES, help="how many parts prepare and compile at once")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"), help="has the lock file, turn")
    parser.add_argument("--quick", action="store_true", help="small tables")
    return parser.parse_args()


def run(options: Namespace) -> tuple[list[Figure], list[str]]:
    """Runs each part in a process of its own, so that a fault costs no other's figures. Gives the failures too."""
    waiting: list[tuple[Any, ...]] = [("heading",), *(("serrate", name) for name in options.models)]
    waiting += [("plain_torch", name, rows) for name in options.models for rows in options.rows]
    waiting += [("lookups",)] * options.lookups
    context, start = get_context("spawn"), time.time()
    running: dict[Any, tuple[tuple[Any, ...], Any]] = {}
    figures, failures = [], []
    try:
        while (waiting or running) and time.time() < options.end:
            while waiting and len(running) < options.processes:
                results, theirs = context.Pipe(duplex=False)
                process = context.Process(target=work, args=(options, waiting[0], theirs))
                process.start()
                theirs.close()
                running[results] = waiting.pop(0), process
            for results in wait(list(running), options.end - time.time()):
                try:
                    result = results.recv()
                except EOFError:
                    part, process = running.pop(results)
                    process.join()
                    failures += [f"{part} failed, with the exit code {process.exitcode}"] * bool(process.exitcode)
                else:
                    figures += [result] * isinstance(result, Figure)
                    print(f"- [{time.time() - start:3.0f} s] {result}", flush=True)
    except KeyboardInterrupt:
        pass
    finally:
        for child in psutil.Process().children(recursive=True):  # compilers among them
            with suppress(psutil.Error):
                child.kill()
    return figures, failures + [f"{part} did not finish" for part in [*(p for p, _ in running.values()), *waiting]]


def main() -> None:
    options = parse()
    options.end = time.time() + options.limit
    options.folder.mkdir(parents=True, exist_ok=True)
    os.environ |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}  # each part has a core
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    say(f"Command: `python -m benchmarks.gpu {shlex.join(sys.argv[1:])}`")
    with TemporaryDirectory() as scratch:
        options.scratch = Path(scratch)
        figures, failures = run(options)
    print()
    show(figures)
    for failure in failures:
        say(f"**{failure}**")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
