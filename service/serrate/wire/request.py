"""A decoded request, and what bounds it."""

import enum
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from serrate.core.items.join import Join
from serrate.core.items.stored import Items
from serrate.core.ranking import Ranking
from serrate.core.rows import Ints, Rows, Scores
from serrate.core.rules import RuleUses
from serrate.core.search import POSITIONS
from serrate.core.signature import Signature


class Encoding(enum.Enum):
    JSON = "application/json"
    MSGPACK = "application/msgpack"


@dataclass(frozen=True)
class Limits:
    max_rows: int = 100_000
    max_ids: int = 32_000_000
    max_depth: int = 32


class JoinLimits(NamedTuple):
    own_rows: int  # of a request that is joined to others
    rows: int  # of them all, as are the ids
    ids: int


@dataclass(slots=True)
class Request:
    rows: Rows
    outputs: tuple[str, ...] | None = None  # None for all of them
    packed: bool = False
    rule_uses: RuleUses | None = None  # for the event loop to count, since decoding may run on any thread
    had_unknown: bool = field(default=False, kw_only=True)  # features that the model lacks, which were ignored
    ranking: Ranking | None = field(default=None, kw_only=True)
    stored: tuple[Items, Ints] | None = field(default=None, kw_only=True)  # each row's item among those, or -1
    explain: Signature | None = field(default=None, kw_only=True)  # the model's, where its inputs are to be shown
    missing: int = field(default=0, kw_only=True)  # keys from a pipeline's earlier stage that this one does not have
    timeout: float = field(default=math.inf, kw_only=True)  # seconds, where the body itself gives a limit

    def found(self, items: Items, scores: Scores) -> None:
        """Its search has ended with those scores, from which it takes the `POSITIONS`."""
        self.rank_items(items, scores.pop(POSITIONS).values)

    def rank_items(self, items: Items, positions: Ints) -> None:
        """Its scores have a row for each of those items, with the one user that it sent."""
        assert self.ranking
        self.stored, self.ranking.keys = (items, positions), lambda rows: items.keys_at(positions[rows])
        self.ranking.places = np.zeros(len(positions), np.int64)

    def rows_scored(self, signature: Signature, chosen: Ints | None = None) -> Rows:
        """What the model got for each row of its scores, or for some."""
        if self.rows.search and self.stored:
            items, positions = self.stored
            return Join(items, signature).for_one_row(self.rows, positions if chosen is None else positions[chosen])
        return self.rows if chosen is None else self.rows.take(chosen)
