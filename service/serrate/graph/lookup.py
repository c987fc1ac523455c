"""The `lookup` operator, which stands for every way that a model reads a table with a request's ids."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, fx

from serrate.core.rows import Ints, Rows, offsets_of, ranges
from serrate.core.signature import Signature
from serrate.graph.tables.formats import FORMATS
from serrate.graph.tables.table import Pooling, Table


@dataclass(frozen=True)
class Source:
    """Where ids come from. The table's row is `id % modulus + offset`, which decoding has made sure that it has."""

    feature: int
    """A position in `Signature.sparse` or, with a `column`, in `Signature.dense`."""
    column: int | None = None
    """A position in a row's flattened value."""
    offset: int = 0
    modulus: int = 0
    """0 for none."""

    def name(self, signature: Signature) -> str:
        return (signature.sparse if self.column is None else signature.dense)[self.feature].name

    def rows_for(self, ids: Ints) -> Ints:
        return (ids % self.modulus if self.modulus else ids) + self.offset


@dataclass(frozen=True)
class Lookup:
    """One read of one table. It gives (rows, slots x width) or, where it is `jagged`, (ids, width)."""

    table: Table
    sources: tuple[Source, ...]
    """One list feature, or any number of dense columns."""
    pooling: Pooling
    weighted: bool = False
    """By the `position_weights` if it has them, and otherwise by the request's."""
    position_weights: str | None = None
    skipped_row: int | None = None
    """A row of the table that is left out of a bag: `padding_idx`."""
    pad_to: int | None = None
    """An unpooled list is cut or padded to so many slots."""
    pad_row: int | None = None
    """The row that it is padded with, or None for zeros."""

    @property
    def reads_lists(self) -> bool:
        return self.sources[0].column is None

    @property
    def jagged(self) -> bool:
        return self.reads_lists and self.pooling == "none" and self.pad_to is None

    @property
    def slots(self) -> int:
        return self.pad_to or (len(self.sources) if self.pooling == "none" else 1)


@dataclass(frozen=True)
class LookupGroup:
    """Lookups that run as one call, with their results side by side. They differ only in tables and sources."""

    lookups: tuple[Lookup, ...]
    per_request: bool = False

    @cached_property
    def width(self) -> int:
        return sum(each.slots * each.table.width for each in self.lookups)


def lookup(group: LookupGroup, rows: Rows, weights: Mapping[str, Tensor]) -> Tensor:
    """What the operator means, in the plainest way. A node has only the first argument."""
    return torch.cat([_one(each, rows, weights) for each in group.lookups], 1)


def group_of(node: fx.Node) -> LookupGroup:
    group = node.args[0]
    assert isinstance(group, LookupGroup)
    return group


def set_group(node: fx.Node, group: LookupGroup) -> None:
    node.update_arg(0, cast(Any, group))


def lookups_in(node: fx.Node) -> tuple[Lookup, ...]:
    return group_of(node).lookups if node.target is lookup else ()


def _one(spec: Lookup, rows: Rows, weights: Mapping[str, Tensor]) -> Tensor:
    def vectors(ids: Ints) -> Tensor:
        read = weights[spec.table.name][torch.from_numpy(ids)]
        return FORMATS[spec.table.format].as_held(read).to(getattr(torch, spec.table.dtype))

    count, scales = len(rows), None
    if spec.reads_lists:
        bags = rows.index[:, spec.sources[0].feature]
        lengths, positions = rows.lengths[bags], rows.positions(bags)
        ids = spec.sources[0].rows_for(rows.values[positions])
        if spec.weighted and rows.weights is not None:
            scales = torch.from_numpy(rows.weights[positions])
    else:
        columns = [rows.dense[each.feature].reshape(count, -1)[:, each.column] for each in spec.sources]
        by_column = [each.rows_for(ids.astype(np.int64)) for each, ids in zip(spec.sources, columns, strict=True)]
        ids, lengths = np.stack(by_column, 1).ravel(), np.full(count, len(columns))
    found, places = vectors(ids), ranges(np.zeros(count, np.int64), lengths)
    if spec.pad_to:
        padding = found.new_zeros(1, spec.table.width) if spec.pad_row is None else vectors(np.array([spec.pad_row]))
        padded, kept = padding.repeat(count, spec.pad_to, 1), places < spec.pad_to
        padded[np.arange(count).repeat(lengths)[kept], places[kept]] = found[torch.from_numpy(kept)]
        return padded.flatten(1)
    if spec.pooling == "none":
        return found if spec.jagged else found.view(count, -1)
    if spec.position_weights:
        scales = weights[spec.position_weights][torch.from_numpy(places)]
    counted = torch.from_numpy(ids != spec.skipped_row)
    offsets = torch.from_numpy(offsets_of(counted.numpy())[offsets_of(lengths)])
    return torch.nn.functional.embedding_bag(
        torch.arange(len(ids))[counted],
        found,
        offsets,
        mode=spec.pooling,
        per_sample_weights=None if scales is None else scales[counted].to(found.dtype),
        include_last_offset=True,
    )
