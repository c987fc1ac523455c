"""Prepares a model: reads its archive, runs the passes, and writes the result with its tables laid out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import msgspec
from torch import Tensor

from serrate.compiler.auditable import is_auditable, shrunk_tables
from serrate.compiler.eager_checks import stored_checks, stored_magnitudes
from serrate.compiler.passes.driver import Observer
from serrate.compiler.passes.magnitudes import MOST_IN_A_DELTA
from serrate.compiler.passes.pipeline import Optimised, optimise
from serrate.compiler.reading.program import read_program
from serrate.compiler.reporting import report_on
from serrate.compiler.vetting import checks_for, require_finite_scores, require_same_scores
from serrate.core.cache.entries import open_entry, write_entry
from serrate.core.processes.job_main import Progress
from serrate.core.report import Report
from serrate.engine.device import CPU, device_named, set_up
from serrate.engine.document import Document, SavedCheck, SavedExport
from serrate.engine.job import PrepareJob, explaining
from serrate.engine.opening import Opened
from serrate.engine.shards.start import locate
from serrate.engine.verifier import Check
from serrate.errors import LoadError
from serrate.graph.nodes import argument, aten, value
from serrate.graph.program import Program
from serrate.graph.pt2.archive import Archive, open_archive
from serrate.graph.saving import save_program
from serrate.graph.scores import HALF_TOLERANCE
from serrate.graph.tables.overlay import TablePlace
from serrate.graph.tables.store import Chunks, Location, StoreWriter, chunks_of
from serrate.graph.tables.table import Table, TableKind, first_rows


class _Work(NamedTuple):
    archive: Archive
    mapped: dict[str, Tensor]
    optimised: Optimised
    report: Report


def tune(job: PrepareJob, progress: Progress | None) -> None:
    """Notes the best routes beside a prepared model. A GPU is tuned by the process that has it."""
    set_up("cpu", job.settings.threads, job.settings.import_)
    if device_named(job.settings.device) == CPU and (entry := open_entry(job.cache_dir, job.key, check=False)):
        Opened(job, entry, CPU).tuned()


def prepare(job: PrepareJob, progress: Progress | None) -> None:
    """Raises `OSError` only where the cache can't be written."""
    set_up("cpu", job.settings.threads, job.settings.import_)
    with _working_on(job, progress) as work:
        document, store = _laid_out(job, work)
        try:
            return write_entry(job.cache_dir, job.key, document, store.chunks(), store.size)
        except OSError as error:  # `open_archive` would blame the archive
            failure = error
    raise failure


def survey(job: PrepareJob, observe: Observer | None = None) -> Report:
    """What preparing would find. It reads only a few pages of each table, so the model may be of any size."""
    set_up("cpu", None, job.settings.import_)
    with explaining(job.archive), _working_on(job, None, observe) as work:
        return work.report


@contextmanager
def _working_on(job: PrepareJob, progress: Progress | None, observe: Observer | None = None) -> Iterator[_Work]:
    with open_archive(job.archive, progress) as archive:
        if archive.identity != job.identity:
            raise LoadError("it changed while it was being loaded: try again")
        program, mapped = read_program(archive)
        real = [each for each in (stored_magnitudes(archive), job.magnitudes) if each]
        optimised = optimise(program, job.batching, job.settings.table_dtype.value, observe, job.has_items, real)
        yield _Work(archive, mapped, optimised, report_on(program, optimised, job, archive.export.torch_version))


