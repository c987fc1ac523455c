"""The feature rules that work on the flat arrays, all features at once: ids out of range, and long lists."""

from itertools import compress

import numpy as np

from serrate.rows import Array, Ints, Rows, offsets_of, ranges
from serrate.rules import NO_RULES, OutOfRange, Rules, RuleUses
from serrate.signature import DenseFeature, Signature, SparseFeature

ENDLESS = 2**63 - 1


class Repairer:
    """It replaces the arrays of the `Rows` that it is given, and counts what it does in `uses`."""

    def __init__(self, signature: Signature, rules: Rules) -> None:
        own = [rules.get(feature.name, NO_RULES) for feature in signature.sparse]
        self._rules = rules
        self._policy_keys = [(f.name, found.out_of_range.value) for f, found in zip(signature.sparse, own, strict=True)]
        self._cap_keys = [(feature.name, "max_length") for feature in signature.sparse]
        # Each array is (features,).
        self._sizes = np.array([size_of(feature) for feature in signature.sparse], np.int64)
        self._fallbacks = np.array([found.fallback_id for found in own], np.int64)
        self._lenient = np.array([found.out_of_range is not OutOfRange.REJECT for found in own], np.bool_)
        self._wraps = np.array([found.out_of_range is OutOfRange.MODULO for found in own], np.bool_)
        self._drops = np.array([found.out_of_range is OutOfRange.DROP for found in own], np.bool_)
        self._caps = np.array([found.max_length or ENDLESS for found in own], np.int64)
        self._keeps_last = np.array([found.keep == "last" for found in own], np.bool_)
        self._any_drops, self._any_caps = bool(self._drops.any()), any(found.max_length for found in own)

    def replace_ids(self, rows: Rows, unsigned: Array | None, uses: RuleUses) -> Array | None:
        """Returns a mask of the ids to drop, if any. They stay for now, so that errors name the right place.

        `unsigned` (ids,) marks those that were sent as unsigned numbers.
        """
        features = rows.features.repeat(rows.lengths)  # (ids,)
        outside = (rows.values.view(np.uint64) >= self._sizes[features].view(np.uint64)) & self._lenient[features]
        if not np.count_nonzero(outside):
            return None
        owners, ids = features[outside], rows.values[outside]
        sizes = self._sizes[owners]
        remainders = ids % sizes
        if unsigned is not None:
            np.copyto(remainders.view(np.uint64), ids.view(np.uint64) % sizes.view(np.uint64), where=unsigned[outside])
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

    def replace_dense_ids(self, feature: DenseFeature, ids: Array, uses: RuleUses) -> Array:
        rules = self._rules.get(feature.name, NO_RULES)
        if rules.out_of_range is OutOfRange.REJECT:
            return ids
        wide, size = ids.astype(np.int64, copy=False), size_of(feature)
        outside = (wide < 0) | (wide >= size)
        if not (count := int(np.count_nonzero(outside))):
            return ids
        uses[feature.name, rules.out_of_range.value] = count
        replaced: Array = (
            wide % size if rules.out_of_range is OutOfRange.MODULO else np.where(outside, rules.fallback_id, wide)
        )
        return replaced.astype(ids.dtype, copy=False)


def record(uses: RuleUses, keys: list[tuple[str, str]], counts: Ints) -> None:
    """`counts` go by feature, and may stop after the last one above 0."""
    listed = counts.tolist()
    uses.update(compress(zip(keys, listed, strict=False), listed))


def size_of(feature: SparseFeature | DenseFeature) -> int:
    return feature.ids or ENDLESS


def keep_ids(rows: Rows, kept: Array, lengths: Ints) -> None:
    rows.values, rows.lengths = rows.values[kept], lengths
    if rows.weights is not None:
        rows.weights = rows.weights[kept]
