"""The versions of one model: which are loaded, which serve, and why the others do not."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from serrate.core.items import ItemTable
from serrate.errors import ConfigError, SerrateError
from serrate.serving.catalogue import Problem, Shadow
from serrate.serving.changes import Interface
from serrate.serving.contents import Contents
from serrate.serving.model import Model
from serrate.serving.repository import POLICY, Folder, Stamp, Version
from serrate.serving.version_policy import plans, read_policy, settled

RETRY_SECONDS = 120.0  # a version that lacked memory or disk may fit later


class Served(NamedTuple):
    """A version as one process serves it. Another can open the same, whatever has become of its files."""

    name: str
    version: str
    share: float
    stamp: Stamp
    contents: Contents
    previous: Interface | None
    items: ItemTable | None = None


Load = Callable[[str, str, Version], Awaitable[Model]]
"""Gets a model's name, a version's name and its files. Raises a `SerrateError`."""
Reopen = Callable[[Served], Awaitable[Model]]
"""Raises a `SerrateError` too."""


class _Loaded(NamedTuple):
    model: Model
    stamp: Stamp


class _Failure(NamedTuple):
    stamp: Stamp
    retry_at: float
    error: str


class Versions:
    def __init__(self, name: str, load: Load, reopen: Reopen) -> None:
        self._name, self._load, self._reopen = name, load, reopen
        self.elsewhere: dict[str, Served] = {}
        """What other processes serve, for when a version's files fail here."""
        self.loaded: dict[str, _Loaded] = {}
        """Those that serve, and those that wait for the rest of their plan."""
        self.problems: list[Problem] = []
        self.shadow: Shadow | None = None
        self._shares: dict[str, float] = {}
        self._failures: dict[str, _Failure] = {}

    @property
    def serving(self) -> dict[Model, float]:
        return {self.loaded[version].model: share for version, share in self._shares.items()}

    @property
    def served(self) -> list[Served]:
        return [
            Served(
                self._name,
                model.version,
                share,
                self.loaded[model.version].stamp,
                contents,
                model.info.previous,
                model.info.items,
            )
            for model, share in self.serving.items()
            if (contents := model.info.contents)
        ]

    @property
    def interface(self) -> Interface | None:
        """That of the version with most of the traffic, which is the one that callers are written for."""
        main = max(self.loaded, key=lambda version: self._shares.get(version, 0), default=None)
        return None if main is None else self.loaded[main].model.info.interface

    async def resume(self, served: Sequence[Served]) -> None:
        """Serve what another process does: all of it, or none. Raises a `SerrateError`."""
        self.loaded = {each.version: _Loaded(await self._reopen(each), each.stamp) for each in served}
        self._shares = {each.version: each.share for each in served}

    async def follow(self, folder: Folder, before: Folder) -> None:
        """Only what has stayed the same since the scan `before` is acted on: the rest may be half written."""
        if folder.policy_stamp != before.policy_stamp:
            return
        try:
            if folder.error:
                raise ConfigError(folder.error)
            policy = read_policy(folder.policy)
        except ConfigError as error:
            self.problems = [Problem(self._name, "", str(error))]
            return
        still = {version: found for version, found in folder.versions.items() if before.versions.get(version) == found}
        self._failures = {version: failure for version, failure in self._failures.items() if version in still}
        present = still.keys() | (self._shares.keys() & {*folder.versions, *before.versions})
        plan, problems = dict[str, float](), []

        async def try_to_load(version: str, named: bool) -> None:
            if version in still and (failure := await self._refresh(version, still[version])):
                problems.append(Problem(self._name, version, failure.error))
            elif named and version not in folder.versions:
                problems.append(Problem(self._name, version, f"{POLICY} names it, but it is not there"))

        for plan in plans(policy, present):
            for version in sorted(plan, key=plan.__getitem__, reverse=True):  # a canary is compared with the main one
                await try_to_load(version, policy.names_versions)
            if plan.keys() <= self.loaded.keys():
                break
        shadow, shares = policy.shadow_version, settled(plan, self.loaded, self._shares)
        if shadow and not shares and not problems and folder.versions.keys() == {shadow}:
            problems.append(Problem(self._name, shadow, f"{POLICY} makes it a shadow, and no other version is there"))
        if shadow and shares and shadow not in plan:
            await try_to_load(shadow, True)
        self.shadow = Shadow(shadow, policy.shadow_share) if shadow and shares and shadow in self.loaded else None
        self.problems, self._shares = problems, dict(shares)
        if self.shadow:
            self._shares.setdefault(self.shadow.version, 0.0)
        self.loaded = {version: self.loaded[version] for version in self.loaded.keys() & {*plan, *self._shares}}

    async def _refresh(self, version: str, found: Version) -> _Failure | None:
        """Load these files, unless they are loaded already or have lately failed to."""
        own = self.loaded.get(version)
        if own and own.stamp == found.stamp and not (own.model.updates and own.model.updates.is_stale):
            return None
        failure = self._failures.get(version)
        if failure and failure.stamp == found.stamp and monotonic() < failure.retry_at:
            await self._catch_up(version)
            return failure
        try:
            self.loaded[version] = _Loaded(await self._load(self._name, version, found), found.stamp)
        except SerrateError as error:
            self._failures[version] = _Failure(found.stamp, monotonic() + RETRY_SECONDS, str(error))
            return self._failures[version]
        return None

    async def _catch_up(self, version: str) -> None:
        """Another process may have read the files in the moment between a good edit and a bad one."""
        other, own = self.elsewhere.pop(version, None), self.loaded.get(version)
        if not other or (own and own.stamp == other.stamp):
            return
        if own and (contents := own.model.info.contents) and contents.read_at > other.contents.read_at:
            return
        with suppress(SerrateError):  # the version is a listed problem already
            self.loaded[version] = _Loaded(await self._reopen(other), other.stamp)
