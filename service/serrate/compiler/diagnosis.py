"""Checks and times every level of a model by itself, beside the exported graph in eager torch. It chooses nothing."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import fx

from serrate.compiler.reading.program import read_program
from serrate.core.rows import FlaggedRows, Rows, Scores
from serrate.core.samples import sample, sharing
from serrate.engine.backends.eager import module_on
from serrate.engine.device import CPU, upload
from serrate.engine.engine import Engine, Staged
from serrate.engine.opening import Opened
from serrate.engine.plan import SHARED_FROM_ROWS, Plan
from serrate.engine.routing import Router
from serrate.engine.tuner import Check
from serrate.errors import DeviceLost
from serrate.graph.inputs import lay_out
from serrate.graph.interpreter import interpret, results_for
from serrate.graph.nodes import INPUT, WEIGHT
from serrate.graph.program import Program
from serrate.graph.pt2.archive import open_archive
from serrate.graph.scores import agree, largest_difference

SIZES = (1, 256, 4096)
EAGER_TORCH = "eager torch"
_SECONDS, _MIN_CALLS = 0.05, 3  # for each figure


class Verdict(StrEnum):
    RIGHT = "right"
    WRONG = "WRONG"
    FAILED = "failed"
    """It raised, or could not be captured."""
    LOST = "FAULTED"
    """The device faulted, and nothing more can be tried."""


@dataclass
class Finding:
    name: str
    verdict: Verdict | None = None
    """None where it was only timed, or is the same as an earlier level."""
    detail: str = ""
    """Its stages, or what went wrong."""
    difference: float = 0.0
    """The largest, from the reference's scores."""
    seconds: dict[int, float] = field(default_factory=dict)
    """For a batch from host to host, by its rows."""


class Diagnosis:
    """The reference is the CPU's: the checks that preparing stored, and the interpreter on larger made-up batches."""

    def __init__(self, opened: Opened) -> None:
        self._opened = opened
        self._batches = [list(_batches(program)) for program in opened.programs]
        self.sizes = [len(rows) for rows, *_ in self._batches[0]]
        """Those that are timed."""

    def eager_torch(self) -> Finding:
        """The exported graph, operator for operator, with one copy to the device for each input."""
        trial, device = Finding(EAGER_TORCH, detail="the graph as it was exported"), self._opened.device
        try:
            with open_archive(self._opened.job.archive, None) as archive:
                program = read_program(archive).program
                runner = _eager_runner(program, device)
                for rows, *_ in self._batches[0]:
                    results_for(program, rows)  # it has no guards, and on a GPU a bad index would be fatal
                    trial.seconds[len(rows)] = _seconds(runner(rows))
        except Exception as error:
            trial.detail = _cause(error)
        return trial

    def levels(self, compiled: bool) -> Iterator[Finding]:
        """The first is the one that a server needs."""
        opened, seen = self._opened, dict[Any, str]()
        for name, recipe in opened.recipes(compiled).items():
            trial, router = Finding(name), Router(opened.programs, {name: recipe}, opened.device)
            try:
                plans = [Plan.of(router.route(number, name)) for number in range(len(opened.programs))]
                if (same := seen.setdefault(tuple(plan.routes[0].methods for plan in plans), name)) != name:
                    trial.detail = "; ".join(filter(None, [f"the same as {same}", router.refusals.get(name)]))
                else:
                    self._try(trial, [Engine(plan, opened.device) for plan in plans])
            except Exception as error:
                trial.verdict = Verdict.LOST if isinstance(error, DeviceLost) else Verdict.FAILED
                trial.detail = _cause(error)
            yield trial
            if trial.verdict is Verdict.LOST:
                return

    def _try(self, trial: Finding, engines: list[Engine]) -> None:
        trial.verdict, trial.detail = Verdict.RIGHT, ", then ".join(map(str, engines[0].plan.routes[0].methods))
        for engine, stored, batches in zip(engines, self._opened.checks, self._batches, strict=True):
            checks = [*(check for check in stored if check.slack is None), *batches]
            checks *= 2  # a graph is captured the first time, and only replayed the second
            tolerance = max(self._opened.tolerance, engine.plan.routes[0].tolerance)
            results = _in_flight(engine, [check.rows for check in checks])
            for (rows, expected, allowed, _), found in zip(checks, results, strict=True):
                trial.difference = max(trial.difference, largest_difference(expected, found))
                if not agree(expected, found, max(tolerance, allowed)):
                    trial.verdict = Verdict.WRONG
                    trial.detail += f"; other scores than the CPU's for a batch of {len(rows)} rows"
                    return
            if failure := engine.plan.routes[0].failure:
                trial.verdict, trial.detail = Verdict.FAILED, failure
                return
        for rows, *_ in self._batches[0]:
            trial.seconds[len(rows)] = _seconds(partial(_in_flight, engines[0], [rows]))


def _batches(program: Program) -> Iterator[Check]:
    """Those that the model scores."""
    signature, rng = program.signature, np.random.default_rng(0)
    for count in sorted(set(map(signature.shapes.nearest, SIZES))):
        if program.shared and count < SHARED_FROM_ROWS:
            continue
        rows = sample(signature, rng, count)
        rows = sharing(rows, signature, program.shared, 2) if program.shared else rows
        with suppress(RuntimeError, IndexError, ValueError, MemoryError):
            yield Check(rows, interpret(program, rows))


def _in_flight(engine: Engine, batches: Sequence[Rows]) -> list[Scores]:
    """With as many at once as the engine takes. Made-up rows may be flagged, and their clamped scores count."""
    staged, scores = deque[Staged](), list[Scores]()
    while len(scores) < len(batches):
        for rows in batches[len(scores) + len(staged) : len(scores) + engine.in_flight]:
            staged.append(engine.prepare(rows))
        try:
            scores.append(engine.run(staged.popleft()))
        except FlaggedRows as flagged:
            scores.append(flagged.scores)
    return scores


def _eager_runner(program: Program, device: torch.device) -> Callable[[Rows], Callable[[], object]]:
    """Laying the rows out as the model's own arguments is not timed."""
    forward, sources = module_on(program.graph, device).forward, program.graph.find_nodes(op="placeholder")
    held = {node: program.weights[node.meta[WEIGHT]] for node in sources if WEIGHT in node.meta}
    moved = {
        id(weight): module_on(weight, device).forward if isinstance(weight, fx.Graph) else upload(weight, device)
        for weight in held.values()
    }

    def run(inputs: dict[fx.Node, torch.Tensor]) -> object:
        with torch.inference_mode():
            tensors, _ = forward(*[inputs[n].to(device) if n in inputs else moved[id(held[n])] for n in sources])
            return [tensor.to(CPU) for tensor in tensors]

    return lambda rows: partial(
        run, {node: torch.tensor(lay_out(node.meta[INPUT], rows)) for node in sources if node not in held}
    )


def _seconds(call: Callable[[], object]) -> float:
    call()
    times = [time.perf_counter()]
    while len(times) <= _MIN_CALLS or times[-1] < times[0] + _SECONDS:
        call()
        times.append(time.perf_counter())
    return float(median(np.diff(times)))


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
