"""A revision's vocabularies and items, as each process maps them from the cache."""

import mmap
from contextlib import suppress
from pathlib import Path
from typing import TypeVar, cast
from weakref import WeakValueDictionary

import msgspec

from serrate.core.cache.entries import Entry, EntryRef
from serrate.core.config_files.model import ModelConfig, Vocabularies, parse_model_config
from serrate.core.config_files.source import ConfigSource
from serrate.core.flat import FlatTable
from serrate.core.items.table import ItemTable
from serrate.core.vocabulary import Vocabulary
from serrate.errors import ConfigError
from serrate.repository.revision import RulesFacts

T = TypeVar("T", bound=FlatTable)

_ENTRIES: WeakValueDictionary[EntryRef, Entry] = WeakValueDictionary()
_TABLES: WeakValueDictionary[tuple[EntryRef, int], FlatTable] = WeakValueDictionary()


class RulesDocument(msgspec.Struct):
    """The document of a revision's rules. Vocabularies go by their file and their base."""

    toml: bytes
    tables: list[tuple[str, int | None, int, int]] = []
    """With where each starts and ends in the data."""
    errors: list[tuple[str, int | None, list[str]]] = []
    """Each message is cut where it names the file, since other versions share the entry."""


def map_config(rules: RulesFacts | None) -> ModelConfig:
    """Raises `EntryMissing`."""
    if rules is None:
        return ModelConfig(Path("model.toml"))
    entry = _entry(rules.entry)
    stored = msgspec.json.decode(entry.document, type=RulesDocument)
    source, vocabularies = ConfigSource(Path(rules.path), stored.toml), Vocabularies()
    for name, base, start, end in stored.tables:
        vocabularies[name, base] = _table(Vocabulary, rules.entry, start, end)
    for name, base, parts in stored.errors:
        vocabularies[name, base] = ConfigError(str(source.place(name)).join(parts))
    return parse_model_config(source, vocabularies)


def map_items(ref: EntryRef) -> ItemTable:
    """The same object for as long as anybody holds it. Raises `EntryMissing`."""
    return _table(ItemTable, ref, 0, None)


def _table(kind: type[T], ref: EntryRef, start: int, end: int | None) -> T:
    if (known := _TABLES.get((ref, start))) is not None:
        return cast(T, known)
    entry = _entry(ref)
    _TABLES[ref, start] = table = kind(memoryview(entry.memory)[start:end])
    # A cache may be cleared under a running server.
    table.reopening = lambda: (_table, (kind, ref, start, end)) if entry.is_in_cache else None
    return table


def _entry(ref: EntryRef) -> Entry:
    if (entry := _ENTRIES.get(ref)) is None:
        _ENTRIES[ref] = entry = ref.open()
        with suppress(OSError):  # with small pages, finding a random entry's page takes longer than reading it
            entry.memory.madvise(mmap.MADV_HUGEPAGE)
    return entry
