"""A model never loses its rules, a vocabulary, its items, a column of them or old deltas, unless it `drops` them."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress

import msgspec
import numpy as np

from serrate.core.cache.entries import EntryMissing
from serrate.core.config_files.entries import FeatureEntry
from serrate.core.config_files.model import NO_ITEMS, File
from serrate.core.items.table import ItemTable
from serrate.core.rules import Rules
from serrate.core.signature import Signature
from serrate.errors import ConfigError
from serrate.repository.item_sets import SPECIAL_IDS
from serrate.repository.mapping import map_config, map_items
from serrate.repository.policy import by_number
from serrate.repository.revision import AppliedDelta, Revision

RULES, ITEMS, LAST_ITEMS, OLD_DELTAS = "rules", "items", "last_items", "old_deltas"
_SAMPLE = 256


def declared_in(file: File) -> set[str]:
    """What can be told from a rules file alone."""
    return {*[RULES] * bool(file.features), *[ITEMS] * (file.items is not NO_ITEMS)}


def mapped_features(entries: Mapping[str, FeatureEntry]) -> set[str]:
    """Those whose values are not ids until a rule has made them so."""
    return {f"features.{name}" for name, own in entries.items() if own.vocabulary is not None or own.hash or own.base}


def filled_tables(signature: Signature, rules: Rules) -> frozenset[str]:
    words = {name: len(own.vocabulary) for name, own in rules.items() if own.vocabulary is not None}
    return frozenset(name for name in words if 0 <= (signature.features[name].ids or 0) - words[name] <= SPECIAL_IDS)


def cut_vocabularies(earlier: Revision, new: Revision, signature: Signature) -> Iterator[str]:
    """The features whose vocabulary is only the start of the one that they had, or no longer fills its table."""
    narrowed, after = map_config(new.rules).apply(signature)
    for name in earlier.filled & after.keys() - new.filled:
        if after[name].vocabulary and narrowed.features[name].ids:
            yield f"features.{name}"
    with suppress(ConfigError, EntryMissing):  # the earlier rules may be of other features, or be gone from the cache
        _, before = map_config(earlier.rules).apply(signature)
        for name in before.keys() & after.keys():
            old, words = before[name].vocabulary, after[name].vocabulary
            if old and words and words.is_start_of(old):
                yield f"features.{name}"


def require_whole_items(earlier: Revision, new: Revision, file: File, path: str, has_served: bool) -> None:
    """One stray cell makes strings of a CSV's numbers, and a CSV that is cut short between rows is still valid."""
    if not earlier.items or not new.items:
        return
    with suppress(EntryMissing, msgspec.DecodeError):  # they may be gone from the cache, or other code's
        had, has = map_items(earlier.items.entry), map_items(new.items.entry)
        for name in (name for name in file.items.attributes if f"{ITEMS}.{name}" not in file.drops):
            old, kind = (table.header.kinds.get(name, "null") for table in (had, has))
            # A version that has not served may be the one with the stray cell.
            if old != kind and "null" not in (old, kind) and (has_served or kind == "text"):
                raise ConfigError(
                    f"its items' attribute {name!r} is of type {kind}, and has been of type {old} in version "
                    f"{earlier.version}, so filters on it would fail: mend its values "
                    + _unless_meant(file.drops, [f"{ITEMS}.{name}"], path)
                )
        if has.header.is_csv and LAST_ITEMS not in file.drops and (lost := _lost_at_end(had, has)):
            raise ConfigError(
                f"{file.items.file} ends {lost} items before it did in version {earlier.version}, so it may be cut "
                f"short: finish copying it {_unless_meant(file.drops, [LAST_ITEMS], path)}"
            )


def _lost_at_end(old: ItemTable, new: ItemTable) -> int:
    """How many of the last items are gone, if those are most of what the file has shrunk by."""
    count, last = old.header.count, old.find(new.positions.word(new.header.count - 1))
    if last is None or not 0 < count - new.header.count < 2 * (lost := count - 1 - last):
        return 0
    sample = old.positions.words(np.linspace(last + 1, count - 1, min(lost, _SAMPLE)).astype(np.int64))
    return lost if (new.find_all(sample) < 0).all() else 0


def why_pruned(base: Revision, applied: Sequence[AppliedDelta], present: Sequence[AppliedDelta]) -> str | None:
    """Deleting a delta undoes it. But if the oldest goes and later ones stay, a job may be clearing out old files."""

    def counts(delta: AppliedDelta) -> bool:
        """One that changes only items is meant to be deleted once a new items file includes it."""
        return delta.has_rows or bool(delta.has_items and base.items and base.items.content == delta.items_file)

    oldest = next(filter(counts, applied), None)
    if OLD_DELTAS in base.drops or not oldest or not present or by_number(present[-1].name) < by_number(oldest.name):
        return None
    if any(oldest.name == delta.name or oldest.content == delta.content for delta in present):
        return None
    return (
        f"its oldest delta, {oldest.name}, is gone while later ones remain, so its changes stay and new deltas wait: "
        f"restore it {_unless_meant(base.drops, [OLD_DELTAS], 'its rules file')}"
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
            f"it lacks {', '.join(map(_in_words, missing))}, which {since}: finish copying its files "
            + _unless_meant(drops, missing, path)
        )


def _in_words(part: str) -> str:
    kind, _, name = part.partition(".")
    if not name:
        return "the feature rules" if kind == RULES else "the stored items"
    return f"the item column {name!r}" if kind == ITEMS else f"the hash or the whole vocabulary of {name!r}"


def _unless_meant(drops: Collection[str], more: Collection[str], path: str) -> str:
    return f"or, if that is meant, put drops = {json.dumps([*drops, *more])} at the top of {path}"
