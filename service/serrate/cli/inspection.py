"""What `serrate inspect` shows a person."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np

from serrate.cli.summary import batches, span
from serrate.core.bounds import ranges_of
from serrate.core.config_files.toml import dotted_key
from serrate.core.host import size
from serrate.core.report import RouteReport, TableReport
from serrate.core.rules import NO_RULES
from serrate.core.signature import DenseFeature, IdRange, Output, SparseFeature
from serrate.engine.job import PrepareJob
from serrate.errors import ConfigError
from serrate.serving.description import describe
from serrate.serving.model import Model
from serrate.serving.telemetry.logs import printable

MOST_RUNS = 6  # of columns with one range, that are listed for a feature


def inspection(model: Model) -> str:
    signature, report = model.signature, model.report
    facts = [
        ("model", f"{model.name}, exported by torch {report.torch_version}"),
        ("path", f"{report.path}: {report.reason}"),
        *[("route", _route(route)) for route in report.routes],
        *[("unused", f"{backend}: {reason}") for backend, reason in report.unused.items()],
        ("weights", report.where),
        ("batches", batches(signature)),
        *[("", f"{span(b.min, b.max)} ids in {b.argument}") for b in signature.shapes.id_counts],
        *[("warning", warning) for warning in report.warnings],
    ]
    tables: list[tuple[tuple[str, ...], Sequence[tuple[str, ...]]]] = [
        (("SPARSE FEATURE", "IDS", "IDS IN A ROW", "WEIGHTED", "KJT"), [_sparse(each) for each in signature.sparse]),
        (("DENSE FEATURE", "SHAPE", "DTYPE", "IDS"), [_dense(each) for each in signature.dense]),
        (("TABLE", "ROWS", "WIDTH", "DTYPE", "SIZE", "FUSED", "FEATURES"), [_table(each) for each in report.tables]),
        (
            ("TABLE", "WHY A READ OF IT IS NOT FUSED"),
            [(each.name, each.reason) for each in report.tables if each.reason],
        ),
        (("OUTPUT", "SHAPE", "DTYPE"), [_output(each) for each in signature.outputs]),
        (("FEATURE", "RULES"), _rules(model)),
    ]
    shown = [aligned([heading, *rows]) for heading, rows in tables if rows]
    return "\n\n".join([aligned(facts), *shown, *_suggestions(model)])


def graph_after(job: PrepareJob, step: str | None) -> str:
    """By default, the graph that serves."""
    from serrate.compiler.writing import survey
    from serrate.graph.text import graph_lines

    seen: dict[str, list[Any]] = {}
    survey(job, lambda name, program: seen.setdefault(name, []).append(program))
    if step and step not in seen:
        raise ConfigError(f"this model has no pass {step!r}; it has {', '.join(seen)}")
    programs = seen[step or "group_lookups"]
    return "\n\n".join("\n".join(map(printable, graph_lines(program))) for program in programs)


def _sparse(feature: SparseFeature) -> tuple[str, ...]:
    ids = f"any {feature.dtype}" if feature.ids is None else f"{feature.min_id} to {feature.ids - 1}"
    lengths = span(feature.min_length, feature.max_length)
    return feature.name, ids, lengths, "yes" if feature.weighted else "no", feature.kjt or "-"


def _dense(feature: DenseFeature) -> tuple[str, ...]:
    shape = (span(feature.width.min, feature.width.max), *feature.shape[1:]) if feature.width else feature.shape
    return feature.name, _shape("rows", *shape), feature.dtype, _ranges(feature.ranges)


def _ranges(ranges: Sequence[IdRange | None]) -> str:
    """Such as `[0] 0 to 4, [2-5] 0 to 49`. Columns of plain numbers are left out."""
    runs = [(ids, [at for at, _ in run]) for ids, run in groupby(enumerate(ranges), lambda pair: pair[1]) if ids]
    if len(set(ranges)) <= 1:
        return "".join(f"{ids.min} to {ids.max}" for ids, _ in runs) or "-"
    parts = [f"[{at[0]}{f'-{at[-1]}' * (len(at) > 1)}] {ids.min} to {ids.max}" for ids, at in runs[:MOST_RUNS]]
    more = sum(len(at) for _, at in runs[MOST_RUNS:])
    return ", ".join(parts) + f", and {more} more (see --json)" * bool(more)


def _suggestions(model: Model) -> list[str]:
    """Paragraphs that are valid TOML, for features that share a table and that nothing keeps to their own rows."""
    shapes = {feature.name: feature.shape for feature in model.signature.dense}
    tables = []
    for name, counts in model.report.suggested_ids.items():
        ranges = zip(counts, ranges_of(model.signature.features[name]), strict=False)
        overruns = any(count and ids and ids.max >= count for count, ids in ranges)
        if overruns and model.rules.get(name, NO_RULES).ids is None:
            columns = np.array([count or False for count in counts], object).reshape(shapes.get(name, ()))
            ids = counts[0] if len(set(counts)) == 1 else columns.tolist()
            tables.append(f"[{dotted_key(('features', name))}]\nids = {json.dumps(ids)}")
    why = "# An id past its field reads another field's row; to refuse it, add this to the model's TOML file."
    return [f"{why}\n{tables[0]}", *tables[1:]] if tables else []


def _route(route: RouteReport) -> str:
    shared = f" that share {', '.join(route.shared)}" if route.shared else ""
    backends = ", then ".join(backend for backend, _ in groupby(route.stages))
    return f"{span(route.min_rows, route.max_rows)} rows{shared}: {backends}"


def _table(table: TableReport) -> tuple[str, ...]:
    fused, features = "yes" if table.fused else "no", ", ".join(table.features) or "-"
    return table.name, str(table.rows), str(table.width), table.dtype, size(table.bytes), fused, features


def _output(output: Output) -> tuple[str, ...]:
    return output.name, _shape("rows, jagged" if output.jagged else "rows", *output.shape), output.dtype


def _rules(model: Model) -> list[tuple[str, ...]]:
    return [
        (name, ", ".join(f"{rule} = {value}" for rule, value in feature["rules"].items()))
        for name, feature in describe(model)["features"].items()
        if feature["rules"]
    ]


def _shape(*sizes: object) -> str:
    return f"({', '.join(map(str, sizes))})"


def aligned(rows: Sequence[Sequence[str]]) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
