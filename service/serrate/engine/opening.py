"""Opens a prepared model on a device: its back ends, the tuner's plan, and an engine."""

import logging
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec
import torch

from serrate.core.cache.entries import Entry
from serrate.core.host import size
from serrate.core.rows import Rows, Scores
from serrate.core.settings import BackendName, Precision
from serrate.core.writing import replacing
from serrate.engine.auditing import Auditor
from serrate.engine.backends import Backend
from serrate.engine.backends.inductor import InductorBackend
from serrate.engine.device import CPU, free_memory, gpu_name, make_current
from serrate.engine.document import Prepared
from serrate.engine.engine import Engine
from serrate.engine.fallbacks import GRAPHS, INDUCTOR, FallbackChain
from serrate.engine.job import PrepareJob
from serrate.engine.placement import ITEM_VALUES, Placement
from serrate.engine.plan import Plan
from serrate.engine.precapture import capture_all
from serrate.engine.precision import TOLERANCES
from serrate.engine.recipes import NATIVE, Recipes
from serrate.engine.retrievers import Retrievers
from serrate.engine.routing import Recipe, Router, stages_of
from serrate.engine.shards.start import StartShards, start_shards
from serrate.engine.stage import Stage
from serrate.engine.tables import PlacedTables
from serrate.engine.tuner import SIZES, Tuner, Tuning
from serrate.engine.verifier import Verdict, Verifier
from serrate.errors import LoadError
from serrate.graph.program import Program
from serrate.graph.tables.overlay import Overlay

log = logging.getLogger(__name__)

_WAITING = "it runs on the CPU until other models or versions leave room for its layers on the GPU"
_NO_FASTER = "it measured no faster"
_PROBED_SIZES = (1, 48)


