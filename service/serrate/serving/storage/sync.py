"""One step of a local copy towards its bucket: list, publish what is ready, and download what is not.

Objects appear one by one, so nothing is published or removed until two listings in a row agree on it.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path

from serrate.core.config_files.model import file_patterns, items_file
from serrate.core.config_files.source import ConfigSource
from serrate.errors import ConfigError, LoadError
from serrate.graph.pt2.container import open_zip
from serrate.serving.catalogue import Problem
from serrate.serving.repository import POLICY
from serrate.serving.storage.bucket import Bucket, Object, StoreError
from serrate.serving.storage.layout import StoredVersion, models_in
from serrate.serving.storage.local import LocalCopy
from serrate.serving.version_policy import Policy, plans, read_policy


@dataclass(frozen=True)
class Served:
    """What the server has made of the copy, as pairs of a name and a version."""

    serving: Collection[tuple[str, str]] = ()
    failed: Collection[tuple[str, str]] = ()


@dataclass
class Update:
    """How a version's copy differs from the store."""

    version: StoredVersion
    objects: list[Object] = field(default_factory=list)
    """To be published, in this order."""
    gone: set[str] = field(default_factory=set)
    ready: bool = False
    broken: bool = False


@dataclass
class Progress:
    problems: list[Problem] = field(default_factory=list)
    waiting: set[str] = field(default_factory=set)
    """The models for which another step, soon, has something to do."""


