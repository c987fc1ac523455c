"""Loading, step by step: read the graph, learn what it takes, make it fast, and check that the scores stayed."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import fx

from serrate.config import TableDtype
from serrate.engine import Engine
from serrate.engine.cuda_graphs import Replay, buckets_for, record_on_gpu
from serrate.engine.device import CPU, choose_device
from serrate.engine.eager import EagerEngine
from serrate.engine.lookup import Lookups
from serrate.engine.program import NotByRow, Program, Tap
from serrate.engine.sharing import Towers
from serrate.engine.tables import default_cache_dir
from serrate.errors import ConfigError, LoadError, SerrateError
from serrate.host import usable_memory
from serrate.loading.archive import Progress
from serrate.loading.describing import describe, table_readers, with_smaller_tables
from serrate.loading.fusion import fuse
from serrate.loading.guards import checked_positions, forgiving
from serrate.loading.kernels import use_faster_kernels
from serrate.loading.lengths import length_limits, with_pool_limits
from serrate.loading.nodes import DTYPE, STORED
from serrate.loading.operators import cond
from serrate.loading.probing import Probe
from serrate.loading.racing import with_native
from serrate.loading.ranges import remove_needless_guards, with_id_ranges
from serrate.loading.reading import Draft, read_model
from serrate.loading.sharding import Sharding, shard
from serrate.loading.shrinking import shrink
from serrate.loading.simplify import assemble, simplify
from serrate.loading.tracing import Bags, trace
from serrate.report import Report
from serrate.signature import Output, Signature

NOT_BY_ROW = "its graph reads lists, checks ids, or lets rows see each other"
_HALF_TOLERANCE = 2e-2


@dataclass(frozen=True)
class Loaded:
    signature: Signature
    eager: EagerEngine
    report: Report
    program: Program
    probe: Probe
    lookups: Lookups | None = None
    """Where the tables are on shards, and not in the program."""
    fastest: Engine | None = None

    @property
    def engine(self) -> Engine:
        """The one to serve with."""
        return self.fastest or self.eager

    @property
    def by_row(self) -> bool:
        """Whether the graph makes each row's scores from that row's entries alone, as all its faster forms need."""
        return self.program.rectangular and self.signature.shapes.rows_independent


def load(
    path: Path,
    *,
    device: str = "auto",
    threads: int | None = None,
    cache_dir: Path | None = None,
    imports: Sequence[str] = (),
    progress: Progress | None = None,
    table_dtype: TableDtype = TableDtype.EXACT,
    tables_on_host: bool = False,
    cuda_graphs: bool = False,
    native: bool = True,
    sharding: Sharding | None = None,
) -> Loaded:
    """A model that is probed and ready. The keywords are as in `Settings`."""
    target, cache_dir = set_up(device, threads, imports), cache_dir or default_cache_dir()
    with _loading(path):
        draft = read_model(path, None if sharding else cache_dir, progress)
        loaded = _prepare(draft)
        if sharding:
            loaded = _with_shards(loaded, *shard(path, draft, loaded.program, loaded.report, sharding))
        elif table_dtype is not TableDtype.EXACT:
            loaded = _with_smaller_tables(loaded, shrink(loaded.program, table_dtype, draft.identity, cache_dir))
        loaded = _on_device(loaded, target, tables_on_host, cuda_graphs)
        return _with_native(loaded) if native else loaded


def survey(path: Path, imports: Sequence[str] = ()) -> Report:
    """What `load` would find. It reads only a few pages of each table, so the model may be of any size."""
    set_up("cpu", None, imports)
    with _loading(path):
        return _prepare(read_model(path, None, None)).report


@contextmanager
def _loading(path: Path) -> Iterator[None]:
    try:
        with forgiving():
            yield
    except Exception as error:  # a damaged archive can go wrong in any step, in any way
        known = isinstance(error, SerrateError | MemoryError)
        cause = str(error) if known else f"serrate can't make sense of it ({type(error).__name__}: {error!s:.200})"
        raise LoadError(f"can't load {path}: {' '.join(cause.split()) or 'there is no memory for it'}") from error


def set_up(device: str, threads: int | None, imports: Sequence[str]) -> torch.device:
    """What holds for the whole process, whatever the model."""
    target = choose_device(device, torch.cuda.device_count())
    if threads:
        torch.set_num_threads(threads)
    if target != CPU:
        torch.backends.cudnn.allow_tf32 = False  # on by default, and it changes scores
    for module in imports:
        try:
            importlib.import_module(module)
        except Exception as error:
            raise ConfigError(f"can't import {module!r}: {error}") from error
    return target


def _prepare(draft: Draft) -> Loaded:
    """Everything that may fail runs on the CPU, where a failure is only an exception."""
    graph = draft.graph
    position_tables = [node.args[2] for node in graph.nodes if node.target is checked_positions]
    signature, tied = length_limits(EagerEngine(_program(draft, [])), draft.signature, position_tables)
    probe = Probe(signature, _tolerance(draft), one_id_each=tied)
    outputs = _outputs_by_row(draft, probe)

    traced = trace(graph, [*probe.samples(), probe.sample(4), probe.sample(6)])
    probe.signature = draft.signature = replace(with_id_ranges(signature, traced), outputs=outputs)
    readers = table_readers(graph, traced, draft.signature)
    remove_needless_guards(graph, draft.signature, traced)
    program, fused = _fastest_program(draft, probe, {} if tied else traced.bags)
    probe.signature = _with_costs(with_pool_limits(draft.signature, program), program)

    engine = EagerEngine(program)
    if reason := _why_alone(program, engine, probe, tied):
        draft.warnings.append(f"each request runs alone, unpadded and unsplit, because {reason}")
        probe.signature = replace(probe.signature, shapes=replace(probe.signature.shapes, rows_independent=False))
    signature = probe.without_false_minimums(engine)
    return Loaded(signature, engine, describe(draft, signature, program, readers, fused), program, probe)


def _with_smaller_tables(exact: Loaded, program: Program) -> Loaded:
    engine = EagerEngine(program)
    report = with_smaller_tables(
        exact.report, exact.program, program, exact.probe.largest_difference(exact.engine, engine)
    )
    return replace(exact, eager=engine, report=report, program=program)


def _with_shards(mapped: Loaded, program: Program, lookups: Lookups, report: Report) -> Loaded:
    engine = EagerEngine(program, lookups=lookups)
    halves = any(pool.matrix.dtype.itemsize < 4 for pool in program.pools)  # a sum in parts rounds another way
    if not mapped.probe.agree(mapped.engine, engine, tolerance=_HALF_TOLERANCE if halves else 0):
        raise LoadError("it scores differently on shards than in one process: leave --shards out")
    return replace(mapped, eager=engine, report=report, program=program, lookups=lookups)


def _on_device(on_cpu: Loaded, device: torch.device, tables_on_host: bool, cuda_graphs: bool) -> Loaded:
    engine, program, signature, probe = on_cpu.eager, on_cpu.program, on_cpu.signature, on_cpu.probe
    by_row = on_cpu.by_row
    if device != CPU:
        engine = EagerEngine(program, device, tables_on_host, on_cpu.lookups)
        if cuda_graphs and by_row:
            buckets = buckets_for(signature.shapes)
            with torch.inference_mode(), torch.cuda.device(device):
                blanks = program.blank_inputs(signature, buckets[-1], device)
                replay = Replay(engine.function, engine.constants, blanks, buckets, record_on_gpu)
            engine.faster = dict.fromkeys(range(buckets[-1].bit_length() + 1), replay)
        if not probe.agree(on_cpu.engine, engine):
            raise LoadError(f"it scores differently on {device} than on the CPU: use --device cpu")
    in_host_memory = on_cpu.lookups is None and (device == CPU or tables_on_host)
    if in_host_memory and on_cpu.report.weight_bytes < usable_memory() / 2:
        for matrix in {pool.matrix for pool in program.pools}:
            matrix.page_in()
    if by_row:
        engine.towers = Towers(program, signature, device, engine.function)
    return replace(on_cpu, eager=engine, report=replace(on_cpu.report, device=str(device)))


def _with_native(loaded: Loaded) -> Loaded:
    if loaded.eager.device != CPU or loaded.lookups:
        fastest, verdict = None, "no: it runs only on the CPU, with the tables in the same process"
    elif not loaded.by_row:
        fastest, verdict = None, f"no: {NOT_BY_ROW}"
    else:
        fastest, verdict = with_native(loaded.eager, loaded.program, loaded.probe)
    return replace(loaded, fastest=fastest, report=replace(loaded.report, native=verdict))


def _fastest_program(draft: Draft, probe: Probe, bags: dict[fx.Node, Bags]) -> tuple[Program, list[str]]:
    """The rewritten graph if it keeps the scores, and the names of the tables that it fuses."""
    exported = _program(draft, draft.taps)
    reference = EagerEngine(exported)
    probe.require_repeatable(reference)
    fused = fuse(draft.graph, bags, draft.tables, draft.signature)
    simplify(draft.graph)
    use_faster_kernels(draft.graph)
    faster = _program(draft, draft.taps)
    if not probe.agree(reference, EagerEngine(faster)):
        draft.warnings.append("its rewritten graph gave other scores, so it runs as it was exported")
        return exported, []
    draft.drop_needless_id_counts()
    return faster, fused


def _why_alone(program: Program, engine: Engine, probe: Probe, tied: bool) -> str | None:
    if tied:
        return "the lengths of its lists depend on each other"
    if any(node.target is cond for node in program.graph.nodes):
        return "it branches on its input"
    return None if probe.rows_are_independent(engine) else "a row's score depends on the other rows"


def _program(draft: Draft, taps: Sequence[Tap]) -> Program:
    return assemble(draft.graph, taps, len(draft.signature.sparse))


def _tolerance(draft: Draft) -> float:
    """Half-precision tables alone round the same way in any batch; arithmetic in half precision does not."""
    halves = (torch.float16, torch.bfloat16)
    weights = [n for n in draft.graph.nodes if n.meta.get(STORED) not in (None, *draft.tables)]
    computed = [n for n in draft.graph.nodes if "autocast" in n.name]
    return _HALF_TOLERANCE if computed or any(node.meta[DTYPE] in halves for node in weights) else 5e-5


def _outputs_by_row(draft: Draft, probe: Probe) -> tuple[Output, ...]:
    """Keeps the taps that have an entry per row, and describes them."""
    engine = EagerEngine(_program(draft, []))
    runs = [(engine.results(engine.prepare(rows)), len(rows)) for rows in probe.samples()]
    outputs, taps = [], []
    for tap in draft.taps:
        try:
            columns = [tap.read(*run) for run in runs]
        except NotByRow:
            draft.warnings.append(f"the result {tap.name!r} has no entry per row, so it is left out")
            continue
        values, lengths = columns[0]
        outputs.append(Output(tap.name, values.shape[1:], values.dtype.name, lengths is not None))
        taps.append(tap)
    if not taps:
        raise LoadError("none of its results has an entry per row: return scores, and not a loss")
    draft.taps = taps
    return tuple(outputs)


def _with_costs(signature: Signature, program: Program) -> Signature:
    copied = {at for feed in program.feeds if feed.part in ("values", "weights") for at in feed.features}
    sparse = tuple(replace(feature, pooled_once=at not in copied) for at, feature in enumerate(signature.sparse))
    return replace(signature, sparse=sparse)
