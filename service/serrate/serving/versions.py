"""The versions of one model: which are loaded, which serve, and why the others do not."""

from collections.abc import Awaitable, Callable
from time import monotonic
from typing import NamedTuple

from serrate.errors import ConfigError, SerrateError
from serrate.serving.catalogue import Problem
from serrate.serving.model import Model
from serrate.serving.repository import POLICY, Folder, Stamp, Version
from serrate.serving.version_policy import plans, read_policy, settled

RETRY_SECONDS = 120.0  # a version that lacked memory or disk may fit later

Load = Callable[[str, str, Version], Awaitable[Model]]
"""Gets a model's name, a version's name and its files. Raises a `SerrateError`."""


class _Loaded(NamedTuple):
    model: Model
    stamp: Stamp


class _Failure(NamedTuple):
    stamp: Stamp
    retry_at: float
    error: str


class Versions:
    def __init__(self, name: str, load: Load) -> None:
        self._name, self._load = name, load
        self.loaded: dict[str, _Loaded] = {}
        """Those that serve, and those that wait for the rest of their plan."""
        self.problems: list[Problem] = []
        self._shares: dict[str, float] = {}
        self._failures: dict[str, _Failure] = {}

    @property
    def serving(self) -> dict[Model, float]:
        return {self.loaded[version].model: share for version, share in self._shares.items()}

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
        for plan in plans(policy, present):
            for version in plan:
                if version in still and (failure := await self._refresh(version, still[version])):
                    problems.append(Problem(self._name, version, failure.error))
                elif policy.names_versions and version not in folder.versions:
                    problems.append(Problem(self._name, version, f"{POLICY} names it, but it is not there"))
            if plan.keys() <= self.loaded.keys():
                break
        self.problems, self._shares = problems, settled(plan, self.loaded, self._shares)
        self.loaded = {version: self.loaded[version] for version in self.loaded.keys() & {*plan, *self._shares}}

    async def _refresh(self, version: str, found: Version) -> _Failure | None:
        """Load these files, unless they are loaded already or have lately failed to."""
        if version in self.loaded and self.loaded[version].stamp == found.stamp:
            return None
        failure = self._failures.get(version)
        if failure and failure.stamp == found.stamp and monotonic() < failure.retry_at:
            return failure
        try:
            self.loaded[version] = _Loaded(await self._load(self._name, version, found), found.stamp)
        except SerrateError as error:
            self._failures[version] = _Failure(found.stamp, monotonic() + RETRY_SECONDS, str(error))
            return self._failures[version]
        return None
