"""The back ends that a device and the settings allow, and the recipes that combine them."""

from collections.abc import Collection
from functools import partial

import torch

from serrate.core import extension
from serrate.core.cache.entries import Entry
from serrate.core.settings import BackendName, Precision
from serrate.engine.backends import Backend
from serrate.engine.backends.eager import DeviceCopies, EagerBackend
from serrate.engine.backends.inductor import InductorBackend
from serrate.engine.backends.native.layers import NativeLayers
from serrate.engine.backends.native.lines import NativeLines
from serrate.engine.backends.native.lookups import NativeLookups
from serrate.engine.backends.onnx.backend import OnnxBackend
from serrate.engine.backends.placed import lookup_backends
from serrate.engine.backends.reduced import layers_in
from serrate.engine.backends.triton import lookups as triton
from serrate.engine.buckets import buckets_for
from serrate.engine.device import CPU
from serrate.engine.document import Prepared
from serrate.engine.fallbacks import EAGER, GRAPHS, HOST_LOOKUPS, INDUCTOR, TRITON
from serrate.engine.job import PrepareJob
from serrate.engine.routing import Recipe
from serrate.engine.tables import PlacedTables

NATIVE = BackendName.NATIVE.value


class Recipes:
    """`shards` holds the back end for sharded tables, if there is one. `without` names levels that were dropped."""

    def __init__(
        self,
        job: PrepareJob,
        entry: Entry,
        prepared: Prepared,
        device: torch.device,
        shards: list[Backend],
        tables: PlacedTables,
    ) -> None:
        self._settings = settings = job.settings
        self._on_cpu, self._shards, document = device == CPU, shards, prepared.document
        self._tables, copies = tables, DeviceCopies(device)
        self.eager = EagerBackend(copies, tables)
        inductor = partial(InductorBackend, copies, job.compiled_dir, settings.batch_rows)
        self._inductor = inductor()
        self._onnx: list[Backend] = [OnnxBackend(entry.note, torch.get_num_threads())] if self._on_cpu else []
        layers = layers_in(settings.precision, copies)
        self._reduced: list[Backend] = [layers, *self._onnx] if layers else []
        """What runs the layers under `--precision`."""
        if self._on_cpu and settings.precision is Precision.INT8:
            self._reduced = [OnnxBackend(entry.note, torch.get_num_threads(), Precision.INT8)]
        self._reduced_compiled: list[Backend] = []
        """The same with Inductor. TF32 is a flag for all of a stage's products, so its layers stay apart."""
        if layers:
            is_tf32 = settings.precision is Precision.TF32
            self._reduced_compiled = [layers, self._inductor] if is_tf32 else [inductor(settings.precision), layers]
        self.reduced_names = settings.precision.value, f"{INDUCTOR} {settings.precision}"
        """Of the candidates that those two make."""
        self._lookups: dict[str, Backend] = {}
        self.missing: dict[str, str] = {}
        """Why a level is not on this host."""
        if settings.backend is not BackendName.EAGER and not document.remote:
            if tables.device.matrices and (cause := triton.missing()):
                self.missing[TRITON] = cause
            elif tables.device.matrices:
                self._lookups[TRITON] = triton.TritonLookups(copies, *tables.device)
            if (self._on_cpu or tables.on_host) and settings.native and not extension.NO_KERNELS:
                self._lookups[HOST_LOOKUPS] = NativeLookups(*tables.host, torch.get_num_threads())
        signature = document.signature
        pads = signature.shapes.rows_independent and not document.report.mixing and not signature.free_widths
        graphs = settings.cuda_graphs and not self._on_cpu and pads
        self._buckets = buckets_for(signature.shapes, settings.batch_rows) if graphs else ()

    @property
    def baseline(self) -> Recipe:
        """Torch's own operators, which the other recipes are held to and fall back to."""
        return Recipe([*self._shards, self.eager])

    @property
    def why_not_native(self) -> str | None:
        """Why the extension's kernels may run no layer and no scan."""
        if not self._settings.native or self._settings.backend is BackendName.EAGER:
            return "it is turned off"
        if not self._on_cpu or self._settings.shards:
            return "it runs layers only on the CPU, with the tables in the same process"
        return extension.NO_KERNELS

    def levels(self, compiled: bool, without: Collection[str] = ()) -> dict[str, Recipe]:
        """A GPU's fallback chain, from the bottom."""
        levels = {EAGER: self.baseline}
        for at, name in enumerate(names := list(self._lookups), 1):
            levels[name] = self.of(BackendName.AUTO, (*without, *names[at:], GRAPHS))
        if self._buckets:
            levels[GRAPHS] = self.of(BackendName.AUTO, without)
        if (is_forced := self._settings.backend is BackendName.INDUCTOR) or compiled:
            levels[INDUCTOR] = self.of(BackendName.INDUCTOR, without, reduced=is_forced)
        return {name: recipe for name, recipe in levels.items() if name not in without}

    def candidates(self, compiled: bool, without: Collection[str] = ()) -> dict[str, Recipe]:
        """What the tuner races. The first needs the least, and is the fallback."""
        if (forced := self._settings.backend) is not BackendName.AUTO:
            return {forced.value: self.of(forced, without, reduced=True)}
        reduced, reduced_compiled = self.reduced_names
        if self._on_cpu:
            candidates = {EAGER: self.baseline}
            if not self.why_not_native:
                native = self.of(BackendName.NATIVE)
                candidates[NATIVE] = native._replace(backends=[*native.backends[:-1], *self._onnx, self.eager])
            candidates["onnx"] = self.of(BackendName.ONNX)
            if self._reduced:
                candidates[reduced] = self.of(BackendName.ONNX, reduced=True)
        else:
            candidates = dict([self.levels(False, without).popitem()])
            if self._reduced:
                candidates[reduced] = self.of(BackendName.AUTO, without, reduced=True)
        if compiled and INDUCTOR not in without:
            candidates[INDUCTOR] = self.of(BackendName.INDUCTOR, without)
            if self._reduced_compiled:
                candidates[reduced_compiled] = self.of(BackendName.INDUCTOR, without, reduced=True)
        return candidates

    def of(self, name: BackendName, without: Collection[str] = (), reduced: bool = False) -> Recipe:
        """That back end wherever it can run, with whatever else helps it."""
        backends = [*self._shards, *self._for_lookups(without)]
        if name is BackendName.NATIVE and not self.why_not_native:
            backends += [NativeLines(), NativeLayers()]
        elif name is BackendName.INDUCTOR and INDUCTOR not in without:
            backends += self._reduced_compiled if reduced and self._reduced_compiled else [self._inductor]
        elif reduced and self._reduced and (name is BackendName.ONNX or not self._on_cpu):
            backends += self._reduced
        elif name is BackendName.ONNX:
            backends += self._onnx
        buckets = () if GRAPHS in without else self._buckets
        return Recipe([*backends, self.eager], buckets, main=backends[-1] if backends else None)

    def _for_lookups(self, without: Collection[str]) -> list[Backend]:
        own = {level: backend for level, backend in self._lookups.items() if level not in without}
        if not (own and self._tables.on_host and self._tables.device.matrices):
            return list(own.values())
        return lookup_backends(self._tables.on_host, own.get(HOST_LOOKUPS, self.eager), own.get(TRITON, self.eager))
