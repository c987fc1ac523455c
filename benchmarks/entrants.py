"""Who is compared, how each peer is started, and the settings that it may be tuned to."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from threading import Lock
from typing import ClassVar

import msgspec
import numpy as np

from benchmarks.flattening import parse
from benchmarks.report import CORES
from benchmarks.servers import CLIENT, Scores, Server
from benchmarks.stored import Stored
from benchmarks.tensors import Layout, Tensors
from benchmarks.workloads import Workload

HEADER_BYTES = 512
"""Of the JSON in front of Triton's binary tensors. It is padded, since wrk sends the same headers with every body."""


@dataclass(frozen=True)
class PeerSettings:
    workers: int = CORES
    threads: int = 1
    batch: int = 1
    wait_ms: float = 0

    def __str__(self) -> str:
        batching = f", batches of {self.batch} within {self.wait_ms:g} ms" if self.batch > 1 else ""
        return f"{self.workers} x {self.threads} threads{batching}"


class Peer(Server):
    """It is suspended between its turns, since some poll while idle, on the cores of whoever is being timed."""

    def __init__(self, model: Stored, workload: Workload, module: str, settings: PeerSettings) -> None:
        super().__init__(model)
        self.workload, self.settings = workload, settings
        variables = asdict(settings) | {"port": self.port, "folder": model.folder, "served": workload.served or ""}
        variables["shape"] = json.dumps(asdict(model.shape))
        body = self.traffic().bodies(workload)[0]
        self._start(
            [f"benchmarks.peers.{module}"],
            {f"BENCHMARK_{name.upper()}": str(value) for name, value in variables.items()} | {"OMP_NUM_THREADS": "1"},
            lambda: len(list(self.home.glob("*.loaded"))) >= settings.workers and bool(self.scores(body)),
        )
        self.set_paused(True)

    @contextmanager
    def awake(self) -> Iterator[None]:
        self.set_paused(False)
        time.sleep(0.05)  # for the timers that fell due
        try:
            yield
        finally:
            self.set_paused(True)


class Triton(Peer):
    """Its clients send ready tensors, so it parses no features at all."""

    route = "/v2/models/model/infer"
    headers: ClassVar[dict[str, str]] = {"Inference-Header-Content-Length": str(HEADER_BYTES)}
    _writing = Lock()  # several start at once

    def traffic(self) -> Stored:
        binary = replace(self.model, folder=self.model.folder / "triton")
        with self._writing:
            if not binary.bodies_file(self.workload).exists():
                binary.folder.mkdir(exist_ok=True)
                layout, bodies = Layout(self.model.shape), self.model.bodies(self.workload)
                binary.write_bodies(self.workload, [_binary_request(layout.stack([parse(body)])) for body in bodies])
        return binary

    def scores(self, body: bytes, route: str = route) -> Scores:
        response = CLIENT.post(self.url + route, content=body, headers=self.headers).raise_for_status()
        data = response.content[int(response.headers["Inference-Header-Content-Length"]) :]
        return (
            np.frombuffer(data, np.float32)
            .reshape(np.shape(self.model.facts[self.workload.name]["expected"][0]))
            .tolist()
        )

    def stop(self) -> None:
        super().stop()
        for region in Path("/dev/shm").glob(f"{self.home.name}*"):
            region.unlink(missing_ok=True)


def _binary_request(tensors: Tensors) -> bytes:
    inputs = [
        {
            "name": name,
            "shape": [1, *array.shape],
            "datatype": "FP32" if array.dtype.kind == "f" else "INT64",
            "parameters": {"binary_data_size": array.nbytes},
        }
        for name, array in tensors.items()
    ]
    outputs = [{"name": "output", "parameters": {"binary_data": True}}]
    header = msgspec.json.encode({"inputs": inputs, "outputs": outputs})
    return header.ljust(HEADER_BYTES) + b"".join(array.tobytes() for array in tensors.values())


@dataclass(frozen=True)
class Entrant:
    title: str
    module: str
    candidates: Callable[[Workload], list[PeerSettings]]
    """The settings that are worth a trial. With none, it sits that workload out."""
    server: type[Peer] = Peer

    def start(self, model: Stored, workload: Workload, settings: PeerSettings) -> Peer:
        return self.server(model, workload, self.module, settings)


def _threaded(workload: Workload) -> list[PeerSettings]:
    """It gives up rate for a large request's latency."""
    return [PeerSettings(workers=1, threads=CORES)] if workload.rows > 1 else []


def _batching(short_ms: float, long_ms: float, workload: Workload) -> list[PeerSettings]:
    if workload.rows > 1 and not workload.served:
        return [PeerSettings(), PeerSettings(batch=2, wait_ms=short_ms)]
    usual = PeerSettings(batch=workload.connections // 2, wait_ms=short_ms)  # so that one fills while another runs
    other = replace(usual, batch=16) if workload.served else replace(usual, workers=1)
    return [usual, replace(usual, wait_ms=long_ms), other, replace(usual, batch=8)]


def _taking_tensors(workload: Workload) -> list[PeerSettings]:
    """The feed's requests are strings, which its clients can't turn into tensors."""
    return [] if workload.served else _batching(0, 1, workload)


PEERS = {
    "fastapi": Entrant("FastAPI + ONNX Runtime", "fastapi_route", lambda _: [PeerSettings()]),
    "fastapi-threads": Entrant("FastAPI + threaded ONNX Runtime", "fastapi_route", _threaded),
    "mosec": Entrant("Mosec + ONNX Runtime", "mosec_server", partial(_batching, 1, 3)),
    "triton": Entrant("Triton + ONNX Runtime", "triton_server", _taking_tensors, Triton),
}
TITLES = {name: peer.title for name, peer in PEERS.items()} | {"serrate": "serrate"}
BASELINE = "baseline"
"""The name of another checkout of serrate, where one takes part."""


def title(name: str, workload: Workload) -> str:
    retrieves = name in PEERS and workload.served in ("retrieval", "feed")
    return TITLES.get(name, name) + " + faiss" * retrieves
