"""Opens a prepared model on a device: its back ends, the tuner's plan, and an engine."""

import logging
from contextlib import suppress
from dataclasses import replace

import msgspec
import torch

from serrate import extension
from serrate.config import BackendName, Precision
from serrate.engine.backends import Backend
from serrate.engine.backends.eager import DeviceCopies, EagerBackend
from serrate.engine.backends.inductor import InductorBackend
from serrate.engine.backends.native.layers import NativeLayers
from serrate.engine.backends.native.lookups import NativeLookups
from serrate.engine.backends.onnx.backend import OnnxBackend
from serrate.engine.backends.reduced import ReducedLayers
from serrate.engine.device import CPU
from serrate.engine.engine import Engine
from serrate.engine.plan import Plan
from serrate.engine.precision import TOLERANCES
from serrate.engine.routing import Recipe, Router, stages_of
from serrate.engine.stage import Stage
from serrate.engine.tuner import OTHER_SCORES, Tuner, Tuning
from serrate.errors import LoadError
from serrate.host import size, usable_memory
from serrate.prepare.cache import Entry
from serrate.prepare.document import Prepared
from serrate.prepare.job import Job
from serrate.shards.start import StartShards, start_shards
from serrate.tables.table import first_rows

log = logging.getLogger(__name__)

_NO_FASTER = "it measured no faster"
_SLICES = {"short": 1 << 16, "long": 1 << 18}  # numbers in a slice's largest tensor


