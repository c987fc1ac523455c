"""One version's way from its files to a revision that every worker has open. Pure logic: no I/O, and no clock."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from serrate.repository.layout import VersionFiles
from serrate.repository.policy import Status
from serrate.repository.revision import Revision
from serrate.repository.sources import File

RETRY_SECONDS = 120.0  # a version that lacked memory or disk may fit later
MOST_CRASHES = 2
SET_ASIDE = "it has done so twice, so it is set aside until its files change or the server restarts"


class Step(NamedTuple):
    """A step in making a revision. With no `base`, that is to be built. With one, its deltas are to be applied."""

    inputs: Hashable
    """It is taken again only when these change, or to retry."""
    files: VersionFiles | None
    base: Revision | None = None
    only_add: bool = False
    """Whether the version's other files are broken, so that the deltas beside them may not be trusted to be all."""


class _Deltas(NamedTuple):
    """The inputs of a step that applies deltas."""

    base: Hashable
    files: tuple[File, ...] | None
    only_add: bool


class Outcome(NamedTuple):
    revision: Revision | None = None
    problems: tuple[str, ...] = ()
    crashed: bool = False
    retry_seconds: float = math.inf


@dataclass
class _Attempt:
    inputs: Hashable = None
    outcome: Outcome = field(default_factory=Outcome)
    retry_at: float = math.inf
    crashes: int = 0


class Refusal(NamedTuple):
    """Why workers are not asked to open a revision."""

    error: str
    until: float = math.inf
    worker: str | None = None
    """Whose failure it was. A new process of that name tries again."""


@dataclass
class VersionState:
    good: Revision | None = None
    """The last revision that served, perhaps before a restart."""
    is_reusable: bool = True
    """Whether `good` was made for this code and these settings."""
    live: Revision | None = None
    """Every worker has it open."""
    target: Revision | None = None
    """Workers are opening it, to take the place of `live`."""
    step: Step | None = None
    """What is to be done next."""
    refusals: dict[str, Refusal] = field(default_factory=dict)
    """By a revision's key or, where the fault is not its deltas', by its base key."""
    obstacle: str | None = None
    """For a pipeline, why its stages can't run, if more than time is lacking."""
    _base: _Attempt = field(default_factory=_Attempt)
    _deltas: _Attempt = field(default_factory=_Attempt)
    _is_waiting: bool = True

    @property
    def status(self) -> Status:
        if self.live and not self.refusal_of(self.live):
            return Status.READY
        return Status.PENDING if self.is_busy else Status.FAILED

    @property
    def is_busy(self) -> bool:
        """Whether files that have not failed before are on their way."""
        return self._is_waiting and not self.obstacle

    @property
    def built(self) -> Revision | None:
        """From its latest files, without their deltas."""
        return self._base.outcome.revision

    @property
    def revisions(self) -> list[Revision]:
        """All whose entries must stay in the cache."""
        found = self.good, self.live, self.target, self.built, self._deltas.outcome.revision
        return list(filter(None, found))

    @property
    def problems(self) -> list[str]:
        refusals = (self.refusal_of(revision) for revision in self.revisions)
        errors = *self._base.outcome.problems, *self._deltas.outcome.problems, *(e.error for e in refusals if e)
        return list(dict.fromkeys([*errors, *filter(None, [self.obstacle])]))

    def refusal_of(self, revision: Revision) -> Refusal | None:
        return self.refusals.get(revision.key) or self.refusals.get(revision.base_key)

    def advance(self, files: VersionFiles | None, now: float) -> None:
        """Works out `step` and `target`. With no files, the last good revision is all that there is."""
        self.refusals = {key: refusal for key, refusal in self.refusals.items() if now < refusal.until}
        opening, self.step, self.target, self._is_waiting = self.target, None, None, True
        building = Step((files.parts, frozenset(files.named)), files) if files else None
        if not building:
            self._base = _Attempt()
        elif building.inputs != self._base.inputs:
            self.step = building
            return
        built, applying = self._usable(self.built), None
        if base := built or self._usable(self.live) or self._usable(self.good if self.is_reusable else None):
            inputs = _Deltas((base.base_key, base.items, base.drops), files.deltas if files else None, not built)
            applying = Step(inputs, files, base, not built)
            if opening and opening != self.live and opening.base_key == base.base_key and self._usable(opening):
                self.target = opening  # or deltas that keep coming would never let one serve
                return
            if files and files.deltas is None:
                return
            whole, is_current = self._usable(self._deltas.outcome.revision), applying.inputs == self._deltas.inputs
            if whole and whole != self.live and (is_current or _only_adds(self._deltas.inputs, applying.inputs)):
                self.target = whole
                return
            if not is_current:
                self.step = applying
                return
            self.live = whole or self.live  # it has the files' latest stamps
        # While a step is retried it still counts as failed, so that what serves in its place stays.
        self._is_waiting = False
        self.step = building if now >= self._base.retry_at else applying if now >= self._deltas.retry_at else None

    def finish(self, step: Step, outcome: Outcome, now: float) -> None:
        attempt = self._deltas if step.base else self._base
        crashes = (attempt.crashes if attempt.inputs == step.inputs else 0) + outcome.crashed
        if crashes >= MOST_CRASHES:
            outcome = outcome._replace(problems=(f"{outcome.problems[0]}; {SET_ASIDE}",), retry_seconds=math.inf)
        if (built := outcome.revision) and not step.base:  # files that changed in no way that counts change nothing
            same = next((each for each in self.revisions if each.base_key == built.base_key), built)
            outcome = outcome._replace(revision=replace(built, changes=same.changes))
        attempt.inputs, attempt.outcome, attempt.crashes = step.inputs, outcome, crashes
        attempt.retry_at = now + outcome.retry_seconds

    def refuse(self, revision: Revision, refusal: Refusal) -> None:
        in_place = self.live and self.live != revision and self.live.base_key == revision.base_key
        self.refusals[revision.key if in_place else revision.base_key] = refusal

    def rebuild(self) -> None:
        """Something that it has built is gone from the cache."""
        self._base.inputs = self._deltas.inputs = None

    def _usable(self, revision: Revision | None) -> Revision | None:
        return None if revision and self.refusal_of(revision) else revision


def _only_adds(before: Hashable, after: Hashable) -> bool:
    """Whether all that has happened since is that more deltas came."""
    if not isinstance(before, _Deltas) or not isinstance(after, _Deltas) or before.files is None:
        return False
    return before == after._replace(files=after.files and after.files[: len(before.files)])
