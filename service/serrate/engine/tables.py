"""A model's fused tables where its placement has put them, and the moves from one revision's rows to another's."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from serrate.core.host import usable_memory
from serrate.core.rows import Ints
from serrate.engine.device import CPU, upload, upload_into
from serrate.graph.tables.matrices import Matrix, TableInMatrix, page_in
from serrate.graph.tables.overlay import Overlay, changes_to, differing_places
from serrate.graph.tables.table import Table, TableKind, first_rows


class Held(NamedTuple):
    """Some tables in one memory, where those of a kind lie end to end."""

    matrices: Mapping[TableKind, Matrix]
    first_rows: Mapping[str, int]

    def table(self, table: Table) -> TableInMatrix:
        return TableInMatrix(self.matrices[table.kind], self.first_rows[table.name])


class PlacedTables:
    """The host maps every table, and the device has a copy of all but those `on_host`."""

    def __init__(
        self,
        tables: Sequence[Table] = (),
        matrices: Mapping[TableKind, Matrix] | None = None,
        device: torch.device = CPU,
        on_host: Collection[str] = (),
    ) -> None:
        self.host, self._device = Held(matrices or {}, first_rows(tables)), device
        self._all = [table for table in tables if table.kind in self.host.matrices]
        self._copied = [table for table in self._all if device != CPU and table.name not in on_host]
        self.on_host = frozenset(table.name for table in self._all) - {table.name for table in self._copied}
        copies = {}
        for kind in dict.fromkeys(table.kind for table in self._copied):
            height = sum(table.rows for table in self._copied if table.kind == kind)
            copies[kind] = Matrix(torch.empty(height, kind.held_columns, dtype=kind.held_dtype, device=device), kind)
        self.device = Held(copies, first_rows(self._copied))
        for table in self._copied:
            upload_into(_rows(self.device, table), _rows(self.host, table))

    def where(self, table: Table) -> Held:
        """That lookups read it."""
        return self.host if table.name in self.on_host else self.device

    def page_in(self) -> None:
        """Those that the host reads, if they fit its memory well."""
        tables = [table for table in self._all if table.name in self.on_host]
        if sum(table.bytes for table in tables) < usable_memory() / 2:
            for table in tables:
                page_in(_rows(self.host, table))

    def under(self, overlays: Sequence[Overlay]) -> "PlacedTables":
        """All on the host, with those changed rows. It shares nothing that changes with these."""
        held = enumerate(self.host.matrices.items())
        changed = {kind: replace(matrix, changed=changes_to(at, overlays)) for at, (kind, matrix) in held}
        return PlacedTables(self._all, changed)

    def switch(self, before: Sequence[Overlay], after: Sequence[Overlay]) -> Callable[[], None]:
        """The call that lays `after` over the tables, which is for between batches. The rows go to the device now."""
        patches = list(self._patches(differing_places(before, after), after)) if self._copied else []

        def switch() -> None:
            for matrix, places, rows in patches:
                api = torch.get_device_module(self._device)
                with api.device(self._device), api.stream(stream := api.default_stream(self._device)):
                    matrix.index_copy_(0, places, rows)
                    stream.synchronize()
            for at, held in enumerate(self.host.matrices.values()):
                held.changed[:] = changes_to(at, after)

        return switch

    def _patches(self, places: Mapping[int, Ints], overlays: Sequence[Overlay]) -> Iterator[tuple[Tensor, ...]]:
        """For each of the device's matrices, those of the host's `places` that it has, and their rows."""
        for at, (kind, host) in enumerate(self.under(overlays).host.matrices.items()):
            sources, targets = [], []
            for table in (table for table in self._copied if table.kind == kind and at in places):
                first = self.host.first_rows[table.name]
                sources.append(places[at][slice(*places[at].searchsorted([first, first + table.rows]))])
                targets.append(sources[-1] - first + self.device.first_rows[table.name])
            if any(map(len, sources)):
                source, target = (torch.from_numpy(np.concatenate(each)) for each in (sources, targets))
                sent = (upload(each, self._device) for each in (target, host.held_rows(source)))
                yield self.device.matrices[kind].data, *sent


def _rows(held: Held, table: Table) -> Tensor:
    return held.matrices[table.kind].data.narrow(0, held.first_rows[table.name], table.rows)
