"""The rows that deltas have changed. Lookups read them in place of a matrix's own, which stays as it was exported.

An overlay is one entry of the cache, so all workers share it, and its size follows the rows and not the table.
It needs no torch.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import msgspec
import numpy as np

from serrate.core.rows import Array, Ints

FORMAT = 1
_ALIGNMENT = 64


class TablePlace(NamedTuple):
    """A fused table, and where it lies."""

    name: str
    rows: int
    width: int
    dtype: str
    format: str
    matrix: int
    first_row: int
    aliases: tuple[str, ...] = ()
    largest: float | None = None
    """The most that a changed value may be, either way, where the graph is exact only for small ones."""


class ChangedRows(NamedTuple):
    """Of one matrix. `service/native/pooling.h` reads the same arrays."""

    places: Ints  # (rows,) in the matrix, ascending
    rows: Array  # (rows, bytes in a row) uint8, as the matrix holds them
    starts: Ints  # (buckets + 1,) where the places with each value of `place >> shift` start
    shift: int

    @classmethod
    def of(cls, parts: Sequence[tuple[Ints, Array]]) -> Self:
        """From places and their rows. Where a place is in several parts, the last one wins."""
        places, rows = (np.concatenate([part[at] for part in reversed(parts)]) for at in (0, 1))
        places, newest = np.unique(places, return_index=True)
        shift = max(0, (int(places[-1]) // len(places)).bit_length() - 1)  # one or two buckets for each row
        starts = places.searchsorted(np.arange((places[-1] >> shift) + 2) << shift)
        return cls(places, rows[newest], starts, shift)

    def write_over(self, held: Array, places: Ints) -> None:
        """`held` is (places, bytes in a row), and was read from those places of the matrix."""
        at = self.places.searchsorted(places).clip(max=len(self.places) - 1)
        hit = self.places[at] == places
        held[hit] = self.rows[at[hit]]


Overlay: TypeAlias = Mapping[int, ChangedRows]
"""By the matrix's number."""


def merged(overlays: Iterable[Mapping[int, Sequence[Any]]]) -> Overlay:
    """Later ones win. Each value starts with places and their rows."""
    parts: dict[int, list[tuple[Ints, Array]]] = {}
    for overlay in overlays:
        for matrix, changed in overlay.items():
            parts.setdefault(matrix, []).append((changed[0], changed[1]))
    return {matrix: ChangedRows.of(own) for matrix, own in parts.items()}


def changes_to(matrix: int, overlays: Sequence[Overlay]) -> list[ChangedRows]:
    return [overlay[matrix] for overlay in overlays if matrix in overlay]


def differing_places(before: Sequence[Overlay], after: Sequence[Overlay]) -> dict[int, Ints]:
    """By matrix, all the places whose rows may differ. Overlays that both start with count for nothing."""
    pairs = zip(before, after, strict=False)
    common = next((at for at, (old, new) in enumerate(pairs) if old is not new), min(len(before), len(after)))
    others = [*before[common:], *after[common:]]
    matrices = {matrix for overlay in others for matrix in overlay}
    return {at: _united([changed.places for changed in changes_to(at, others)]) for at in matrices}


def _united(places: Sequence[Ints]) -> Ints:
    """`np.unique` hashes them, which holds up the event loop for a tenth of a second where this takes milliseconds."""
    ordered = np.sort(np.concatenate(places))
    return ordered[np.diff(ordered, prepend=-1) > 0]


def rows_by_table(places: Mapping[int, Ints], tables: Sequence[TablePlace]) -> dict[str, Ints]:
    found = {}
    for table in (table for table in tables if table.matrix in places):
        start, end = places[table.matrix].searchsorted([table.first_row, table.first_row + table.rows])
        if start < end:
            found[table.name] = places[table.matrix][start:end] - table.first_row
    return found


def laid_out(overlay: Overlay) -> tuple[bytes, list[Any]]:
    """An entry's document, and the chunks of its data."""
    document, chunks, size = {}, list[Any](), 0
    for matrix, changed in overlay.items():
        arrays = []
        for array in (changed.places, changed.rows, changed.starts):
            arrays.append((size, array.dtype.str, array.shape))
            chunks += array.data, bytes(-array.nbytes % _ALIGNMENT)
            size += array.nbytes + len(chunks[-1])
        document[matrix] = arrays, changed.shift
    return msgspec.json.encode(document), chunks


def read_overlay(document: bytes, memory: Any) -> Overlay:
    """The reverse of `laid_out`, as views of `memory`."""
    found = {}
    for matrix, (arrays, shift) in msgspec.json.decode(document).items():
        places, rows, starts = (np.ndarray[Any, Any](shape, dtype, memory, start) for start, dtype, shape in arrays)
        found[int(matrix)] = ChangedRows(places, rows, starts, shift)
    return found
