"""The schema of `/models` and `/models/NAME`. `docs/reference/api.md` says what each field means.

A page is read from the internal objects by these names, so a field that is added to one of those is not published.
"""

from typing import Any, Literal

from msgspec import Struct


class WidthPage(Struct):
    symbol: str
    min: int
    max: int | None
    step: int


class SparsePage(Struct, tag_field="kind", tag="sparse"):
    ids: int | None
    weighted: bool
    dtype: str
    min_length: int
    max_length: int | None
    kjt: str | None
    key: str | None
    pooled_once: bool
    min_id: int
    rules: dict[str, Any] = {}


class DensePage(Struct, tag_field="kind", tag="dense"):
    shape: list[int]
    dtype: str
    ids: int | None
    min_id: int
    columns: list[tuple[int, int] | None]
    positional: bool
    width: WidthPage | None
    rules: dict[str, Any] = {}


class OutputPage(Struct):
    shape: list[int]
    dtype: str
    jagged: bool


class ItemsPage(Struct):
    key: str
    count: int
    features: list[str]
    columns: dict[str, Literal["number", "boolean", "text", "time", "null"]]
    outputs: list[str]


class StagePage(Struct):
    model: str
    version: str | None
    top_k: int | None
    rank_by: str | dict[str, float] | None


class DeltaPage(Struct):
    name: str
    applied: int
    age_seconds: float


class IdCountPage(Struct):
    least: int
    most: int | None


class BatchPage(Struct):
    min_rows: int
    max_rows: int | None
    rows_independent: bool
    ids: dict[str, IdCountPage]


class LimitsPage(Struct):
    max_rows: int
    max_ids: int
    max_depth: int


class TablePage(Struct):
    name: str
    rows: int
    width: int
    dtype: str
    bytes: int
    features: list[str]
    fused: bool
    reason: str | None
    frozen: str | None


class MixingPage(Struct):
    operator: str
    module: str
    known: bool


class NotePage(Struct):
    step: str
    text: str
    warning: bool


class RoutePage(Struct):
    min_rows: int
    max_rows: int | None
    stages: list[str]
    shared: list[str]


class EnginePage(Struct):
    device: str
    path: Literal["fused", "partly fused", "plain"]
    reason: str
    tables: list[TablePage]
    tables_on_host: list[str]
    weight_bytes: int
    torch_version: str
    warnings: list[str]
    suggested_ids: dict[str, list[int | None]]
    mixing: MixingPage | None
    notes: list[NotePage]
    routes: list[RoutePage]
    unused: dict[str, str]
    fallbacks: dict[str, str]


class ModelPage(Struct):
    name: str
    version: str
    revision: str
    features: dict[str, SparsePage | DensePage]
    unknown_features: str
    items: ItemsPage | None
    delta: DeltaPage | None
    outputs: dict[str, OutputPage]
    batch: BatchPage
    limits: LimitsPage
    engine: EnginePage
    example: dict[str, Any]
    stages: list[StagePage]


class ChangePage(Struct):
    since: str
    kind: str
    name: str
    text: str


class ServingPage(ModelPage):
    traffic_share: float
    shadow_share: float
    changes: list[ChangePage]


class ProblemPage(Struct):
    name: str
    version: str
    error: str


class ModelsPage(Struct):
    models: list[ServingPage]
    problems: list[ProblemPage]
