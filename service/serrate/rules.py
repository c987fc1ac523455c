"""What each feature does with ids out of range, strings, lists and gaps. Plain data that can be pickled."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias


class OutOfRange(enum.StrEnum):
    REJECT = "reject"
    MODULO = "modulo"
    DROP = "drop"
    FALLBACK = "fallback"


@dataclass(frozen=True)
class FeatureRules:
    out_of_range: OutOfRange = OutOfRange.REJECT
    """It also decides what becomes of a word that the vocabulary lacks."""
    fallback_id: int | None = None
    """None for the lowest id from 0 up that each column takes."""
    vocabulary: Mapping[str, int] | None = None
    hash: Literal["sha256"] | None = None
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

    @property
    def takes_words(self) -> bool:
        return self.vocabulary is not None or self.hash is not None


NO_RULES = FeatureRules()

Rules: TypeAlias = Mapping[str, FeatureRules]
"""By feature name, for only the features that have any. They fit the model's `Signature`."""

RuleUses: TypeAlias = dict[tuple[str, str], int]
"""From a feature and a rule to the number of values that it changed."""
