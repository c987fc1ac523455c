"""Checks whole routes against known scores, times them, and so chooses one for each kind of batch."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec
import numpy as np
import torch

from serrate.core.rows import Array, FlaggedRows, Rows, Scores
from serrate.core.samples import fitted, sample_lengths, sample_rows, sharing
from serrate.engine.engine import Engine
from serrate.engine.fallbacks import EAGER
from serrate.engine.plan import SHARED_FROM_ROWS, SIZE_CLASSES, Plan
from serrate.engine.route import Method, Route
from serrate.engine.routing import Router
from serrate.errors import DeviceLost, LoadError
from serrate.graph.scores import TOLERANCE, agree, largest_difference, within

_SIZES = (1, 4, 16, 64, 256, 1024)
_TRIAL_SIZES = (1, 32)
_LISTS = ((2, 1.0), (40, 1.0), (2, 0.2))  # the longest, and the share that is not emptied
_MIN_TURNS, _MAX_TURNS = 3, 12
_RACE_SECONDS = 0.04  # at one size, after which only the turns that must be are taken
_BRIEF_SECONDS = 0.001  # a shorter run is much slowed by what other candidates left in the caches, so it is made twice
_IN_REACH = 3.0, 1.6, 1.25  # after each turn, how many times the best a candidate may take and stay in the race
_LONG_ENOUGH_SECONDS = 0.005  # larger batches are taken to go the same way
_HOPELESS = 2.5  # times the best, in a batch so long that fixed costs are not the cause
_MAX_SECONDS_WITH_THE_GIL = 0.005  # a kernel that holds it holds up the event loop too
_CLEAR_GAIN = 0.97
REFUSED = RuntimeError, IndexError, ValueError, MemoryError  # what a model raises on rows that it does not take
OTHER_SCORES = "it gave other scores"


class Check(NamedTuple):
    rows: Rows
    scores: Scores
    tolerance: float = 0.0
    """Where the scores come from another host, how far they may be off."""
    slack: dict[str, Array] | None = None
    """For rows of wild numbers: how far float32 rounding on this host's CPU can move each score."""

    def admits(self, found: Scores, tolerance: float) -> bool:
        """Wild rows say nothing where a lower precision is allowed."""
        if self.slack is None:
            return agree(self.scores, found, max(tolerance, self.tolerance))
        return tolerance > TOLERANCE or within(self.scores, found, self.slack)


class Choice(NamedTuple):
    program: int
    recipe: str


class Tuning(msgspec.Struct):
    choices: list[list[Choice]]
    """For each program's kind of batch, by size class. A shared kind may be better off with the first program."""
    failures: dict[str, str]
    """Why a recipe or a level was dropped: it raised, or gave other scores."""
    refusals: dict[str, str] = {}
    """Why a recipe leaves some layers to other back ends than its main one."""
    difference: float | None = None
    """The most that a chosen route of lower precision moved a score, if one was chosen."""


class _Differs(Exception):
    def __init__(self, choice: Choice, cause: str) -> None:
        self.choice, self.cause = choice, cause


