"""Opens a prepared model on a device: its back ends, the tuner's plan, and an engine."""

import logging
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import msgspec
import torch

from serrate.core import extension
from serrate.core.cache.entries import Entry
from serrate.core.host import size
from serrate.core.settings import BackendName, Precision
from serrate.engine.auditing import Auditor
from serrate.engine.backends import Backend
from serrate.engine.device import CPU, free_memory, make_current
from serrate.engine.document import Prepared
from serrate.engine.engine import Engine
from serrate.engine.fallbacks import EAGER, GRAPHS, FallbackChain
from serrate.engine.job import PrepareJob
from serrate.engine.pair_trial import PairTrial
from serrate.engine.placement import ITEM_VALUES, Placement
from serrate.engine.plan import Plan
from serrate.engine.precapture import capture_all
from serrate.engine.precision import TOLERANCES
from serrate.engine.recipes import Recipes
from serrate.engine.retrievers import Retrievers
from serrate.engine.routing import Recipe, Router, route_by, stages_of
from serrate.engine.shards.start import StartShards, start_shards
from serrate.engine.stage import Stage
from serrate.engine.tables import PlacedTables
from serrate.engine.tuner import OTHER_SCORES, Tuner, Tuning
from serrate.errors import LoadError
from serrate.graph.tables.overlay import Overlay

log = logging.getLogger(__name__)

_WAITING = "it runs on the CPU until its other versions have left the GPU, which has no room for both"
_NO_FASTER = "it measured no faster"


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
        self.retrievers = Retrievers(
            job, entry.ref.key, prepared, self._recipes.eager, device, tables, ITEM_VALUES not in left_out
        )
        self._tuning, self._patched = threading.Lock(), False
        self.overlays: Sequence[Overlay] = ()
        """The changed rows that lookups now read."""

    def engine(self) -> Engine:
        """Ready to serve."""
        self._tables.page_in()
        plan, settings = self.tuned(), self.job.settings
        if (
            (native := self.retrievers.recipes.get("native"))
            and settings.precision is Precision.FP32
            and self.job.has_items
        ):
            route = partial(route_by, native)
            self.retrievers.trial = PairTrial(plan, route, self.tolerance, settings.backend is BackendName.AUTO)
        return Engine(plan, self.device)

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
                self.checks, self._patched = self._tuner({EAGER: self._recipes.levels(False)[EAGER]}).rescored(), False
            plan, tuning = self._plan(compiled) if self.device == CPU else self._plan_on_gpu(compiled)
        precision = self.job.settings.precision.value  # of which `_moved` tells
        fallbacks = {name: cause for name, cause in tuning.failures.items() if name != precision}
        for name, cause in fallbacks.items():
            if name not in self.report.fallbacks:
                log.warning("%s runs without %s: %s", self.job.archive, name, cause)
        tuning.failures = tuning.refusals | tuning.failures
        if forced not in (BackendName.AUTO, BackendName.EAGER) and not plan.sizes_using(forced, lookups=True):
            obstacle = self._no_native() if forced is BackendName.NATIVE else "it has no layers on the CPU"
            raise LoadError(f"--backend {forced} can run none of it: {tuning.failures.get(forced) or obstacle}")
        if forced in (BackendName.AUTO, BackendName.NATIVE) and not self._no_native() and "native" not in fallbacks:
            eager, native = self._recipes.levels(False)[EAGER], self._recipes.of(BackendName.NATIVE)
            self.retrievers.recipes = {EAGER: eager, "native": native}
        unused = {"native": self._why_not_native(plan, tuning)}
        if (compiled or forced is BackendName.INDUCTOR) and not plan.sizes_using("inductor"):
            unused["inductor"] = tuning.failures.get("inductor", _NO_FASTER)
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
        return [self._recipes.inductor.has(stage) for stage in self._inductor_stages()]

    def compile(self) -> None:
        """Build the code that is missing, here and now."""
        self._recipes.inductor.build(self._inductor_stages())

    def _inductor_stages(self) -> list[Stage]:
        recipe = self._recipes.of(BackendName.INDUCTOR)
        found = (pair for program in self.programs for pair in stages_of(program, recipe))
        return [stage for stage, backend in found if backend is self._recipes.inductor]

    def _plan(self, compiled: bool, without: Collection[str] = ()) -> tuple[Plan, Tuning]:
        tuner, note = self._tuner(self._recipes.candidates(compiled, without)), self.job.tuning_note(compiled)
        if text := self.entry.read_note(note):
            with suppress(LoadError, KeyError):  # they were made in another process, perhaps on another device
                return tuner.plan(tuning := msgspec.json.decode(text, type=Tuning)), tuning
        tuning = tuner.tune(always_hoist=self.job.settings.backend is not BackendName.AUTO)
        self.entry.write_note(note, msgspec.json.encode(tuning))
        return tuner.plan(tuning), tuning

    def _plan_on_gpu(self, compiled: bool) -> tuple[Plan, Tuning]:
        """Every start probes the fallback chain again, since the driver or the card may have changed."""
        chain = FallbackChain(self.entry, str(self.device), list(self._recipes.levels(compiled)))
        dropped = chain.probe(partial(self._trial, compiled), chain.faulted() | self.report.fallbacks)
        with chain.on_top(dropped):
            plan, tuning = self._plan(compiled, dropped)
            if failure := capture_all(plan, [check for check in self.checks[0] if check.slack is None]):
                dropped[GRAPHS] = failure
                plan, tuning = self._plan(compiled, dropped)
        free_memory(self.device)
        tuning.failures = self._recipes.missing | dropped | tuning.failures
        return plan, tuning

    def _trial(self, compiled: bool, level: str, without: Collection[str]) -> str | None:
        levels = self._recipes.levels(compiled, without)
        return self._tuner({name: levels[name] for name in (EAGER, level)}).trial(level)

    def _tuner(self, recipes: dict[str, Recipe]) -> Tuner:
        return Tuner(Router(self.programs, recipes, self.device), self.checks, self.tolerance)

    def _moved(self, tuning: Tuning) -> list[str]:
        """What `--precision` did."""
        if (precision := self.job.settings.precision) is Precision.FP32:
            return []
        if tuning.difference is not None:
            return [f"its wide layers compute in {precision}, and scores move by up to {tuning.difference:.2g}"]
        if tuning.failures.get(precision) == OTHER_SCORES:
            return [f"--precision changes nothing: {precision} would move scores by over {TOLERANCES[precision]:.0%}"]
        return [f"--precision changes nothing: it has no layer that is quicker in {precision} here"]

    def _why_not_native(self, plan: Plan, tuning: Tuning) -> str | None:
        return (
            self._no_native() or tuning.failures.get("native") or (None if plan.sizes_using("native") else _NO_FASTER)
        )

    def _no_native(self) -> str | None:
        if not self.job.settings.native or self.job.settings.backend is BackendName.EAGER:
            return "it is turned off"
        if self.device != CPU or self.job.settings.shards:
            return "it runs layers only on the CPU, with the tables in the same process"
        return extension.NO_KERNELS
