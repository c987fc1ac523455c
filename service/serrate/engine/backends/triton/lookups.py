"""Lookups on a GPU, one launch for each group. The host sends a batch's arrays as they are."""

import os
import shutil
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from serrate.core.dense import DenseBlocks, layout_of
from serrate.core.rows import Array, Rows
from serrate.core.signature import Signature
from serrate.engine.backends import Kernel, Ragged
from serrate.engine.backends.eager import DeviceCopies
from serrate.engine.stage import Stage
from serrate.graph.lookup import LookupGroup, Source, group_of, lookup
from serrate.graph.program import Program
from serrate.graph.tables.matrices import Matrix
from serrate.graph.tables.table import Pooling, TableKind

NO_ROW = -1


class Slot(NamedTuple):
    """How one vector of each row's result is made. The kernel reads these fields by position."""

    first_source: int
    source_count: int
    place: int
    """Of an unpooled lookup: which id of the bag it takes."""
    pad_row: int
    skipped_row: int
    first_weight: int


class SlotSource(NamedTuple):
    """Its ids stand for the rows `id % modulus + shift` of the matrix. The kernel reads these fields by position."""

    column: int
    """Of `PackedIds.index` or, without one, of `PackedIds.ids`."""
    shift: int
    modulus: int


class PackedGroup(NamedTuple):
    """A group of lookups, on the device."""

    kind: TableKind
    pooling: Pooling
    hashed: bool
    matrix: Tensor  # (matrix rows, held columns)
    slots: Tensor  # (slots, 6) int64, each a `Slot`
    sources: Tensor  # (sources, 3) int64, each a `SlotSource`
    position_weights: Tensor | None  # (positions,) float32, of each lookup in turn


class PackedIds(NamedTuple):
    """A batch's ids, on the device. All are int64 and contiguous. Dense columns have only the first."""

    ids: Tensor  # (rows, columns), or (capacity,) bag after bag
    id_count: Tensor | None = None  # (1,) where they are weighted: the float32 weights start after so many ids
    index: Tensor | None = None  # type: ignore[assignment]  # (rows, features)
    lengths: Tensor | None = None  # (capacity,)
    ends: Tensor | None = None  # (capacity,) the running sum of `lengths`


@cache
def missing() -> str | None:
    """Why Triton can't launch kernels on this host, or None if it can."""
    try:
        from triton.runtime import driver
    except ImportError as error:
        return f"Triton can't be imported ({error}): it comes with torch's CUDA build"
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"Triton needs a C compiler, and there is no {' or '.join(compilers)}"
    try:
        _ = driver.active  # which compiles Triton's binding to the CUDA driver
    except Exception as error:
        return f"Triton can't start ({error}): it needs a GPU, Python's C headers and a cache folder that it may write"
    return None


def launch(group: PackedGroup, ids: PackedIds, out: Tensor) -> None:
    """Fill `out`, which is (rows, slots x width) with at least one row, on the current stream. It does not wait.

    The first launch of a kind compiles it, so that one can't be captured. No batch size is a new kind.
    """
    from serrate.engine.backends.triton.kernels import lookup_kernel

    grid, arguments = launch_arguments(group, ids, out)
    with torch.cuda.device_of(out):  # type: ignore[attr-defined, unused-ignore]
        lookup_kernel[grid](**arguments)


