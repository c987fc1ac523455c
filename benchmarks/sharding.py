"""What sharding saves and costs: a 4 GB model in one process, on Ray Serve, and with its tables on shards."""

import json
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from multiprocessing import get_context

import numpy as np
import psutil

from benchmarks import closed_loop
from benchmarks.flattening import parse
from benchmarks.memory import MB, Memory, memory_of
from benchmarks.report import Failures, progress, say, table
from benchmarks.servers import CLIENT, RAY_ON_LOOPBACK, Server
from benchmarks.store import Store, Stored
from benchmarks.workloads import SHAPES, WORKLOADS, uniform

SHAPE = replace(SHAPES["multi-hot"], table_rows=302_000)
LOADS = (replace(WORKLOADS["multi-hot"], name="one-row", rows=1), WORKLOADS["multi-hot"])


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
    model = _model(store)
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


def _model(store: Store) -> Stored:
    model = Stored(SHAPE.shrunk() if store.quick else SHAPE, store.folder / "sharding")
    if not (model.folder / "facts.json").exists():
        progress("exporting the model")
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # so that its memory is given back
            pool.submit(_export, model).result()
    return model


def _export(stored: Stored) -> None:
    import serrate
    from benchmarks import models

    shape, model, draw, facts = stored.shape, models.build(stored.shape), np.random.default_rng(0), {}
    stored.folder.mkdir(parents=True, exist_ok=True)
    serrate.export(model, models.arguments(shape, [uniform(shape, 8, draw)]), stored.archive)
    for load in LOADS:
        bodies = [load.body(shape, draw) for _ in range(load.bodies)]
        stored.bodies_file(load).write_bytes(b"".join(b"%d\n%b" % (len(body), body) for body in bodies))
        facts[load.name] = {"expected": [models.scores(model, shape, [parse(body)]) for body in bodies[:8]]}
    (stored.folder / "facts.json").write_text(json.dumps(facts))
