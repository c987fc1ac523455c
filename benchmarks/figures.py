"""The figures that one server collects on one workload."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from statistics import median

from benchmarks import closed_loop
from benchmarks.closed_loop import Sample
from benchmarks.servers import Server
from benchmarks.workloads import Workload

# For each connection. wrk doesn't count what is in flight at the end, which would wrong a slow server in a short run.
FEWEST_ANSWERS = 2
LONGEST_RUN_SECONDS = 4
WARM_UP_SECONDS = 0.2


@dataclass
class Figures:
    """It has a sample for each round that it took part in."""

    server: Server
    workload: Workload
    single: list[Sample] = field(default_factory=list)
    busy: list[Sample] = field(default_factory=list)

    def __post_init__(self) -> None:
        """Check the answers at rest, and again in the full batches of the load that warms the server up."""
        self._body = self.server.traffic().bodies(self.workload)[0]
        with self.server.awake(), ThreadPoolExecutor(1) as pool:
            self.server.check_scores(self.workload)
            warming = pool.submit(self._load, self.workload.connections, WARM_UP_SECONDS)
            time.sleep(WARM_UP_SECONDS / 2)
            self.server.check_scores(self.workload)
            warming.result()

    @property
    def median_ms(self) -> float:
        return median(sample.median_ms for sample in self.single)

    @property
    def busy_rate(self) -> float:
        return median(sample.per_second for sample in self.busy)

    def take_single(self, seconds: float) -> None:
        with self.server.awake():
            self.single.append(self._measure(1, seconds))

    def take_busy(self, seconds: float) -> None:
        with self.server.awake():
            self.busy.append(self._measure(self.workload.connections, seconds))

    def _measure(self, connections: int, seconds: float) -> Sample:
        """A run in which any request fails is no measurement."""
        sample = self._load(connections, seconds)
        if sample.per_second * seconds < FEWEST_ANSWERS * connections and seconds < LONGEST_RUN_SECONDS:
            return self._measure(connections, 2 * seconds)
        if sample.errors or not sample.per_second:
            raise RuntimeError(f"requests failed or got no answer: {sample}")
        return sample

    def _load(self, connections: int, seconds: float) -> Sample:
        server, route = self.server, self.server.route_of(self.workload)
        bodies = server.traffic().bodies_file(self.workload)
        sample = closed_loop.measure(server.url, bodies, connections, seconds, server.headers, route)
        server.scores(self._body, route)  # waits behind the requests that wrk left
        return sample