class Opened:
    """A prepared model in the process that runs it. `start` must be given under `--shards`."""

    def __init__(self, job: Job, entry: Entry, device: torch.device, start: StartShards | None = None) -> None:
        self.job, self.entry, self.device = job, entry, device
        self._prepared = prepared = Prepared.read(entry.document, entry.memory)
        document, settings = prepared.document, job.settings
        self.signature, self.programs = document.signature, prepared.programs
        self.checks, self.tolerance = prepared.checks, document.tolerance
        self.report = replace(document.report, device=str(device))
        firsts, copies = first_rows(document.tables), DeviceCopies(device)
        self._eager = EagerBackend(copies, prepared.matrices, firsts, settings.tables_on_host)
        self._inductor = InductorBackend(copies, job.cache_dir / "compiled")
        self._onnx = OnnxBackend(entry.note, torch.get_num_threads())
        reduced: dict[Precision, list[Backend]] = {
            Precision.BF16: [ReducedLayers(Precision.BF16, copies), self._onnx],
            Precision.INT8: [OnnxBackend(entry.note, torch.get_num_threads(), Precision.INT8)],
        }
        self._reduced = reduced.get(settings.precision, [])
        """What stands in for ONNX Runtime under `--precision`."""
        self._shards: list[Backend] = []
        self._native_lookups: list[Backend] = []
        self._tables_in_memory = (device == CPU or settings.tables_on_host) and not document.remote
        if document.remote and document.tables:
            assert start is not None
            assert settings.shards
            backend, count = start_shards(job.archive, document.remote, document.tables, settings.shards, start)
            self._shards, moved = [backend], size(sum(table.bytes for table in document.tables))
            self.report = replace(self.report, reason=f"{self.report.reason}; {moved} of tables sharded {count} ways")
        elif self._tables_in_memory and settings.native and not extension.NO_KERNELS:
            self._native_lookups = [NativeLookups(prepared.matrices, firsts)]

    def engine(self) -> Engine:
        """Ready to serve."""
        if self._tables_in_memory and self.report.weight_bytes < usable_memory() / 2:
            for matrix in self._prepared.matrices.values():
                matrix.page_in()
        return Engine(self.tuned(), self.device)

    def tuned(self, compiled: bool = False) -> Plan:
        """By the choices that lie beside the model, or else by new ones. It brings `report` up to date."""
        forced = self.job.settings.backend
        if forced is BackendName.INDUCTOR:
            self.compile()
        router = Router(self.programs, self.recipes(compiled), self.device)
        tuner = Tuner(router, self.checks, self.tolerance)
        plan, note = None, self.job.tuning_note(compiled)
        if text := self.entry.read_note(note):
            with suppress(LoadError, KeyError):  # they were made in another process, perhaps on another device
                plan = tuner.plan(tuning := msgspec.json.decode(text, type=Tuning))
        if plan is None:
            plan = tuner.plan(tuning := tuner.tune(always_hoist=forced is not BackendName.AUTO))
            for name, cause in tuning.failures.items():
                log.warning("%s runs without %s: %s", self.job.archive, name, cause)
            tuning.failures = router.refusals | tuning.failures
            self.entry.write_note(note, msgspec.json.encode(tuning))
        if forced not in (BackendName.AUTO, BackendName.EAGER) and not plan.sizes_using(forced, lookups=True):
            obstacle = self._no_native() if forced is BackendName.NATIVE else "it has no layers on the CPU"
            raise LoadError(f"--backend {forced} can run none of it: {tuning.failures.get(forced) or obstacle}")
        self.report = replace(self.report, native=self._native(plan, tuning), routes=plan.report())
        self.report = replace(self.report, warnings=(*self._prepared.document.report.warnings, *self._moved(tuning)))
        if compiled or forced is BackendName.INDUCTOR:
            used = plan.sizes_using("inductor")
            self.report = replace(self.report, compiled=used or f"no: {tuning.failures.get('inductor', _NO_FASTER)}")
        return plan

    def compilable(self) -> list[bool]:
        """For each stage that Inductor would take, whether its code is in the cache."""
        return [self._inductor.has(stage) for stage in self._inductor_stages()]

    def compile(self) -> None:
        """Build the code that is missing, here and now."""
        self._inductor.build(self._inductor_stages())

    def _inductor_stages(self) -> list[Stage]:
        found = (pair for program in self.programs for pair in stages_of(program, self._recipe(BackendName.INDUCTOR)))
        return [stage for stage, backend in found if backend is self._inductor]

    def recipes(self, compiled: bool) -> dict[str, Recipe]:
        """The rivals, of which the first needs the least and is the fallback."""
        if (forced := self.job.settings.backend) is not BackendName.AUTO:
            return {forced.value: self._recipe(forced, reduced=True)}
        recipes = {"eager": Recipe([*self._shards, self._eager])}
        if self._native_lookups:
            recipes["native lookups"] = Recipe([*self._native_lookups, self._eager])
        if (best := self._recipe(BackendName.NATIVE)) not in recipes.values():
            recipes["CUDA graphs" if best.cuda_graphs else "native"] = best
        if self.device == CPU:
            recipes |= _whole_and_in_slices("onnx", self._recipe(BackendName.ONNX))
            recipes["native and onnx"] = Recipe([*best.backends[:-1], self._onnx, self._eager])
            if self._reduced:
                recipes |= _whole_and_in_slices(self.job.settings.precision.value, self._recipe(BackendName.ONNX, True))
        return recipes | ({"inductor": self._recipe(BackendName.INDUCTOR)} if compiled else {})

    def _recipe(self, name: BackendName, reduced: bool = False) -> Recipe:
        """That back end wherever it can run, with whatever else helps it."""
        backends = [*self._shards, *([] if name is BackendName.EAGER else self._native_lookups)]
        if name is BackendName.NATIVE and self._native_lookups and self.device == CPU:
            backends.append(NativeLayers())
        if name is BackendName.ONNX and self.device == CPU:
            backends += self._reduced if reduced and self._reduced else [self._onnx]
        if name is BackendName.INDUCTOR:
            backends.append(self._inductor)
        return Recipe([*backends, self._eager], self.job.settings.cuda_graphs and self.device != CPU)

    def _moved(self, tuning: Tuning) -> list[str]:
        """What `--precision` did."""
        if (precision := self.job.settings.precision) is Precision.FP32:
            return []
        if tuning.difference is not None:
            return [f"its wide layers compute in {precision}, and scores move by up to {tuning.difference:.2g}"]
        if tuning.failures.get(precision) == OTHER_SCORES:
            return [f"--precision changes nothing: {precision} would move scores by over {TOLERANCES[precision]:.0%}"]
        return [f"--precision changes nothing: it has no layer that is quicker in {precision} here"]

    def _native(self, plan: Plan, tuning: Tuning) -> str:
        reason = self._no_native() or tuning.failures.get("native")
        if layers := plan.sizes_using("native"):
            return layers + (f", in the stages that it can run ({reason})" if reason else "")
        return f"{'for lookups only' if plan.sizes_using('native', lookups=True) else 'no'}: {reason or _NO_FASTER}"

    def _no_native(self) -> str | None:
        if not self.job.settings.native or self.job.settings.backend is BackendName.EAGER:
            return "it is turned off"
        if self.device != CPU or self.job.settings.shards:
            return "it runs layers only on the CPU, with the tables in the same process"
        return extension.NO_KERNELS


def _whole_and_in_slices(name: str, recipe: Recipe) -> dict[str, Recipe]:
    sliced = {f"{name} in {kind} slices": recipe._replace(slice_numbers=numbers) for kind, numbers in _SLICES.items()}
    return {name: recipe} | sliced
