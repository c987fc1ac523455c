"""Keeps a catalogue in step with a repository. Versions load beside serving, and only a good one replaces another."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from time import monotonic
from typing import cast

from serrate.core.host import release_memory, size, usable_memory
from serrate.core.items import ItemTable
from serrate.core.settings import Settings
from serrate.errors import DeviceLost, LoadError, SerrateError
from serrate.serving import archive
from serrate.serving.batching.scheduler import Scheduler
from serrate.serving.catalogue import Catalogue, Problem
from serrate.serving.changes import Interface
from serrate.serving.contents import Contents, read_contents
from serrate.serving.model import Model, ModelInfo
from serrate.serving.repository import Folder, Version, scan, stamp_of, why_ignored
from serrate.serving.versions import Served, Versions

log = logging.getLogger(__name__)

PROGRESS_EVERY_SECONDS = 2.0
NICENESS_WHILE_SERVING = 10  # of the preparing process; at 19 a busy server would never get its next version
PROCESS_BYTES = 450e6  # what a worker takes beside its models


class Watcher:
    def __init__(
        self, source: Path, settings: Settings, catalogue: Catalogue, notice: Callable[[str], None] = log.warning
    ) -> None:
        """`notice` gets what is worth one line in the whole server's log."""
        self._source, self._settings, self._catalogue, self._notice = source, settings, catalogue, notice
        self._ignored: set[Path] = set()
        self._models: dict[str, Versions] = {}
        self._infos: list[ModelInfo] = []  # as last published
        self._started = False

    @property
    def served(self) -> list[Served]:
        """Empty until the start is over."""
        return [each for versions in self._models.values() for each in versions.served] if self._started else []

    def hear(self, elsewhere: Sequence[Served]) -> None:
        """Of what other processes serve."""
        for name, versions in self._models.items():
            failed = {problem.version for problem in versions.problems}
            versions.elsewhere = {e.version: e for e in elsewhere if e.name == name and e.version in failed}

    async def run(self, must_serve: bool, resume: Sequence[Served] = ()) -> None:
        """Never returns. With `must_serve`, it raises if nothing loads at the start, rather than wait for better.

        It starts with the versions in `resume`, and meets later changes to their files as the other processes do.
        """
        self._torch = asyncio.create_task(asyncio.to_thread(archive.import_torch, self._settings))
        _, before = await asyncio.gather(self._torch, self._start(resume))  # the first model is prepared meanwhile
        if must_serve and not self._catalogue:
            raise LoadError(next((p.error for p in self._catalogue.problems), f"{self._source} holds no model"))
        self._started = True
        self._log_problems(known=[])
        self._publish()
        await asyncio.gather(self._keep_following(before), self._keep_updating())

    async def _keep_updating(self) -> None:
        """Apart from loading, which may take minutes."""
        while True:
            await asyncio.sleep(self._settings.poll_seconds)
            await asyncio.gather(*map(self._update, self._catalogue))

    async def _update(self, model: Model) -> None:
        if model.updates:
            await asyncio.to_thread(model.updates.follow, partial(_between_requests, asyncio.get_running_loop(), model))
            if (info := model.updates.shown_in(model.info)).items is not model.info.items:
                log.info("%r, version %s, now has %d stored items", model.name, model.version, len(info.items or ()))
            model.update(info)
            self._publish()

    async def _keep_following(self, before: dict[str, Folder]) -> None:
        while True:
            await asyncio.sleep(self._settings.poll_seconds)
            try:
                found = await asyncio.to_thread(scan, self._source)
            except OSError as error:
                if before:
                    log.error("can't read %s, so what is loaded goes on serving: %s", self._source, error)
                found = {}
            await self._follow(found, before)
            before = found

    async def _start(self, resume: Sequence[Served]) -> dict[str, Folder]:
        for name in dict.fromkeys(each.name for each in resume):
            versions = Versions(name, self._load, self._reopen)
            try:
                await versions.resume([each for each in resume if each.name == name])
                self._models[name] = versions
            except SerrateError as error:
                log.warning("%r can't go on as it served, so its files are read afresh: %s", name, error)
        try:
            found = await asyncio.to_thread(scan, self._source)
        except OSError:
            if not self._models:
                raise
            found = {}
        for name in [name for name in found if name not in self._models]:
            await self._follow_model(name, found[name], found[name])
        self._publish()
        return found

    async def _follow(self, found: dict[str, Folder], before: dict[str, Folder]) -> None:
        for name, folder in found.items():
            await self._follow_model(name, folder, before.get(name, Folder()))
        if found and before:  # an empty repository is likelier a lost mount than a wish
            for name in self._models.keys() - found.keys() - before.keys():
                log.info("%r is gone from the repository", name)
                del self._models[name]
                self._publish()

    async def _follow_model(self, name: str, folder: Folder, before: Folder) -> None:
        for path in sorted({*folder.ignored} & {*before.ignored} - self._ignored):
            self._ignored.add(path)
            self._notice(why_ignored(path))
        versions = self._models.setdefault(name, Versions(name, self._load, self._reopen))
        serving = versions.serving
        await versions.follow(folder, before)
        if self._started and versions.serving != serving:
            shares = (f"version {model.version} ({share:.0%})" for model, share in versions.serving.items())
            log.info("%r now serves %s", name, ", ".join(shares))
        self._publish()

    async def _load(self, name: str, version: str, found: Version) -> Model:
        self._require_room(found)
        model = await self._open(
            name, version, found.archive, partial(_read, found, self._settings), self._models[name].interface
        )
        if changes := model.info.changes:
            earlier = "before" if changes[0].since == version else f"version {changes[0].since}"
            log.warning("%r, version %s, unlike %s, %s", name, version, earlier, "; ".join(c.text for c in changes))
        if self._started and (contents := model.info.contents) and contents.overridden:  # or else the summary says so
            log.warning("%r, version %s, has its rules %s", name, version, contents.origin)
        return model

    async def _reopen(self, served: Served) -> Model:
        contents = served.contents
        return await self._open(
            served.name, served.version, contents.archive, lambda: contents, served.previous, served.items
        )

    async def _open(
        self,
        name: str,
        version: str,
        path: Path,
        read: Callable[[], Contents],
        previous: Interface | None,
        last_items: ItemTable | None = None,
    ) -> Model:
        progress, niceness = _progress(name, version), NICENESS_WHILE_SERVING if self._started else 0
        try:
            contents = await asyncio.to_thread(read)
            files = await asyncio.to_thread(archive.prepare_apart, contents, self._settings, progress, niceness)
            await asyncio.wait([self._torch])
            return await asyncio.to_thread(archive.open_model, files, name, version, previous, last_items)
        except Exception as error:  # whatever a new version does, the old ones go on serving
            cause = str(error) if isinstance(error, SerrateError) else f"can't load {path}: {error!r:.200}"
            if isinstance(error, DeviceLost) or isinstance(error.__cause__, DeviceLost):
                self._catalogue.lost = f"the engine is lost, and needs a restart: {cause}"
        await asyncio.to_thread(release_memory)
        raise LoadError(cause)

    def _require_room(self, found: Version) -> None:
        """By default the first model may outweigh the memory, as tables are mapped; no later one may crowd it out.

        Weights on a GPU take none of the host's. Loading checks the GPU's room.
        """
        settings = self._settings
        reports = [each.model.report for line in self._models.values() for each in line.loaded.values()]
        all_count = settings.max_model_bytes or settings.tables_on_host
        held = sum(report.weight_bytes for report in reports if all_count or report.device == "cpu")
        room = settings.max_model_bytes or usable_memory() - PROCESS_BYTES * (settings.workers or 1)
        if (held or settings.max_model_bytes) and held + found.bytes > room:
            raise LoadError(
                f"{found.archive} needs {size(found.bytes)} beside the {size(held)} that are loaded, "
                f"and there is room for {size(room)} in all: add memory, or raise --max-model-bytes"
            )

    def _publish(self) -> None:
        catalogue, known = self._catalogue, self._catalogue.problems
        shares = {model: share for versions in self._models.values() for model, share in versions.serving.items()}
        problems = [problem for versions in self._models.values() for problem in versions.problems]
        problems += [Problem(m.name, m.version, error) for m in shares if m.updates for error in m.updates.problems]
        unavailable = None if shares else "no model has loaded; the log and /models say why"
        shadows = {name: versions.shadow for name, versions in self._models.items() if versions.shadow}
        state = shares, problems, unavailable if self._started else catalogue.unavailable, shadows
        published = {model: catalogue.share_of(model) for model in catalogue}
        before = published, known, catalogue.unavailable, catalogue.shadows
        infos = [model.info for model in shares]
        if state != before or list(map(id, infos)) != list(map(id, self._infos)):
            self._infos = infos
            catalogue.update(*state)
            if self._started:
                self._log_problems(known)

    def _log_problems(self, known: list[Problem]) -> None:
        for problem in self._catalogue.problems:
            if problem not in known:
                what = f"version {problem.version}" if problem.version else "as told"
                serves = any(
                    (model.name, model.version) == (problem.name, problem.version) for model in self._catalogue
                )
                log.error("%r can't %s %s: %s", problem.name, "update" if serves else "serve", what, problem.error)


def _between_requests(loop: asyncio.AbstractEventLoop, model: Model, change: Callable[[], None]) -> None:
    """From another thread."""
    made = Future[None]()

    def make() -> None:
        try:
            change()
            made.set_result(None)
        except Exception as error:
            made.set_exception(error)

    loop.call_soon_threadsafe(cast(Scheduler, model.scheduler).between_requests, make)
    made.result()


def _read(found: Version, settings: Settings) -> Contents:
    """Only of the files that were seen lying still: a vocabulary that is half written would load."""
    contents = read_contents(found.archive, settings)
    if stamp_of(found.archive) != found.stamp:
        raise LoadError(f"can't load {found.archive}: its files changed while they were read")
    return contents


def _progress(name: str, version: str) -> Callable[[int, int], None]:
    """Logs how far a slow load has come."""
    due = monotonic() + PROGRESS_EVERY_SECONDS

    def report(done: int, total: int) -> None:
        nonlocal due
        if monotonic() >= due:
            due = monotonic() + PROGRESS_EVERY_SECONDS
            log.info("%r, version %s: %s of %s loaded", name, version, size(done), size(total))

    return report
