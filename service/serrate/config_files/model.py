"""The optional config file beside a model. It is read before the slow load, and fitted to the model after."""

import math
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from serrate.config_files.toml import did_you_mean, mistake, read_text, read_toml
from serrate.errors import ConfigError
from serrate.rules import NO_RULES, FeatureRules, OutOfRange, Rules
from serrate.signature import DenseFeature, Signature, SparseFeature

Feature = SparseFeature | DenseFeature


class Entry(msgspec.Struct):
    """One `[features.NAME]` table."""

    out_of_range: OutOfRange | None = None
    fallback_id: Annotated[int, msgspec.Meta(ge=0)] | None = None
    vocabulary: str | None = None
    hash: Literal["sha256"] | None = None
    max_length: Annotated[int, msgspec.Meta(ge=1, le=2**31)] | None = None
    keep: Literal["first", "last"] | None = None
    default: bool | int | float | list[Any] | None = None


class File(msgspec.Struct):
    features: dict[str, Entry] = {}


class Misfit(Exception):
    """Its arguments are an option's key and what is wrong with it."""


@dataclass(frozen=True)
class FeatureConfig:
    path: Path
    entries: dict[str, Entry]
    vocabularies: dict[str, dict[str, int]]  # by feature

    def rules_for(self, signature: Signature, out_of_range: OutOfRange = OutOfRange.REJECT) -> Rules:
        """`out_of_range` goes to each feature that can follow it and has no policy of its own."""
        features: dict[str, Feature] = {f.name: f for f in signature.sparse} | {f.name: f for f in signature.dense}
        for name in self.entries:
            if name not in features:
                raise mistake(self.path, ("features", name), f"no such feature{did_you_mean(name, features)}")
        rules = {}
        for name, feature in features.items():
            try:
                rules[name] = fit(self.entries.get(name, Entry()), self.vocabularies.get(name), feature, out_of_range)
            except Misfit as error:
                raise mistake(self.path, ("features", name, error.args[0]), error.args[1]) from None
        return {name: found for name, found in rules.items() if found != NO_RULES}


def read_feature_config(archive: Path) -> FeatureConfig:
    """The file with the archive's stem, which need not exist."""
    path = archive.parent / f"{archive.stem}.toml"
    if path == archive or not (path.exists() or path.is_symlink()):
        return FeatureConfig(path, {}, {})
    entries, vocabularies, read_once = read_toml(path, File).features, {}, cache(read_vocabulary)
    for name, entry in entries.items():
        try:
            check_together(entry)
            if entry.vocabulary is not None:
                vocabularies[name] = read_once(path.parent / entry.vocabulary)
        except Misfit as error:
            raise mistake(path, ("features", name, error.args[0]), error.args[1]) from None
        except ConfigError as error:
            raise mistake(path, ("features", name, "vocabulary"), str(error)) from None
    return FeatureConfig(path, entries, vocabularies)


def read_vocabulary(path: Path) -> dict[str, int]:
    """A word on each line, and the first has id 0. Whatever might shift an id or hide a word is refused."""
    ids: dict[str, int] = {}
    for position, word in enumerate(re.sub(r"\n\s*\Z", "", read_text(path)).split("\n")):
        place = f"{path}, line {position + 1}"
        if not word or word != word.strip() or "\t" in word:
            raise ConfigError(f"{place}: expected one word, with no tab and no space around it; found {word!r:.80}")
        if ids.setdefault(word, position) != position:
            raise ConfigError(f"{place}: {word!r:.80} is also on line {ids[word] + 1}")
    return ids


def check_together(entry: Entry) -> None:
    if entry.hash and entry.vocabulary is not None:
        raise Misfit("hash", "give a hash or a vocabulary, not both")
    if entry.fallback_id is not None and entry.out_of_range not in (None, OutOfRange.FALLBACK):
        raise Misfit("fallback_id", f'has no effect with out_of_range = "{entry.out_of_range}"')
    if entry.max_length and not entry.keep:
        raise Misfit("max_length", 'say which end of a longer list stays, with keep = "first" or keep = "last"')
    if entry.keep and not entry.max_length:
        raise Misfit("keep", "has no effect without max_length")


