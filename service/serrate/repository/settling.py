"""Holds back what may be half written: a change counts once it has lain still. Pure logic, with no clock of its own."""

from collections.abc import Hashable
from dataclasses import replace
from itertools import takewhile

from serrate.repository.layout import Listing, ModelFiles, VersionFiles
from serrate.repository.policy import by_number
from serrate.repository.sources import File

RESTLESS_SECONDS = 20.0
"""After this, a file that keeps a version waiting is a listed problem."""


class Settler:
    """A fact is a file as it is now, or the absence of something. It is steady once it has held for long enough."""

    def __init__(self) -> None:
        self._settled: dict[str, ModelFiles] = {}
        self._since: dict[Hashable, float] = {}

    def settle(self, listing: Listing, now: float, seconds: float) -> Listing:
        """The listing, with whatever changed in the last `seconds` as it was before."""
        self._before, self._since, self._now, self._seconds = self._since, {}, now, seconds
        gone = {name: last for name, last in self._settled.items() if name not in listing}
        self._settled = {name: self._model(name, found, self._settled.get(name)) for name, found in listing.items()}
        if not self._is_steady(("gone", frozenset(gone))):  # together, since a mount may be lost amid a scan
            self._settled |= gone
        return self._settled

    def _is_steady(self, *facts: Hashable, seconds: float = 0.0) -> bool:
        """Every fact that holds must be passed here in each pass, or it starts again."""
        since = [self._since.setdefault(fact, self._before.get(fact, self._now)) for fact in facts]
        return all(self._now - each >= max(seconds, self._seconds) for each in since)

    def _model(self, name: str, found: ModelFiles, last: ModelFiles | None) -> ModelFiles:
        earlier, versions, restless = last.versions if last else {}, {}, {}
        for version, files in found.versions.items():
            moving = self._moving_beside(files, earlier.get(version))
            if settled := self._version(files, earlier.get(version), may_change=not moving):
                versions[version] = settled
            if moving and self._is_steady(*files.parts, seconds=RESTLESS_SECONDS):
                restless[version] = moving[0].key
        for version in earlier.keys() - found.versions.keys():
            if isinstance(found.policy, str) or not self._is_steady(("gone", name, version)):
                versions[version] = earlier[version]
        # While the policy changes nothing else may, since a version and the pin that holds it back may come together.
        policy = found.policy if self._is_steady((name, found.policy_file, repr(found.policy))) else None
        ignored = tuple(why for why in found.ignored if self._is_steady(why))
        arriving = frozenset(found.versions.keys() - versions)
        return ModelFiles(versions, policy, found.policy_file, ignored, arriving, restless)

    def _moving_beside(self, found: VersionFiles, last: VersionFiles | None) -> list[File]:
        """While a new archive's folder still fills, its rules may be on their way. Once they are there, they say."""
        moving = [file for file in found.others if not self._is_steady(file) and file not in found.parts]
        has_rules = found.rules and (not last or last.rules != found.rules)
        return [] if has_rules or (last and last.archive == found.archive) else moving

    def _version(self, found: VersionFiles, last: VersionFiles | None, may_change: bool) -> VersionFiles | None:
        deltas, parts = self._deltas(found, last), found.parts
        gone = [("gone", found.archive.key, file.key) for file in (last.parts - parts if last else ())]
        if self._is_steady(*parts, *gone) and may_change:
            return replace(found, deltas=deltas)
        return last and replace(last, deltas=deltas)

    def _deltas(self, found: VersionFiles, last: VersionFiles | None) -> tuple[File, ...] | None:
        """New ones count one by one, as they keep coming. A change among the earlier ones counts as a whole."""
        if found.deltas is None:
            return None
        steady = {file for file in found.deltas if self._is_steady(file)}
        earlier = last.deltas if last else None
        if earlier is None:  # its first revision has all that have been there for as long as the version has
            if not self._is_steady(("listed", found.archive.key)):
                return None
        elif earlier:
            end = by_number(earlier[-1].name)
            rewritten = frozenset(earlier) ^ {file for file in found.deltas if by_number(file.name) <= end}
            if rewritten and not self._is_steady((rewritten, tuple(file for file in found.deltas if file.error))):
                return earlier
        return tuple(takewhile(steady.__contains__, found.deltas))
