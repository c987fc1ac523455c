"""What a source holds: `NAME/VERSION/model.pt2` with the files beside it, or archives with no version."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import pairwise
from pathlib import PurePosixPath
from posixpath import dirname, join
from typing import TypeAlias

from serrate.core.config_files.entries import PLACEHOLDER
from serrate.core.config_files.model import as_glob
from serrate.errors import SerrateError
from serrate.graph.tables import deltas
from serrate.repository.pipelines import PIPELINE
from serrate.repository.policy import Policy, by_number, parse_policy
from serrate.repository.sources import File, Source, SourceError

ARCHIVE, POLICY, PROFILE_SUFFIX = "model.pt2", "versions.toml", ".profile.json"
_VERSION = re.compile(r"v?[0-9]+([._T-][0-9]+)*")  # so that `7.tmp` is none
_VERSION_NAMES = "a version's name is numbers, as in 42, v1.10 or 20261225-1500"
_NO_DELTAS = ".tmp", ".part", ".md", ".txt", ".json", ".log"  # copies in progress, and notes
_TOML_LIKE = re.compile(r"(.*?)\s*\.(toml|tml|tom)(\.toml|\.txt)?\s*", re.IGNORECASE)

Watched: TypeAlias = Mapping[tuple[str, str], Collection[str]]
"""By model and version, for those that may serve: the files that their rules name, as the rules spell them."""


@dataclass(frozen=True)
class VersionFiles:
    archive: File
    rules: File | None = None
    named: Mapping[str, tuple[tuple[str, File], ...]] = field(default_factory=dict)
    """For each watched name, the files that it stands for, with their own names."""
    strays: tuple[File, ...] = ()
    """Files that may be meant as its rules, and are not read as such."""
    error: str | None = None
    """Why its folder can't be read."""
    deltas: tuple[File, ...] | None = ()
    """In order. None where there is a folder of them that has not been listed yet."""
    profile: File | None = None
    others: tuple[File, ...] = ()
    """The rest of its folder, which must lie still too before a new archive is taken up."""
    earlier: "VersionFiles | None" = None
    """The version before it, with the files that this one's watched names stand for there."""

    @property
    def is_pipeline(self) -> bool:
        """Whether a pipeline's file stands in place of its archive."""
        return self.archive.name == PIPELINE

    @property
    def parts(self) -> frozenset[File]:
        """Those that decide what it is, but for its deltas."""
        named = (file for found in self.named.values() for _, file in found)
        error = [File("", error=self.error)] * bool(self.error)
        return frozenset([self.archive, *filter(None, [self.rules]), *named, *self.strays, *error])


@dataclass(frozen=True)
class ModelFiles:
    versions: Mapping[str, VersionFiles] = field(default_factory=dict)
    policy: Policy | str | None = field(default_factory=Policy)
    """A string says why it, or the model's folder, can't be read. It is None until it has lain still."""
    policy_file: File | None = None
    ignored: tuple[str, ...] = ()
    """Why each folder is ignored that holds an archive, and whose name is no version's."""
    arriving: frozenset[str] = frozenset()
    """Versions whose files have not lain still yet."""
    restless: Mapping[str, str] = field(default_factory=dict)
    """For each version that has long been kept waiting by a file that is no part of it, that file's key."""


Listing: TypeAlias = Mapping[str, ModelFiles]
"""By the model's name."""


def scan(source: Source, watched: Watched) -> Listing:
    """Raises `SourceError` where nothing can be told of the source."""
    source.refresh()
    scanner = _Scanner(source, watched)
    if source.archive:
        name = _name_of(source.archive, source)
        return {name: scanner.lone(name, source.archive)}
    models: dict[str, ModelFiles] = {}
    for entry in scanner.entries(""):
        if entry.is_folder or (entry.error and not entry.key.endswith(".pt2")):
            if found := scanner.model(entry.key):
                models[entry.key] = found
        elif entry.key.endswith(".pt2") and (name := _name_of(entry.key, source)) not in models:
            models[name] = scanner.lone(name, entry.key)
    return models


