"""The items' values for a revision. The first worker that needs them writes them to the cache, and all map them.

Each table of items has a block of values for the weights as exported. Each overlay of changed rows adds a block for the
items that read those rows. So a delta costs what it changes, and a restart computes nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor

from serrate.core import extension
from serrate.core.cache.cache import Cache
from serrate.core.cache.entries import write_entry
from serrate.core.digests import digest
from serrate.core.items.stored import Items
from serrate.core.rows import Array, Ints
from serrate.engine.backends.eager import EagerBackend
from serrate.engine.device import CPU, has_room, upload
from serrate.engine.retrieval.sides import Sides
from serrate.graph.tables.matrices import page_in
from serrate.graph.tables.store import Location, StoreWriter

_LEAST_SKETCHED = 256  # items; fewer are as soon scored


class Weights(NamedTuple):
    """A model's tables under some of a revision's overlays, from the first on."""

    name: str
    """From their content."""
    changed: Mapping[str, Ints]
    """By table, the rows of the last of those overlays."""
    on_host: Callable[[], EagerBackend]


@dataclass(frozen=True)
class Block:
    """The values of some items of one table."""

    start: int
    """The table's first position."""
    rows: Ints | None
    """Theirs in the table, ascending. None for all."""
    values: list[Tensor] | None
    """None where they are not held, and each retrieval computes those that it needs.

    Where a GPU has no room for them they are on the host, and each retrieval sends them to it, chunk by chunk.
    """
    current: Array
    """(items,) False for one that is not ranked, or has its values in a later block."""
    sketch: Array | None = None
    """A copy of some of the values in 8 bits, for the scan's first pass."""

    def positions(self, places: Ints) -> Ints:
        return self.start + (places if self.rows is None else self.rows[places])

    def places_in(self, mask: Array) -> Ints:
        """Of its current items that a mask over all positions has."""
        own = mask[self.start : self.start + len(self.current)] if self.rows is None else mask[self.start + self.rows]
        return np.flatnonzero(own & self.current)


class ValueBlocks:
    """For one model. It keeps the blocks of the last revision, most of which the next one has too."""

    def __init__(self, cache_dir: Path, device: torch.device) -> None:
        self._cache_dir, self._device = cache_dir, device
        self._known: dict[str, Block] = {}

    def of(self, sides: Sides, items: Items, weights: Sequence[Weights], sketched: Sequence[int] = ()) -> list[Block]:
        """The first of `weights` are those of the export. `sketched` are the places of the values for a sketch.

        Raises a `SerrateError`, or whatever the model does.
        """
        known, blocks = dict[str, Block](), list[Block]()
        steps = [own for at, own in enumerate(weights) if not at or not sides.tables.isdisjoint(own.changed)]
        for table, name in enumerate(items.names):
            keys = [f"values-{digest(name, sides.outputs, step.name)}" for step in steps]
            for key, step in zip(keys, steps, strict=True):
                block = self._known.get(key) or self._block(key, sides, items, table, step, step is steps[0])
                known[key] = self._with_sketch(key, block, sketched) if sketched and block.sketch is None else block
            blocks += _with_current([known[key] for key in keys], items, table)
        self._known = known
        return blocks

    def _block(self, key: str, sides: Sides, items: Items, table: int, weights: Weights, is_whole: bool) -> Block:
        values = sides.as_held(items) if is_whole and not table else None
        rows = None
        if values is None:
            entry = Cache(self._cache_dir).get(key, partial(_write, key, sides, items, table, weights, is_whole))
            found, *values = (at.view(entry.memory) for at in msgspec.json.decode(entry.document, type=list[Location]))
            rows = None if is_whole else found.numpy()
            for tensor in values:
                page_in(tensor)
        if self._device != CPU and has_room(self._device, sum(tensor.nbytes for tensor in values)):
            values = [upload(tensor, self._device) for tensor in values]
        return Block(0, rows, values, np.empty(0, np.bool_))

    def _with_sketch(self, key: str, block: Block, places: Sequence[int]) -> Block:
        matrices, key = as_matrices(block.values or (), places), f"values-{digest(key, tuple(places))}"
        if len(matrices[0]) < _LEAST_SKETCHED:
            return block
        entry = Cache(self._cache_dir).get(key, partial(_write_sketch, key, matrices))
        page_in(sketch := msgspec.json.decode(entry.document, type=Location).view(entry.memory))
        return replace(block, sketch=sketch.numpy())


def as_matrices(values: Sequence[Tensor], places: Sequence[int]) -> list[Array]:
    """(items, columns) for each of those of a block's values, which are on the host."""
    return [values[at].detach().unsqueeze(1).flatten(1).numpy() for at in places]


def unheld_blocks(items: Items) -> list[Block]:
    blank = Block(0, None, None, np.empty(0, np.bool_))
    return [block for table in range(len(items.tables)) for block in _with_current([blank], items, table)]


def _with_current(blocks: list[Block], items: Items, table: int) -> list[Block]:
    start = int(items.starts[table])
    left, found = items.ranked[start : start + items.tables[table].header.count].copy(), list[Block]()
    for block in reversed(blocks):
        found.insert(0, replace(block, start=start, current=left if block.rows is None else left[block.rows]))
        if block.rows is not None:
            left[block.rows] = False
    return found


def _write(key: str, sides: Sides, items: Items, table: int, weights: Weights, is_whole: bool, folder: Path) -> None:
    count, store = items.tables[table].header.count, StoreWriter()
    rows = np.arange(count) if is_whole else np.flatnonzero(sides.readers_of(items, table, weights.changed))
    values = sides.item_values(items, items.starts[table] + rows, weights.on_host())
    locations = [store.add(tensor) for tensor in (torch.from_numpy(rows[: 0 if is_whole else None]), *values)]
    store.add(torch.zeros(1))  # an empty file can't be mapped
    write_entry(folder, key, msgspec.json.encode(locations), store.chunks(), store.size)


def _write_sketch(key: str, matrices: list[Array], folder: Path) -> None:
    store = StoreWriter()
    location = store.add(torch.from_numpy(extension.native.sketch(matrices)))
    write_entry(folder, key, msgspec.json.encode(location), store.chunks(), store.size)
