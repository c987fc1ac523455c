"""A model as plain data for its callers: what `/models` shows."""

from dataclasses import asdict
from typing import Any

from serrate.serving.model import Model
from serrate.wire.schema import example_request


def describe(model: Model) -> dict[str, Any]:
    signature, shapes = model.signature, model.signature.shapes
    features = {
        feature.name: {"kind": kind} | _without_name(feature)
        for kind, group in (("sparse", signature.sparse), ("dense", signature.dense))
        for feature in group
    }
    return {
        "name": model.name,
        "version": model.version,
        "features": features,
        "outputs": {output.name: _without_name(output) for output in signature.outputs},
        "batch": {
            "min_rows": shapes.min_rows,
            "max_rows": shapes.max_rows,
            "rows_independent": shapes.rows_independent,
            "ids": {bound.argument: {"least": bound.least, "most": bound.most} for bound in shapes.id_counts},
        },
        "limits": {name: getattr(model.limits, name) for name in ("max_rows", "max_ids", "max_depth")},
        "engine": asdict(model.report),
        "example": example_request(signature),
    }


def _without_name(entry: Any) -> dict[str, Any]:
    return {key: value for key, value in asdict(entry).items() if key != "name"}
