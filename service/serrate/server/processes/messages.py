"""What a supervisor and its children tell each other, beside the reconciler's `Plan` and `WorkerReport`."""

from dataclasses import dataclass
from typing import Literal

from serrate.core.settings import Settings
from serrate.serving.credentials import Credentials
from serrate.serving.model import ModelInfo
from serrate.serving.telemetry.metrics import Snapshot

Role = Literal["worker", "front", "engine"]
"""A front speaks HTTP, an engine runs models, and a worker does both."""

# Sockets travel on a line of their own, each with one of these bytes.
CALLER, LINK = b"c", b"l"


@dataclass(frozen=True)
class Start:
    name: str
    role: Role
    settings: Settings
    credentials: Credentials
    """Whenever they change, they are sent again as a message of their own."""
    has_served: bool
    """An earlier process of this name was ready, so one that can load nothing has failed."""


@dataclass(frozen=True)
class Health:
    """What the probes should say. A reason means failure."""

    not_ready: str | None = None
    not_live: str | None = None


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
    """A child's models when it first is ready, for the summary."""

    infos: list[ModelInfo]


@dataclass(frozen=True)
class CannotStart:
    reason: str


@dataclass(frozen=True)
class Scrape:
    """A child asks for the whole server's metrics, and gets this back with the text."""

    number: int
    text: bytes = b""
