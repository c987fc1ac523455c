"""All that decides what one model's requests may hold."""

import math

from serrate.core.items.stored import Items
from serrate.core.rules import NO_RULES, FeatureRules, Rules
from serrate.core.signature import DenseFeature, Signature, SparseFeature
from serrate.errors import TooLarge
from serrate.wire.request import Limits
from serrate.wire.wording import shown

HARMLESS_CELLS = 2**20  # always admitted, so that a tight limit on ids does not also shut out wide models
VALUES_BESIDE_IDS = 4  # in each row of a feature: a length, an offset, an index, or the fields of a packed array


def takes_lists(feature: DenseFeature, rules: FeatureRules) -> bool:
    return feature.width is not None or rules.pad is not None


class InputSpec:
    def __init__(
        self, signature: Signature, limits: Limits, rules: Rules, ignores_unknown: bool, items: Items | None
    ) -> None:
        self.signature, self.limits, self.ignores_unknown = signature, limits, ignores_unknown
        self.may_retrieve, self.items = items is not None, items if items and items.features else None
        """The items that fill a row's gaps. A next-item model's have no features."""
        self.features = signature.features
        self.rules = {name: rules.get(name, NO_RULES) for name in self.features}
        self.listed = {feature.name for feature in signature.dense if takes_lists(feature, self.rules[feature.name])}
        """The dense features that take lists of more than one length."""
        self.kjts: dict[str, dict[str, SparseFeature]] = {}  # by argument, then by key
        for feature in signature.sparse:
            if feature.kjt is not None:
                self.kjts.setdefault(feature.kjt, {})[feature.name if feature.key is None else feature.key] = feature
        self.most_cells = max(HARMLESS_CELLS, limits.max_ids)
        self.most_rows = min(limits.max_rows, self.most_cells // max(1, len(signature.sparse)))
        in_a_row = VALUES_BESIDE_IDS * len(self.features) + sum(math.prod(dense.shape) for dense in signature.dense)
        self.most_values = HARMLESS_CELLS + (self.most_rows + 1) * in_a_row + (1 + signature.weighted) * limits.max_ids
        """No request within the other limits has more numbers and strings than this."""

    def ignores(self, name: object) -> bool:
        return self.ignores_unknown and isinstance(name, str) and name not in self.features and name not in self.kjts

    def admit_rows(self, rows: int, repeated_values: int = 0) -> None:
        """Call before making anything with an entry per row. `repeated_values` are dense ones that each row gets."""
        if rows > self.limits.max_rows:
            raise TooLarge(
                f"the request has {shown(rows)} rows or more, and the limit is {self.limits.max_rows}; split it"
            )
        cells = rows * (len(self.signature.sparse) + repeated_values)
        if cells > (limit := self.most_cells):
            raise TooLarge(f"{rows} rows make {cells} lists and shared values, and the limit is {limit}; split them")

    def admit_ids(self, ids: int) -> None:
        if ids > self.limits.max_ids:
            raise TooLarge(f"the request looks up {ids} ids or more, and the limit is {self.limits.max_ids}; split it")

    def admit_values(self, values: int) -> None:
        if values > (limit := self.most_values):
            raise TooLarge(f"the body has over {limit} values, more than the limits on rows and ids allow; split it")

    def admit_misplaced(self, values: int) -> None:
        if values > HARMLESS_CELLS:
            raise TooLarge(f"the body has over {HARMLESS_CELLS} lists and objects where single values belong")

    def admit_defaults(self, values: int) -> None:
        if values > (limit := self.most_cells):
            raise TooLarge(f"the request needs {values} padding or default values, and the limit is {limit}; split it")
