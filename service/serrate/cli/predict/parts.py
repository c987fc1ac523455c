"""What every input gives, and every output takes."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from serrate.core.rows import Ints, Scores
from serrate.core.settings import Settings
from serrate.datafiles.rows import Failure, FileRows
from serrate.wire.decode import Decoder
from serrate.wire.request import Request

ERROR = "error"
PART_BATCHES = 4
"""A part is this many of the largest batches, so that its fixed costs are small beside them."""


@dataclass
class Part:
    """Consecutive entries of the input, each of which gets an entry in the output. Most are rows."""

    size: int
    rows: FileRows
    progress: int
    """In the input's unit."""
    kept: dict[str, Any] = field(default_factory=dict)
    """Each column is a list or an Arrow array."""
    failures: dict[int, Failure] = field(default_factory=dict)
    """Reading, decoding and scoring all add to them."""
    starts: list[int] | None = None
    """Where each request's rows begin, in a prediction log."""
    first_line: int | None = None
    """Where lines are answered one for one. Only then are there entries of the next two kinds."""
    requests: dict[int, Request] = field(default_factory=dict)
    blank: list[int] = field(default_factory=list)

    def rows_to_score(self) -> Ints:
        wanted = np.ones(self.size, bool)
        wanted[[*self.failures, *self.requests, *self.blank]] = False
        return np.flatnonzero(wanted)


class Scored(NamedTuple):
    """A part's scores. Where the part has a failure, that counts instead."""

    entries: Ints  # (rows,) each row's place in the part
    scores: Scores
    answers: dict[int, dict[str, Any]]
    """To the whole requests."""


class Input(Protocol):
    unit: str

    def total(self) -> int | None:
        """In its `unit`, where that is known beforehand."""

    def __iter__(self) -> Iterator[Part]: ...


class Output(Protocol):
    def write(self, part: Part, scored: Scored) -> None: ...
    def close(self) -> None: ...


def rows_in_a_part(decoder: Decoder, settings: Settings) -> int:
    return min(PART_BATCHES * settings.batch_rows, decoder.spec.most_rows)


def kept_names(keep: list[str], taken: Collection[str]) -> dict[str, str]:
    """What the output calls each kept column. One whose name the output needs for itself gets `kept_` before it."""
    names: dict[str, str] = {}
    for name in keep:
        written = name
        while written in taken or (written != name and written in (*keep, *names.values())):
            written = f"kept_{written}"
        names[name] = written
    return names
