"""Finishes a revision: checks that it is whole in the cache, and brings its deltas up to those of its folder."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from serrate.compiler.fetching import Preparer
from serrate.core.cache.cache import Cache
from serrate.core.cache.entries import EntryMissing
from serrate.core.digests import digest
from serrate.engine.summary import summary_of
from serrate.errors import ConfigError, LoadError
from serrate.graph.tables import overlay
from serrate.repository.deltas import Inspected, layers_to_merge
from serrate.repository.policy import by_number
from serrate.repository.revision import AppliedDelta, DeltaLog, Layer, Revision
from serrate.repository.sources import File, LocalFile, Source, SourceError

LINGER_SECONDS = 30.0  # deltas keep coming, and starting a process costs more than applying one
FETCHES_AT_ONCE = 8
FOREIGN_LISTED = 3
_WAITING = (
    "a delta that was applied has been removed or replaced, which waits until the version's other files are mended"
)
_INSPECT, _WRITE_LAYER = "serrate.repository.deltas:inspect_deltas", "serrate.repository.deltas:write_layer"


class Finished(NamedTuple):
    revision: Revision
    broken: str | None = None
    """Why a delta, and those after it, are not applied."""
    skipped: tuple[str, ...] = ()
    """Why some are left out that hold up no other."""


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
        tables = digest(base.archive.weights, summary_of(prepared).places, overlay.FORMAT)
        is_same = bool(last and (last.version, last.archive.weights) == (base.version, base.archive.weights))
        log = last.deltas if last and is_same else DeltaLog()
        layers = log.layers if log.tables == tables and self._are_whole(log.layers) else ()
        found = self._sort(files or (), log, last)
        accepted, skipped = found.accepted, self._why_skipped(found.foreign)
        if [delta.content for delta, _ in accepted[: len(log.applied)]] != [delta.content for delta in log.applied]:
            if found.is_whole and not only_add and files is not None:
                layers = ()
            elif layers:
                skipped += (_WAITING,) * (only_add and files is not None and not found.broken)
                return Finished(replace(base, deltas=log), found.broken, skipped)
            else:
                raise LoadError(found.broken or "its deltas are gone from the cache, and can't be read again")
        if not layers:  # so the rows of one that was overwritten can't be had
            overwritten = {file for _, file in found.foreign}
            accepted = [(delta, file) for delta, file in accepted if file not in overwritten]
        applied = [delta for delta, _ in accepted]
        if new := accepted[sum(layer.deltas for layer in layers) :]:
            layers = self._add_layer(layers, tables, applied, new, found.sizes)
        log = DeltaLog(tuple(applied), layers, tables, tuple(delta for delta, _ in found.foreign))
        return Finished(replace(base, deltas=log), found.broken, skipped)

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
                cause = f"can't apply {self._source.place(file.key)}, so later ones wait: {result}"
                is_new = not file.error and all(by_number(name) < by_number(file.name) for name in applied)
                return found._replace(broken=cause, is_whole=is_new)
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
            arguments, size = (pairs, self._base.archive, self._base.prepared), sum(file.size for file in files)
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

    def _add_layer(
        self,
        layers: tuple[Layer, ...],
        tables: str,
        applied: Sequence[AppliedDelta],
        new: Sequence[tuple[AppliedDelta, File]],
        sizes: dict[str, int],
    ) -> tuple[Layer, ...]:
        kept = len(layers) - layers_to_merge(layers, sum(sizes.get(delta.content, 0) for delta, _ in new))
        covered = applied[sum(layer.deltas for layer in layers[:kept]) :]
        key = f"deltas-{digest(tables, [delta.content for delta in covered])}"

        def write(folder: object) -> None:
            fetched = list(zip((delta for delta, _ in new), self._fetch([file for _, file in new]), strict=True))
            if errors := [each for _, each in fetched if isinstance(each, str)]:
                raise SourceError(errors[0])
            size = sum(file.size for _, file in new) + sum(layer.size for layer in layers[kept:])
            arguments = folder, key, self._base.prepared, layers[kept:], fetched
            self._preparer.run(_WRITE_LAYER, *arguments, size=size, linger=LINGER_SECONDS)

        entry = self._cache.get(key, write)
        return (*layers[:kept], Layer(entry.ref, len(covered), len(entry.memory)))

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
