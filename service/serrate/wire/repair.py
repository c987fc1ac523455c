"""The feature rules that work on the flat arrays, all features at once: ids out of range, and long lists."""

from itertools import compress

import numpy as np

from serrate.core.bounds import INT64, UINT64, Bounds, wrap_all
from serrate.core.rows import Array, Ints, Rows, offsets_of, ranges
from serrate.core.rules import NO_RULES, FeatureRules, OutOfRange, Rules, RuleUses
from serrate.core.signature import DenseFeature, Signature
from serrate.wire.words import UNKNOWN_WORD

ENDLESS = 2**63 - 1


class Repairer:
    """It replaces the arrays of the `Rows` that it is given, and counts what it does in `uses`."""

    def __init__(self, signature: Signature, rules: Rules) -> None:
        own = [rules.get(feature.name, NO_RULES) for feature in signature.sparse]
        bounds = [Bounds(feature) for feature in signature.sparse]
        self._dense = {
            feature.name: DenseRepair(feature, rules[feature.name])
            for feature in signature.dense
            if rules.get(feature.name, NO_RULES).out_of_range is not OutOfRange.REJECT
        }
        self._policy_keys = [(f.name, found.out_of_range.value) for f, found in zip(signature.sparse, own, strict=True)]
        self._cap_keys = [(feature.name, "max_length") for feature in signature.sparse]
        # Each array is (features,).
        mins = np.array([each.mins for each in bounds], INT64).clip(min=UNKNOWN_WORD + 1)
        self._mins = mins if mins.any() else None
        self._spans = (np.array([each.maxs for each in bounds], INT64) - mins).view(UINT64)
        floors = np.array([each.floors for each in bounds], INT64)
        self._floors = floors if floors.any() else None
        self._sizes = np.array([each.sizes for each in bounds], INT64)
        self._fallbacks = np.array(list(map(fallbacks, bounds, own)), INT64)
        self._lenient = np.array([found.out_of_range is not OutOfRange.REJECT for found in own], np.bool_)
        self._wraps = np.array([found.out_of_range is OutOfRange.MODULO for found in own], np.bool_)
        self._drops = np.array([found.out_of_range is OutOfRange.DROP for found in own], np.bool_)
        self._caps = np.array([found.max_length or ENDLESS for found in own], np.int64)
        self._keeps_last = np.array([found.keep == "last" for found in own], np.bool_)
        self._any_drops, self._any_caps = bool(self._drops.any()), any(found.max_length for found in own)

    @staticmethod
    def is_needed(rules: Rules) -> bool:
        return any(found.out_of_range is not OutOfRange.REJECT or found.max_length for found in rules.values())

    def replace_ids(self, rows: Rows, unsigned: Array | None, uses: RuleUses) -> Array | None:
        """Returns a mask of the ids to drop, if any. They stay for now, so that errors name the right place.

        `unsigned` (ids,) marks those that were sent as unsigned numbers.
        """
        features = rows.features.repeat(rows.lengths)  # (ids,)
        above_min = rows.values if self._mins is None else rows.values - self._mins[features]
        outside = (above_min.view(UINT64) > self._spans[features]) & self._lenient[features]
        if unsigned is not None and self._mins is not None:  # its bits may be those of a valid negative id
            outside |= unsigned & (rows.values < 0) & self._wraps[features]
        if not np.count_nonzero(outside):
            return None
        owners, ids = features[outside], rows.values[outside]
        sizes = self._sizes[owners]
        remainders = ids % sizes
        if unsigned is not None:
            np.copyto(remainders.view(np.uint64), ids.view(np.uint64) % sizes.view(np.uint64), where=unsigned[outside])
        if self._floors is not None:
            remainders = wrap_all(remainders, self._floors[owners], sizes)
        rows.values = rows.values.copy()
        rows.values[outside] = np.where(self._wraps[owners], remainders, self._fallbacks[owners])
        record(uses, self._policy_keys, np.bincount(owners))
        if not self._any_drops:
            return None
        dropped: Array = outside & self._drops[features]
        return dropped if np.count_nonzero(dropped) else None

    def shorten(self, rows: Rows, dropped: Array | None, uses: RuleUses) -> None:
        """Drops come first, so that a capped list is as full as it can be."""
        if dropped is not None:
            keep_ids(rows, ~dropped, np.diff(offsets_of(~dropped)[offsets_of(rows.lengths)]))
        if not self._any_caps:
            return
        lengths = np.minimum(rows.lengths, self._caps[rows.features])
        excess = rows.lengths - lengths
        if not np.count_nonzero(excess):
            return
        record(uses, self._cap_keys, np.bincount(rows.features, excess).astype(np.int64))
        starts = offsets_of(rows.lengths)[:-1] + excess * self._keeps_last[rows.features]
        keep_ids(rows, ranges(starts, lengths), lengths)

    def replace_dense_ids(self, name: str, values: Array, uses: RuleUses) -> Array:
        repair = self._dense.get(name)
        return values if repair is None else repair.apply(values, uses)


class DenseRepair:
    """A dense feature's out-of-range policy. Columns of plain numbers, and ids in range, stay as they are."""

    def __init__(self, feature: DenseFeature, rules: FeatureRules) -> None:
        bounds = self._bounds = Bounds(feature)
        self._key, self._wraps = (feature.name, rules.out_of_range.value), rules.out_of_range is OutOfRange.MODULO
        self._fallbacks, self._has_vocabulary = fallbacks(bounds, rules), rules.vocabulary is not None
        # Where the fallback would be refused too, the error should show the id that was sent.
        lenient = bounds.is_id & (self._wraps or ~bounds.outside(self._fallbacks))
        self._lenient = None if lenient.all() else lenient  # (columns,)

    def apply(self, values: Array, uses: RuleUses) -> Array:
        """`values` are whole rows, flat."""
        bounds = self._bounds
        ids = bounds.ids_in(values)
        outside = bounds.outside(ids)
        if self._lenient is not None:
            outside &= self._lenient
        if self._has_vocabulary:
            outside |= ids == UNKNOWN_WORD
        if not (count := int(np.count_nonzero(outside))):
            return values
        uses[self._key] = uses.get(self._key, 0) + count
        repaired = wrap_all(ids, bounds.floors_if_any, bounds.sizes) if self._wraps else self._fallbacks
        if not bounds.is_float:
            return np.where(outside, repaired, ids).ravel()
        with np.errstate(over="ignore"):  # an id that the dtype can't hold is refused afterwards
            return np.where(outside, repaired, values.reshape(ids.shape)).astype(values.dtype).ravel()


def fallbacks(bounds: Bounds, rules: FeatureRules) -> Array:
    """The fallback id of each column."""
    return bounds.floors if rules.fallback_id is None else np.full_like(bounds.floors, rules.fallback_id)


def record(uses: RuleUses, keys: list[tuple[str, str]], counts: Ints) -> None:
    """`counts` go by feature, and may stop after the last one above 0."""
    listed = counts.tolist()
    uses.update(compress(zip(keys, listed, strict=False), listed))


def keep_ids(rows: Rows, kept: Array, lengths: Ints) -> None:
    rows.values, rows.lengths = rows.values[kept], lengths
    if rows.weights is not None:
        rows.weights = rows.weights[kept]
