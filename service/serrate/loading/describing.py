"""Puts what loading found into a Report."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor, fx

from serrate.engine.program import Program
from serrate.host import size
from serrate.loading.nodes import BAGS, STORED, aten
from serrate.loading.reading import Draft
from serrate.loading.tracing import Trace
from serrate.report import Report, TableReport
from serrate.signature import Signature


def table_readers(graph: fx.Graph, traced: Trace, signature: Signature) -> dict[str, list[str]]:
    """For each table, the features whose ids reach it unchanged."""
    readers: dict[str, list[str]] = defaultdict(list)
    for node in graph.nodes:
        if node.target in (*BAGS, aten.embedding.default) and STORED in node.args[0].meta:
            table, guard = node.args[:2]
            readers[table.meta[STORED]] += [signature.sparse[at].name for at in sorted(traced.sparse.get(guard, ()))]
            readers[table.meta[STORED]] += [signature.dense[at].name for at, _ in sorted(traced.dense.get(guard, ()))]
    return readers


def describe(
    draft: Draft,
    signature: Signature,
    program: Program,
    readers: dict[str, list[str]],
    fused: Sequence[str],
) -> Report:
    tables = []
    for name, place in draft.tables.items():
        table, features = place.table, tuple(dict.fromkeys(readers[name]))
        dtype = str(table.dtype).removeprefix("torch.")
        tables.append(TableReport(name, place.rows, table.shape[1], dtype, table.nbytes, features, name in fused))
    in_store = {place.table.untyped_storage().data_ptr() for place in draft.tables.values()}
    others = [c for c in program.constants if isinstance(c, Tensor) and c.untyped_storage().data_ptr() not in in_store]
    weight_bytes = sum(table.bytes for table in tables) + sum(weight.nbytes for weight in others)
    warnings = (*_limits(signature), *draft.warnings)
    return Report("cpu", *_path(program), tuple(tables), weight_bytes, draft.torch_version, warnings)


def with_smaller_tables(report: Report, exact: Program, smaller: Program, error: float) -> Report:
    """The tables keep the sizes that they have in the archive; the weight in all is what is held."""
    before, after = (sum(m.data.nbytes for m in {pool.matrix for pool in each.pools}) for each in (exact, smaller))
    warning = f"its fused tables take {size(after)}, not {size(before)}, and scores move by up to {error:.2g}"
    if before == after:
        warning = "--table-dtype changes nothing: it has no fused table that would be smaller"
    return replace(report, weight_bytes=report.weight_bytes - before + after, warnings=(*report.warnings, warning))


def _path(program: Program) -> tuple[str, str]:
    lookups, calls = sum(len(pool.slots) for pool in program.pools), len(program.pools)
    pooled = sum(node.target in BAGS for node in program.graph.nodes)
    unpooled = sum(node.target is aten.embedding.default for node in program.graph.nodes)
    reasons = [f"{_count(lookups, 'lookup')} in {_count(calls, 'call')}"] if lookups else []
    if pooled:
        reasons.append(f"{_count(pooled, 'pooled lookup')} as exported, not shown to pool one feature's ids unchanged")
    if unpooled:
        reasons.append(f"{_count(unpooled, 'lookup')} as exported, with no pooling to fuse")
    path = "plain" if not lookups else "partly fused" if pooled or unpooled else "fused"
    return path, "; ".join(reasons) or "it looks up no table"


def _limits(signature: Signature) -> Iterator[str]:
    shapes, advice = signature.shapes, "serrate.export would make it dynamic"
    if shapes.min_rows == shapes.max_rows:
        yield f"the batch is fixed at {_count(shapes.min_rows, 'row')}: {advice}"
    for bound in shapes.id_counts:
        if bound.min == bound.max:
            yield f"the number of ids in {bound.argument!r} is fixed at {bound.max}: {advice}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
