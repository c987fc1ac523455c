"""Checks routes against known scores, and times them. It chooses nothing.

The tuner, the fallback chain, a retrieval's routes, the warm-up and `serrate doctor` all measure with it.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import StrEnum
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from serrate.core.rows import Array, FlaggedRows, Rows, Scores
from serrate.core.samples import fitted, sample_lengths, sample_rows, sharing
from serrate.engine.device import CPU
from serrate.engine.engine import Engine, Staged
from serrate.engine.fallbacks import EAGER
from serrate.engine.plan import SHARED_FROM_ROWS, Plan
from serrate.engine.routing import Recipe, Router
from serrate.errors import DeviceLost, LoadError
from serrate.graph.program import Program
from serrate.graph.scores import TOLERANCE, agree, largest_difference, within

Key = TypeVar("Key")

REFUSED = RuntimeError, IndexError, ValueError, MemoryError  # what a model raises on rows that it does not take
BRIEF_SECONDS = 0.001  # a shorter run is much slowed by what other candidates left in the caches, so it is made twice
_LISTS = ((2, 1.0), (40, 1.0), (2, 0.2))  # the longest, and the share that is not emptied
_MIN_TURNS, _MAX_TURNS = 3, 12
_RACE_SECONDS = 0.04  # after which a race takes only the turns that it must
_IN_REACH = 3.0, 1.6, 1.25  # after each turn, how many times the best a candidate may take and stay in the race


class Check(NamedTuple):
    """Rows, and the scores that they should get."""

    rows: Rows
    scores: Scores
    tolerance: float = 0.0
    """Where the scores come from another host, how far they may be off."""
    slack: dict[str, Array] | None = None
    """For extreme rows: how far float32 rounding on this host's CPU can move each score."""

    def admits(self, found: Scores, tolerance: float) -> bool:
        """Extreme rows say nothing where a lower precision is allowed."""
        if self.slack is None:
            return agree(self.scores, found, max(tolerance, self.tolerance))
        return tolerance > TOLERANCE or within(self.scores, found, self.slack)


class Verdict(StrEnum):
    RIGHT = "right"
    WRONG = "WRONG"
    FAILED = "failed"
    """It raised, or could not be captured."""
    LOST = "FAULTED"
    """The device faulted. The verifier raises `DeviceLost` for that, since nothing more can be tried."""


class Finding(NamedTuple):
    verdict: Verdict = Verdict.RIGHT
    cause: str = ""
    """What went wrong. It is empty only where the verdict is `RIGHT`."""
    difference: float = 0.0
    """The most that a score of an ordinary row was off."""

    def then(self, later: "Finding") -> "Finding":
        """What both come to."""
        return (self if self.cause else later)._replace(difference=max(self.difference, later.difference))


class Choice(NamedTuple):
    """Names one of a router's routes."""

    program: int
    recipe: str


class Timing(NamedTuple):
    """Of one batch, in seconds."""

    launching: float
    running: float
    staged: Staged

    @property
    def host_to_host(self) -> float:
        return self.launching + self.running


class Verifier:
    """For one router's routes. It remembers what it has found, so a route that fails once stays failed.

    `checks` has some for each program. Made-up batches get their scores from the `reference`, or else from `eager`,
    the recipe of torch's own operators.
    """

    def __init__(
        self,
        router: Router,
        eager: Recipe,
        checks: Sequence[Sequence[Check]],
        tolerance: float,
        reference: Callable[[Program, Rows], Scores] | None = None,
    ) -> None:
        self.router, self._checks, self._tolerance, self._reference = router, checks, tolerance, reference
        self._eager = Router(router.programs, {EAGER: eager}, router.device)
        self.clock = steadiest_clock(router.device)
        self.findings: dict[Choice, Finding] = {}
        self._compared: set[tuple[Choice, int, int]] = set()
        self._batches: dict[tuple[int, int], list[Check]] = {}
        self._extremes: dict[int, list[Check]] = {}

    def check(self, choice: Choice) -> Finding:
        """Holds a route to its program's stored checks."""
        if choice not in self.findings:
            try:
                engine, checks = self._engine(choice), _ordinary(self._checks[choice.program])
            except DeviceLost:
                raise
            except Exception as error:
                self.findings[choice] = Finding(Verdict.FAILED, cause_of(error))
            else:
                route = engine.plan.routes[0]
                if not route.tolerance and any(method.backend != EAGER for method in route.methods):
                    checks += self._extreme_checks(choice.program)
                self.findings[choice] = verify(engine, checks, self._tolerance)
        return self.findings[choice]

    def compare(self, choice: Choice, kind: int, size: int) -> Finding:
        """Holds a route also to the made-up `batches` of that kind and size."""
        if not (finding := self.check(choice)).cause and (choice, kind, size) not in self._compared:
            self._compared.add((choice, kind, size))
            finding = finding.then(verify(self._engine(choice), self.batches(kind, size), self._tolerance))
        self.findings[choice] = finding
        return finding

    def examine(self, recipe: str, sizes: Sequence[int]) -> Finding:
        """Checks a recipe's route for each program, at those sizes too. A failed capture counts against it."""
        finding = Finding()
        for number in range(len(self.router.programs)):
            finding = finding.then(self.check(choice := Choice(number, recipe)))
            for size in self.sizes(number, sizes):
                finding = finding.then(self.compare(choice, number, size))
            if not finding.cause and (failure := self.router.route(*choice).failure):
                finding = finding.then(Finding(Verdict.FAILED, failure))
            if finding.cause:
                break
        return finding

    def sizes(self, kind: int, wanted: Sequence[int]) -> list[int]:
        """The nearest that the program of that number takes."""
        nearest = self.router.programs[kind].signature.shapes.nearest
        return sorted({nearest(size) for size in wanted if not kind or size >= SHARED_FROM_ROWS})

    def batches(self, kind: int, size: int) -> list[Check]:
        """For the program of that number: with short, long and mostly empty lists, those that the model scores."""
        if (kind, size) not in self._batches:
            program, found = self.router.programs[kind], list[Check]()
            for rows in _made_up(program, size):
                with suppress(*REFUSED):
                    scores = self._reference(program, rows) if self._reference else self._eager_scores(rows)
                    found.append(Check(rows, scores))
            self._batches[kind, size] = found
        return self._batches[kind, size]

    def time(self, choice: Choice, rows: Rows) -> Timing:
        return time_batch(self._engine(choice), rows, self.clock)

    def rescored(self) -> list[list[Check]]:
        """Its ordinary checks, with the scores that torch's own operators give now."""
        return [[Check(each.rows, self._eager_scores(each.rows)) for each in _ordinary(own)] for own in self._checks]

    def _extreme_checks(self, number: int) -> list[Check]:
        """A GPU's last bits are not the CPU's, and may flip a step. So there, they count where eager torch passes."""
        if number not in self._extremes:
            checks = [check for check in self._checks[number] if check.slack is not None]
            if self.router.device != CPU:
                eager = self._engine(Choice(number, EAGER), self._eager)
                checks = [check for check in checks if not verify(eager, [check], self._tolerance).cause]
            self._extremes[number] = checks
        return self._extremes[number]

    def _eager_scores(self, rows: Rows) -> Scores:
        return next(scores_of(self._engine(Choice(0, EAGER), self._eager), [rows]))

    def _engine(self, choice: Choice, router: Router | None = None) -> Engine:
        return Engine(Plan.of((router or self.router).route(*choice)), self.router.device)


