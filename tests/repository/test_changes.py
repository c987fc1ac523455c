from dataclasses import replace

import pytest

from serrate.core.rules import FeatureRules
from serrate.core.signature import DenseFeature, Output, Signature, SparseFeature
from serrate.repository.changes import Interface, changes

ITEM, PRICE, AGE, CLICK = SparseFeature("item", 10), DenseFeature("price"), DenseFeature("age"), Output("click")
OLD, DEFAULT = Signature((ITEM,), (PRICE,), (CLICK,)), FeatureRules(default=(0.0,))


@pytest.mark.parametrize(
    ("fields", "rules", "expected"),
    [
        ({"sparse": (replace(ITEM, ids=20),)}, {"price": DEFAULT}, []),
        ({"sparse": ()}, {"price": DEFAULT}, [("feature_dropped", "item")]),
        ({"sparse": (ITEM, SparseFeature("a"))}, {"price": DEFAULT}, [("feature_added", "a")]),
        ({"dense": (PRICE, AGE)}, {"price": DEFAULT, "age": DEFAULT}, [("feature_added", "age")]),
        ({"dense": (PRICE, AGE)}, {"price": DEFAULT}, [("feature_required", "age")]),
        ({}, {}, [("feature_required", "price")]),
        ({}, {"price": DEFAULT, "item": FeatureRules(hash="sha256")}, [("feature_changed", "item")]),
        ({"outputs": (Output("ctr"),)}, {"price": DEFAULT}, [("output_dropped", "click"), ("output_added", "ctr")]),
        ({"outputs": (Output("click", (2,)),)}, {"price": DEFAULT}, [("output_changed", "click")]),
    ],
)
def test_what_callers_would_notice_is_a_change(fields, rules, expected):
    old, new = Interface.of("1", OLD, {"price": DEFAULT}), Interface.of("2", replace(OLD, **fields), rules)
    assert [(change.kind, change.name) for change in changes(old, new)] == expected
