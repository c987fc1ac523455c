"""A `pipeline.toml`: which models a feed goes through, and whether they fit together. Pure logic."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from serrate.core.config_files.toml import convert_table, did_you_mean, mistake, parse_toml
from serrate.errors import ConfigError

PIPELINE = "pipeline.toml"


class PipelineStage(msgspec.Struct, frozen=True):
    model: str
    version: str | int | None = None
    """By default, whatever serves."""
    top_k: Annotated[int, msgspec.Meta(ge=1)] | None = None
    """How many items it keeps. A request's own takes the place of the last stage's."""
    rank_by: str | dict[str, float] | None = None

    @property
    def pinned(self) -> str | None:
        return None if self.version is None else str(self.version)


class RankingFacts(NamedTuple):
    """Of a model that has items."""

    outputs: tuple[str, ...]
    """Those that it can rank them by."""
    has_text_keys: bool
    has_default: bool
    """Whether it needs no `rank_by`."""


class _File(msgspec.Struct):
    stage: list[Any]
    drops: tuple[Literal["stages"], ...] = ()


def parse_pipeline(data: bytes, path: Path, earlier: Sequence[PipelineStage] = ()) -> tuple[PipelineStage, ...]:
    """Raises `ConfigError`, also where it ends before the `earlier` stages do, as a file that is cut short would."""
    tables = (file := parse_toml(data, path, _File)).stage
    if not tables:
        raise ConfigError(f"{path} has no [[stage]]")
    stages = tuple(convert_table(table, PipelineStage, path, ("stage", str(at))) for at, table in enumerate(tables, 1))
    for number, stage in enumerate(stages, 1):
        if stage.top_k is None and number < len(stages):
            raise mistake(path, ("stage", str(number), "top_k"), "say how many items go on to the next stage")
        weights = stage.rank_by.values() if isinstance(stage.rank_by, dict) else [1.0]
        if not any(weights) or not all(map(math.isfinite, weights)):
            raise mistake(path, ("stage", str(number), "rank_by"), "weights must be finite, and not all 0")
    models, had = ([stage.model for stage in each] for each in (stages, earlier))
    if len(models) < len(had) and models == had[: len(models)] and not file.drops:
        raise ConfigError(
            f"{path} ends before the stage {had[len(models)]!r}, which the pipeline has had: finish copying it or, if "
            'that is meant, put drops = ["stages"] at its top'
        )
    return stages


def why_unfit(stages: Sequence[PipelineStage], versions: Sequence[Sequence[RankingFacts | None]]) -> str | None:
    """Each stage has the facts of every version that it may run on."""
    spellings = dict[bool, str]()
    for number, (stage, choices) in enumerate(zip(stages, versions, strict=True), 1):
        which = f"stage {number}, {stage.model!r},"
        for facts in choices:
            if facts is None:
                return f"{which} has no items to rank: give it [items] in its TOML file"
            for name in [stage.rank_by] if isinstance(stage.rank_by, str) else stage.rank_by or ():
                if name not in facts.outputs:
                    return f"{which} has no output {name!r} to rank by{did_you_mean(name, facts.outputs)}"
            if not facts.outputs or not (stage.rank_by or facts.has_default or number == len(stages)):
                return f"{which} needs a rank_by; it can rank by {', '.join(map(repr, facts.outputs)) or 'no output'}"
            spellings.setdefault(facts.has_text_keys, which)
    if len(spellings) > 1:
        return f"{spellings[True]} has strings as keys, and {spellings[False]} has integers"
    return None
