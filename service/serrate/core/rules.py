"""What each feature does with ids out of range, strings, lists and gaps. Plain data that can be pickled."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

from serrate.core.vocabulary import Vocabulary

Hash: TypeAlias = Literal["sha256", "murmur3", "murmur3_unsigned", "xxh64"]


class OutOfRange(enum.StrEnum):
    REJECT = "reject"
    MODULO = "modulo"
    DROP = "drop"
    FALLBACK = "fallback"


class UnknownFeatures(enum.StrEnum):
    REJECT = "reject"
    IGNORE = "ignore"


@dataclass(frozen=True)
class FeatureRules:
    out_of_range: OutOfRange = OutOfRange.REJECT
    """It also decides what becomes of a word that the vocabulary lacks."""
    fallback_id: int | None = None
    """None for the lowest id from 0 up that each column takes."""
    vocabulary: Vocabulary | None = None
    hash: Hash | None = None
    max_length: int | None = None
    keep: Literal["first", "last"] | None = None
    default: tuple[float, ...] | None = None
    """One row of a dense feature, flat."""
    ids: int | tuple[int | None, ...] | None = None
    """What narrowed the feature's range, or each column's. It is only shown: the `Signature` holds the result."""
    min: float | None = None
    max: float | None = None
    """Of each value that is sent for a dense feature. Both are included."""
    pad: Literal["left", "right"] | None = None
    """The side on which a dense feature's short lists get `pad_id`."""
    pad_id: float = 0
    length_of: str | None = None
    """The padded feature whose lists this one counts."""
    base: Literal[10, 16] | None = None
    """Values are integers, even with a vocabulary. In base 16 they come as strings."""
    aligned_with: str | None = None
    """The padded feature whose dropped items leave this one's lists too."""

    @property
    def takes_words(self) -> bool:
        """Whether it takes strings, and no numbers."""
        return self.hash is not None or self.base == 16 or (self.vocabulary is not None and self.base is None)


NO_RULES = FeatureRules()

Rules: TypeAlias = Mapping[str, FeatureRules]
"""By feature name, for only the features that have any. They fit the model's `Signature`."""

RuleUses: TypeAlias = dict[tuple[str, str], int]
"""From a feature and a rule to the number of values that it changed."""
