"""What each back end, recipe and pass is worth on the CPU: how much longer a batch takes without it."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import thread_time
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np

from benchmarks.report import Failures, progress, say, table
from benchmarks.store import Store
from serrate.compiler import writing
from serrate.compiler.fetching import fetch
from serrate.compiler.passes import pipeline
from serrate.compiler.passes.driver import Driver
from serrate.core.rows import FlaggedRows, Rows, Scores
from serrate.core.samples import sample, sharing
from serrate.core.settings import Settings
from serrate.engine.device import CPU
from serrate.engine.document import Prepared
from serrate.engine.engine import Engine
from serrate.engine.job import job_for
from serrate.engine.plan import Plan
from serrate.engine.recipes import Recipes
from serrate.engine.route import Route
from serrate.engine.routing import Router
from serrate.engine.tables import PlacedTables
from serrate.graph.program import Program
from serrate.graph.scores import agree

NEEDED = ("remove_writes", "tie_products", "derive_ranges", "find_lookups", "separate_lookups")
"""Passes that a feature or another pass rests on, whatever they do for speed."""
ROWS, WORTH = 256, 1.1
_NO_CACHE: Any = SimpleNamespace(note=lambda _, make: make())  # the variants' stages would have the same names


def run(options: Namespace, _: Store, failures: Failures) -> None:
    say(
        f"Times as long without each part, on one thread: the least processor time in {options.rounds} interleaved "
        f"rounds, for made-up batches of 1 row, of {ROWS}, and of {ROWS} that share a user."
    )
    found: dict[str, list[tuple[float, str, str]]] = defaultdict(list)
    for path in options.archives:
        name = path.parent.name if path.stem == "model" else path.stem
        with failures.apart(str(path)), TemporaryDirectory() as cache:
            costs = list(_Model(path, Path(cache), options).costs())
            progress(f"{name}: {', '.join(f'{part} {ratio:.2f}' for part, ratio, _ in costs if ratio > 1.05)}")
            for part, ratio, batch in costs:
                found[part].append((ratio, name, batch))
    lines = []
    for part, own in sorted(found.items()):
        most = [f"{ratio:.2f} ({name}, {batch})" for ratio, name, batch in sorted(own, reverse=True)[:2] if ratio > 1]
        lines.append([part, str(sum(ratio >= WORTH for ratio, *_ in own)), ", ".join(most)])
    table(["without", f"models that take {WORTH} times as long or more", "the most"], lines)


class _Skipping(Driver):
    """Leaves out one pass, and runs none again on a Program that it has seen."""

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self.skipped, self.effective, self._done = "", dict[str, None](), dict[Any, tuple[Program, Program]]()
        self._started: Program | None = None

    def start(self, program: Program) -> Program:
        self._started = self._started or super().start(program)
        return self._started

    def apply(self, change: Callable[..., Program], program: Program, *options: Any, exact: bool = True) -> Program:
        if change.__name__ == self.skipped:
            return program
        if (key := (change, id(program), repr(options))) not in self._done:
            self._done[key] = program, (changed := super().apply(change, program, *options, exact=exact))
            if not self.skipped and str(changed.graph) != str(program.graph):
                self.effective[change.__name__] = None
        return self._done[key][1]


class _Model:
    def __init__(self, path: Path, cache: Path, options: Namespace) -> None:
        self._options, self._drivers = options, list[_Skipping]()
        job = job_for(path, Settings(device="cpu", threads=1, cache_dir=cache))
        with self._driving(), patch.object(writing, "optimise", wraps=pipeline.optimise) as optimise:
            entry = fetch(job)
        self._optimise = partial(pipeline.optimise, *optimise.call_args.args, **optimise.call_args.kwargs)
        prepared = Prepared.read(entry.document, entry.memory)
        jobs = {"": job, " (with no extension)": replace(job, settings=replace(job.settings, native=False))}
        tables = PlacedTables(prepared.document.tables, prepared.matrices)
        self._hosts = {host: partial(Recipes, own, _NO_CACHE, prepared, CPU, [], tables) for host, own in jobs.items()}
        self._programs, signature = self._without(""), prepared.document.signature
        many = sample(signature, np.random.default_rng(0), ROWS)
        self._batches = {"1 row": sample(signature, np.random.default_rng(0), 1), f"{ROWS} rows": many}
        for program in self._programs[1:2]:
            self._batches["shared"] = sharing(many, signature, program.shared, 1)
        first = self._routes(self._programs[:1], "", ["eager"])[0][1]
        self._expected = {batch: _scores(_engine(first), rows) for batch, rows in self._batches.items()}

    def costs(self) -> Iterator[tuple[str, float, str]]:
        """Each part, how many times as long a batch takes without it, and the batch for which that is the most."""
        for host in self._hosts:
            routes, ratios, winners = self._routes(self._programs, host), defaultdict(list), {}
            for batch in self._batches:
                seconds = self._seconds([route for _, route in routes], batch)
                winners[batch] = min(routes, key=lambda pair: seconds[pair[1]])
                others = {f"recipe `{name}`": [r for n, r in routes if n != name] for name, _ in routes}
                others["back end `onnx`"] = [r for _, r in routes if all(m.backend != "onnx" for m in r.methods)]
                for part, left in others.items():
                    ratios[part + host].append((min(map(seconds.__getitem__, left)) / min(seconds.values()), batch))
            yield from ((part, *max(own)) for part, own in ratios.items())
            if not host:
                yield from self._costs_of_passes(winners)

    def _costs_of_passes(self, winners: dict[str, tuple[str, Route]]) -> Iterator[tuple[str, float, str]]:
        for name in [name for name in self._drivers[0].effective if name not in NEEDED]:
            routes = [route for _, route in self._routes(self._without(name), "", {n for n, _ in winners.values()})]
            ratios = []
            for batch, (_, winner) in winners.items():
                seconds = self._seconds([winner, *routes], batch)
                ratios.append((min(map(seconds.__getitem__, routes)) / seconds[winner], batch))
            yield f"pass `{name}`", *max(ratios)

    def _without(self, name: str) -> Sequence[Program]:
        """Its passes go unchecked, since each timed route's scores are compared."""
        driver = self._drivers[0]
        driver.skipped = name
        with self._driving(), patch.object(driver.reference, "confirms", return_value=True):
            return self._optimise().programs[:2]

    def _driving(self) -> Any:
        def driver(*given: Any) -> Driver:
            self._drivers = self._drivers or [_Skipping(*given)]
            return self._drivers[0]

        return patch.object(pipeline, "Driver", driver)

    def _routes(self, programs: Sequence[Program], host: str, names: Iterable[str] = ()) -> list[tuple[str, Route]]:
        """Recipes that come to the same thing have one route."""
        router, distinct = Router(programs, self._hosts[host]().candidates(False), CPU), dict[Any, Route]()
        pairs = [(name, router.route(at, name)) for at in range(len(programs)) for name in names or router.recipes]
        return [(name, distinct.setdefault((route.program.shared, route.methods), route)) for name, route in pairs]

    def _seconds(self, routes: list[Route], batch: str) -> dict[Route, float]:
        """Infinite for a route that can't take the batch. One that is far behind gets no more rounds."""
        rows, seconds = self._batches[batch], dict.fromkeys(routes, np.inf)
        engines = {route: _engine(route) for route in routes if route.program.shared <= rows.shared}
        for engine in engines.values():
            if not agree(self._expected[batch], _scores(engine, rows), 1e-3):
                raise RuntimeError(f"a route gives other scores for {batch}")
        for _ in range(self._options.rounds):
            for route, engine in engines.items():
                times = [thread_time()]
                while len(times) < 3 or times[-1] - times[0] < self._options.seconds:  # the first call is cold
                    _scores(engine, rows)
                    times.append(thread_time())
                seconds[route] = min(seconds[route], *np.diff(times))
            engines = {route: own for route, own in engines.items() if seconds[route] < 3 * min(seconds.values())}
        return seconds


def _engine(route: Route) -> Engine:
    return Engine(Plan.of(route))


def _scores(engine: Engine, rows: Rows) -> Scores:
    try:
        return engine.score(rows)
    except FlaggedRows as flagged:
        return flagged.scores