class Sync:
    def __init__(self, bucket: Bucket, copy: LocalCopy) -> None:
        self._bucket, self._copy = bucket, copy
        self._listing: dict[str, Object] | None = None
        self._pruned_for: dict[str, set[str]] = {}

    def held(self) -> dict[str, dict[str, StoredVersion]]:
        return self._models_in(self._copy.keys)

    def step(self, served: Served) -> Progress:
        """Blocks. Raises `StoreError` where the store can't be listed, and `OSError` where the cache is unusable."""
        with self._copy.editing():
            self._before, self._listing = self._listing, None
            self._now = self._listing = self._bucket.list()
            stored, held = self._models_in(self._now), self.held()
            if not stored:  # likelier a wrong address than a wish
                raise StoreError(self._no_model())
            self._served, self._progress = served, Progress()
            self._needed: dict[Object, StoredVersion | None] = {}  # to be staged
            self._kept: set[str] = set()  # although they are gone from the store
            for name in sorted(stored.keys() | held.keys()):
                try:
                    self._follow(name, stored.get(name, {}), held.get(name, {}))
                except (StoreError, OSError) as error:
                    self._fail(name, "", error)
                    self._keep(name, held.get(name, {}))
            gone = [key for key in self._copy.keys - self._now.keys() - self._kept if self._is_settled(key)]
            for key in sorted(gone, key=lambda key: not key.endswith(".pt2")):  # no archive outlives its rules
                self._copy.remove(key)
            self._copy.clear_staging(keep=self._needed)
            self._download()
            return self._progress

    def _follow(self, name: str, stored: dict[str, StoredVersion], held: dict[str, StoredVersion]) -> None:
        policy_key = f"{name}/{POLICY}"
        updates = {version: self._compare(each) for version, each in held.items() if stored.get(version) == each}
        wanted = self._choose(name, stored, updates, self._read_policy(policy_key))
        arrivals = [u for version, u in updates.items() if held.get(version) != u.version and not u.broken]
        for update in updates.values():
            if update.ready and update not in arrivals:
                self._publish(update)
        leaving = [each for version, each in held.items() if stored.get(version) != each]
        changes = [each.archive for each in leaving] + [policy_key] * self._differs(policy_key)
        if not all(update.ready for update in arrivals) or not all(map(self._is_settled, changes)):
            self._progress.waiting.add(name)
            self._keep(name, held)
            return
        # A new policy comes before the versions that it holds back, and an old one goes after those that it lets in.
        self._copy.publish([self._now[policy_key]] if policy_key in self._now else [])
        for update in arrivals:
            self._publish(update, update.version.folder)
        for each in leaving + self._unwanted(name, held, wanted):
            if each.folder and each.archive in self._copy.keys:
                self._copy.remove(each.folder)

    def _choose(
        self, name: str, stored: dict[str, StoredVersion], updates: dict[str, Update], policy: Policy
    ) -> set[str]:
        """The versions that the server would try, as far as the first that may load. Adds them to `updates`."""

        def usable(version: str) -> bool:
            if version not in updates:
                updates[version] = self._compare(stored[version])
            return not updates[version].broken and (name, version) not in self._served.failed

        wanted = set[str]()
        for plan in plans(policy, stored):
            wanted |= plan.keys() & stored.keys()
            if all([usable(version) for version in plan if version in stored]):  # noqa: C419
                break
        if (shadow := policy.shadow_version) and shadow in stored:
            usable(shadow)
            wanted.add(shadow)
        return wanted

    def _unwanted(self, name: str, held: dict[str, StoredVersion], wanted: set[str]) -> list[StoredVersion]:
        """Old versions, once the wanted ones serve. Only once, since a server that shares the cache may want more."""
        serving = {version for model, version in self._served.serving if model == name}
        if not serving or not serving <= wanted or self._pruned_for.get(name) == wanted:
            return []
        self._pruned_for[name] = wanted
        return [each for version, each in held.items() if version not in wanted]

    def _compare(self, version: StoredVersion) -> Update:
        update, own = Update(version), version.own(self._now)
        update.gone = version.own(self._copy.keys) - own
        self._kept |= update.gone
        try:
            keys = own | self._named_by(version)
            deltas = sorted(filter(version.is_delta, keys))
            files = sorted(keys.difference(deltas), key=lambda key: (key == version.archive, key == version.rules, key))
            missing = [self._now[key] for key in files + deltas if self._differs(key)]
            self._needed |= dict.fromkeys(missing, version)
            if self._differs(version.archive) and (staged := self._copy.find(self._now[version.archive])):
                self._check_archive(version, staged)
        except StoreError:
            raise
        except (ConfigError, LoadError) as error:
            self._fail(version.name, version.version, error)
            return Update(version, broken=True)
        if missing or update.gone:
            # A file that came and went between two listings is no reason to wait, but one that has just gone is.
            others = {key for key in version.own(self._before or ()) | update.gone if not version.is_delta(key)}
            update.ready = all(map(self._is_at_hand, files)) and all(map(self._is_settled, others))
            update.objects = [self._now[key] for key in (*files, *takewhile(self._is_at_hand, deltas))]
            update.gone = set(filter(self._is_settled, update.gone))
            if not update.ready or len(update.objects) < len(keys):
                self._progress.waiting.add(version.name)
        return update

    def _named_by(self, version: StoredVersion) -> set[str]:
        """The keys of the files that its rules name. Raises `ConfigError` unless they are all in the store."""
        if version.rules not in self._now:
            return set()
        source = ConfigSource(Path(version.rules), self._fetch(version.rules).read_bytes())
        keys = set[str]()
        for pattern in map(version.beside, file_patterns(source)):
            if not (found := {key for key in self._now if fnmatchcase(key, pattern)}):
                self._kept |= {key for key in self._copy.keys if fnmatchcase(key, pattern)}
                raise ConfigError(f"{version.rules} names {pattern!r:.200}, which is not in {self._bucket.url}")
            keys |= found
        items = items_file(source)
        return keys | ({version.beside(items)} & self._now.keys() if items else set())

    def _check_archive(self, version: StoredVersion, staged: Path) -> None:
        try:
            with open_zip(staged):
                pass
        except LoadError as error:
            raise LoadError(f"can't use {self._bucket.url}/{version.archive}: {error}") from None

    def _read_policy(self, key: str) -> Policy:
        try:
            return read_policy(self._fetch(key) if key in self._now else None)
        except ConfigError:  # it is copied all the same, and the watcher says what is wrong with it
            return Policy()

    def _publish(self, update: Update, new_folder: str | None = None) -> None:
        for key in sorted(update.gone.intersection(self._copy.keys), reverse=True):
            self._copy.remove(key)
        self._copy.publish(update.objects, new_folder)

    def _fetch(self, key: str) -> Path:
        wanted = self._now[key]
        self._needed.setdefault(wanted, None)
        return self._copy.find(wanted) or self._copy.stage(wanted, self._bucket.read(wanted))

    def _download(self) -> None:
        failed = set[StoredVersion]()
        for wanted, version in self._needed.items():
            try:
                if version and version not in failed:
                    self._fetch(wanted.key)
            except (StoreError, OSError) as error:
                assert version
                failed.add(version)
                self._fail(version.name, version.version, error)
                self._progress.waiting.discard(version.name)

    def _differs(self, key: str) -> bool:
        return not self._copy.holds(self._now[key]) if key in self._now else key in self._copy.keys

    def _is_settled(self, key: str) -> bool:
        return self._before is not None and self._before.get(key) == self._now.get(key)

    def _is_at_hand(self, key: str) -> bool:
        return not self._differs(key) or (self._is_settled(key) and self._copy.find(self._now[key]) is not None)

    def _keep(self, name: str, held: dict[str, StoredVersion]) -> None:
        self._kept |= {f"{name}/{POLICY}"}.union(*(each.own(self._copy.keys) for each in held.values()))

    def _fail(self, name: str, version: str, error: Exception) -> None:
        cause = f"can't copy it to {self._copy.root}: {error.strerror}" if isinstance(error, OSError) else str(error)
        self._progress.problems.append(Problem(name, version, cause))

    def _models_in(self, keys: Collection[str]) -> dict[str, dict[str, StoredVersion]]:
        lone = self._bucket.archive
        return models_in([lone] * (lone in keys) if lone else keys, self._bucket.folder_name)

    def _no_model(self) -> str:
        url, lone = self._bucket.url, self._bucket.archive
        if lone:
            return f"{url}/{lone} does not exist"
        return f"{url} holds no model: put an archive at {url}/NAME/VERSION/model.pt2"
