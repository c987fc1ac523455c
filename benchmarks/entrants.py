"""Who is compared, and the figures that each one collects on a workload."""

from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median

from benchmarks import closed_loop
from benchmarks.closed_loop import Sample
from benchmarks.servers import Peer, Serrate, Server
from benchmarks.store import Stored
from benchmarks.workloads import Workload

# For each connection. wrk doesn't count what is in flight at the end, which would wrong a slow server in a short run.
FEWEST_ANSWERS = 2
LONGEST_RUN_SECONDS = 4


@dataclass(frozen=True)
class Entrant:
    title: str
    start: Callable[[Stored, int | None], Server]
    """From a model and a number of workers."""
    eager: bool = False
    tuned: bool = True


def _peer(module: str, engine: str = "eager") -> Callable[[Stored, int | None], Server]:
    return lambda model, workers: Peer(model, module, engine, workers or 1)


ENTRANTS = {
    "fastapi": Entrant("FastAPI route", _peer("fastapi_route"), eager=True),
    "ray": Entrant("Ray Serve", _peer("ray_server"), eager=True),
    "litserve": Entrant("LitServe", _peer("litserve_server"), eager=True),
    "mosec": Entrant("Mosec", _peer("mosec_server"), eager=True),
    "mosec-serrate": Entrant("Mosec around serrate's engine", _peer("mosec_server", "serrate")),
    "serrate": Entrant("serrate, default settings", lambda model, _: Serrate(model), tuned=False),
    "serrate-tuned": Entrant("serrate, best `--workers`", lambda model, n: Serrate(model, "--workers", str(n))),
}


@dataclass
class Figures:
    """One server's on one workload, with a sample for each round."""

    server: Server
    workers: int | None
    workload: Workload
    single: list[Sample] = field(default_factory=list)
    busy: list[Sample] = field(default_factory=list)
    limited: list[Sample] = field(default_factory=list)
    """Under the p99 limit, unless even one connection is past it."""

    @property
    def median_ms(self) -> float:
        return median(sample.median_ms for sample in self.single)

    @property
    def busy_rate(self) -> float:
        return median(sample.per_second for sample in self.busy)

    @property
    def limited_rate(self) -> float:
        return median(sample.per_second for sample in self.limited)

    def trial(self, seconds: int) -> float:
        with self.server.awake():
            self.server.check_scores(self.workload)
            return self._measure(self.workload.connections, seconds).per_second

    def take_round(self, seconds: int, single_seconds: int) -> None:
        limit = self.workload.p99_limit_ms
        with self.server.awake():
            single = self._measure(1, single_seconds)
            limited = busy = self._measure(self.workload.connections, seconds)
            while limited.p99_ms > limit and limited.connections > 1:
                fewer = int(limited.connections * min(0.75, 0.9 * limit / limited.p99_ms))
                limited = self._measure(fewer, seconds) if fewer > 1 else single
        self.single.append(single)
        self.busy.append(busy)
        if single.p99_ms <= limit and single.per_second > limited.per_second:  # large batches may cost more a row
            limited = single
        self.limited.append(limited)

    def _measure(self, connections: int, seconds: int) -> Sample:
        """A run in which any request fails is no measurement."""
        model = self.server.model
        sample = closed_loop.measure(self.server.url, model.bodies_file(self.workload), connections, seconds)
        self.server.scores(model.bodies(self.workload)[0])  # waits behind the requests that wrk left
        if sample.per_second * seconds < FEWEST_ANSWERS * connections and seconds < LONGEST_RUN_SECONDS:
            return self._measure(connections, 2 * seconds)
        if sample.errors or not sample.per_second:
            raise RuntimeError(f"requests failed or got no answer: {sample}")
        return sample
