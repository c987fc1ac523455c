"""A model as plain data for its callers: what `/models` shows."""

import math
from dataclasses import asdict
from time import time
from typing import Any

from serrate.core.bounds import Bounds, Feature
from serrate.core.rules import NO_RULES, FeatureRules, OutOfRange
from serrate.serving.model import Model, ModelInfo
from serrate.wire.repair import fallbacks
from serrate.wire.schema import example_request


def describe(model: Model) -> dict[str, Any]:
    signature, shapes = model.signature, model.signature.shapes
    features = {
        feature.name: {"kind": kind}
        | _without_name(feature)
        | {"rules": _rules(feature, model.rules.get(feature.name, NO_RULES))}
        for kind, group in (("sparse", signature.sparse), ("dense", signature.dense))
        for feature in group
    }
    return {
        "name": model.name,
        "version": model.version,
        "features": features,
        "unknown_features": model.info.unknown_features.value,
        "items": _items(model.info),
        "delta": _delta(model.info),
        "outputs": {output.name: _without_name(output) for output in signature.outputs},
        "batch": {
            "min_rows": shapes.min_rows,
            "max_rows": shapes.max_rows,
            "rows_independent": shapes.rows_independent,
            "ids": {bound.argument: {"least": bound.min, "most": bound.max} for bound in shapes.id_counts},
        },
        "limits": {name: getattr(model.limits, name) for name in ("max_rows", "max_ids", "max_depth")},
        "engine": asdict(model.report),
        "example": example_request(signature, model.rules),
    }


def _items(info: ModelInfo) -> dict[str, Any] | None:
    if info.items is None:
        return None
    return {"key": info.items.header.key, "count": len(info.items), "features": sorted(info.items.features)}


def _delta(info: ModelInfo) -> dict[str, Any] | None:
    last = info.delta
    return last and {"name": last.name, "applied": last.number, "age_seconds": round(time() - last.written_at, 3)}


def describe_changes(model: Model) -> list[dict[str, str]]:
    return [change._asdict() for change in model.info.changes]


def _rules(feature: Feature, rules: FeatureRules) -> dict[str, Any]:
    """Only those that are set. A vocabulary shows only its size."""
    shown = {
        "ids": rules.ids,
        "out_of_range": None if rules.out_of_range is OutOfRange.REJECT else rules.out_of_range.value,
        "fallback_id": _fallback(feature, rules) if rules.out_of_range is OutOfRange.FALLBACK else None,
        "vocabulary_size": None if rules.vocabulary is None else len(rules.vocabulary),
        "hash": rules.hash,
        "base": rules.base,
        "max_length": rules.max_length,
        "keep": rules.keep,
        "default": rules.default and ["nan" if math.isnan(value) else value for value in rules.default],
        "min": rules.min,
        "max": rules.max,
        "pad": rules.pad,
        "pad_id": rules.pad_id if rules.pad else None,
        "length_of": rules.length_of,
    }
    return {key: value for key, value in shown.items() if value is not None}


def _fallback(feature: Feature, rules: FeatureRules) -> int | list[int]:
    """One id, or one for each column where they differ."""
    ids: list[int] = fallbacks(Bounds(feature), rules).ravel().tolist()
    return ids[0] if len(set(ids)) == 1 else ids


def _without_name(entry: Any) -> dict[str, Any]:
    return {key: value for key, value in asdict(entry).items() if key != "name"}
