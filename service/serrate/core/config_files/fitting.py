"""One feature's entry, checked against what the model takes and turned into rules. Mistakes raise `Misfit`."""

import math
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from serrate.core.bounds import Feature, dtype_range, longest, overlap, ranges_of, rounded
from serrate.core.config_files.entries import FeatureEntry, Misfit
from serrate.core.config_files.toml import did_you_mean
from serrate.core.rules import NO_RULES, FeatureRules, OutOfRange, Rules
from serrate.core.signature import DenseFeature, IdRange, Signature, SparseFeature
from serrate.core.vocabulary import Vocabulary

F = TypeVar("F", SparseFeature, DenseFeature)


def id_counts(ids: int | list[Any], feature: Feature) -> int | tuple[int | None, ...]:
    """An `ids` rule as one count, or as one for each column, with None for a column that it leaves alone."""
    if feature.dtype == "bool":
        raise Misfit("ids", "the feature holds bool values, not ids")
    given, shape = np.array(ids, object), feature.shape if isinstance(feature, DenseFeature) else ()
    if given.shape not in ((), shape):
        raise Misfit("ids", "expected one number" + f", or lists of shape {list(shape)}" * bool(shape))
    counts = given.ravel().tolist()
    for count in counts:
        if count is not False and (type(count) is not int or count < 1):
            hint = ", or false to leave a column as it is" * bool(given.shape)
            raise Misfit("ids", f"expected a whole number from 1 up{hint}; found {count!r:.80}")
    return ids if isinstance(ids, int) else tuple(count or None for count in counts)


def narrowed(feature: F, counts: int | tuple[int | None, ...]) -> F:
    """One count goes to every id column, or to every column where the feature has no range."""
    before, held = ranges_of(feature), dtype_range(feature.dtype)
    if isinstance(counts, int):
        if counts > (most := id_count(feature)):
            raise Misfit(
                "ids", f"{counts} would widen the feature's range, which ends at {most - 1}; it can only narrow"
            )
        unbounded = not any(before)
        counts = tuple(min(counts, max(1, (ids or held).max + 1)) if ids or unbounded else None for ids in before)
    after = list(before)
    for column, (count, ids) in enumerate(zip(counts, before, strict=True)):
        if count is None:
            continue
        own = ids or held
        place = f"the range of {f'column {column}' if len(before) > 1 else 'the feature'}, {own.min} to {own.max}"
        if count <= own.min or own.max < 0:
            raise Misfit("ids", f"0 to {count - 1} leaves nothing of {place}")
        if count > own.max + 1:
            raise Misfit("ids", f"{count} would widen {place}; it can only narrow")
        after[column] = overlap(own, IdRange(0, count - 1))
    if isinstance(feature, DenseFeature):
        return feature.with_ranges(after)
    least, most = after[0] or held
    return replace(feature, min_id=least, ids=most + 1)


def within_fields(feature: F) -> F:
    """With no id that would read another field's row of a shared table."""
    if isinstance(feature, SparseFeature) or not feature.fields or feature.width:
        return feature
    pairs = zip(feature.ranges, feature.fields, strict=True)
    return feature.with_ranges([overlap(ids, own) if ids and own and ids.min <= own.max else ids for ids, own in pairs])


def fit(entry: FeatureEntry, vocabulary: Vocabulary | None, feature: Feature, for_all: OutOfRange) -> FeatureRules:
    ranges = ranges_of(feature)
    if (entry.hash or vocabulary or entry.base) and "int" not in feature.dtype:
        why = "not ids" if not any(ranges) else "and only one of integers can take strings"
        key = "hash" if entry.hash else "vocabulary" if vocabulary else "base"
        raise Misfit(key, f"the feature holds {feature.dtype} values, {why}")
    if entry.hash and not any(ranges) and feature.dtype != "int64":
        raise Misfit("hash", f"a hash does not fit in {feature.dtype}, and no table bounds the feature")
    # Where the model shifts its ids, a vocabulary may well have a line for each row of the table.
    if vocabulary and not any(ids and ids.min for ids in ranges):
        most = max((overlap(ids, dtype_range(feature.dtype)).max + 1 for ids in ranges), default=len(vocabulary))
        if len(vocabulary) > most:
            raise Misfit("vocabulary", f"{entry.vocabulary} has {len(vocabulary)} words, for {most} ids")
    policy = entry.out_of_range or (None if entry.fallback_id is None else OutOfRange.FALLBACK)
    if policy is None:
        positional = isinstance(feature, DenseFeature) and feature.positional
        policy = OutOfRange.REJECT if positional or objection(for_all, entry, feature) else for_all
    elif reason := objection(policy, entry, feature):
        raise Misfit("out_of_range" if entry.out_of_range else "fallback_id", reason)
    if entry.fallback_id is not None:
        check_fallback(entry.fallback_id, entry, feature)
    if entry.pad:
        check_padding(entry, feature)
    if entry.max_length is not None:
        check_cap(entry.max_length, entry, feature)
    default = None if entry.default is None else default_row(entry, feature)
    check_limits(entry, feature, default or ())
    rules = FeatureRules(policy, entry.fallback_id, vocabulary, entry.hash, entry.max_length, entry.keep, default)
    rules = replace(rules, min=entry.min, max=entry.max, pad=entry.pad, pad_id=entry.pad_id or 0)
    return replace(
        rules, length_of=entry.length_of, base=entry.base, aligned_with=str(entry.aligned_with or "") or None
    )


