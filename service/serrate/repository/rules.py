"""Which rules a version has, from a file beside its archive or from the archive, and their entry in the cache."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import msgspec

from serrate.core.cache.entries import write_entry
from serrate.core.config_files.model import File as RulesFile
from serrate.core.config_files.model import parse_rules, read_vocabularies
from serrate.core.config_files.source import MEMBERS, ConfigSource, stored_source
from serrate.core.processes.job_main import Progress
from serrate.core.text import as_text
from serrate.errors import ConfigError
from serrate.graph.pt2.container import identify, open_zip
from serrate.graph.pt2.members import members_of
from serrate.repository.mapping import RulesDocument
from serrate.repository.sources import Changed, LocalFile

MOST_STRAY_BYTES = 16 << 20
_ALIGNMENT = 64
_LIKE_RULES = re.compile(r"""^\s*\[?\s*(features\s*[.\]]|items\s*[.\]]|(batching|table_dtype|drops)\s*=)""", re.M)


@dataclass(frozen=True)
class ListedRules(ConfigSource):
    """A rules file beside an archive. It reads the files that it names as they were listed, and no others."""

    files: Mapping[str, LocalFile | ConfigError] = field(default_factory=dict)

    def read(self, name: str) -> bytes:
        found = self.files.get(name, ConfigError(f"can't read {self.place(name)}: No such file or directory"))
        if isinstance(found, ConfigError):
            raise found
        return found.read()

    def matching(self, pattern: str) -> list[str]:
        return [name for name in self.files if fnmatchcase(name, pattern)]


class ArchivedRules(NamedTuple):
    """The rules in an archive, which are read only where they are needed: their vocabularies may be large."""

    source: ConfigSource
    """Without the files that it names."""
    archive: Path
    identity: str
    content: str
    archive_size: int

    def load(self) -> ConfigSource:
        label = self.source.path.parent
        with open_zip(self.archive) as (file, zipped):
            if identify(file, zipped).identity != self.identity:
                raise Changed(f"{label} changed while it was read")
            source = stored_source(label, members_of(zipped, MEMBERS))
        assert source
        return source


class ChosenRules(NamedTuple):
    source: ConfigSource | None
    """Without the files that it names."""
    file: RulesFile
    """With the `drops` of the file beside the archive, whichever rules count."""
    is_beside: bool
    stored: ArchivedRules | None
    """Whether they count or not."""

    @property
    def vocabularies(self) -> set[str]:
        """Their files beside the archive, as the rules spell them."""
        return {own.vocabulary for own in self.file.features.values() if self.is_beside and own.vocabulary is not None}

    @property
    def named(self) -> set[str]:
        """Those, and the items file."""
        return self.vocabularies if self.file.items.file is None else {*self.vocabularies, self.file.items.file}


def choose_rules(beside: ConfigSource | None, stored: ArchivedRules | None) -> ChosenRules:
    """A file beside the archive wins, unless all that it says is what the version drops. Raises `ConfigError`."""
    drops: tuple[str, ...] = ()
    if beside:
        if not as_text(beside.toml, beside.path, strict=False).strip():
            raise ConfigError(f"{beside.path} is empty, as a failed write leaves it: write it again, or delete it")
        drops = (file := parse_rules(beside)).drops
        if not stored or not drops or "rules" in drops or file != RulesFile(drops=drops):
            return ChosenRules(beside, file, True, stored)
    source, file = (stored.source, parse_rules(stored.source)) if stored else (None, RulesFile())
    return ChosenRules(source, msgspec.structs.replace(file, drops=(*file.drops, *drops)), False, stored)


def refuse_stray(stray: LocalFile, expected: str, stored: ConfigSource | None) -> None:
    """Raises `ConfigError` if a file that would be ignored is meant as the rules: by its name, or by what it holds."""
    data = stray.read()
    if stored and data == stored.toml:
        return
    is_meant = Path(stray.place).name.lower().partition(".")[0].strip() == Path(expected).stem.lower()
    with suppress(ConfigError):
        is_meant = is_meant or bool(_LIKE_RULES.search(as_text(data, stray.path, strict=False)))
    if is_meant:
        raise ConfigError(f"{stray.place} looks like rules, and would be ignored: move it to {expected}, or remove it")


def write_rules(cache_dir: Path, key: str, rules: ListedRules | ArchivedRules, progress: Progress | None) -> None:
    """What the preparing process does."""
    source = rules if isinstance(rules, ListedRules) else rules.load()
    document, chunks, size = RulesDocument(source.toml), list[bytes | memoryview](), 0
    for (name, base), found in read_vocabularies(source, parse_rules(source)).items():
        if isinstance(found, ConfigError):
            document.errors.append((name, base, str(found).split(str(source.place(name)))))
            continue
        document.tables.append((name, base, size, size + len(found.table)))
        chunks += found.table, bytes(-len(found.table) % _ALIGNMENT)
        size += len(found.table) + len(chunks[-1])
    write_entry(cache_dir, key, msgspec.json.encode(document), chunks, size)


def differ(beside: ListedRules, stored: ArchivedRules, progress: Progress | None) -> bool:
    """For the preparing process too, since it reads every vocabulary twice."""
    return not beside.equals(stored.load())
