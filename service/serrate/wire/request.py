"""A decoded request, and what bounds it."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from serrate.core.items import ItemTable
from serrate.core.ranking import Ranking
from serrate.core.rows import Ints, Rows
from serrate.core.rules import RuleUses


class Encoding(enum.Enum):
    JSON = "application/json"
    MSGPACK = "application/msgpack"


@dataclass(frozen=True)
class Limits:
    max_rows: int = 100_000
    max_ids: int = 32_000_000
    max_depth: int = 32


@dataclass(slots=True)
class Request:
    rows: Rows
    outputs: tuple[str, ...] | None = None  # None for all of them
    packed: bool = False
    rule_uses: RuleUses | None = None  # for the event loop to count, since decoding may run on any thread
    had_unknown: bool = field(default=False, kw_only=True)  # features that the model lacks, which were ignored
    ranking: Ranking | None = field(default=None, kw_only=True)
    stored: tuple[ItemTable, Ints] | None = field(default=None, kw_only=True)  # each row's item in that table, or -1
    explain: Callable[[dict[str, list[Any]]], dict[str, list[Any]]] | None = field(default=None, kw_only=True)
    """From the answer's `indices` or `items`, if it has either, to its `model_inputs`."""
