"""Lookups in a float32 matrix, straight from a batch's rows."""

from collections.abc import Callable, Mapping

from torch import fx

from serrate import extension
from serrate.engine.backends import Kernel
from serrate.engine.backends.bags import reader
from serrate.engine.stage import Stage
from serrate.ir.lookup import LookupGroup, group_of, lookup
from serrate.ir.program import Program
from serrate.rows import Array, Rows
from serrate.tables.matrices import Matrix
from serrate.tables.table import TableKind


class NativeLookups:
    name = "native"

    def __init__(self, matrices: Mapping[TableKind, Matrix], first_rows: Mapping[str, int]) -> None:
        self._matrices, self._first_rows = matrices, first_rows

    def refusal(self, node: fx.Node) -> str | None:
        if node.target is not lookup:
            return "it takes only lookups"
        first, *_ = lookups = group_of(node).lookups
        if (first.table.dtype, first.table.format) != ("float32", "exact"):
            return "its tables are not float32"
        if first.pooling == "none":
            return "it does not pad with zeros" if first.pad_to and first.pad_row is None else None
        plain = not any(e.position_weights or e.sources[0].offset or e.sources[0].modulus for e in lookups)
        if not plain or not first.reads_lists or first.pooling == "max" or first.skipped_row is not None:
            return "it pools only a list's own ids, by sum or mean"
        return None

    def compile(self, stage: Stage) -> Kernel:
        calls = [self._call(group_of(node), stage.program) for node in stage.nodes]
        return Kernel(lambda rows: [call(rows) for call in calls], lambda rows: [rows], numpy=True, on_host=True)

    def _call(self, group: LookupGroup, program: Program) -> Callable[[Rows], Array]:
        first, width = group.lookups[0], group.width
        matrix, weighted = self._matrices[first.table.kind].data.numpy(), first.weighted
        if first.pooling == "none":
            read = reader(group, program, self._first_rows)
            return lambda rows: matrix.take(read(rows).ids, 0).reshape(-1, width)
        slots = [(each.sources[0].feature, self._first_rows[each.table.name]) for each in group.lookups]
        pool = extension.native.Pooling(matrix, slots, first.pooling == "mean").pool
        return lambda rows: pool(rows.values, rows.weights if weighted else None, rows.lengths, rows.index)
