"""The figures that one server collects on one workload."""

from dataclasses import dataclass, field
from statistics import median

from benchmarks import closed_loop
from benchmarks.closed_loop import Sample
from benchmarks.servers import Server
from benchmarks.workloads import Workload

# For each connection. wrk doesn't count what is in flight at the end, which would wrong a slow server in a short run.
FEWEST_ANSWERS = 2
LONGEST_RUN_SECONDS = 4


@dataclass
class Figures:
    """It has a sample for each round."""

    server: Server
    workload: Workload
    single: list[Sample] = field(default_factory=list)
    busy: list[Sample] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._body = self.server.traffic().bodies(self.workload)[0]
        with self.server.awake():
            self.server.check_scores(self.workload)

    @property
    def median_ms(self) -> float:
        return median(sample.median_ms for sample in self.single)

    @property
    def busy_rate(self) -> float:
        return median(sample.per_second for sample in self.busy)

    def take_round(self, seconds: int, single_seconds: int = 0) -> None:
        """The run at one connection comes first, and warms the server up."""
        with self.server.awake():
            if single_seconds:
                self.single.append(self._measure(1, single_seconds))
            self.busy.append(self._measure(self.workload.connections, seconds))

    def _measure(self, connections: int, seconds: int) -> Sample:
        """A run in which any request fails is no measurement."""
        server, bodies = self.server, self.server.traffic().bodies_file(self.workload)
        sample = closed_loop.measure(server.url, bodies, connections, seconds, server.headers, server.route)
        server.scores(self._body)  # waits behind the requests that wrk left
        if sample.per_second * seconds < FEWEST_ANSWERS * connections and seconds < LONGEST_RUN_SECONDS:
            return self._measure(connections, 2 * seconds)
        if sample.errors or not sample.per_second:
            raise RuntimeError(f"requests failed or got no answer: {sample}")
        return sample
