"""Checks whole routes against known scores, times them, and so chooses one for each kind of batch."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec
import numpy as np

from serrate.engine.engine import Engine
from serrate.engine.plan import SHARED_FROM_ROWS, SIZE_CLASSES, Plan
from serrate.engine.route import Route
from serrate.engine.routing import Router
from serrate.errors import DeviceLost, LoadError
from serrate.ir.scores import agree
from serrate.rows import FlaggedRows, Rows, Scores
from serrate.traffic.samples import sample, sharing

_SIZES = (1, 4, 16, 64, 256, 1024)
_LONGEST_LISTS = (2, 40)
_TURNS = 5
_LONG_ENOUGH_SECONDS = 0.01  # larger batches are taken to go the same way
_MOST_SECONDS_WITH_THE_GIL = 0.005  # a kernel that holds it holds up the event loop too
_CLEAR_GAIN = 0.97


class Check(NamedTuple):
    rows: Rows
    scores: Scores


class Choice(NamedTuple):
    program: int
    recipe: str


class Tuning(msgspec.Struct):
    choices: list[list[Choice]]
    """For each program's kind of batch, by size class. A shared kind may be better off with the first program."""
    failures: dict[str, str]
    """Why a recipe can't be used."""


class Tuner:
    """`checks` has some for each of the router's programs. The first recipe is the fallback, and must pass them."""

    def __init__(self, router: Router, checks: Sequence[Sequence[Check]], tolerance: float) -> None:
        self._router, self._checks, self._tolerance = router, checks, tolerance
        self._clock: Callable[[], float] = time.thread_time if router.device.type == "cpu" else time.perf_counter
        self._verified: set[Choice] = set()

    def tune(self, always_hoist: bool = False) -> Tuning:
        """Raises `LoadError` if not even the first recipe gives the right scores."""
        tuning = Tuning([], {})
        plain = self._working(0, tuning.failures)
        for number in range(len(self._router.programs)):
            own = self._working(number, tuning.failures) if number else []
            rivals = own if own and always_hoist else [*plain, *own]
            tuning.choices.append(self._race(number, rivals))
        return tuning

    def plan(self, tuning: Tuning) -> Plan:
        """Raises `LoadError` if a chosen route does not give the right scores in this process."""
        routes = [tuple(map(self._checked, choices)) for choices in tuning.choices]
        shared = [program.shared for program in self._router.programs]
        return Plan(routes[0], tuple(zip(shared[1:], routes[1:], strict=True)))

    def _checked(self, choice: Choice) -> Route:
        route = self._router.route(*choice)
        if choice not in self._verified:
            engine = self._engine(choice)
            if not all(
                agree(scores, _scores(engine, rows), self._tolerance) for rows, scores in self._checks[choice[0]]
            ):
                raise LoadError("it gave other scores")
            self._verified.add(choice)
        return route

    def _working(self, number: int, failures: dict[str, str]) -> list[Choice]:
        """Those of a program's routes that are right, and differ from each other."""
        found: dict[tuple[str, ...], Choice] = {}
        for at, name in enumerate(self._router.recipes):
            try:
                found.setdefault(self._checked(choice := Choice(number, name)).backends, choice)
            except DeviceLost:
                raise
            except Exception as error:
                cause = str(error) if isinstance(error, LoadError) else f"{type(error).__name__}: {error!s:.200}"
                if not number and not at:
                    raise LoadError(f"on {self._router.device}, with the back end {name}, {cause}") from error
                failures.setdefault(name, cause)
        return list(found.values())

    def _race(self, number: int, rivals: list[Choice]) -> list[Choice]:
        """Each measured size stands for the classes up to twice as large."""
        engines = {choice: self._engine(choice) for choice in rivals}
        steps = {choice: self._router.route(*choice).steps for choice in rivals}
        yielding = [choice for choice in rivals if not any(step.kernel.holds_gil for step in steps[choice])] or rivals
        chosen, beyond = list[Choice](), rivals[0]
        for batches in self._batches(number, engines[rivals[0]]) if len(rivals) > 1 else ():
            seconds = self._times({choice: engines[choice] for choice in rivals}, batches)
            rivals = list(seconds)
            brief = [c for c in rivals if c in yielding or seconds[c] < _MOST_SECONDS_WITH_THE_GIL * len(batches)]
            beyond = _fastest([choice for choice in rivals if choice in yielding] or rivals, seconds)
            chosen += [_fastest(brief or rivals, seconds)] * (len(batches[0]).bit_length() + 1 - len(chosen))
            if min(seconds.values()) > _LONG_ENOUGH_SECONDS:
                break
        return [*chosen, *[beyond] * SIZE_CLASSES][:SIZE_CLASSES]

    def _batches(self, number: int, reference: Engine) -> Iterator[list[Rows]]:
        """For each size, with short and with long lists, those that the model scores."""
        program, rng = self._router.programs[number], np.random.default_rng(0)
        signature, sizes = program.signature, [size for size in _SIZES if not number or size >= SHARED_FROM_ROWS]
        for count in sorted({signature.shapes.nearest(size + size // 2) for size in sizes}):
            batches = []
            for longest in _LONGEST_LISTS[: 2 if signature.sparse else 1]:
                rows = sample(signature, rng, count, min(longest, max(2, 1000 // max(1, len(signature.sparse)))))
                with suppress(RuntimeError, IndexError, ValueError):
                    _scores(reference, rows := sharing(rows, signature, program.shared, 1) if number else rows)
                    batches.append(rows)
            if batches:
                yield batches

    def _times(self, engines: dict[Choice, Engine], batches: list[Rows]) -> dict[Choice, float]:
        """The least of each one's seconds, without those that differ from the first. They take turns."""
        first, *_ = engines.values()
        expected = [_scores(first, rows) for rows in batches]
        seconds = {choice: np.inf for choice, engine in engines.items() if self._agrees(engine, batches, expected)}
        for _ in range(_TURNS):
            for choice in seconds:
                start = self._clock()
                for rows in batches:
                    _scores(engines[choice], rows)
                seconds[choice] = min(seconds[choice], self._clock() - start)
            if min(seconds.values()) > _LONG_ENOUGH_SECONDS:
                break
        return seconds

    def _agrees(self, engine: Engine, batches: list[Rows], expected: list[Scores]) -> bool:
        with suppress(RuntimeError, IndexError, ValueError):
            pairs = zip(batches, expected, strict=True)
            return all(agree(scores, _scores(engine, rows), self._tolerance) for rows, scores in pairs)
        return False

    def _engine(self, choice: Choice) -> Engine:
        return Engine(Plan.of(self._router.route(*choice)), self._router.device)


def _fastest(choices: Sequence[Choice], seconds: dict[Choice, float]) -> Choice:
    """A later one has to be clearly faster than an earlier one."""
    best = choices[0]
    for choice in choices:
        best = choice if seconds[choice] < _CLEAR_GAIN * seconds[best] else best
    return best


def _scores(engine: Engine, rows: Rows) -> Scores:
    """Made-up rows may well be flagged, and their clamped scores compare all the same."""
    try:
        return engine.score(rows)
    except FlaggedRows as flagged:
        return flagged.scores