def verify(engine: Engine, checks: Sequence[Check], tolerance: float) -> Finding:
    """Whether an engine of one route gives those scores. It raises only `DeviceLost`."""
    tolerance, difference = max(tolerance, engine.plan.routes[0].tolerance), 0.0
    checks = [*checks, *checks] if engine.buckets else checks  # a graph must still be right after others have run
    try:
        for check, found in zip(checks, scores_of(engine, [check.rows for check in checks]), strict=True):
            if check.slack is None:
                difference = max(difference, largest_difference(check.scores, found))
            if not check.admits(found, tolerance):
                rows = f"{len(check.rows)} {'ordinary' if check.slack is None else 'extreme'} rows"
                return Finding(Verdict.WRONG, f"it gave other scores for a batch of {rows}", difference)
    except DeviceLost:
        raise
    except Exception as error:
        return Finding(Verdict.FAILED, cause_of(error), difference)
    return Finding(difference=difference)


def scores_of(engine: Engine, batches: Sequence[Rows]) -> Iterator[Scores]:
    """With as many in flight as the engine takes, as in a server."""
    staged = deque[Staged]()
    for done in range(len(batches)):
        staged += map(engine.prepare, batches[done + len(staged) : done + engine.in_flight])
        yield _run(engine, staged.popleft())


def time_batch(engine: Engine, rows: Rows, clock: Callable[[], float] = time.perf_counter) -> Timing:
    start, staged, launched = clock(), engine.prepare(rows), clock()
    _run(engine, staged)
    return Timing(launched - start, clock() - launched, staged)


def race(
    timers: Mapping[Key, Callable[[Rows], float]], batches: Sequence[Rows], clock: Callable[[], float]
) -> dict[Key, float]:
    """Each candidate's least seconds for a batch. They are timed in rotation, with extra runs where they are close."""

    def seconds_of(timer: Callable[[Rows], float]) -> float:
        """The geometric mean. In a plain sum, the longest lists would decide for all."""
        return float(np.prod([timer(rows) for rows in batches]) ** (1 / len(batches)))

    seconds, end = dict.fromkeys(timers, np.inf), clock() + _RACE_SECONDS
    for turn in range(_MAX_TURNS):
        for key, timer in timers.items():
            if (taken := seconds_of(timer)) * len(batches) < BRIEF_SECONDS:
                taken = min(taken, seconds_of(timer))
            seconds[key] = min(seconds[key], taken)
        reach = _IN_REACH[min(turn, len(_IN_REACH) - 1)] * min(seconds.values())
        timers = {key: timer for key, timer in timers.items() if seconds[key] <= reach}
        if len(timers) == 1 < len(seconds) or (turn + 1 >= _MIN_TURNS and clock() > end):
            break
    return seconds


def steadiest_clock(device: torch.device) -> Callable[[], float]:
    """Where one thread does all the work, its own time leaves out other processes' turns."""
    return time.thread_time if device == CPU and torch.get_num_threads() == 1 else time.perf_counter


def cause_of(error: Exception) -> str:
    """On one line."""
    text = " ".join(str(error).split())
    return text if isinstance(error, LoadError) else f"{type(error).__name__}: {text:.300}"


def _run(engine: Engine, staged: Staged) -> Scores:
    """Made-up rows may well be flagged, and their clamped scores compare all the same."""
    try:
        return engine.run(staged)
    except FlaggedRows as flagged:
        return flagged.scores


def _ordinary(checks: Sequence[Check]) -> list[Check]:
    return [check for check in checks if check.slack is None]


def _made_up(program: Program, size: int) -> Iterator[Rows]:
    signature, rng = program.signature, np.random.default_rng(size)
    for longest, filled in _LISTS[: None if signature.sparse else 1]:
        lengths = sample_lengths(signature, rng, size, min(longest, max(2, 1000 // (1 + len(signature.sparse)))))
        rows = sample_rows(signature, rng, fitted(signature, rng, lengths * (rng.random(lengths.shape) < filled)))
        yield sharing(rows, signature, program.shared, 1) if program.shared else rows
