"""How a version differs from an earlier one, for those who call it."""

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple, Self

from serrate.core.rules import NO_RULES, FeatureRules, Rules
from serrate.core.signature import DenseFeature, Output, Signature, SparseFeature

Kind = Literal[
    "feature_dropped",
    "feature_added",
    "feature_required",
    "feature_changed",
    "output_dropped",
    "output_added",
    "output_changed",
]


class Interface(NamedTuple):
    """What callers send to a version and get from it, each as a phrase."""

    version: str
    features: dict[str, str]
    required: frozenset[str]
    outputs: dict[str, str]

    @classmethod
    def of(cls, version: str, signature: Signature, rules: Rules) -> Self:
        pairs = [(each, rules.get(name, NO_RULES)) for name, each in signature.features.items()]
        features = {feature.name: _takes(feature, own) for feature, own in pairs}
        required = frozenset(feature.name for feature, own in pairs if _is_required(feature, own))
        return cls(version, features, required, {output.name: _gives(output) for output in signature.outputs})


class Change(NamedTuple):
    since: str
    """The earlier version."""
    kind: Kind
    name: str
    text: str


def changes(old: Interface, new: Interface) -> Iterator[Change]:
    def change(kind: Kind, name: str, text: str) -> Change:
        return Change(old.version, kind, name, text)

    for name in _only_in(old.features, new.features):
        yield change("feature_dropped", name, f"drops the feature {name!r}")
    for name, takes in new.features.items():
        if name in new.required and name not in old.required:
            verb = "now requires the" if name in old.features else "adds the required"
            yield change("feature_required", name, f"{verb} feature {name!r}")
        elif name not in old.features:
            yield change("feature_added", name, f"adds the optional feature {name!r}")
        if old.features.get(name, takes) != takes:
            yield change("feature_changed", name, f"takes {takes} for {name!r}, and not {old.features[name]}")
    for name in _only_in(old.outputs, new.outputs):
        yield change("output_dropped", name, f"drops the output {name!r}")
    for name, gives in new.outputs.items():
        if name not in old.outputs:
            yield change("output_added", name, f"adds the output {name!r}")
        elif old.outputs[name] != gives:
            yield change("output_changed", name, f"gives {gives} for {name!r}, and not {old.outputs[name]}")


def _only_in(these: Mapping[str, str], others: Mapping[str, str]) -> list[str]:
    return [name for name in these if name not in others]


def _is_required(feature: SparseFeature | DenseFeature, rules: FeatureRules) -> bool:
    if isinstance(feature, SparseFeature):
        return feature.min_length > 0
    return rules.default is None and rules.length_of is None


def _takes(feature: SparseFeature | DenseFeature, rules: FeatureRules) -> str:
    if isinstance(feature, SparseFeature):
        return f"lists of {'weighted ' * feature.weighted}{'strings' if rules.takes_words else 'ids'}"
    values = "strings" if rules.takes_words else feature.dtype
    return _shaped(values, (-1, *feature.shape[1:]) if feature.width or rules.pad else feature.shape)


def _gives(output: Output) -> str:
    return "lists of " * output.jagged + _shaped(output.dtype, output.shape)


def _shaped(values: str, shape: tuple[int, ...]) -> str:
    return f"{values} of shape {list(shape)}" if shape else values
