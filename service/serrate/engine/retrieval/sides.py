"""What a retrieval needs of a model: its users' side, its items' side, and the score of each pair."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor

from serrate.core.items.stored import Items
from serrate.core.rows import Array, Ints, Rows, Scores
from serrate.engine.backends.eager import EagerBackend
from serrate.engine.retrieval.linear import LinearScore
from serrate.engine.subgraph import Subgraph

ChunkValues: TypeAlias = Callable[[int], Tensor]
"""Gives one of `Sides.item_values` for a chunk of items, by its place among them."""

Scorer: TypeAlias = Callable[[ChunkValues, Callable[[], Ints], int], list[Tensor]]
"""From a chunk's values, its positions and its size to a (items, users) tensor for each output."""


class Sides(Protocol):
    device: torch.device
    outputs: tuple[str, ...]
    """Those that it can rank by."""
    shapes: Mapping[str, tuple[int, ...]]
    """Of a row's entry, for those of them that are float32, as a scan's scores are."""
    linear: Mapping[str, LinearScore]
    """Those of them that are linear in an item's values."""
    item_bytes: int
    """Of one item's values."""
    tables: frozenset[str]
    """Those that an item's values are read from."""

    def is_product(self, names: Collection[str]) -> bool:
        """Whether a pair costs only a few numbers of arithmetic beside a matrix product, for those outputs."""

    def most_pairs(self, names: Collection[str]) -> int:
        """In one chunk."""

    def item_values(self, items: Items, positions: Ints, host: EagerBackend | None = None) -> list[Tensor]:
        """Each has an entry for each of those items. They are on the device unless the `host` computes them."""

    def as_held(self, items: Items) -> list[Tensor] | None:
        """The first table's values with no delta, where the model's weights are those already."""

    def readers_of(self, items: Items, table: int, changed: Mapping[str, Ints]) -> Array:
        """(items in that table,) whose values depend on those rows of those embedding tables."""

    @property
    def user_tower(self) -> Subgraph:
        """From the users' rows to their `values`."""

    def scorer(self, items: Items, users: Rows, values: Any, chosen: Ints, names: tuple[str, ...]) -> Scorer:
        """For those of the users."""

    def scores(
        self, items: Items, users: Rows, values: Any, chosen: Ints, positions: Ints, names: tuple[str, ...]
    ) -> Scores:
        """A row for each pair of one of the `chosen` users and the item in the same place of `positions`."""