def launch_arguments(group: PackedGroup, ids: PackedIds, out: Tensor) -> tuple[tuple[int, int], dict[str, Any]]:
    """The kernel's grid, and its arguments by name."""
    from serrate.engine.backends.triton.kernels import tiling

    kind, slots = group.kind, len(group.slots)
    held = {"exact": kind.dtype, "fp16": "float16"}.get(kind.format, kind.format)
    tile = tiling(kind.width, held, group.hashed)
    return (-(-len(out) // tile["TILE"]) * slots, -(-kind.width // tile["BLOCK"])), {
        "out": out,
        "matrix": group.matrix,
        "slots": group.slots,
        "sources": group.sources,
        "position_weights": group.position_weights,
        **ids._asdict(),
        "row_count": len(out),
        "row_stride": (ids.ids if ids.index is None else ids.index).shape[1],
        "slot_count": slots,
        "WIDTH": kind.width,
        "HELD": held,
        "DTYPE": kind.dtype,
        "POOLING": group.pooling,
        "HASHED": group.hashed,
        **tile,
    }


class TritonLookups:
    name = "triton"

    def __init__(
        self, copies: DeviceCopies, matrices: Mapping[TableKind, Matrix], first_rows: Mapping[str, int]
    ) -> None:
        self._copies, self._matrices, self._first_rows = copies, matrices, first_rows

    def refusal(self, node: fx.Node) -> str | None:
        if node.target is not lookup:
            return "it takes only lookups"
        table = group_of(node).lookups[0].table
        if table.dtype not in ("float32", "float16", "bfloat16"):
            return f"its tables are {table.dtype}"
        return None if table.width else "its tables have no columns"

    def compile(self, stage: Stage) -> Kernel:
        groups, signature = list(map(group_of, stage.nodes)), stage.program.signature
        firsts = [group.lookups[0] for group in groups]
        columns = _IdColumns(signature, groups)
        packed = [self._pack(group, stage.program, columns) for group in groups]
        jagged = [first.sources[0].feature for first in firsts if first.jagged]
        weighted = [signature.weighted and first.weighted and not first.position_weights for first in firsts]
        reads_lists, reads_weights = any(first.reads_lists for first in firsts), any(weighted)

        def read(rows: Rows) -> list[Any]:
            given: list[Any] = columns.read(rows.dense)
            if reads_lists:
                ids = Ragged((rows.values,) if rows.weights is None else (rows.values, rows.weights))
                id_count = np.array([len(rows.values)], np.int64) if reads_weights else None
                given += [ids, id_count, rows.index, Ragged((rows.lengths,), rows.index.size)]
            return given + [int(rows.lengths[rows.index[:, feature]].sum()) for feature in jagged]

        def run(*given: Any) -> list[Tensor]:
            dense, rest = columns.joined(given[: len(columns.blocks)]), given[len(columns.blocks) :]
            if reads_lists:
                values, id_count, index, lengths, *sizes = rest
                lists = PackedIds(values, None, index.contiguous(), lengths, lengths.cumsum(0))
            results = []
            for group, first, by_request in zip(packed, firsts, weighted, strict=True):
                if first.jagged:
                    ids = _as_one_column(lists, first.sources[0].feature, sizes.pop(0))
                elif first.reads_lists:
                    ids = lists._replace(id_count=id_count) if by_request else lists
                else:
                    ids = PackedIds(dense)
                results.append(_look_up(group, ids))
            return results

        return Kernel(run, read, capturable=not jagged)

    def _pack(self, group: LookupGroup, program: Program, columns: "_IdColumns") -> PackedGroup:
        slots: list[Slot] = []
        sources: list[SlotSource] = []
        weights: list[float] = []
        for each in group.lookups:
            first_row = self._first_rows[each.table.name]
            pad, skipped = (NO_ROW if row is None else first_row + row for row in (each.pad_row, each.skipped_row))
            slots += [Slot(len(sources), len(each.sources), at, pad, skipped, len(weights)) for at in range(each.slots)]
            for source in each.sources:
                column = 0 if each.jagged else source.feature if each.reads_lists else columns.place(source)
                sources.append(SlotSource(column, first_row + source.offset, source.modulus))
            weights += program.weights[each.position_weights].tolist() if each.position_weights else []
        first, on_device = group.lookups[0], self._copies.of
        return PackedGroup(
            first.table.kind,
            first.pooling,
            any(source.modulus for source in sources),
            on_device(self._matrices[first.table.kind].data).contiguous(),
            on_device(torch.tensor(slots, dtype=torch.int64)),
            on_device(torch.tensor(sources, dtype=torch.int64)),
            on_device(torch.tensor(weights, dtype=torch.float32)) if first.position_weights else None,
        )


class _IdColumns:
    """The dense blocks that some groups take ids from. On the device they lie side by side, as one matrix."""

    def __init__(self, signature: Signature, groups: Sequence[LookupGroup]) -> None:
        dense = signature.dense
        self._layout = layout = layout_of([((-1,) if each.width else each.shape, each.array_dtype) for each in dense])
        lookups = [each for group in groups for each in group.lookups if not each.reads_lists]
        self.blocks = sorted({layout.places[source.feature][0] for each in lookups for source in each.sources})
        widths = [sum(prod(dense[at].shape) for at in layout.members[block]) for block in self.blocks]
        self._starts = dict(zip(self.blocks, accumulate(widths, initial=0), strict=False))

    def place(self, source: Source) -> int:
        block, column = self._layout.places[source.feature]
        return self._starts[block] + (column or 0) + (source.column or 0)

    def read(self, dense: DenseBlocks) -> list[Array]:
        if dense.layout is self._layout:
            return [dense.blocks[block] for block in self.blocks]
        # A feature of free width joins a shared block in a batch where its width is 1.
        members = [[dense[at] for at in self._layout.members[block]] for block in self.blocks]
        return [arrays[0] if arrays[0].ndim > 1 and len(arrays) == 1 else np.column_stack(arrays) for arrays in members]

    def joined(self, blocks: Sequence[Tensor]) -> Any:
        """(rows, columns) int64, with a float's fraction cut off, or None where there are no blocks."""
        parts = [block.flatten(1).long() for block in blocks]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0].contiguous() if parts else None


def _as_one_column(lists: PackedIds, feature: int, size: int) -> PackedIds:
    """The `size` ids of a feature, row after row. A shared bag is repeated."""
    assert lists.index is not None and lists.lengths is not None and lists.ends is not None  # noqa: PT018
    if not size:
        return PackedIds(lists.ids.new_empty(0, 1))
    bags = lists.index[:, feature]
    row_ends, places = lists.lengths.index_select(0, bags).cumsum(0), torch.arange(size, device=bags.device)
    shifts = lists.ends.index_select(0, bags) - row_ends
    positions = places + shifts.index_select(0, torch.searchsorted(row_ends, places, right=True))
    return PackedIds(lists.ids.index_select(0, positions).unsqueeze(1))


def _look_up(group: PackedGroup, ids: PackedIds) -> Tensor:
    rows = len(ids.ids if ids.index is None else ids.index)
    out = group.matrix.new_empty((rows, len(group.slots) * group.kind.width), dtype=getattr(torch, group.kind.dtype))
    if rows:
        launch(group, ids, out)
    return out
