"""What a person reads when the server is ready."""

import json
import shlex
from collections import Counter
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from serrate.core import extension
from serrate.core.collate import runs_alone
from serrate.core.settings import Settings
from serrate.core.signature import DenseFeature, Output, Signature, SparseFeature
from serrate.repository.pipelines import PipelineStage
from serrate.serving.description import example_feed
from serrate.serving.model import ModelInfo
from serrate.serving.telemetry.logs import printable
from serrate.wire.schema import example_request

NAMES_SHOWN = 8
EXAMPLE_CHARACTERS = 1000


def summary(infos: Sequence[ModelInfo], url: str, seconds: float, roles: Sequence[str], settings: Settings) -> str:
    processes = " and ".join(f"{count} {role}{'s' * (count > 1)}" for role, count in Counter(roles).items())
    lines = [f"Ready in {seconds:.1f} s at {url}, with {processes}"]
    if settings.grpc_port:
        lines.append(f"gRPC at {url.partition('//')[2].rpartition(':')[0]}:{settings.grpc_port}")
    for info in infos:
        lines += [
            f"Serving {info.name}, version {info.version}",
            *(f"  {label:8} {text}" for label, text in _facts(info)),
        ]
    if cause := extension.MISSING or (None if settings.native else "--no-native turns the extension off"):
        lines.append(f"Slower: {cause}. Requests take ten times as long to decode, or more, and torch runs the models.")
    lines.append(f"More at {url}/docs  {url}/models  {url}/metrics")
    keyed = bool(settings.api_key or settings.api_keys_file)
    models, pipelines = [info for info in infos if not info.stages], [info for info in infos if info.stages]
    calls = [f"  {_curl(info.name, _example(info, infos), url, keyed)}" for info in (*models[:1], *pipelines[:1])]
    return "\n".join([*map(printable, lines), "Try it:", *calls])


def _facts(info: ModelInfo) -> list[tuple[str, str]]:
    if info.stages:
        stages = [(f"stage {number}", _stage(stage)) for number, stage in enumerate(info.stages, 1)]
        return [("revision", info.revision), *stages]
    signature, report, origin = info.signature, info.report, info.rules_origin
    return [
        ("revision", info.revision),
        ("sparse", _names(signature.sparse)),
        ("dense", _names(signature.dense)),
        ("outputs", _names(signature.outputs)),
        *([("rules", origin)] if origin else []),
        *([("items", f"{items.count:,} by {items.key}")] if (items := info.stored_items) else []),
        *([("deltas", f"{info.delta.number}, up to {info.delta.name}")] if info.delta else []),
        ("weights", report.where),
        ("path", f"{report.path}: {report.reason}"),
        ("batches", batches(signature)),
        *[("warning", warning) for warning in report.warnings],
    ]


def _stage(stage: PipelineStage) -> str:
    blend = stage.rank_by
    if isinstance(blend, dict):
        blend = " + ".join(f"{weight:g} * {name}" for name, weight in blend.items())
    model = f"{stage.model}, version {stage.pinned}" if stage.pinned else stage.model
    return f"{model}: the best {stage.top_k or 'top_k'}" + (f" by {blend}" if blend else "")


def _names(entries: Sequence[SparseFeature | DenseFeature | Output]) -> str:
    shown = ", ".join(entry.name for entry in entries[:NAMES_SHOWN]) or "none"
    return shown if len(entries) <= NAMES_SHOWN else f"{shown} and {len(entries) - NAMES_SHOWN} more"


def span(least: int, most: int | None) -> str:
    return f"{least} or more" if most is None else f"exactly {most}" if least == most else f"{least} to {most}"


def batches(signature: Signature) -> str:
    rows = span(signature.shapes.min_rows, signature.shapes.max_rows)
    if not runs_alone(signature):
        return f"{rows} rows; requests are joined, padded and split to fit"
    return f"{rows} rows; each request runs alone, as it is"


def _example(info: ModelInfo, infos: Sequence[ModelInfo]) -> dict[str, Any] | None:
    """None where only the server knows: which version a stage runs on, or what its items are on another host."""
    if not info.stages:
        return example_request(info.signature, info.rules)
    stages = []
    for stage in info.stages:
        versions = [each for each in infos if each.name == stage.model and stage.pinned in (None, each.version)]
        if len(versions) != 1 or not versions[0].items:
            return None
        stages += versions
    return example_feed(stages, info)


def _curl(name: str, example: dict[str, Any] | None, url: str, keyed: bool) -> str:
    route = f"/models/{quote(name)}"
    curl = 'curl -s -H "X-API-Key: $KEY"' if keyed else "curl -s"
    post = f"{curl} {shlex.quote(f'{url}{route}/predict')} -H 'Content-Type: application/json' -d"
    if example and len(body := json.dumps(example)) <= EXAMPLE_CHARACTERS:
        return f"{post} {shlex.quote(body)}"
    return f"{curl} {shlex.quote(f'{url}{route}/example')} | {post} @-"
