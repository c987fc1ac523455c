"""What a supervisor and its children tell each other."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from serrate.core.settings import Settings
from serrate.serving.catalogue import Problem
from serrate.serving.credentials import Credentials
from serrate.serving.model import ModelInfo
from serrate.serving.telemetry.metrics import Snapshot
from serrate.serving.versions import Served

Role = Literal["worker", "front", "engine"]
"""A front speaks HTTP, an engine runs models, and a worker does both."""

# Sockets travel on a line of their own, each with one of these bytes.
CALLER, LINK = b"c", b"l"


@dataclass(frozen=True)
class Start:
    name: str
    role: Role
    source: Path
    settings: Settings
    credentials: Credentials
    """Whenever they change, they are sent again as a message of their own."""
    has_served: bool
    """An earlier process of this name was ready, so one that can load nothing has failed."""
    resume: list[Served]
    """What the server was last heard to serve."""


@dataclass(frozen=True)
class Health:
    """What the probes should say. A reason means failure."""

    not_ready: str | None = None
    not_live: str | None = None
    store_problems: tuple[Problem, ...] = ()


class Stop:
    """Finish the requests in hand, and exit."""


@dataclass(frozen=True)
class Poll:
    """Asks for a `Status`."""

    number: int


@dataclass(frozen=True)
class Status:
    number: int
    """Of the poll that it answers, or 0 where a child speaks unasked."""
    not_ready: str | None
    snapshot: Snapshot


@dataclass(frozen=True)
class Serving:
    """A child's models, whenever they change."""

    infos: list[ModelInfo]
    problems: list[Problem]
    served: list[Served]
    """Empty from a front, and from a child that is starting."""


@dataclass(frozen=True)
class Elsewhere:
    """For a child with a problem: each version that serves, from the child that read its files last."""

    served: list[Served]


@dataclass(frozen=True)
class Notice:
    """A warning that several children may give. The supervisor logs it once."""

    text: str


@dataclass(frozen=True)
class CannotStart:
    reason: str


@dataclass(frozen=True)
class Scrape:
    """A child asks for the whole server's metrics, and gets this back with the text."""

    number: int
    text: bytes = b""
