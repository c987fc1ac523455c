"""What sharding saves and costs: a 4 GB model in one process, on Ray Serve, and with its tables on shards."""

from argparse import Namespace
from contextlib import suppress
from dataclasses import replace

import psutil

from benchmarks import closed_loop
from benchmarks.memory import MB, Memory, memory_of
from benchmarks.report import Failures, progress, say, table
from benchmarks.servers import CLIENT, Server
from benchmarks.store import Store
from benchmarks.stored import Stored
from benchmarks.workloads import SHAPES, WORKLOADS

SHAPE = replace(SHAPES["multi-hot"], table_rows=302_000)
LOADS = (replace(WORKLOADS["multi-hot"], name="one-row", rows=1), WORKLOADS["multi-hot"])
RAY_ON_LOOPBACK = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


class Deployment(Server):
    """It is never compiled, since a sharded model is not, and so only the tables' place differs."""

    def __init__(self, model: Stored, *flags: str) -> None:
        super().__init__(model)
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray queries cloud metadata addresses
        self._start(
            ["serrate", "serve", str(model.archive), "--port", str(self.port), "--no-compile", *flags],
            RAY_ON_LOOPBACK | {"RAY_worker_niceness": "0"},  # by default its workers give way to the load
            lambda: CLIENT.get(f"{self.url}/health/ready").is_success,
        )

    def stop(self) -> None:
        """Gently at first, so that a local cluster removes its files."""
        processes = self._processes()
        with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
            self._process.terminate()
            self._process.wait(20)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        super().stop()

    def largest_process(self) -> Memory:
        return max((memory_of([process]) for process in self._processes()), key=lambda memory: memory.peak_rss)


def run(options: Namespace, store: Store, failures: Failures) -> None:
    model = store.custom_model("sharding", SHAPE, LOADS)
    tables = len(model.shape.keys) * model.shape.table_rows * model.shape.width * 4
    sharded = f"Ray Serve, {options.shards} shards"
    setups = {
        "one process": ["--workers", "1"],
        "Ray Serve": ["--ray", "local"],
        sharded: ["--ray", "local", "--shards", str(options.shards)],
    }
    rows, peaks = [], {}
    for name, flags in setups.items():
        progress(name)
        with failures.apart(name), Deployment(model, *flags) as server:
            cells = []
            for load in LOADS:
                server.check_scores(load)
                alone, busy = (
                    closed_loop.measure(server.url, model.bodies_file(load), connections, options.seconds)
                    for connections in (1, load.connections)
                )
                if errors := alone.errors + busy.errors:
                    raise RuntimeError(f"{errors} requests got no score")
                cells += [f"{alone.median_ms:.2f}", f"{busy.per_second:,.0f}"]
            peaks[name] = server.largest_process().peak_rss
            rows.append([name, *cells, f"{peaks[name] / MB:,.0f}", f"{peaks[name] / tables:.0%}"])
    say(
        f"A DLRM with {tables / MB:,.0f} MB of tables, and 214 skewed ids a row. Medians are at one connection, and "
        f"rates at {LOADS[0].connections}. Peak RSS covers loading, and counts torch and mapped pages too."
    )
    figures = [f"{load.rows} x 214 ids: {figure}" for load in LOADS for figure in ("median ms", "requests/s")]
    table(["server", *figures, "largest process: peak RSS MB", "of the tables"], rows)
    if sharded in peaks:
        say(f"With shards, the largest process holds {peaks[sharded] / tables:.0%} of the tables.")
