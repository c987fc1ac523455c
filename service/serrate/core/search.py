"""What a request asks of a catalogue. Plain data, which names items and columns, and so outlasts a change of items."""

from typing import Any, NamedTuple, TypeAlias

from serrate.core.vocabulary import Word

POSITIONS = ""
"""Among a search's scores, the column that says which stored item each row is."""

Blend: TypeAlias = tuple[tuple[str, float], ...]
"""Outputs with their weights. Rows are ranked by the weighted sum."""


class Condition(NamedTuple):
    """On one column of the items. Both ends are included, and a time is in microseconds since 1970."""

    column: str
    any_of: tuple[Any, ...] | None = None
    none_of: tuple[Any, ...] = ()
    min: float | None = None
    max: float | None = None
    elsewhere: Any = None
    """On the key: the `OtherItems` that it must be among."""

    @property
    def needs_a_value(self) -> bool:
        """Whether a null fails it."""
        return self.any_of is not None or self.min is not None or self.max is not None


Filter: TypeAlias = tuple[Condition, ...]
"""All of them must hold."""


class Search(NamedTuple):
    """Asks an engine for the best stored items, for the user whose one row comes with it."""

    top_k: int
    rank_by: Blend
    outputs: tuple[str, ...]
    filter: Filter
    exclude: list[Word]
    stored: frozenset[str]
    """The features for which that row has only stand-ins."""
