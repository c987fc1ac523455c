"""A model never loses its rules, a vocabulary, its items or a column of them, unless it `drops` them."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress

import msgspec

from serrate.core.cache.entries import EntryMissing
from serrate.core.config_files.entries import FeatureEntry
from serrate.core.config_files.model import NO_ITEMS, File, ModelConfig
from serrate.core.items.stored import Items
from serrate.core.signature import Signature
from serrate.errors import ConfigError
from serrate.repository.mapping import map_config, map_items
from serrate.repository.policy import by_number
from serrate.repository.revision import AppliedDelta, Revision

RULES, ITEMS, OLD_DELTAS = "rules", "items", "old_deltas"


def declared_in(file: File) -> set[str]:
    """What can be told from a rules file alone."""
    return {*[RULES] * bool(file.features), *[ITEMS] * (file.items is not NO_ITEMS)}


def mapped_features(entries: Mapping[str, FeatureEntry]) -> set[str]:
    """Those whose values are not ids until a rule has made them so."""
    return {f"features.{name}" for name, own in entries.items() if own.vocabulary is not None or own.hash or own.base}


def cut_vocabularies(earlier: Revision, config: ModelConfig, signature: Signature) -> Iterator[str]:
    """The features whose vocabulary is only the start of the one that they had."""
    with suppress(ConfigError, EntryMissing):  # the earlier rules may be of other features, or be gone from the cache
        before, after = (each.apply(signature)[1] for each in (map_config(earlier.rules), config))
        for name in before.keys() & after.keys():
            old, new = before[name].vocabulary, after[name].vocabulary
            if old and new and new.is_start_of(old):
                yield f"features.{name}"


def require_same_kinds(earlier: Revision, items: Items, file: File, path: str) -> None:
    """One stray cell makes strings of a CSV's numbers, and every filter on them would then be refused."""
    with suppress(EntryMissing, msgspec.DecodeError):  # they may be gone from the cache, or other code's
        had = map_items(earlier.items.entry).header.kinds if earlier.items else {}
        for name in (name for name in file.items.attributes if f"{ITEMS}.{name}" not in file.drops):
            old, new = had.get(name, "null"), items.kinds.get(name, "null")
            if old != new and "null" not in (old, new):
                raise ConfigError(
                    f"its items' attribute {name!r} is of type {new}, and has been of type {old} in version "
                    f"{earlier.version}, so filters on it would fail: mend its values or, if that is meant, put "
                    f"drops = {json.dumps([*file.drops, f'{ITEMS}.{name}'])} at the top of {path}"
                )


def why_pruned(base: Revision, applied: Sequence[AppliedDelta], present: Sequence[AppliedDelta]) -> str | None:
    """Deleting a delta undoes it. But if the oldest goes and later ones stay, a job may be clearing out old files."""

    def counts(delta: AppliedDelta) -> bool:
        """One that names no items file is meant to be deleted when a new file includes it."""
        is_current = delta.origin.time is not None or (base.items and base.items.content == delta.origin.file)
        return delta.has_rows or bool(is_current and base.changes_items(delta))

    oldest = next(filter(counts, applied), None)
    if OLD_DELTAS in base.drops or not oldest or not present or by_number(present[-1].name) < by_number(oldest.name):
        return None
    if any(oldest.name == delta.name or oldest.content == delta.content for delta in present):
        return None
    return (
        f"its oldest delta, {oldest.name}, is gone while later ones remain, so its changes stay and new deltas wait: "
        f"restore it or, to undo it, put drops = {json.dumps([*base.drops, OLD_DELTAS])} at the top of its TOML file"
    )


def require_no_loss(
    had: Collection[str], has: Collection[str], features: Collection[str], drops: Collection[str], since: str, path: str
) -> None:
    """`since` names what `had` them, and `path` is where the version's rules file belongs. Raises `ConfigError`."""
    lost = {*had} - {*has}
    wholes = {"features": RULES, ITEMS: ITEMS}
    parts = ((each, *each.partition(".")[::2]) for each in sorted(lost - {*drops}))
    if missing := [
        each for each, kind, name in parts if not name or (name in features and wholes[kind] not in {*lost, *drops})
    ]:
        raise ConfigError(
            f"it lacks {', '.join(map(_in_words, missing))}, which {since}: finish copying its files or, if that is "
            f"meant, put drops = {json.dumps([*drops, *missing])} at the top of {path}"
        )


def _in_words(part: str) -> str:
    kind, _, name = part.partition(".")
    if not name:
        return "the feature rules" if kind == RULES else "the stored items"
    return f"the item column {name!r}" if kind == ITEMS else f"the hash or the whole vocabulary of {name!r}"