def _laid_out(job: PrepareJob, work: _Work) -> tuple[bytes, StoreWriter]:
    programs, driver, store = work.optimised.programs, work.optimised.driver, StoreWriter()
    tables, weights, streamed = programs[0].tables, programs[0].weights, set[str]()

    def chunks_for(name: str, tensor: Tensor) -> Chunks:
        """Through the archive where they are still its own, which checks them and keeps them out of memory."""
        if work.mapped.get(name) is not tensor:
            return partial(chunks_of, tensor)
        streamed.add(name)
        return partial(work.archive.chunks, work.archive.stored(name))

    locations: dict[int, Location] = {}  # by the tensor's id
    by_kind: dict[TableKind, list[Table]] = {}
    for table in [] if job.settings.shards else tables:
        by_kind.setdefault(table.kind, []).append(table)
    matrices = []
    for kind, members in by_kind.items():
        sources = [(each, weights[each.name].dtype, chunks_for(each.name, weights[each.name])) for each in members]
        whole, parts = store.add_matrix(sources)
        matrices.append((kind, whole))
        locations |= {id(weights[each.name]): part for each, part in zip(members, parts, strict=True)}
    remote = (
        locate(work.archive, tables, lambda name: work.mapped.get(name) is weights[name])
        if job.settings.shards
        else None
    )

    def stored(program: Program, name: str) -> Location | None:
        tensor = program.weights[name]
        if remote and name in remote.spans and name not in program.graph_weights:
            return None
        if id(tensor) not in locations:
            locations[id(tensor)] = store.add(tensor, chunks_for(name, tensor))
        return locations[id(tensor)]

    saved = [save_program(program, partial(stored, program)) for program in programs]
    apart = work.optimised.for_retrieval
    for_retrieval = save_program(apart, partial(stored, apart)) if apart and not remote else None
    unchanged, exported = work.optimised.exported, None
    if not remote and is_auditable(work.optimised, work.report):
        graph = save_program(unchanged, partial(stored, unchanged))
        exported = SavedExport(graph, unchanged.signature, shrunk_tables(work.optimised))
    for name in work.mapped.keys() - streamed - (remote.spans.keys() if remote else set()):
        _drain(partial(work.archive.chunks, work.archive.stored(name)))  # some constant was computed from it
    checks = [[SavedCheck.of(check, store) for check in own] for own in _checks(job, work.optimised)]
    halves = any(table.format == "fp16" or "16" in table.dtype for table in tables)  # a sum may round another way
    tolerance = HALF_TOLERANCE if halves else driver.tolerance
    kinds, firsts = list(by_kind), first_rows(tables)
    places = [
        TablePlace(
            each.name,
            each.rows,
            each.width,
            each.dtype,
            each.format,
            kinds.index(each.kind),
            firsts[each.name],
            work.archive.aliases_of(each.name),
            MOST_IN_A_DELTA if any(each.name in program.small_tables for program in programs) else None,
        )
        for each in (() if remote else tables)
    ]
    document = Document(
        programs[0].signature,
        work.report,
        places,
        _padding_ids(unchanged),
        saved,
        checks,
        tolerance,
        tables,
        matrices,
        remote,
        for_retrieval,
    )
    document.exported = exported
    return msgspec.json.encode(document), store


def _padding_ids(program: Program) -> dict[str, int]:
    reads = program.graph.find_nodes(op="call_function", target=aten.embedding.default)
    padded = [(value(node).features, row) for node in reads if (row := argument(node, "padding_idx")) >= 0]
    return {name: row for features, row in padded if len(features) == 1 for name in features}


def _checks(job: PrepareJob, optimised: Optimised) -> list[list[Check]]:
    """For each program. Raises `LoadError` where the model is not fit to serve."""
    programs, driver = optimised.programs, optimised.driver
    stored = list(stored_checks(job.archive, programs[0].signature))
    require_same_scores(optimised.exported, stored)
    checks = [list(driver.reference.expected(program)) for program in programs]
    require_finite_scores(optimised.exported, checks[0] + stored)
    if driver.difference is not None:  # smaller tables have moved its scores
        return checks
    return [own + checks_for(program, stored) for program, own in zip(programs, checks, strict=True)]


def _drain(chunks: Callable[[], Iterator[bytes]]) -> None:
    for _ in chunks():
        pass
