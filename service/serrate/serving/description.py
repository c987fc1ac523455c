"""A model as plain data for its callers: what `/models` shows."""

import math
from collections import ChainMap
from collections.abc import Sequence
from time import time
from typing import Any, TypeVar

import msgspec

from serrate.core.bounds import Feature, id_columns
from serrate.core.rules import NO_RULES, FeatureRules, OutOfRange
from serrate.core.signature import SparseFeature
from serrate.errors import NotReady
from serrate.repository.item_sets import ranking_facts
from serrate.serving import pages
from serrate.serving.catalogue import Catalogue
from serrate.serving.model import Model, ModelInfo
from serrate.serving.pipelines import PipelineModel
from serrate.wire.feed_schema import FeedSchema
from serrate.wire.schema import example_request

P = TypeVar("P", bound=msgspec.Struct)


def describe(model: Model) -> dict[str, Any]:
    """A `ModelPage`."""
    return _plain(_model_page(model))


def describe_all(catalogue: Catalogue) -> dict[str, Any]:
    """A `ModelsPage`."""
    models = [
        pages.ServingPage(
            **msgspec.structs.asdict(_model_page(model)),
            traffic_share=catalogue.share_of(model),
            shadow_share=catalogue.shadow_share_of(model),
            changes=[_page(pages.ChangePage, change) for change in model.info.changes],
        )
        for model in catalogue
    ]
    return _plain(pages.ModelsPage(models, [_page(pages.ProblemPage, problem) for problem in catalogue.problems]))


def _model_page(model: Model) -> pages.ModelPage:
    info, signature, shapes = model.info, model.signature, model.signature.shapes
    items, last = info.stored_items, info.delta
    counts = {bound.argument: pages.IdCountPage(bound.min, bound.max) for bound in shapes.id_counts}
    return pages.ModelPage(
        name=model.name,
        version=model.version,
        revision=info.revision,
        features={
            name: _feature_page(own, model.rules.get(name, NO_RULES)) for name, own in signature.features.items()
        },
        unknown_features=info.unknown_features.value,
        items=pages.ItemsPage(items.key, items.count, sorted(items.features), items.kinds, list(items.outputs))
        if items
        else None,
        delta=pages.DeltaPage(last.name, last.number, round(time() - last.written_at, 3)) if last else None,
        outputs={output.name: _page(pages.OutputPage, output) for output in signature.outputs},
        batch=pages.BatchPage(shapes.min_rows, shapes.max_rows, shapes.rows_independent, counts),
        limits=_page(pages.LimitsPage, model.limits),
        engine=_page(pages.EnginePage, model.report),
        example=example_for(model),
        stages=[pages.StagePage(stage.model, stage.pinned, stage.top_k, stage.rank_by) for stage in info.stages],
    )


def example_for(model: Model) -> dict[str, Any]:
    """A request that works. A pipeline's has what its stages need of a user, and is empty while one does not serve."""
    if not isinstance(model, PipelineModel):
        return example_request(model.signature, model.rules)
    try:
        return example_feed([versions[0] for versions in stage_versions(model)], model.info)
    except NotReady:
        return {}


def stage_versions(pipeline: PipelineModel) -> list[list[ModelInfo]]:
    """For each stage, the versions that it may run on, from the one with the most traffic. Raises `NotReady`."""
    catalogue, found = pipeline.catalogue, []
    for stage, drawn in zip(pipeline.info.stages, pipeline.stage_models(), strict=True):
        models = [each for each in catalogue if each.name == stage.model and catalogue.share_of(each)]
        models = [drawn] if stage.pinned or not models else sorted(models, key=catalogue.share_of, reverse=True)
        found.append([each.info for each in models])
    return found


def example_feed(stages: Sequence[ModelInfo], pipeline: ModelInfo) -> dict[str, Any]:
    """Where the items have a column of true and false, such as whether they are in stock, it filters by that."""
    example = {"shared": FeedSchema([[stage] for stage in stages]).example_user(), "top_k": 3}
    ranks = ranking_facts(stages[-1].items, stages[-1].signature, stages[-1].rules)
    if ranks and ranks.outputs and not (ranks.has_default or pipeline.stages[-1].rank_by):
        example["rank_by"] = ranks.outputs[0]
    kinds = ChainMap(*(stage.items.kinds for stage in stages if stage.items))  # the first stage that has it filters
    if column := next((name for name, kind in kinds.items() if kind == "boolean"), None):
        example["filter"] = {column: True}
    return example


def _feature_page(feature: Feature, rules: FeatureRules) -> pages.SparsePage | pages.DensePage:
    page = _page(pages.SparsePage, feature) if isinstance(feature, SparseFeature) else _page(pages.DensePage, feature)
    page.rules = _rules(feature, rules)
    return page


def _page(kind: type[P], source: object) -> P:
    """From the attributes that have its fields' names."""
    return msgspec.convert(source._asdict() if hasattr(source, "_asdict") else source, kind, from_attributes=True)


def _plain(page: msgspec.Struct) -> dict[str, Any]:
    plain: dict[str, Any] = msgspec.to_builtins(page)
    return plain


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
        "aligned_with": rules.aligned_with,
    }
    return {key: value for key, value in shown.items() if value is not None}


def _fallback(feature: Feature, rules: FeatureRules) -> int | list[int]:
    """One id, or one for each column where they differ."""
    ids = [column.fallback for column in id_columns(feature, rules)]
    return ids[0] if len(set(ids)) == 1 else ids