class Tuner:
    """`checks` has some for each of the router's programs. The first recipe is the fallback, and must pass them."""

    def __init__(
        self,
        router: Router,
        checks: Sequence[Sequence[Check]],
        tolerance: float,
        clock: Callable[[], float] | None = None,
    ) -> None:
        self._router, self._checks, self._tolerance = router, checks, tolerance
        alone = router.device.type == "cpu" and torch.get_num_threads() == 1  # then other processes' turns don't count
        self._clock = clock or (time.thread_time if alone else time.perf_counter)
        self._verified: set[Choice] = set()
        self._wrong: set[Choice] = set()
        self._moved: dict[Choice, float] = {}

    def tune(self, always_hoist: bool = False) -> Tuning:
        """Raises `LoadError` if not even the first recipe gives the right scores."""
        tuning = Tuning([], {}, self._router.refusals)
        while len(tuning.choices) < len(self._router.programs):
            number = len(tuning.choices)
            plain, own = self._working(0, tuning.failures), self._working(number, tuning.failures) if number else []
            try:
                tuning.choices.append(self._fastest_by_size(number, own if own and always_hoist else [*plain, *own]))
            except _Differs as wrong:  # it may have been chosen for other batches already
                tuning.failures[wrong.choice.recipe], tuning.choices = wrong.cause, []
                self._wrong.add(wrong.choice)
        moved = [self._moved[choice] for choices in tuning.choices for choice in choices if choice in self._moved]
        tuning.difference = max(moved, default=None)
        return tuning

    def plan(self, tuning: Tuning) -> Plan:
        """Raises `LoadError` if a chosen route does not give the right scores in this process."""
        routes = [tuple(map(self._checked, choices)) for choices in tuning.choices]
        shared = [program.shared for program in self._router.programs]
        return Plan(routes[0], tuple(zip(shared[1:], routes[1:], strict=True)))

    def rescored(self) -> list[list[Check]]:
        """Its checks, with the scores that the first recipe gives now."""
        engine = self._engine(Choice(0, next(iter(self._router.recipes))))
        tame = ([check.rows for check in own if check.slack is None] for own in self._checks)
        return [[Check(rows, _scores(engine, rows)) for rows in own] for own in tame]

    def trial(self, name: str) -> str | None:
        """Why a recipe can't be used, by the checks and a comparison with the first recipe. Raises as `tune` does."""
        failures: dict[str, str] = {}
        first = Choice(0, next(iter(self._router.recipes)))
        for number in range(len(self._router.programs)):
            self._working(number, failures)
            if name in failures:
                return failures[name]
            choice = Choice(number, name)
            try:
                for batches in self._batches(number, self._engine(first), _TRIAL_SIZES) if name != first.recipe else ():
                    self._compare([choice], batches)
            except _Differs as wrong:
                return wrong.cause
            if failure := self._router.route(*choice).failure:
                return failure
        return None

    def _checked(self, choice: Choice) -> Route:
        if choice in self._wrong or not (
            choice in self._verified or self._passes(choice, self._checks[choice.program])
        ):
            raise LoadError(OTHER_SCORES)
        self._verified.add(choice)
        return self._router.route(*choice)

    def _passes(self, choice: Choice, checks: Sequence[Check]) -> bool:
        engine, reduced = self._engine(choice), self._router.route(*choice).tolerance
        # Eager torch is what the others are held to, and a GPU's last bits are not the CPU's.
        takes_wild = self._router.device.type == "cpu" and choice.recipe != EAGER and not reduced
        for check in (check for check in checks if takes_wild or check.slack is None):
            if not check.admits(found := _scores(engine, check.rows), max(self._tolerance, reduced)):
                return False
            if reduced:
                self._moved[choice] = max(self._moved.get(choice, 0.0), largest_difference(check.scores, found))
        return True

    def _working(self, number: int, failures: dict[str, str]) -> list[Choice]:
        """Those of a program's routes that are right, and differ from each other."""
        found: dict[tuple[Method, ...], Choice] = {}
        for at, name in enumerate(self._router.recipes):
            try:
                found.setdefault(self._checked(choice := Choice(number, name)).methods, choice)
            except DeviceLost:
                raise
            except Exception as error:
                cause = _cause(error)
                if not number and not at:
                    raise LoadError(f"on {self._router.device}, with the back end {name}, {cause}") from error
                failures.setdefault(name, cause)
        return list(found.values())

    def _fastest_by_size(self, number: int, candidates: list[Choice]) -> list[Choice]:
        """Each measured size stands for the classes up to twice as large. Raises `_Differs`."""
        steps = {choice: self._router.route(*choice).steps for choice in candidates}
        yielding = [
            choice for choice in candidates if not any(step.kernel.holds_gil for step in steps[choice])
        ] or candidates
        chosen, beyond, reference = list[Choice](), candidates[0], candidates[0]
        for batches in self._batches(number, self._engine(reference)) if len(candidates) > 1 else ():
            count = len(batches[0].rows)
            self._compare([choice for choice in candidates if choice != reference], batches)
            seconds = self._times(candidates, [check.rows for check in batches])
            brief = [c for c in candidates if c in yielding or seconds[c] < _MAX_SECONDS_WITH_THE_GIL * len(batches)]
            beyond = _fastest([choice for choice in candidates if choice in yielding], seconds)
            chosen += [_fastest(brief, seconds)] * (count.bit_length() + 1 - len(chosen))
            if min(seconds.values()) > _LONG_ENOUGH_SECONDS * len(batches):
                break
            if seconds[beyond] > _BRIEF_SECONDS * len(batches):
                candidates = [choice for choice in candidates if seconds.get(choice, 0) <= _HOPELESS * seconds[beyond]]
        return [*chosen, *[beyond] * SIZE_CLASSES][:SIZE_CLASSES]

    def _batches(self, number: int, reference: Engine, sizes: Sequence[int] = _SIZES) -> Iterator[list[Check]]:
        """For each size, with short, long and mostly empty lists, those that the model scores."""
        program, rng = self._router.programs[number], np.random.default_rng(0)
        signature, sizes = program.signature, [size for size in sizes if not number or size >= SHARED_FROM_ROWS]
        for count in sorted({signature.shapes.nearest(size + size // 2) for size in sizes}):
            batches = []
            for longest, filled in _LISTS[: None if signature.sparse else 1]:
                lengths = sample_lengths(
                    signature, rng, count, min(longest, max(2, 1000 // (1 + len(signature.sparse))))
                )
                lengths = fitted(signature, rng, lengths * (rng.random(lengths.shape) < filled))
                rows = sample_rows(signature, rng, lengths)
                rows = sharing(rows, signature, program.shared, 1) if number else rows
                with suppress(*REFUSED):
                    batches.append(Check(rows, _scores(reference, rows)))
            if batches:
                yield batches

    def _compare(self, choices: list[Choice], batches: list[Check]) -> None:
        for choice in choices:
            try:
                passes = self._passes(choice, batches)
            except REFUSED as error:
                raise _Differs(choice, _cause(error)) from None
            if not passes:
                raise _Differs(choice, OTHER_SCORES)

    def _times(self, choices: list[Choice], batches: list[Rows]) -> dict[Choice, float]:
        """The least of each one's seconds. They take turns, and the closer a candidate is, the more it gets."""
        engines, seconds = {choice: self._engine(choice) for choice in choices}, dict.fromkeys(choices, np.inf)
        end = self._clock() + _RACE_SECONDS
        for turn in range(_MAX_TURNS):
            for choice, engine in engines.items():
                if (first := self._time(engine, batches)) < _BRIEF_SECONDS:
                    first = min(first, self._time(engine, batches))
                seconds[choice] = min(seconds[choice], first)
            reach = _IN_REACH[min(turn, len(_IN_REACH) - 1)] * min(seconds.values())
            engines = {choice: engine for choice, engine in engines.items() if seconds[choice] <= reach}
            if len(engines) == 1 or (turn + 1 >= _MIN_TURNS and self._clock() > end):
                break
        return seconds

    def _time(self, engine: Engine, batches: list[Rows]) -> float:
        """As if each took their geometric mean. In a plain sum, the longest lists would decide for all."""
        times = [self._clock()]
        for rows in batches:
            _scores(engine, rows)
            times.append(self._clock())
        return len(batches) * float(np.diff(times).prod() ** (1 / len(batches)))

    def _engine(self, choice: Choice) -> Engine:
        return Engine(Plan.of(self._router.route(*choice)), self._router.device)


def _fastest(choices: Sequence[Choice], seconds: dict[Choice, float]) -> Choice:
    """A later one has to be clearly faster than an earlier one."""
    best = choices[0]
    for choice in choices:
        best = choice if seconds[choice] < _CLEAR_GAIN * seconds[best] else best
    return best


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, LoadError) else f"{type(error).__name__}: {error!s:.200}"


def _scores(engine: Engine, rows: Rows) -> Scores:
    """Made-up rows may well be flagged, and their clamped scores compare all the same."""
    try:
        return engine.score(rows)
    except FlaggedRows as flagged:
        return flagged.scores
