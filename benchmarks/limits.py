"""What no server can pass on this machine: the rate of one that does nothing, and the peak of a matrix product."""

import os
import subprocess
import sys
from pathlib import Path
from time import thread_time

import numpy as np

from benchmarks import closed_loop
from benchmarks.figures import Figures
from benchmarks.report import CORES, say, table
from benchmarks.servers import CLIENT, ROOT, Server
from benchmarks.stored import Stored

SECONDS, SIDE = 0.3, 1024


class Nothing(Server):
    def __init__(self, model: Stored) -> None:
        super().__init__(model)
        source, program = Path(__file__).parent / "peers/nothing.c", self.home / "nothing"
        subprocess.run(["cc", "-O2", source, "-o", program], check=True)
        self._spawn([str(program), str(self.port)], {}, lambda: CLIENT.get(self.url).is_success)


class Limits:
    def __init__(self) -> None:
        variables = os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
        self._peak = float(subprocess.check_output([sys.executable, "-m", __name__], env=variables, cwd=ROOT))
        self._lines: list[list[str]] = []

    def add(self, ours: Figures) -> None:
        model, workload, rate = ours.server.model, ours.workload, ours.busy_rate
        with Nothing(model) as server:
            idle = closed_loop.measure(server.url, model.bodies_file(workload), workload.connections, SECONDS)
        flops = model.flops[workload.name]
        shares = f"{rate / idle.per_second:.0%}", f"{rate * flops / (CORES * self._peak):.0%}"
        self._lines.append(
            [workload.name, f"{rate:,.0f}", f"{idle.per_second:,.0f}", shares[0], f"{flops / 1e6:,.2f}", shares[1]]
        )

    def summarise(self) -> None:
        say("### Limits")
        say(
            f"A C server that does nothing takes the same load for {SECONDS} s. One core's float32 matrix product "
            f"peaks at {self._peak / 1e9:.0f} GFLOP/s, and the last column is of {CORES} cores. The FLOPs are those "
            "of the matrix products in the peers' model, so a server that does less arithmetic can pass 100%."
        )
        header = ["workload", "serrate, requests/s", "doing nothing", "serrate's share"]
        table([*header, "MFLOP a request", "serrate's share of the peak"], self._lines)


def _peak_flops() -> float:
    """The best of many products by NumPy's BLAS, in this thread."""
    matrix, product = np.random.default_rng(0).random((2, SIDE, SIDE), np.float32)
    seconds = []
    for _ in range(20):
        start = thread_time()
        np.matmul(matrix, matrix, out=product)
        seconds.append(thread_time() - start)
    return 2 * SIDE**3 / min(seconds)


if __name__ == "__main__":
    print(_peak_flops())