class Opened:
    """A prepared model in the process that runs it. `start` must be given under `--shards`.

    With no `placement`, all the tables go to the device, or with `--tables-on-host` none.
    """

    def __init__(
        self,
        job: PrepareJob,
        entry: Entry,
        device: torch.device,
        start: StartShards | None = None,
        placement: Placement | None = None,
    ) -> None:
        self.job, self.entry, self.device, self.placement = job, entry, device, placement
        self._prepared = prepared = Prepared.read(entry.document, entry.memory)
        document, settings = prepared.document, job.settings
        self.signature, self.programs = document.signature, prepared.programs
        self.checks, self.tolerance = prepared.checks, document.tolerance
        left_out = placement.on_host if placement else frozenset()
        on_host = {table.name for table in document.tables} if settings.tables_on_host else left_out
        self._tables = tables = PlacedTables(document.tables, prepared.matrices, device, on_host)
        beside = () if device == CPU else tuple(sorted(tables.on_host))
        self.report = replace(document.report, device=str(device), tables_on_host=beside)
        shards: list[Backend] = []
        if document.remote and document.tables:
            assert start is not None
            assert settings.shards
            backend, count = start_shards(job.archive, document.remote, document.tables, settings.shards, start)
            shards, moved = [backend], size(sum(table.bytes for table in document.tables))
            self.report = replace(self.report, reason=f"{self.report.reason}; {moved} of tables sharded {count} ways")
        self._recipes = Recipes(job, entry, prepared, device, shards, tables)
        self._holds_values, self._proved = ITEM_VALUES not in left_out, set[str]()
        self._sizes = SIZES if device == CPU else (*(n for n in SIZES if n < settings.batch_rows), settings.batch_rows)
        self._tuning, self._patched = threading.Lock(), False
        self.overlays: Sequence[Overlay] = ()
        """The changed rows that lookups now read."""

    def engine(self) -> Engine:
        """Ready to serve."""
        self._tables.page_in()
        return Engine(self.tuned(), self.device)

    def retrievers(self, plan: Plan) -> Retrievers:
        """`plan` is its engine's, which does not serve yet."""
        model = self.job, self.entry.ref.key, self._prepared, self._recipes
        return Retrievers(*model, plan, self.report.fallbacks, self.device, self._tables, self._holds_values)

    def verifier(
        self, recipes: Mapping[str, Recipe], reference: Callable[[Program, Rows], Scores] | None = None
    ) -> Verifier:
        router = Router(self.programs, recipes, self.device)
        return Verifier(router, self._recipes.baseline, self.checks, self.tolerance, reference)

    def recipes(self, compiled: bool) -> dict[str, Recipe]:
        """All that it could run on here, whether or not they work. The first needs the least."""
        candidates = self._recipes.candidates(compiled)
        return candidates if self.device == CPU else self._recipes.levels(compiled) | candidates

    def tuned(self, compiled: bool = False) -> Plan:
        """By the choices that lie beside the model, or else by new ones. It brings `report` up to date."""
        forced = self.job.settings.backend
        if forced is BackendName.INDUCTOR:
            self.compile()
        with self._tuning:
            if self._patched:  # the stored scores are of the tables as they were exported
                self.checks, self._patched = self.verifier({}).rescored(), False
            plan, tuning, fallbacks = (*self._plan(compiled), {}) if self.device == CPU else self._probed(compiled)
        for name, finding in tuning.failures.items():
            if name not in self._recipes.reduced_names or finding.verdict is not Verdict.WRONG:  # `_moved` tells that
                fallbacks[name] = finding.cause
        for name, cause in fallbacks.items():
            if name not in self.report.fallbacks:
                log.warning("%s runs without %s: %s", self.job.archive, name, cause)
        causes, no_native = tuning.refusals | fallbacks, self._recipes.why_not_native
        if forced not in (BackendName.AUTO, BackendName.EAGER) and not plan.sizes_using(forced, lookups=True):
            obstacle = no_native if forced is BackendName.NATIVE else "it has no layers on the CPU"
            raise LoadError(f"--backend {forced} can run none of it: {causes.get(forced) or obstacle}")
        unused = {NATIVE: no_native or causes.get(NATIVE) or (None if plan.sizes_using(NATIVE) else _NO_FASTER)}
        if (compiled or forced is BackendName.INDUCTOR) and not plan.sizes_using(INDUCTOR):
            unused[INDUCTOR] = causes.get(INDUCTOR, _NO_FASTER)
        is_waiting = bool(self.placement and self.placement.is_waiting)
        self.report = replace(
            self.report,
            unused={name: reason for name, reason in unused.items() if reason},
            routes=plan.report(),
            fallbacks=fallbacks,
            warnings=(*self._prepared.document.report.warnings, *self._moved(tuning), *[_WAITING] * is_waiting),
        )
        return plan

    @contextmanager
    def switching(self, overlays: Sequence[Overlay]) -> Iterator[Callable[[], None]]:
        """Yields the call that lays these over the tables in place of the present ones. It is for between batches."""
        make_current(self.device)
        switch_tables = self._tables.switch(self.overlays, overlays)

        def switch() -> None:
            switch_tables()
            self._patched, self.overlays = self._patched or bool(overlays or self.overlays), overlays

        with self._tuning:
            yield switch

    def auditor(self) -> Auditor | None:
        """None where the answers may rightly differ from the exported graph's, or it was not kept."""
        exported, settings = self._prepared.document.exported, self.job.settings
        if exported is None or settings.precision is not Precision.FP32:
            return None
        return Auditor(self._prepared, partial(exported.opened, self.entry.memory), settings)

    def compilable(self) -> list[bool]:
        """For each stage that Inductor would take, whether its code is in the cache."""
        return [backend.has(stage) for stage, backend in self._inductor_stages()]

    def compile(self) -> None:
        """Build the code that is missing, here and now."""
        for stage, backend in self._inductor_stages():
            backend.build(stage)

    def is_compiled_and_timed(self) -> bool:
        """Whether the cache has all that a plan with compiled code needs, from this model or one of the same graph."""
        return _read_timings(self._timings_path()) is not None and all(self.compilable())

    def _inductor_stages(self) -> list[tuple[Stage, InductorBackend]]:
        recipes = [own for own in self.recipes(True).values() if any(each.name == INDUCTOR for each in own.backends)]
        found = (pair for recipe in recipes for program in self.programs for pair in stages_of(program, recipe))
        return [(stage, backend) for stage, backend in found if isinstance(backend, InductorBackend)]

    def _timings_path(self) -> Path:
        """It follows from the graph and the hardware, and from neither the weights nor their placement."""
        code = [backend.path_of(stage).name for stage, backend in self._inductor_stages()]
        graphs = [(sorted(own.shared), [node.name for node in own.graph.nodes]) for own in self.programs]
        return self.job.compiled_dir / f"{self.job.tuning_note(self.job.code, code, graphs, self._sizes)}.json"

    def _plan(self, compiled: bool, without: Collection[str] = ()) -> tuple[Plan, Tuning]:
        verifier = self.verifier(self._recipes.candidates(compiled, without))
        tuner = Tuner(verifier, self._sizes, always_hoist=self.job.settings.backend is not BackendName.AUTO)
        return self._plan_by_timings(tuner) if compiled else self._plan_by_choices(tuner)

    def _plan_by_choices(self, tuner: Tuner) -> tuple[Plan, Tuning]:
        """Those that lie beside the model, unless one of their routes is wrong in this process."""
        gpu = () if self.device == CPU else (gpu_name(self.device), self.report.tables_on_host, self._sizes)
        if text := self.entry.read_note(note := self.job.tuning_note(*gpu)):
            with suppress(LoadError):
                return tuner.plan(tuning := msgspec.json.decode(text, type=Tuning)), tuning
        self.entry.write_note(note, msgspec.json.encode(tuning := tuner.tune({})))
        return tuner.plan(tuning), tuning

    def _plan_by_timings(self, tuner: Tuner) -> tuple[Plan, Tuning]:
        """The compiler's process measures them, so a server only checks the routes, with its own weights."""
        known = _read_timings(path := self._timings_path())
        tuning = tuner.tune(timings := dict(known or {}))
        if timings != known:
            with suppress(OSError), replacing(path) as draft:
                draft.write_bytes(msgspec.json.encode(timings))
        return tuner.plan(tuning), tuning

    def _probed(self, compiled: bool) -> tuple[Plan, Tuning, dict[str, str]]:
        """A GPU's plan, and why each level is left out. Every start probes, since the driver may have changed."""
        chain = FallbackChain(self.entry, str(self.device), list(self._recipes.levels(compiled)))
        dropped = chain.probe(partial(self._trial, compiled), chain.faulted() | self.report.fallbacks)
        with chain.on_top(dropped):
            plan, tuning = self._plan(compiled, dropped)
            if failure := capture_all(plan, [check for check in self.checks[0] if check.slack is None]):
                dropped[GRAPHS] = failure
                plan, tuning = self._plan(compiled, dropped)
        free_memory(self.device)
        return plan, tuning, self._recipes.missing | dropped

    def _trial(self, compiled: bool, level: str, without: Collection[str]) -> str | None:
        """A level that has passed is not tried again when compiled code comes, since the model serves by then."""
        if level not in self._proved:
            verifier = self.verifier({level: self._recipes.levels(compiled, without)[level]})
            if cause := verifier.examine(level, _PROBED_SIZES).cause:
                return cause
            self._proved.add(level)
        return None

    def _moved(self, tuning: Tuning) -> list[str]:
        """What `--precision` did."""
        if (precision := self.job.settings.precision) is Precision.FP32:
            return []
        if tuning.difference is not None:
            return [f"its wide layers compute in {precision}, and scores move by up to {tuning.difference:.2g}"]
        if (failure := tuning.failures.get(precision)) and failure.verdict is Verdict.WRONG:
            return [f"--precision changes nothing: {precision} would move scores by over {TOLERANCES[precision]:.0%}"]
        return [f"--precision changes nothing: it has no layer that is quicker in {precision} here"]


def _read_timings(path: Path) -> dict[str, float] | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, float])
    except (OSError, msgspec.DecodeError):
        return None
