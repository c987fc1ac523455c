"""Keeps a catalogue in step with a repository. Versions load on a thread, and only a good one replaces another."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from serrate.config import Settings
from serrate.errors import ConfigError, LoadError, SerrateError
from serrate.resources import size, usable_memory
from serrate.serving import archive
from serrate.serving.catalogue import Catalogue, Problem
from serrate.serving.model import Model
from serrate.serving.repository import POLICY, Folder, Stamp, Version, scan
from serrate.serving.versions import Policy, settled, wanted
from serrate.tomlfile import read_toml

log = logging.getLogger(__name__)

RETRY_SECONDS = 120.0  # a version that lacked memory or disk may fit later
PROGRESS_EVERY_SECONDS = 2.0
PROCESS_BYTES = 450e6  # what a worker takes beside its models


class _Served(NamedTuple):
    model: Model
    stamp: Stamp
    share: float = 0.0


class _Failure(NamedTuple):
    stamp: Stamp
    retry_at: float
    error: str


class Follower:
    def __init__(self, source: Path, settings: Settings, catalogue: Catalogue) -> None:
        self._source, self._settings, self._catalogue = source, settings, catalogue
        self._served: dict[str, dict[str, _Served]] = {}
        self._failures: dict[str, dict[str, _Failure]] = {}
        self._problems: dict[str, list[Problem]] = {}
        self._started = False

    async def run(self) -> None:
        """Never returns. Raises where a lone archive fails at the start, since waiting would not mend that."""
        await asyncio.to_thread(archive.import_torch, self._settings)
        before: dict[str, Folder] | None = None
        while True:
            try:
                found = await asyncio.to_thread(scan, self._source)
            except OSError as error:
                if before != {}:
                    log.error("can't read %s, so what is loaded goes on serving: %s", self._source, error)
                before = {}
            else:
                await self._follow_all(found, found if before is None else before)
                before = found
            await asyncio.sleep(self._settings.poll_seconds)

    async def _follow_all(self, found: dict[str, Folder], before: dict[str, Folder]) -> None:
        """Only what has stayed the same since the scan `before` is acted on: the rest may be half written."""
        for name, folder in found.items():
            await self._follow(name, folder, before.get(name, Folder()))
            self._publish()
        if found:  # an empty repository is likelier a lost mount than a wish
            for name in self._problems.keys() - found.keys() - before.keys():
                log.info("%r is gone from the repository", name)
                del self._served[name], self._failures[name], self._problems[name]
        if not self._started and self._source.is_file() and self._catalogue.problems:
            raise LoadError(self._catalogue.problems[0].error)
        self._started = True
        self._publish()

    async def _follow(self, name: str, folder: Folder, before: Folder) -> None:
        served, failures = self._served.setdefault(name, {}), self._failures.setdefault(name, {})
        problems = self._problems.setdefault(name, [])
        if folder.policy_stamp != before.policy_stamp:
            return
        try:
            policy = read_toml(folder.policy, Policy) if folder.policy else Policy()
        except ConfigError as error:
            self._report(name, [*(p for p in problems if p.version), Problem(name, "", str(error))])
            return
        still = {version: found for version, found in folder.versions.items() if before.versions.get(version) == found}
        for version, failure in list(failures.items()):
            if version not in still or still[version].stamp != failure.stamp:
                del failures[version]
        loaded, tried = dict(served), set[str]()
        while True:
            usable = still.keys() - {v for v, f in failures.items() if v in tried or f.retry_at > monotonic()}
            shares = wanted(policy, usable | (served.keys() & (folder.versions.keys() | before.versions.keys())))
            due = [v for v in shares if v in usable - tried and (v not in loaded or loaded[v].stamp != still[v].stamp)]
            if not due:
                break
            tried.add(due[0])
            try:
                loaded[due[0]] = await self._load(name, due[0], still[due[0]], loaded)
                failures.pop(due[0], None)
            except SerrateError as error:
                failures[due[0]] = _Failure(still[due[0]].stamp, monotonic() + RETRY_SECONDS, str(error))
        absent = [Problem(name, v, f"{POLICY} names it, but it is not there") for v in shares.keys() - folder.versions]
        self._report(name, [Problem(name, version, failure.error) for version, failure in failures.items()] + absent)
        shares = settled(shares, loaded, {version: each.share for version, each in served.items()})
        self._served[name] = {version: loaded[version]._replace(share=share) for version, share in shares.items()}
        if self._started and self._served[name] != served:
            log.info("%r now serves %s", name, ", ".join(f"version {v} ({share:.0%})" for v, share in shares.items()))

    async def _load(self, name: str, version: str, found: Version, beside: dict[str, _Served]) -> _Served:
        """The first model may be larger than memory, since tables are mapped; a later one must not crowd it out."""
        settings, others = (
            self._settings,
            {each for served in (*self._served.values(), beside) for each in served.values()},
        )
        held = sum(each.model.report.weight_bytes for each in others)
        needed = sum(bytes_ for file, bytes_, _ in found.stamp if file == found.archive.name)
        room = settings.max_model_bytes or usable_memory() - PROCESS_BYTES * (settings.workers or 1)
        if held and held + needed > room:
            raise LoadError(
                f"{found.archive} needs {size(needed)} beside the {size(held)} that are loaded, "
                f"and there is room for {size(room)} in all: add memory, or raise --max-model-bytes"
            )
        progress = _progress(name, version)
        model = await asyncio.to_thread(archive.load_model, found.archive, settings, progress, name, version)
        return _Served(model, found.stamp)

    def _report(self, name: str, problems: list[Problem]) -> None:
        for problem in problems:
            if problem not in self._problems[name] and (self._started or self._source.is_dir()):
                log.error(
                    "%r can't serve %s: %s",
                    name,
                    f"version {problem.version}" if problem.version else "as told",
                    problem.error,
                )
        self._problems[name] = problems

    def _publish(self) -> None:
        catalogue = self._catalogue
        shares = {each.model: each.share for served in self._served.values() for each in served.values()}
        problems = [problem for problems in self._problems.values() for problem in problems]
        unavailable = None if shares else "no model has loaded; the log and /models say why"
        state = shares, problems, unavailable if self._started else catalogue.unavailable
        if state != ({m: catalogue.share_of(m) for m in catalogue}, catalogue.problems, catalogue.unavailable):
            catalogue.update(*state)


def _progress(name: str, version: str) -> Callable[[int, int], None]:
    """Logs how far a slow load has come."""
    due = monotonic() + PROGRESS_EVERY_SECONDS

    def report(done: int, total: int) -> None:
        nonlocal due
        if monotonic() >= due:
            due = monotonic() + PROGRESS_EVERY_SECONDS
            log.info("%r, version %s: %s of %s loaded", name, version, size(done), size(total))

    return report
