"""Mosec with one batching stage. A stage for decoding would only add a hop on so few cores."""

import os

os.environ.update(
    MOSEC_ADDRESS="127.0.0.1", MOSEC_PORT=os.environ["BENCHMARK_PORT"], MOSEC_TIMEOUT="60000", MOSEC_LOG_LEVEL="warning"
)

from mosec import Server, Worker

from benchmarks.peers import BATCH, WAIT_MS, WORKERS
from benchmarks.peers.scoring import load_answerer


class Inference(Worker):
    def __init__(self) -> None:
        super().__init__()
        self._answer = load_answerer()

    def deserialize(self, data: bytes) -> bytes:
        return data

    def forward(self, data: bytes | list[bytes]) -> bytes | list[bytes]:
        return self._answer(data) if BATCH > 1 else self._answer([data])[0]

    def serialize(self, data: bytes) -> bytes:
        return data


if __name__ == "__main__":
    server = Server()
    server.append_worker(
        Inference, num=WORKERS, max_batch_size=BATCH, max_wait_time=max(1, int(WAIT_MS)), route="/predict"
    )
    server.run()
