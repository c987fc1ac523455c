"""Applies a version's deltas: checks each against the model, and merges their rows into overlays in the cache."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128_hexdigest

from serrate.core.cache.entries import EntryRef, write_entry
from serrate.core.config_files.toml import did_you_mean
from serrate.core.processes.job_main import Progress
from serrate.core.rows import Array, Ints
from serrate.engine.summary import Summary, summary_of
from serrate.errors import ConfigError, LoadError
from serrate.graph.tables.deltas import Delta, TableRows, parse_delta
from serrate.graph.tables.overlay import Overlay, TablePlace, laid_out, merged, read_overlay
from serrate.repository.revision import AppliedDelta, ArchiveFacts, Layer
from serrate.repository.sources import Changed, File, LocalFile

GROWTH = 4
"""A layer is merged into the one before it unless that is this many times its size."""
_MERGE_FROM_BYTES = 64 << 20


class Inspected(NamedTuple):
    delta: AppliedDelta
    is_foreign: bool
    size: int
    """Of its embedding rows."""


def inspect_deltas(
    files: Sequence[tuple[File, LocalFile]],
    archive: ArchiveFacts,
    prepared: EntryRef,
    items_file: str,
    progress: Progress | None,
) -> list[Inspected | str]:
    """What the preparing process does first. It stops at the first that is broken, and gives its cause."""
    summary, found = summary_of(prepared.open()), list[Inspected | str]()
    for file, local in files:
        try:
            base, tables, items, remove = parse_delta(data := local.read())
            is_foreign = base != archive.weights if base else archive.format > 1
            size = 0 if is_foreign else sum(rows.nbytes for _, (_, rows) in _packed(tables, summary))
        except Changed:
            raise
        except (LoadError, ConfigError) as error:
            return [*found, str(error)]
        holds = bool(base), bool(size), bool(items or remove), items_file
        delta = AppliedDelta(file.name, file.stamp, xxh3_128_hexdigest(data), file.modified, *holds)
        found.append(Inspected(delta, is_foreign, size))
    return found


def write_layer(
    cache_dir: Path,
    key: str,
    prepared: EntryRef,
    layers: Sequence[Layer],
    files: Sequence[tuple[AppliedDelta, LocalFile]],
    progress: Progress | None,
) -> None:
    """And then: one overlay with the rows of those layers and of those deltas. Its memory follows the distinct rows."""
    summary = summary_of(prepared.open())
    parts: list[Mapping[int, Sequence[object]]] = [open_layer(layer) for layer in layers]
    held = pending = 0
    for delta, local in files:
        for matrix, rows in _packed(read_applied(delta, local).tables, summary):
            parts.append({matrix: rows})
            pending += rows[1].nbytes
        if pending > max(held, _MERGE_FROM_BYTES):
            parts = [overlay := merged(parts)]
            held, pending = sum(changed.rows.nbytes for changed in overlay.values()), 0
    document, chunks = laid_out(merged(parts))
    write_entry(cache_dir, key, document, chunks, sum(memoryview(chunk).nbytes for chunk in chunks))


def read_applied(delta: AppliedDelta, local: LocalFile) -> Delta:
    if xxh3_128_hexdigest(data := local.read()) != delta.content:
        raise LoadError(f"{local.place} is no longer the delta that was applied: restore it, or remove it")
    return parse_delta(data)


def open_layer(layer: Layer) -> Overlay:
    """Raises `EntryMissing`."""
    entry = layer.entry.open()
    return read_overlay(entry.document, entry.memory)


def layers_to_merge(layers: Sequence[Layer], size: int) -> int:
    """How many of the last ones go into a new layer of that size. So each row is rewritten only a few times."""
    count = 0
    while count < len(layers) and layers[-1 - count].size < GROWTH * size + (1 << 16):
        size, count = size + layers[-1 - count].size, count + 1
    return count


def _packed(tables: Mapping[str, TableRows], summary: Summary) -> Iterator[tuple[int, tuple[Ints, Array]]]:
    """Each table's matrix, with the places there and the rows as it holds them. Raises `LoadError`."""
    reports = {table.name: table for table in summary.report.tables}
    places = {table.name: table for table in summary.places}
    names = {alias: table.name for table in summary.places for alias in table.aliases if alias not in reports}
    for given, (ids, rows) in tables.items():
        name = names.get(given, given)
        if name not in reports:
            raise LoadError(f"the model has no table {name!r:.200}{did_you_mean(name, reports)}")
        if reason := reports[name].frozen:
            raise LoadError(f"table {name!r} takes no deltas, since {reason}")
        if rows.shape[1] != (table := places[name]).width:
            raise LoadError(f"table {name!r} has width {table.width}, and these rows have {rows.shape[1]}")
        if len(ids) and ids.max() >= table.rows:
            raise LoadError(f"table {name!r} has rows 0 to {table.rows - 1}, and no row {ids.max()}")
        if table.largest and (largest := np.abs(rows).max(initial=0)) > table.largest:
            raise LoadError(
                f"table {name!r} was exported with small values, which the optimised graph relies on, so it takes "
                f"none beyond {table.largest:g}, and these reach {largest:g}: export the model again with them"
            )
        if len(ids):
            yield table.matrix, (ids + table.first_row, _as_held(rows, table))


def _as_held(rows: Array, table: TablePlace) -> Array:
    """(rows, bytes in a row). torch takes seconds to import, so it is used only for the formats that NumPy lacks."""
    if table.format == "exact" and table.dtype != "bfloat16":
        with np.errstate(over="ignore"):
            held = rows.astype(table.dtype)
        if np.isfinite(held).all():
            return held.view(np.uint8)
    else:
        import torch

        from serrate.graph.tables.formats import FORMATS

        if (cast := torch.tensor(rows).to(getattr(torch, table.dtype))).isfinite().all():
            return FORMATS[table.format].pack(cast).view(torch.uint8).numpy()  # type: ignore[index]
    raise LoadError(f"table {table.name!r} holds {table.dtype}, and a value is beyond its range")
