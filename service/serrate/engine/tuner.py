"""Chooses a route for each kind and size of batch: the fastest of those that the verifier finds right."""

from collections.abc import Sequence
from functools import partial

import msgspec

from serrate.core.rows import Rows
from serrate.engine.plan import SIZE_CLASSES, Plan
from serrate.engine.route import Method, Route
from serrate.engine.verifier import BRIEF_SECONDS, Choice, Finding, Verifier, race
from serrate.errors import LoadError

SIZES = (1, 6, 24, 96, 384, 1536)
"""Each is in the middle of its size class, and stands for the class below too."""
_LONG_ENOUGH_SECONDS = 0.005  # larger batches are taken to go the same way
_HOPELESS = 2.5  # times the best, in a batch so long that fixed costs are not the cause
_MAX_SECONDS_WITH_THE_GIL = 0.005  # a kernel that holds it holds up the event loop too
_CLEAR_GAIN = 0.97


class Tuning(msgspec.Struct):
    choices: list[list[Choice]]
    """For each program's kind of batch, by size class. A shared kind may be better off with the first program."""
    failures: dict[str, Finding]
    """The recipes that raised, or gave other scores."""
    refusals: dict[str, str]
    """Why a recipe leaves some layers to other back ends than its main one."""
    difference: float | None
    """The most that a chosen route of lower precision moved a score, if one was chosen."""


class Tuner:
    """The router's first recipe is the fallback, and must be right."""

    def __init__(self, verifier: Verifier, sizes: Sequence[int] = SIZES, always_hoist: bool = False) -> None:
        self._verifier, self._router, self._sizes, self._always_hoist = verifier, verifier.router, sizes, always_hoist

    def tune(self, timings: dict[str, float]) -> Tuning:
        """It runs no race whose result is in `timings`, and adds the others' results there.

        Raises `LoadError` if not even the first recipe gives the right scores.
        """
        findings, fallback = self._verifier.findings, Choice(0, next(iter(self._router.recipes)))
        if cause := self._verifier.check(fallback).cause:
            raise LoadError(f"on {self._router.device}, with the back end {fallback.recipe}, {cause}")
        while True:  # a route may turn out wrong after it has been chosen for other batches
            choices = [self._fastest_by_size(kind, timings) for kind in range(len(self._router.programs))]
            chosen = {choice for own in choices for choice in own}
            if not any(findings[choice].cause for choice in chosen):
                break
        failures = {choice.recipe: finding for choice, finding in findings.items() if finding.cause}
        moved = [findings[choice].difference for choice in chosen if self._router.route(*choice).tolerance]
        return Tuning(choices, failures, self._router.refusals, max(moved, default=None))

    def plan(self, tuning: Tuning) -> Plan:
        """Raises `LoadError` if a chosen route does not give the right scores in this process."""
        routes = [tuple(map(self._checked, choices)) for choices in tuning.choices]
        shared = [program.shared for program in self._router.programs]
        return Plan(routes[0], tuple(zip(shared[1:], routes[1:], strict=True)))

    def _checked(self, choice: Choice) -> Route:
        if choice.recipe not in self._router.recipes:
            raise LoadError(f"this process has no back end {choice.recipe}")
        if cause := self._verifier.check(choice).cause:
            raise LoadError(cause)
        return self._router.route(*choice)

    def _working(self, number: int) -> list[Choice]:
        """Those of a program's routes that are right, and differ from each other."""
        found: dict[tuple[Method, ...], Choice] = {}
        for choice in (Choice(number, name) for name in self._router.recipes):
            if not self._verifier.check(choice).cause:
                found.setdefault(self._router.route(*choice).methods, choice)
        return list(found.values())

    def _fastest_by_size(self, kind: int, timings: dict[str, float]) -> list[Choice]:
        hoisted = self._working(kind) if kind else []
        candidates = hoisted if hoisted and self._always_hoist else [*self._working(0), *hoisted]
        chosen, beyond, fallback = list[Choice](), candidates[0], candidates[0]
        for size in self._verifier.sizes(kind, self._sizes) if len(candidates) > 1 else ():
            if not (batches := [check.rows for check in self._verifier.batches(kind, size)]):
                continue
            right = [c for c in candidates if c == fallback or not self._verifier.compare(c, kind, size).cause]
            try:
                seconds = self._seconds(candidates := right or [fallback], kind, batches, timings)
            except MemoryError:
                break
            yielding = [choice for choice in candidates if not self._holds_gil(choice)] or candidates
            brief = [c for c in candidates if c in yielding or seconds[c] < _MAX_SECONDS_WITH_THE_GIL]
            beyond = _fastest(yielding, seconds)
            chosen += [_fastest(brief, seconds)] * (size.bit_length() + 1 - len(chosen))
            if min(seconds.values()) > _LONG_ENOUGH_SECONDS:
                break
            if seconds[beyond] * len(batches) > BRIEF_SECONDS:
                candidates = [choice for choice in candidates if seconds[choice] <= _HOPELESS * seconds[beyond]]
        return [*chosen, *[beyond] * SIZE_CLASSES][:SIZE_CLASSES]

    def _holds_gil(self, choice: Choice) -> bool:
        return any(step.kernel.holds_gil for step in self._router.route(*choice).steps)

    def _seconds(
        self, candidates: list[Choice], kind: int, batches: list[Rows], timings: dict[str, float]
    ) -> dict[Choice, float]:
        """A recipe goes by its position, since its name may follow from where the tables are."""
        recipes = list(self._router.recipes)
        keys = {c: f"{kind} {len(batches[0])} {c.program} {recipes.index(c.recipe)}" for c in candidates}
        if not timings.keys() >= set(keys.values()):
            timers = {key: partial(self._time, choice) for choice, key in keys.items()}
            timings |= race(timers, batches, self._verifier.clock)
        return {choice: timings[key] for choice, key in keys.items()}

    def _time(self, choice: Choice, rows: Rows) -> float:
        """On a GPU by the device's own clock, which leaves out lookups on the host and the wait for other models."""
        timing = self._verifier.time(choice, rows)
        return timing.staged.device_seconds or timing.host_to_host


def _fastest(choices: Sequence[Choice], seconds: dict[Choice, float]) -> Choice:
    """A later one has to be clearly faster than an earlier one."""
    best = choices[0]
    for choice in choices:
        best = choice if seconds[choice] < _CLEAR_GAIN * seconds[best] else best
    return best