def id_count(feature: Feature) -> int:
    """One more than the greatest id of any column."""
    return max((ids.max for ids in ranges_of(feature) if ids), default=dtype_range(feature.dtype).max) + 1


def objection(policy: OutOfRange, entry: FeatureEntry, feature: Feature) -> str | None:
    """Why the feature can't follow the policy, if it can't."""
    ranges = [ids for ids in ranges_of(feature) if ids]
    if "int" not in feature.dtype and not (ranges and "float" in feature.dtype):
        return f"the feature holds {feature.dtype} values, not ids"
    if policy is OutOfRange.REJECT:
        return None
    if entry.hash:
        return "a hashed string is never out of range"
    if entry.vocabulary is None and not any(ids.min <= ids.max for ids in ranges):
        return "no table bounds this feature's ids; give it a range with `ids`"
    if entry.vocabulary is not None and policy is OutOfRange.MODULO:
        return "an unknown word has no number to take the modulo of; use reject, drop or fallback"
    if isinstance(feature, DenseFeature) and policy is OutOfRange.DROP:
        if not entry.pad:
            return "a dense feature has a fixed shape, so nothing can be dropped; give it `pad`, or use another policy"
        if entry.aligned_with:
            return f"its items leave with those of {entry.aligned_with!r}, so it drops none itself; use fallback"
        default = () if entry.default is None else default_row(entry, feature)
        if differs_by_place(feature, FeatureRules(default=default), math.prod(feature.shape[1:])):
            return "its range or its default differs from place to place in the list, so no item can move up"
    return None


def check_fallback(fallback: int, entry: FeatureEntry, feature: Feature) -> None:
    ranges, held = ranges_of(feature), dtype_range(feature.dtype)
    columns = {at: overlap(ids, held) for at, ids in enumerate(ranges) if ids or entry.vocabulary is not None}
    misses = {at: ids for at, ids in columns.items() if not ids.min <= fallback <= ids.max}
    # A file may give an integer matrix an id of its larger tables only. The other columns then reject.
    if misses and (len(misses) == len(columns) or entry.ids is not None or "int" not in feature.dtype):
        column, ids = next(iter(misses.items()))
        place = f"the ids of column {column}" if len(set(ranges)) > 1 else "the feature's ids"
        raise Misfit("fallback_id", f"{fallback} is outside {place}, {ids.min} to {ids.max}")


def check_padding(entry: FeatureEntry, feature: Feature) -> None:
    if isinstance(feature, SparseFeature):
        raise Misfit("pad", "only a dense feature is padded; a sparse one takes lists of any length as it is")
    if not feature.shape or 0 in feature.shape:
        raise Misfit("pad", f"the feature has shape {list(feature.shape)} in each row, so it holds no list to pad")
    if entry.keep and not entry.max_length and feature.width and feature.width.max is None:
        raise Misfit("keep", "has no effect without max_length, since the model takes any width")
    check_value("pad_id", pad_id := 0 if entry.pad_id is None else entry.pad_id, feature)
    for ids in dict.fromkeys(filter(None, feature.ranges)):
        if not ids.min <= int(pad_id) <= ids.max:
            raise Misfit("pad_id", f"{pad_id} is outside the feature's ids, {ids.min} to {ids.max}")


def check_length(name: str, feature: Feature, signature: Signature, entries: dict[str, FeatureEntry]) -> None:
    """Of the rule `length_of = name`."""
    if isinstance(feature, SparseFeature) or feature.dtype == "bool" or math.prod(feature.shape) != 1 or feature.width:
        raise Misfit("length_of", "only a dense feature of one number in each row can hold a length")
    if name not in signature.features:
        raise Misfit("length_of", f"there is no feature {name!r:.80}{did_you_mean(name, signature.features)}")
    if name == feature.name:
        raise Misfit("length_of", "names this feature itself; name the one that holds the lists")
    if isinstance(signature.features[name], SparseFeature):
        raise Misfit("length_of", f"{name!r} is sparse, and only a dense feature with a `pad` rule can be counted")
    if not entries.get(name, FeatureEntry()).pad:
        raise Misfit("length_of", f'{name!r} has no lists of its own length; give it pad = "left" or pad = "right"')


def check_limits(entry: FeatureEntry, feature: Feature, default: tuple[float, ...]) -> None:
    """Of the rules `min` and `max`."""
    for key, limit, sign in (("min", entry.min, 1), ("max", entry.max, -1)):
        if limit is None:
            continue
        if isinstance(feature, SparseFeature):
            raise Misfit(key, "only a dense feature has limits; narrow a sparse one with `ids`")
        if feature.dtype == "bool":
            raise Misfit(key, "the feature holds bool values, not numbers")
        check_value(key, limit, feature)
        for ids in dict.fromkeys(filter(None, feature.ranges)):
            if all(sign * end < sign * int(limit) for end in ids):
                raise Misfit(key, f"{limit} leaves nothing of the feature's ids, {ids.min} to {ids.max}")
        for value in default:
            if sign * value < sign * limit and not (entry.pad and value == (entry.pad_id or 0)):
                raise Misfit("default", f"{value} is outside {key} = {limit}")


