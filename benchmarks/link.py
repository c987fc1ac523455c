"""What an engine process spends on each request outside the model. That caps a GPU, however many fronts feed it."""

import os
import socket
from argparse import Namespace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import thread_time
from unittest.mock import patch

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import closed_loop, report
from benchmarks.servers import CLIENT, Serrate
from benchmarks.store import Store
from benchmarks.workloads import SHAPES, Workload, uniform

SHAPE = SHAPES["dlrm"]
LISTS = {
    length: Workload(f"lists-{length}", "One row in JSON", "dlrm", partial(uniform, length=length), 1)
    for length in (1, 10, 100)
}
FLAGS = "--device", "cpu", "--layout", "split", "--workers", "1", "--threads", "1", "--target-ms", "10000"


def run(options: Namespace, store: Store, _: report.Failures) -> None:
    model, rows = store.custom_model("lists/dlrm", SHAPE, LISTS.values()), []
    with TemporaryDirectory() as folder, patch.dict(os.environ, BENCHMARK_CLOCKS=str(path := Path(folder, "clocks"))):
        clocks = np.memmap(path, np.float64, "w+", shape=3)
        with Serrate(model, *FLAGS, "--import", "benchmarks.engine_clock") as server:
            for length, workload in LISTS.items():
                server.check_scores(workload)
                ids = length * len(SHAPE.keys)
                for connections in options.connections:
                    load = partial(_measure, server, clocks, model.bodies_file(workload), connections, options.seconds)
                    outside, inside, sizes = map(list, zip(*[load() for _ in range(options.rounds)], strict=True))
                    figures = [report.spread(sizes, ".0f"), report.spread(inside, ".1f"), report.spread(outside, ".1f")]
                    rows.append([f"{ids:,}", str(connections), *figures, f"{_one_copy(8 * ids):.1f}"])
    report.say("Microseconds of the engine process's CPU time for each one-row request to the DLRM, from one front.")
    report.table(["ids", "connections", "requests in a batch", "the model", "all else", "one copy of the ids"], rows)


def _measure(server: Serrate, clocks: np.ndarray, bodies: Path, connections: int, seconds: int) -> tuple[float, ...]:
    """Microseconds for each request outside the model and in it, and the requests in a batch."""
    before = np.array([*_batched(server), *clocks])
    sample = closed_loop.measure(server.url, bodies, connections, seconds)
    if sample.errors or not sample.per_second:
        raise RuntimeError(f"requests failed or got no answer: {sample}")
    requests, batches, process, preparing, running = np.array([*_batched(server), *clocks]) - before
    return 1e6 * (process - preparing - running) / requests, 1e6 * (preparing + running) / requests, requests / batches


def _batched(server: Serrate) -> tuple[float, float]:
    """The requests that have run, and their batches."""
    families = text_string_to_metric_families(CLIENT.get(f"{server.url}/metrics").text)
    values = {sample.name: sample.value for family in families for sample in family.samples}
    return values["serrate_batch_requests_sum"], values["serrate_batch_requests_count"]


def _one_copy(size: int) -> float:
    """Microseconds to read that many bytes from a socket, as part of a long message."""
    near, far = socket.socketpair()
    with near, far:
        far.setblocking(False)
        message, memory, read, seconds = bytes(1 << 17), memoryview(bytearray(b"x") * (1 << 23)), 0, 0.0
        for turn in range(256):
            far.send(message)
            start = thread_time()
            read += near.recv_into(memory[turn % 64 * len(message) :])
            seconds += thread_time() - start
    return 1e6 * seconds * size / read
