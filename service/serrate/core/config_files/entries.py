"""The `[features]` tables of a model's config file, and which of them each feature follows."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from serrate.core.config_files.toml import did_you_mean, dotted_key, mistake
from serrate.core.rules import Hash, OutOfRange
from serrate.core.signature import Signature

PLACEHOLDER = "{feature}"
"""In the name of a vocabulary's file, it stands for the feature's name."""


class FeatureEntry(msgspec.Struct):
    """One `[features.NAME]` table, whose name may be a pattern."""

    ids: int | list[Any] | None = None
    out_of_range: OutOfRange | None = None
    fallback_id: int | None = None
    vocabulary: str | None = None
    hash: Hash | None = None
    base: Literal[10, 16] | None = None
    max_length: Annotated[int, msgspec.Meta(ge=1, le=2**31)] | None = None
    keep: Literal["first", "last"] | None = None
    default: bool | int | float | list[Any] | None = None
    min: int | float | None = None
    max: int | float | None = None
    pad: Literal["left", "right"] | None = None
    pad_id: bool | int | float | None = None
    length_of: str | None = None
    aligned_with: str | bool | None = None

    @property
    def maps_ids(self) -> bool:
        """Whether it may give an id that depends on the feature's range."""
        return bool(self.hash or self.vocabulary is not None or self.fallback_id is not None)


class Misfit(Exception):
    """Its arguments are an option's key and what is wrong with it."""


def check_together(entry: FeatureEntry) -> None:
    if entry.hash and entry.vocabulary is not None:
        raise Misfit("hash", "give a hash or a vocabulary, not both")
    if entry.hash and entry.base:
        raise Misfit("base", "has no effect with a hash, which is of the string as it is sent")
    if entry.base == 10 and entry.vocabulary is None:
        raise Misfit("base", "10 has no effect without a vocabulary")
    if entry.fallback_id is not None and entry.out_of_range not in (None, OutOfRange.FALLBACK):
        raise Misfit("fallback_id", f'has no effect with out_of_range = "{entry.out_of_range}"')
    if entry.max_length and not entry.keep:
        raise Misfit("max_length", 'say which end of a longer list stays, with keep = "first" or keep = "last"')
    if entry.keep and not entry.max_length and not entry.pad:
        raise Misfit("keep", "has no effect without max_length or pad")
    if entry.pad_id is not None and not entry.pad:
        raise Misfit("pad_id", 'has no effect without pad = "left" or pad = "right"')
    if entry.aligned_with is True or (entry.aligned_with not in (None, False) and not entry.pad):
        raise Misfit("aligned_with", "expected false or, on a feature with `pad`, another padded feature's name")
    if entry.min is not None and entry.max is not None and entry.min > entry.max:
        raise Misfit("min", f"{entry.min} is above max, {entry.max}")
    if (entry.hash or entry.base or entry.vocabulary is not None) and (entry.min, entry.max) != (None, None):
        why = "has no effect on a feature that takes strings or has a vocabulary"
        raise Misfit("max" if entry.min is None else "min", why)
    for key in ("pad", "default", "hash", "vocabulary", "base") if entry.length_of is not None else ():
        if getattr(entry, key) is not None:
            raise Misfit(key, "has no effect with length_of, which fills this feature")


def keys_by_feature(keys: Collection[str], signature: Signature, path: Path) -> dict[str, str]:
    """Each feature's key in the file, if it has one: its name or, failing that, a pattern."""
    named: dict[str, str] = {}
    for key in keys:
        if (feature := signature.stored_as(key)) and (first := named.setdefault(feature.name, key)) != key:
            raise mistake(path, ("features", key), f"this is the same feature as {first!r}; give it once")
    matched: dict[str, str] = {}
    for key in (key for key in keys if not signature.stored_as(key)):
        if not (matches := [name for name in signature.features if fnmatchcase(name, key)]):
            what = "this pattern matches no feature" if set(key) & set("*?[") else "no such feature"
            raise mistake(path, ("features", key), what + did_you_mean(key, signature.features))
        for name in matches:
            if name not in named and (first := matched.setdefault(name, key)) != key:
                own = dotted_key(("features", name))
                message = f"{name!r} also matches {first!r}; narrow one of the patterns, or give it its own [{own}]"
                raise mistake(path, ("features", key), message)
    return named | matched