def in_step(
    feature: DenseFeature, rules: Rules, signature: Signature, entries: dict[str, FeatureEntry]
) -> FeatureRules:
    """Its rules, once it is sure that no item which it drops puts a parallel list, such as timestamps, out of step."""
    own, padded = rules[feature.name], {name: entry for name, entry in entries.items() if entry.pad}
    if (name := own.aligned_with) and (name == feature.name or name not in padded or padded[name].aligned_with):
        raise Misfit("aligned_with", f"{name!r:.80} must be another feature with `pad`, and aligned with none itself")
    if own.out_of_range is not OutOfRange.DROP or padded[feature.name].aligned_with is False:
        return own
    doubts = [
        other.name
        for other in signature.dense
        if other.name != feature.name and entries.get(other.name, FeatureEntry()).aligned_with is None
        if other.shape[:1] == feature.shape[:1] or (other.width and feature.width)
    ]
    if doubts and padded[feature.name].out_of_range:
        raise Misfit(
            "out_of_range",
            f'{doubts[0]!r} may run parallel to this list. Give it `pad` and aligned_with = "{feature.name}" if its '
            "items must leave with the dropped ones, and aligned_with = false if not",
        )
    return replace(own, out_of_range=OutOfRange.REJECT) if doubts else own


def differs_by_place(feature: DenseFeature, rules: FeatureRules, period: int) -> bool:
    default = tuple(None if math.isnan(value) else value for value in rules.default or ())
    return any(row[period:] != row[:-period] for row in (feature.ranges, default))


def check_cap(cap: int, entry: FeatureEntry, feature: Feature) -> None:
    if isinstance(feature, DenseFeature):
        if not entry.pad:
            raise Misfit("max_length", "a dense feature has lists to cut only with a `pad` rule")
        if cap > (most := longest(feature, NO_RULES) or cap):
            raise Misfit("max_length", f"the model takes at most {most} items in a row")
        return
    if cap < feature.min_length:
        raise Misfit("max_length", f"the model takes at least {feature.min_length} ids in a row")
    if feature.max_length is not None and cap > feature.max_length:
        raise Misfit("max_length", f"the model takes at most {feature.max_length} ids in a row")


def default_row(entry: FeatureEntry, feature: Feature) -> tuple[float, ...]:
    if isinstance(feature, SparseFeature):
        raise Misfit("default", "only a dense feature has a default; a missing sparse one is an empty list")
    given = np.array(entry.default, object)
    if given.shape not in ((), feature.shape):
        raise Misfit("default", f"expected one value, or lists of shape {list(feature.shape)}")
    values = given.ravel().tolist()
    row = tuple(values if given.shape else values * math.prod(feature.shape))
    for column, (value, ids) in enumerate(zip(row, ranges_of(feature), strict=True)):
        if not (isinstance(value, float) and math.isnan(value) and "float" in feature.dtype):
            check_value("default", value, feature)
        elif ids:
            raise Misfit("default", f"column {column} holds ids, and nan is none; give each column its own default")
    if feature.ranges:
        check_default(row, entry, feature)
    return row


def check_value(key: str, value: Any, feature: DenseFeature) -> None:
    """That the feature's dtype holds it."""
    kinds: tuple[type, ...] = (bool, int)
    least, most = 0.0, 1.0
    if "int" in feature.dtype:
        kinds, least, most = (int,), np.iinfo(feature.dtype).min, np.iinfo(feature.dtype).max
    elif feature.dtype != "bool":
        most = 2.0**128 - 2.0**120 if feature.dtype == "bfloat16" else float(np.finfo(feature.dtype).max)
        kinds, least = (int, float), -most
    if type(value) not in kinds or not least <= value <= most:
        raise Misfit(key, f"expected {feature.dtype} from {least:g} to {most:g}, found {value!r:.80}")


def check_default(row: tuple[float, ...], entry: FeatureEntry, feature: DenseFeature) -> None:
    held = [rounded(value, feature.dtype) if "float" in feature.dtype else value for value in row]
    misses = np.array(
        [bool(ids and not ids.min <= int(n) <= ids.max) for n, ids in zip(held, feature.ranges, strict=True)]
    )
    # Where columns differ or ids are shifted, a default may be meant for the columns that it fits. A gap in
    # another is an id out of range, in the request that has it.
    partial = entry.ids is None and (feature.columns or feature.min_id) and not misses.all()
    if misses.any() and not partial:
        column = int(misses.argmax())
        least, most = overlap(feature.ranges[column], dtype_range(feature.dtype))
        place = f" in column {column}" * bool(feature.columns)
        raise Misfit("default", f"expected an id from {least} to {most}{place}, found {row[column]!r}")
