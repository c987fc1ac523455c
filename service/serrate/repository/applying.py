"""Finishes a revision: checks that it is whole in the cache, and brings its deltas up to those of its folder."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from serrate.compiler.fetching import Preparer
from serrate.core.cache.cache import Cache
from serrate.core.cache.entries import EntryMissing
from serrate.core.digests import digest
from serrate.engine.summary import summary_of
from serrate.errors import ConfigError, LoadError
from serrate.graph.tables import overlay
from serrate.repository.deltas import Inspected, layers_to_merge
from serrate.repository.losses import why_pruned
from serrate.repository.policy import by_number
from serrate.repository.revision import AppliedDelta, DeltaLog, Layer, Revision
from serrate.repository.sources import File, LocalFile, Source, SourceError

LINGER_SECONDS = 30.0  # deltas keep coming, and starting a process costs more than applying one
ITEMS_LINGER_SECONDS = 3600.0  # a sell-out should not wait the best part of a second for pyarrow to load
FETCHES_AT_ONCE = 8
FOREIGN_LISTED = 3
_WAITING = (
    "a delta that was applied has been removed or replaced, which waits until the version's other files are mended"
)
_WRITE_CHANGES = "serrate.repository.items.changes:write_changes"
_INSPECT, _WRITE_LAYER = "serrate.repository.deltas:inspect_deltas", "serrate.repository.deltas:write_layer"


class Finished(NamedTuple):
    revision: Revision
    broken: str | None = None
    """Why a delta, and those after it, are not applied."""
    skipped: tuple[str, ...] = ()
    """Why some are left out that hold up no other."""


class _Misfit(Exception):
    """A delta's items don't fit those before it. Its arguments are its file and the cause."""


class _Sorted(NamedTuple):
    accepted: list[tuple[AppliedDelta, File]]
    foreign: list[tuple[AppliedDelta, File]]
    broken: str | None
    sizes: dict[str, int]
    is_whole: bool = True
    """False if the broken one may hide some that were applied."""


class Applier:
    """For one revision, once. It blocks, and raises a `SerrateError`."""

    def __init__(self, source: Source, base: Revision, cache: Cache, preparer: Preparer) -> None:
        self._source, self._base, self._cache, self._preparer = source, base, cache, preparer
        self.lacked_source = False
        """Whether a delta could not be fetched, so that another try may do better."""

    def finish(self, files: Sequence[File] | None, last: Revision | None, only_add: bool) -> Finished:
        """`last` is the revision that it follows. With no `files` its deltas stay, and with `only_add` none may go."""
        base = self._base
        prepared, *_ = map(self._cache.open, base.base_entries)
        if base.stages:
            return Finished(base)
        tables = digest(base.archive.weights, summary_of(prepared).places, overlay.FORMAT)
        is_same = bool(last and (last.version, last.archive.weights) == (base.version, base.archive.weights))
        log = last.deltas if last and is_same else DeltaLog()
        layers = log.layers if log.tables == tables and self._are_whole(log.layers) else ()
        items = base.items.entry.key if base.items else ""
        item_layers = log.item_layers if log.items == items and self._are_whole(log.item_layers) else ()
        is_held = layers == log.layers and bool(item_layers) == any(delta.has_items for delta in log.applied)
        found = self._sort(files or (), log, last)
        accepted, skipped, broken = found.accepted, self._why_skipped(found.foreign), found.broken
        if [delta.content for delta, _ in accepted[: len(log.applied)]] != [delta.content for delta in log.applied]:
            pruned = why_pruned(base, log.applied, [delta for delta, _ in accepted])
            broken = broken or pruned
            if found.is_whole and not pruned and not only_add and files is not None:
                is_held, layers, item_layers = False, (), ()
            elif is_held:
                skipped += (_WAITING,) * (only_add and files is not None and not broken)
                return Finished(replace(base, deltas=log._replace(item_layers=item_layers)), broken, skipped)
            else:
                raise LoadError(broken or "its deltas are gone from the cache, and can't be read again")
        overwritten = {file for _, file in found.foreign}
        if not is_held and any(file in overwritten for _, file in accepted):  # so its changes can't be had
            accepted = [(delta, file) for delta, file in accepted if file not in overwritten]
            layers = item_layers = ()
        while True:
            try:
                item_layers = self._with_items(item_layers, [pair for pair in accepted if pair[0].has_items])
                break
            except _Misfit as error:
                file, cause = error.args
                at, broken = [file for _, file in accepted].index(file), self._why_broken(file, cause)
                if all(by_number(delta.name) < by_number(file.name) for delta in log.applied):
                    accepted = accepted[:at]
                elif last and last.model_key == base.model_key and last.base_key != base.base_key:
                    return self._with_last_items(files, last, only_add, file, cause)
                else:
                    raise LoadError(broken) from None  # no revision may lack a delta that has served
        layers = self._with_rows(layers, tables, [pair for pair in accepted if pair[0].has_rows], found.sizes)
        applied, foreign = (tuple(delta for delta, _ in pairs) for pairs in (accepted, found.foreign))
        log = DeltaLog(applied, layers, tables, foreign, item_layers, items)
        return Finished(replace(base, deltas=log), broken, skipped)

    def _with_last_items(
        self, files: Sequence[File] | None, last: Revision, only_add: bool, misfit: File, cause: str
    ) -> Finished:
        """A new items file that does not fit a delta that has served waits, and holds up no new delta."""
        self._base = replace(self._base, items=last.items, has=last.has, ranks=last.ranks)
        found = self.finish(files, last, only_add)
        waiting = (
            f"the new items file waits, and the last one serves on, since {self._source.place(misfit.key)} does not "
            f"fit it: {cause}; remove the deltas whose changes the new file includes"
        )
        return found._replace(skipped=(waiting, *found.skipped))

    def _are_whole(self, layers: Sequence[Layer]) -> bool:
        with suppress(EntryMissing):
            return all(self._cache.open(layer.entry) for layer in layers)
        return False

    def _sort(self, files: Sequence[File], log: DeltaLog, last: Revision | None) -> _Sorted:
        """Only those that `log` has not seen are read."""
        known = {(each.name, each.stamp): Inspected(each, False, 0) for each in log.applied}
        known |= {(each.name, each.stamp): Inspected(each, True, 0) for each in log.foreign}
        unknown = [file for file in files if (file.name, file.stamp) not in known]
        results = dict(zip(unknown, self._inspect(unknown), strict=False))
        applied, elsewhere = {delta.name: delta for delta in log.applied}, set[str]()
        if last:  # one that names no weights is taken to be for those that it was first seen with
            others = last.deltas.applied if last.archive.weights != self._base.archive.weights else ()
            elsewhere = {delta.content for delta in (*others, *last.deltas.foreign) if not delta.names_weights}
        found = _Sorted([], [], None, {})
        for file in files:
            if isinstance(result := known.get((file.name, file.stamp)) or results[file], str):
                is_new = not file.error and all(by_number(name) < by_number(file.name) for name in applied)
                return found._replace(broken=self._why_broken(file, result), is_whole=is_new)
            if result.is_foreign or result.delta.content in elsewhere:
                found.foreign.append((result.delta, file))
                if file.name in applied:  # it has overwritten one that was applied, and changes nothing
                    found.accepted.append((applied[file.name], file))
            else:
                found.accepted.append((result.delta, file))
                found.sizes[result.delta.content] = result.size
        return found

    def _inspect(self, files: Sequence[File]) -> list[Inspected | str]:
        """As far as the first that is broken."""
        fetched = self._fetch(files)
        readable = next((at for at, each in enumerate(fetched) if isinstance(each, str)), len(files))
        found: list[Inspected | str] = []
        if pairs := list(zip(files[:readable], fetched, strict=False)):
            base, size = self._base, sum(file.size for file in files)
            arguments = pairs, base.archive, base.prepared, base.items.content if base.items else ""
            found = self._preparer.run(_INSPECT, *arguments, size=size, linger=LINGER_SECONDS)
        return found + [each for each in fetched[readable:][:1] if isinstance(each, str)]

    def _fetch(self, files: Sequence[File]) -> list[LocalFile | str]:
        def fetch(file: File) -> LocalFile | str:
            try:
                return self._source.fetch(file, self._preparer.cancelled)
            except (ConfigError, SourceError) as error:
                self.lacked_source |= isinstance(error, SourceError)
                return str(error)

        if self._preparer.in_process or len(files) < 2:
            return list(map(fetch, files))
        with ThreadPoolExecutor(FETCHES_AT_ONCE, "serrate-download") as pool:
            return list(pool.map(fetch, files))

    def _with_rows(
        self, layers: tuple[Layer, ...], tables: str, deltas: Sequence[tuple[AppliedDelta, File]], sizes: dict[str, int]
    ) -> tuple[Layer, ...]:
        def write(folder: Path, key: str, kept: int, files: list[tuple[AppliedDelta, LocalFile]], size: int) -> None:
            arguments = folder, key, self._base.prepared, layers[kept:], files
            self._preparer.run(_WRITE_LAYER, *arguments, size=size, linger=LINGER_SECONDS)

        return self._covering(layers, deltas, lambda delta, _: sizes.get(delta.content, 0), lambda _: tables, write)

    def _with_items(self, layers: tuple[Layer, ...], deltas: Sequence[tuple[AppliedDelta, File]]) -> tuple[Layer, ...]:
        """Raises `_Misfit`."""
        base, settings = self._base, replace(self._preparer.settings, api_key=())
        if deltas and not base.items:
            raise _Misfit(deltas[0][1], "it changes items, and this version has no items file")
        tables = [*([base.items.entry] if base.items else []), *(layer.entry for layer in layers)]

        def write(folder: Path, key: str, kept: int, files: list[tuple[AppliedDelta, LocalFile]], size: int) -> None:
            model = base.prepared, base.rules, settings
            arguments = folder, key, model, tables[: kept + 1], tables[kept + 1 :], files
            if misfit := self._preparer.run(_WRITE_CHANGES, *arguments, size=size, linger=ITEMS_LINGER_SECONDS):
                raise _Misfit(deltas[misfit[0] - len(files)][1], misfit[1])

        return self._covering(layers, deltas, lambda _, file: file.size, lambda kept: tables[kept].key, write)

    def _covering(
        self,
        layers: tuple[Layer, ...],
        deltas: Sequence[tuple[AppliedDelta, File]],
        size_of: Callable[[AppliedDelta, File], int],
        beneath: Callable[[int], str],
        write: Callable[[Path, str, int, list[tuple[AppliedDelta, LocalFile]], int], None],
    ) -> tuple[Layer, ...]:
        """Layers for all those deltas. A new one takes in the last few, and depends on what is `beneath` it."""
        if not (new := deltas[sum(layer.deltas for layer in layers) :]):
            return layers
        kept = len(layers) - layers_to_merge(layers, sum(size_of(*pair) for pair in new))
        covered = [delta.content for delta, _ in deltas[sum(layer.deltas for layer in layers[:kept]) :]]
        key = f"deltas-{digest(beneath(kept), covered)}"

        def build(folder: Path) -> None:
            fetched = list(zip((delta for delta, _ in new), self._fetch([file for _, file in new]), strict=True))
            if errors := [each for _, each in fetched if isinstance(each, str)]:
                raise SourceError(errors[0])
            size = sum(file.size for _, file in new) + sum(layer.size for layer in layers[kept:])
            write(folder, key, kept, [(delta, local) for delta, local in fetched if not isinstance(local, str)], size)

        entry = self._cache.get(key, build)
        return (*layers[:kept], Layer(entry.ref, len(covered), len(entry.memory)))

    def _why_broken(self, file: File, cause: str) -> str:
        return f"can't apply {self._source.place(file.key)}, so later ones wait: {cause}"

    def _why_skipped(self, foreign: Sequence[tuple[AppliedDelta, File]]) -> tuple[str, ...]:
        """A folder that was copied from another version may hold thousands."""
        advice = "remove it, or write it again with this version's archive as base="
        found = [
            f"{self._source.place(file.key)} is left out, since it is for other weights than this version's: {advice}"
            for _, file in foreign[:FOREIGN_LISTED]
        ]
        if more := len(foreign) - len(found):
            found.append(f"{more} more deltas are left out for the same cause, up to {foreign[-1][0].name}")
        return tuple(found)
