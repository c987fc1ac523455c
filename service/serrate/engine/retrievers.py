"""Makes a model's `Retriever` for each of its revisions."""

from collections.abc import Collection, Sequence
from functools import cache, partial

import torch

from serrate.core.cache.entries import Entry
from serrate.core.digests import digest
from serrate.core.host import size, usable_memory
from serrate.core.items.stored import Items
from serrate.core.settings import BackendName, Precision
from serrate.engine.backends.eager import DeviceCopies, EagerBackend
from serrate.engine.device import CPU, gpu_memory, make_current
from serrate.engine.document import Prepared
from serrate.engine.fallbacks import EAGER
from serrate.engine.job import PrepareJob
from serrate.engine.plan import Plan
from serrate.engine.recipes import NATIVE, Recipes
from serrate.engine.retrieval.candidates import Candidates, PairRoutes
from serrate.engine.retrieval.columns import OutputColumns
from serrate.engine.retrieval.linear_scan import LinearScan, places_in
from serrate.engine.retrieval.retriever import Retriever
from serrate.engine.retrieval.sides import Sides
from serrate.engine.retrieval.towers import Towers
from serrate.engine.retrieval.values import ValueBlocks, Weights, unheld_blocks
from serrate.engine.subgraph import Subgraph
from serrate.engine.tables import PlacedTables
from serrate.engine.tower_routes import held_values_may_pay, pair_routes, tune_user_tower
from serrate.errors import LoadError, RequestError
from serrate.graph.tables.overlay import Overlay, rows_by_table
from serrate.wire.request import Limits

_VALUES_SHARE = 0.4  # of the memory; while an items file is replaced, there are two


class Retrievers:
    """One thread at a time may use it. `name` is the prepared model's in the cache.

    `plan` is the model's own, and must not serve before the first revision has its retriever. `fallbacks` names the
    recipes that failed for the whole model, which then run no part of it.
    """

    def __init__(
        self,
        job: PrepareJob,
        name: str,
        prepared: Prepared,
        recipes: Recipes,
        plan: Plan,
        fallbacks: Collection[str],
        device: torch.device,
        tables: PlacedTables,
        holds_values: bool,
    ) -> None:
        self._name, self._prepared, self._tables, self._device = name, prepared, tables, device
        self._settings = settings = job.settings
        self._limits = Limits(settings.max_rows, settings.max_ids)
        self._blocks = ValueBlocks(job.cache_dir, device if holds_values else CPU)
        self._sides = cache(partial(_sides_for, prepared, recipes.eager, device))
        self._room = _VALUES_SHARE * max(usable_memory(), 0 if device == CPU else gpu_memory(device)[1])
        self._scans_natively = not recipes.why_not_native
        is_wanted = settings.backend in (BackendName.AUTO, BackendName.NATIVE) and NATIVE not in fallbacks
        self._native = recipes.of(BackendName.NATIVE) if self._scans_natively and is_wanted else None
        self._eager, self._tune = recipes.baseline, cache(self._tune_user_tower)
        self._idle_plan = plan if job.has_items and settings.precision is Precision.FP32 else None
        self._pairs: PairRoutes | None = None

    def of(self, items: Items, overlays: Sequence[tuple[str, Overlay]]) -> Retriever | None:
        """Each overlay comes with a name. None where the model's graph can't be taken apart. Raises `LoadError`."""
        make_current(self._device)
        plan, self._idle_plan = self._idle_plan, None
        if not (sides := self._sides(items.features, items.outputs)):
            return None
        retriever = partial(Retriever, sides, items, limits=self._limits)
        sketched = places_in(sides.linear) if self._scans_natively else []
        needed = (sides.item_bytes + sides.item_bytes // 4 * bool(sketched)) * len(items.alive)
        if needed > self._room:
            no_room = f", since the items' values need {size(needed)} and there is room for {size(self._room)}"
            return retriever(unheld_blocks(items), no_room=no_room)
        has_product = any(sides.is_product([name]) for name in sides.outputs)
        if has_product:
            self._tune(sides.user_tower)
        if plan and self._native and items.count and isinstance(sides, Towers) and held_values_may_pay(sides):
            self._tune(sides.user_tower)
            tolerance, must_gain = self._prepared.document.tolerance, self._settings.backend is BackendName.AUTO
            self._pairs = pair_routes(sides, items, self._native, plan, tolerance, must_gain)
        pairs = self._pairs if self._pairs and self._pairs.towers is sides else None
        if has_product or pairs or items.count <= self._limits.max_rows:
            try:
                blocks = self._blocks.of(sides, items, self._weights(overlays), sketched)
                candidates = Candidates(pairs, items, blocks) if pairs else None
                linear = LinearScan(sides.linear, items, blocks) if sketched else None
                return retriever(blocks, linear=linear, candidates=candidates)
            except (RequestError, RuntimeError, IndexError) as error:
                if has_product:  # any other model may be meant only for candidates by key
                    raise LoadError(f"the model fails on one of its stored items: {error!s:.300}") from None
        return retriever(unheld_blocks(items))

    def _tune_user_tower(self, tower: Subgraph) -> None:
        if self._native:
            recipes = {EAGER: self._eager, NATIVE: self._native}
            tune_user_tower(tower, recipes, self._prepared.checks[0], self._prepared.document.tolerance)

    def _weights(self, named: Sequence[tuple[str, Overlay]]) -> list[Weights]:
        found = [Weights(self._name, {}, partial(self._on_host, []))]
        for count, (name, overlay) in enumerate(named, 1):
            changed = rows_by_table({at: rows.places for at, rows in overlay.items()}, self._prepared.document.places)
            on_host = partial(self._on_host, [each for _, each in named[:count]])
            found.append(Weights(digest(found[-1].name, name), changed, on_host))
        return found

    def _on_host(self, overlays: Sequence[Overlay]) -> EagerBackend:
        """It shares nothing that changes with the back end that serves."""
        return EagerBackend(DeviceCopies(CPU), self._tables.under(overlays))


def value_bytes(entry: Entry, items: Items | None) -> int:
    """What a retrieval would hold for a prepared model's items."""
    if not (items and items.is_declared):
        return 0
    prepared = Prepared.read(entry.document, entry.memory)
    backend = EagerBackend(DeviceCopies(CPU), PlacedTables(prepared.document.tables, prepared.matrices))
    sides = _sides_for(prepared, backend, CPU, items.features, items.outputs)
    is_scanned = sides and any(sides.is_product([name]) for name in sides.outputs)
    return sides.item_bytes * len(items.alive) if sides and is_scanned else 0


def _sides_for(
    prepared: Prepared, backend: EagerBackend, device: torch.device, features: frozenset[str], outputs: tuple[str, ...]
) -> Sides | None:
    if outputs and not prepared.document.remote:
        return OutputColumns(prepared.programs[0], outputs, backend, device)
    if outputs or prepared.for_retrieval is None:
        return None
    return Towers(prepared.for_retrieval, features, backend, device)
