"""Ray Serve with batching, on a cluster of its own."""

import os
import signal
from pathlib import Path

# Without this file, in the scratch HOME that the benchmark gives it, Ray queries cloud metadata addresses.
if not Path.home().joinpath("ray_bootstrap_config.yaml").exists():
    raise SystemExit("start Ray through `python -m benchmarks peers`, which keeps it on loopback")

# Its own settings for throughput, less the two that open more ports.
os.environ.update(
    RAY_SERVE_THROUGHPUT_OPTIMIZED="1", RAY_SERVE_ENABLE_DIRECT_INGRESS="0", RAY_SERVE_USE_GRPC_BY_DEFAULT="0"
)
os.environ.update(RAY_worker_niceness="0")  # by default its workers give way to the load
# It starts beside other servers, and is suspended between its turns.
os.environ.update(
    RAY_raylet_start_wait_time_s="120",
    RAY_health_check_timeout_ms="600000",
    RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S="600",
)

import ray
from ray import serve
from starlette.requests import Request
from starlette.responses import Response

from benchmarks.peers import BATCH, PORT, WORKERS
from benchmarks.peers.scoring import Scorer
from serrate.ray.cluster import keep_replica_on_loopback

QUIET = {"log_level": "WARNING", "enable_access_log": False}


@serve.deployment(num_replicas=WORKERS, max_ongoing_requests=256, logging_config=QUIET, health_check_timeout_s=600)
class Model:
    def __init__(self) -> None:
        keep_replica_on_loopback()
        self._scorer = Scorer()

    @serve.batch(max_batch_size=BATCH, batch_wait_timeout_s=0.001)
    async def answer(self, bodies: list[bytes]) -> list[bytes]:
        return self._scorer.answer(bodies)

    async def __call__(self, request: Request) -> Response:
        return Response(await self.answer(await request.body()), media_type="application/json")


if __name__ == "__main__":
    ray.init(
        address="local",
        num_cpus=max(WORKERS, len(os.sched_getaffinity(0))),
        include_dashboard=False,
        object_store_memory=200 << 20,
        _node_ip_address="127.0.0.1",
        _temp_dir=str(Path.home()),
    )
    serve.start(http_options={"host": "127.0.0.1", "port": PORT}, logging_config=QUIET)
    serve.run(Model.bind(), route_prefix="/predict")
    signal.pause()