def fit(entry: Entry, vocabulary: dict[str, int] | None, feature: Feature, for_all: OutOfRange) -> FeatureRules:
    if (entry.hash or vocabulary) and not holds_ids(feature):
        raise Misfit("hash" if entry.hash else "vocabulary", f"the feature holds {feature.dtype} values, not ids")
    if entry.hash and not feature.ids and feature.dtype != "int64":
        raise Misfit("hash", f"a hash does not fit in {feature.dtype}, and no table bounds the feature")
    if vocabulary and len(vocabulary) > id_count(feature):
        raise Misfit("vocabulary", f"{entry.vocabulary} has {len(vocabulary)} words, for {id_count(feature)} ids")
    policy = entry.out_of_range or (None if entry.fallback_id is None else OutOfRange.FALLBACK)
    if policy is None:
        policy = OutOfRange.REJECT if objection(for_all, entry, feature) else for_all
    elif reason := objection(policy, entry, feature):
        raise Misfit("out_of_range" if entry.out_of_range else "fallback_id", reason)
    if entry.fallback_id is not None and entry.fallback_id >= id_count(feature):
        raise Misfit("fallback_id", f"{entry.fallback_id} is outside the feature's ids, 0 to {id_count(feature) - 1}")
    if entry.max_length is not None:
        check_cap(entry.max_length, feature)
    default = None if entry.default is None else default_row(entry.default, feature)
    return FeatureRules(policy, entry.fallback_id or 0, vocabulary, entry.hash, entry.max_length, entry.keep, default)


def holds_ids(feature: Feature) -> bool:
    return "int" in feature.dtype


def id_count(feature: Feature) -> int:
    held = np.iinfo(feature.dtype).max + 1
    return held if feature.ids is None else min(held, feature.ids)


def objection(policy: OutOfRange, entry: Entry, feature: Feature) -> str | None:
    """Why the feature can't follow the policy, if it can't."""
    if not holds_ids(feature):
        return f"the feature holds {feature.dtype} values, not ids"
    if policy is OutOfRange.REJECT:
        return None
    if entry.hash:
        return "a hashed string is never out of range"
    if entry.vocabulary is None and not feature.ids:
        return "no table bounds this feature's ids"
    if entry.vocabulary is not None and policy is OutOfRange.MODULO:
        return "an unknown word has no number to take the modulo of; use reject, drop or fallback"
    if isinstance(feature, DenseFeature) and policy is OutOfRange.DROP:
        return "a dense feature has a fixed shape, so nothing can be dropped; use reject, modulo or fallback"
    return None


def check_cap(cap: int, feature: Feature) -> None:
    if isinstance(feature, DenseFeature):
        raise Misfit("max_length", "only a sparse feature has lists to cut, and this one is dense")
    if cap < feature.min_length:
        raise Misfit("max_length", f"the model takes at least {feature.min_length} ids in a row")
    if feature.max_length is not None and cap > feature.max_length:
        raise Misfit("max_length", f"the model takes at most {feature.max_length} ids in a row")


def default_row(default: Any, feature: Feature) -> tuple[float, ...]:
    if isinstance(feature, SparseFeature):
        raise Misfit("default", "only a dense feature has a default; a missing sparse one is an empty list")
    given = np.array(default, object)
    if given.shape not in ((), feature.shape):
        raise Misfit("default", f"expected one value, or lists of shape {list(feature.shape)}")
    kinds: tuple[type, ...] = (bool, int)
    least, most = 0.0, 1.0
    if holds_ids(feature):
        kinds, least, most = (int,), np.iinfo(feature.dtype).min, np.iinfo(feature.dtype).max
    elif feature.dtype != "bool":
        most = 2.0**128 - 2.0**120 if feature.dtype == "bfloat16" else float(np.finfo(feature.dtype).max)
        kinds, least = (int, float), -most
    if feature.ids is not None:
        least, most = 0, min(most, feature.ids - 1)
    values = given.ravel().tolist()
    for value in values:
        if type(value) not in kinds or not least <= value <= most:
            raise Misfit("default", f"expected {feature.dtype} from {least:g} to {most:g}, found {value!r:.80}")
    return tuple(values if given.shape else values * math.prod(feature.shape))
