"""Which keys make up a repository's models. It is the layout of `serving/repository.py`, read from keys."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from serrate.serving.contents import deltas_folder
from serrate.serving.repository import ARCHIVE, is_version
from serrate.serving.traffic.profile import SUFFIX


@dataclass(frozen=True)
class StoredVersion:
    name: str
    version: str
    archive: str
    folder: str | None = None
    """All that it holds belongs to the version. A lone archive has none."""

    @property
    def rules(self) -> str:
        return self.archive.removesuffix(".pt2") + ".toml"

    def beside(self, name: str) -> str:
        """The key of a file that its rules name."""
        return posixpath.normpath(posixpath.join(posixpath.dirname(self.archive), name))

    def is_delta(self, key: str) -> bool:
        return key.startswith(f"{deltas_folder(Path(self.archive))}/")

    def own(self, keys: Iterable[str]) -> set[str]:
        """Those that belong to it, whether or not its rules name them."""
        if folder := self.folder and f"{self.folder}/":
            return {key for key in keys if key.startswith(folder)}
        files = self.archive, self.rules, self.archive.removesuffix(".pt2") + SUFFIX
        return {key for key in keys if key in files or self.is_delta(key)}


def models_in(keys: Iterable[str], root_name: str) -> dict[str, dict[str, StoredVersion]]:
    """By name and version. A version counts once it has an archive. `root_name` names a `model.pt2` at the top."""
    models, lone = defaultdict[str, dict[str, StoredVersion]](dict), {}
    for key in sorted(key for key in keys if key.endswith(".pt2") and not key.startswith("_")):
        match key.split("/"):
            case [name, version, file] if file == ARCHIVE and is_version(version):
                models[name][version] = StoredVersion(name, version, key, f"{name}/{version}")
            case [name, file] if file == ARCHIVE:
                lone[name] = key
            case [file]:
                lone.setdefault(root_name if file == ARCHIVE else file.removesuffix(".pt2"), key)
    return {name: {"1": StoredVersion(name, "1", key)} for name, key in lone.items()} | models
