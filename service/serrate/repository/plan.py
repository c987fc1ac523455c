"""What the reconciler and the workers tell each other. Plain data."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from serrate.repository.revision import Revision


class Problem(NamedTuple):
    """Why something in the repository has no effect. With no version it concerns a model, and with no name all."""

    name: str
    version: str
    error: str


class Shadow(NamedTuple):
    """A version that scores a share of the requests that others have answered."""

    version: str
    share: float


class Routing(NamedTuple):
    """What serves under one model's name."""

    shares: tuple[tuple[Revision, float], ...]
    shadow: Shadow | None = None
    """It is among the `shares`, most often with none of the traffic."""


@dataclass(frozen=True)
class Plan:
    """A revision serves only once every worker that takes requests has it open."""

    models: Mapping[str, Routing] = field(default_factory=dict)
    next: tuple[Revision, ...] = ()
    """To be opened and kept open, with no traffic yet."""
    problems: tuple[Problem, ...] = ()
    starting: bool = True
    """Until every model that was there at the start has been tried."""
    busy: bool = True
    """Whether some revision is on its way."""

    @property
    def serving(self) -> Iterator[Revision]:
        return (revision for routing in self.models.values() for revision, _ in routing.shares)


class OpenFailure(NamedTuple):
    error: str
    is_missing: bool = False
    """Whether the fault is the cache's, so that building it again will help."""


@dataclass(frozen=True)
class WorkerReport:
    """Revisions go by their keys."""

    is_ready: bool = False
    """Whether it has caught up with the plan, and takes requests."""
    opened: frozenset[str] = frozenset()
    opening: frozenset[str] = frozenset()
    failed: Mapping[str, OpenFailure] = field(default_factory=dict)
    is_lost: bool = False
    """Whether opening one has lost it its device, so that it is about to exit through no fault of those that serve."""