def why_empty(listing: Listing, source: Source) -> str | None:
    """None if there is any version."""
    if any(model.versions or model.arriving for model in listing.values()):
        return None
    errors = [model.policy for model in listing.values() if isinstance(model.policy, str)]
    advice = f"{source.place('')} holds no model: put an archive at {source.place('NAME/VERSION/model.pt2')}"
    return [*errors, *(why for model in listing.values() for why in model.ignored), advice][0]


def is_version(name: str) -> bool:
    return bool(_VERSION.fullmatch(name))


def _name_of(archive: str, source: Source) -> str:
    """The file's stem or, for `model.pt2`, its folder's name."""
    return (archive == ARCHIVE and source.folder_name) or PurePosixPath(archive).stem


def _is_visible(name: str) -> bool:
    """Hidden names are for copies in progress, and `lost+found` is the file system's."""
    return name.isprintable() and name[0] not in "._" and name != "lost+found"


def _toml_stem(file: File) -> str | None:
    """In lower case, if its name is like a TOML file's."""
    found = _TOML_LIKE.fullmatch(file.name)
    return found[1].lower() if found and not file.is_folder else None


class _Scanner:
    def __init__(self, source: Source, watched: Watched) -> None:
        self._source, self._watched = source, watched

    def entries(self, folder: str) -> list[File]:
        return self._stat(folder, list(filter(_is_visible, self._source.names(folder))))

    def model(self, name: str) -> ModelFiles | None:
        """None for a folder that is no model's."""
        source = self._source
        try:
            entries = self.entries(name)
        except SourceError as error:
            return ModelFiles(policy=str(error))
        folders = [entry.name for entry in entries if entry.is_folder or entry.error]
        numbered = sorted(filter(is_version, folders), key=by_number)
        ignored = tuple(
            f"{source.place(join(name, folder))} is ignored: {_VERSION_NAMES}"
            for folder in folders
            if folder not in numbered and (file := source.stat(join(name, folder, ARCHIVE))) and not file.error
        )
        strays = [entry for entry in entries if _toml_stem(entry) not in (None, "versions", "version")]
        if not numbered and any(entry.name == ARCHIVE for entry in entries):
            return replace(self.lone(name, join(name, ARCHIVE), strays), ignored=ignored)
        if not numbered and (pipeline := next((entry for entry in entries if entry.name == PIPELINE), None)):
            return ModelFiles({"1": VersionFiles(pipeline)}, ignored=ignored)
        policy_file, policy = self._policy(entries)
        expected = {*numbered[-1:], *(policy.named if isinstance(policy, Policy) else ())}
        found = {version: self._version(name, version, strays, version in expected) for version in numbered}
        versions = dict(found)
        for earlier, version in pairwise(numbered):
            with suppress(SourceError):
                named = self._named(join(name, earlier), self._watched.get((name, version), ()))
                versions[version] = replace(found[version], earlier=replace(found[earlier], named=named))
        is_new = not entries and name.rpartition(".")[2] != deltas.FOLDER
        return (
            ModelFiles(versions, policy, policy_file, ignored) if versions or policy_file or ignored or is_new else None
        )

    def lone(self, name: str, archive: str, strays: list[File] | None = None) -> ModelFiles:
        """Its folder may hold anything, so by default only files that are named like it count as strays."""
        source, path = self._source, PurePosixPath(archive)
        if strays is None and (source.lists_beside_archive or not source.archive):
            with suppress(SourceError):
                names = source.names(folder := dirname(archive))
                stems = {path.stem.lower(), *(["model"] * (ARCHIVE not in names))}
                alike = self._stat(folder, [each for each in names if each.lower().startswith(tuple(stems))])
                strays = [file for file in alike if _toml_stem(file) in stems]
        return ModelFiles({"1": self._files(name, "1", archive, strays or [], True)})

    def _version(self, name: str, version: str, strays: list[File], expected: bool) -> VersionFiles:
        archive = join(folder := join(name, version), ARCHIVE)
        try:
            entries = self.entries(folder)
        except SourceError as error:
            return VersionFiles(File(archive), error=str(error), deltas=(File(folder, error=str(error)),))
        if pipeline := next((entry for entry in entries if entry.name == PIPELINE), None):
            both = f"{self._source.place(folder)} has both {ARCHIVE} and {PIPELINE}: remove one"
            return VersionFiles(pipeline, error=both if any(entry.name == ARCHIVE for entry in entries) else None)
        deeper = self._stat(folder, [join(entry.name, "model.toml") for entry in entries if entry.is_folder])
        strays = [*strays, *(entry for entry in entries if _toml_stem(entry) is not None), *deeper]
        files = self._files(name, version, archive, [each for each in strays if not each.error], expected)
        return replace(files, others=tuple(entry for entry in entries if entry != files.profile))

    def _files(self, name: str, version: str, archive: str, strays: list[File], expected: bool) -> VersionFiles:
        source, folder, path = self._source, dirname(archive), PurePosixPath(archive)
        rules = source.stat(key) if (key := join(folder, f"{path.stem}.toml")) != archive else None
        watched, own_deltas = self._watched.get((name, version)), join(folder, deltas.folder_beside(path.name))
        try:
            named = self._named(folder, watched or ())
        except SourceError as error:
            return VersionFiles(File(archive), error=str(error), deltas=self._deltas(own_deltas))
        found = source.stat(archive) or File(archive, error="there is no such file")
        listed = expected or watched is not None or not source.stat(own_deltas)  # an old version may have thousands
        return VersionFiles(
            found,
            rules,
            named,
            () if rules else tuple(strays),
            deltas=self._deltas(own_deltas) if listed else None,
            profile=source.stat(join(folder, path.stem + PROFILE_SUFFIX)),
        )

    def _deltas(self, folder: str) -> tuple[File, ...]:
        """A folder that can't be read stands as one broken delta, so that those which were applied stay."""
        try:
            found = [file for file in self.entries(folder) if not file.name.endswith(_NO_DELTAS)]
        except SourceError as error:
            return (File(folder, error=str(error).rpartition(": ")[2]),)
        return tuple(sorted(found, key=lambda file: by_number(file.name)))

    def _policy(self, entries: list[File]) -> tuple[File | None, Policy | str]:
        alike = [entry for entry in entries if entry.name == POLICY or _toml_stem(entry) in ("versions", "version")]
        if not alike:
            return None, Policy()
        file = next((entry for entry in alike if entry.name == POLICY), alike[0])
        place = self._source.place(file.key)
        if file.name != POLICY:
            return file, f"{place} would be ignored: call it {POLICY}, or remove it"
        try:
            return file, parse_policy(self._source.fetch(file).read(), self._source.label(file.key))
        except SerrateError as error:
            return file, str(error)

    def _named(self, folder: str, watched: Collection[str]) -> dict[str, tuple[tuple[str, File], ...]]:
        return {spelled: tuple(self._matching(folder, spelled).items()) for spelled in watched}

    def _matching(self, folder: str, spelled: str) -> dict[str, File]:
        """By their names as the rules would spell them."""
        names = ["/" if spelled.startswith("/") else ""]
        for part in spelled.split("/") if PLACEHOLDER in spelled else [spelled]:
            if PLACEHOLDER not in part:
                names = [join(name, part) for name in names]
                continue
            inside = [name for name in names if not (found := self._source.stat(join(folder, name))) or found.is_folder]
            listed = ((name, each) for name in inside for each in self._source.names(join(folder, name)))
            names = [join(name, each) for name, each in listed if fnmatchcase(each, as_glob(part))]
        return {name: file for name in names if (file := self._source.stat(join(folder, name)))}

    def _stat(self, folder: str, names: list[str]) -> list[File]:
        return list(filter(None, (self._source.stat(join(folder, name)) for name in names)))
