"""Puts what the passes found into a Report."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from torch import Tensor

from serrate.compiler.passes.lookups import NotFused, ids_read_by, lookup_for
from serrate.compiler.passes.pipeline import Optimised
from serrate.core.bounds import ranges_of
from serrate.core.host import size
from serrate.core.report import Read, Report, TableReads, TableReport
from serrate.core.settings import Batching, TableDtype
from serrate.core.signature import Signature
from serrate.engine.job import PrepareJob
from serrate.graph.lookup import Source, lookup
from serrate.graph.nodes import WEIGHT, aten, calls, value
from serrate.graph.products import tied_product
from serrate.graph.program import Program

_USUAL_IDS = 10  # in a list
_FOLDED = "it is read only at fixed positions, so that is done once, at load"


def report_on(read: Program, optimised: Optimised, job: PrepareJob, torch_version: str) -> Report:
    program = optimised.programs[0]
    tables, unfused = _tables(optimised)
    tables = [replace(table, frozen=_why_frozen(table, read, optimised, job)) for table in tables]
    held = {table.name: table.bytes for table in program.tables if not job.settings.shards}
    others = {name for each in optimised.programs for name in _weights_of(each) if name in program.weights}
    held |= {name: program.weights[name].nbytes for name in others - held.keys()}
    notes = tuple(dict.fromkeys(note for each in optimised.programs for note in each.notes))
    warnings = (*_limits(program.signature), *(note.text for note in notes if note.warning))
    return Report(
        "cpu",
        *_path(program, unfused),
        tuple(tables),
        sum(held.values()),
        torch_version,
        (*warnings, *_batching(optimised, job.batching), *_table_options(optimised, job, tables)),
        suggested_ids=_suggested_ids(program),
        mixing=optimised.mixing,
        notes=notes,
        reads=() if job.settings.shards else tuple(_reads(program)),
        unfused_bytes=sum(held[name] for name in others if _is_copied_whole(name, optimised.programs)),
    )


def _reads(program: Program) -> Iterator[TableReads]:
    signature, reads = program.signature, defaultdict[str, list[Read]](list)
    for spec in program.lookups:
        for source in spec.sources:
            most = (spec.pad_to or signature.sparse[source.feature].max_length) if spec.reads_lists else 1
            reads[spec.table.name].append(Read(source.name(signature), min(most or _USUAL_IDS, _USUAL_IDS)))
    whole = set(program.graph_weights)
    for table in program.tables:
        yield TableReads(table.name, table.bytes, tuple(reads[table.name]), table.name in whole)


def _is_copied_whole(name: str, programs: Sequence[Program]) -> bool:
    """To a device, as a weight of the graph. A product with a fused table reads it where it lies."""
    nodes = (node for program in programs for node in program.graph.nodes if node.meta.get(WEIGHT) == name)
    is_exact_table = any(table.name == name and table.format == "exact" for table in programs[0].tables)
    return not is_exact_table or any(user.target is not tied_product for node in nodes for user in node.users)


def _weights_of(program: Program) -> list[str]:
    names = [*program.graph_weights, *filter(None, (each.position_weights for each in program.lookups))]
    return [name for name in names if isinstance(program.weights[name], Tensor)]


def _tables(optimised: Optimised) -> tuple[list[TableReport], int]:
    """Also the number of reads that are not fused."""
    program, signature, unfused = optimised.programs[0], optimised.programs[0].signature, 0
    features: dict[str, list[str]] = defaultdict(list)
    reasons: dict[str, str] = {}
    for node in filter(ids_read_by, calls(optimised.exported.graph)):
        if name := node.all_input_nodes[0].meta.get(WEIGHT):
            features[name] = []
    for spec in program.lookups:
        features[spec.table.name] += [source.name(signature) for source in spec.sources]
    for node in filter(ids_read_by, calls(program.graph)):
        unfused += 1
        if name := node.all_input_nodes[0].meta.get(WEIGHT):
            features[name] += sorted(value(node).features)
            try:
                lookup_for(node, program)
                reasons.setdefault(name, "the pass that fuses lookups was undone")
            except NotFused as error:
                reasons.setdefault(name, str(error))
    fused, reports = {table.name: table for table in program.tables}, []
    for name, readers in features.items():
        weight, table = program.weights[name], fused.get(name)
        width = table.width if table else weight.shape[1]
        dtype = table.format if table and not weight.is_floating_point() else str(weight.dtype).removeprefix("torch.")
        reason = reasons.get(name, None if table else _FOLDED)
        readers = list(dict.fromkeys(readers))
        reports.append(TableReport(name, len(weight), width, dtype, weight.nbytes, tuple(readers), bool(table), reason))
    return reports, unfused


def _why_frozen(table: TableReport, read: Program, optimised: Optimised, job: PrepareJob) -> str | None:
    """A delta changes only what fused lookups and tied products read, so nothing else may depend on its rows."""
    exported = optimised.functional
    nodes = {node: exported.weights[node.meta[WEIGHT]] for node in exported.graph.nodes if WEIGHT in node.meta}
    weight = exported.weights.get(table.name)
    if job.settings.shards:
        return "it is on shards; export a new version"
    if table.reason or not isinstance(weight, Tensor):
        return f"not all its reads are fused: {table.reason or 'it is computed at load'}"
    if id(read.weights.get(table.name)) != id(weight):
        return "its rows are scaled by max_norm at load"
    for node, other in nodes.items():
        if not isinstance(other, Tensor) or not node.users or not _overlap(weight, other):
            continue
        if node.meta[WEIGHT] != table.name:
            return f"it is tied to the weight {node.meta[WEIGHT]!r}"
        readers = [user for user in node.users if user.target not in (aten.sym_size.int, tied_product)]
        if any(user.op == "output" or not ids_read_by(user) or not value(user).features for user in readers):
            return "the model also reads it other than by a request's ids"
    return None


def _overlap(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() < b.data_ptr() + b.nbytes and b.data_ptr() < a.data_ptr() + a.nbytes


def _path(program: Program, unfused: int) -> tuple[str, str]:
    lookups, groups = len(program.lookups), sum(node.target is lookup for node in program.graph.nodes)
    reasons = [f"{_count(lookups, 'lookup')} in {_count(groups, 'call')}"] if lookups else []
    reasons += [f"{_count(unfused, 'lookup')} as exported"] if unfused else []
    path = "plain" if not lookups else "partly fused" if unfused else "fused"
    return path, "; ".join(reasons) or "it looks up no table"


def _limits(signature: Signature) -> Iterator[str]:
    shapes, advice = signature.shapes, "serrate.export would make it dynamic"
    if shapes.min_rows == shapes.max_rows:
        yield f"the batch is fixed at {_count(shapes.min_rows, 'row')}: {advice}"
    for bound in shapes.id_counts:
        if bound.min == bound.max:
            yield f"the number of ids in {bound.argument!r} is fixed at {bound.max}: {advice}"


def _batching(optimised: Optimised, batching: Batching) -> Iterator[str]:
    if mixing := optimised.mixing:
        if batching is Batching.ALWAYS:
            yield f'batching = "always" joins its requests, although {mixing}'
        elif batching is Batching.AUTO:
            advice = "" if mixing.known else '; if it does, set batching = "always"'
            yield f"each request runs alone, unpadded and unsplit, because {mixing}{advice}"


def _table_options(optimised: Optimised, job: PrepareJob, reports: list[TableReport]) -> Iterator[str]:
    program = optimised.programs[0]
    before, after = sum(table.bytes for table in reports if table.fused), sum(each.bytes for each in program.tables)
    if job.settings.table_dtype is not TableDtype.EXACT and before == after:
        yield "--table-dtype changes nothing: it has no fused table that would be smaller"
    elif before != after:
        moved = optimised.driver.difference
        yield f"its fused tables take {size(after)}, not {size(before)}, and scores move by up to {moved:.2g}"
    kept = [table for table in reports if table.name in program.graph_weights]
    if job.settings.shards and not program.tables:
        yield "--shards changes nothing: it has no fused table"
    elif job.settings.shards and kept:
        held, names = size(sum(table.bytes for table in kept)), ", ".join(table.name for table in kept)
        yield f"only fused lookups are sharded, so each replica holds {held} of tables: {names}"


def _suggested_ids(program: Program) -> dict[str, tuple[int | None, ...]]:
    """Where fields share a table by their offsets, each one's ids end where the next one's begin."""
    signature, counts = program.signature, dict[str, list[int | None]]()
    sources: dict[str, list[Source]] = defaultdict(list)
    for spec in program.lookups:
        sources[spec.table.name] += [source for source in spec.sources if not source.modulus]
    for table in program.tables:
        starts = sorted({source.offset for source in sources[table.name]})
        sizes = {start: end - start for start, end in pairwise([*starts, table.rows])}
        for source in sources[table.name] if len(starts) > 1 and starts[0] >= 0 and min(sizes.values()) > 1 else ():
            feature = (signature.sparse if source.column is None else signature.dense)[source.feature]
            own, column = counts.setdefault(feature.name, [None] * len(ranges_of(feature))), source.column or 0
            if valid := ranges_of(feature)[column]:
                own[column] = min(sizes[source.offset], valid.max + 1, own[column] or table.rows)
    return {name: tuple(own) for name, own in counts.items()}


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
