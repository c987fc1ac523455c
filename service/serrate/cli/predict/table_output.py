"""Scored parts as Parquet, CSV or TSV: the kept columns, the outputs, and then `error`."""

from contextlib import suppress
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from serrate.cli.predict.line_output import JSON
from serrate.cli.predict.parts import ERROR, Part, Scored, kept_names
from serrate.core.rows import no_scores
from serrate.core.signature import Signature
from serrate.datafiles.formats import Kind
from serrate.errors import ConfigError
from serrate.wire.arrow.columns import score_column

_FORMULA = r"^([\t\r\n]|[\s\x{a0}]*[-=+@\x{ff0b}\x{ff0d}\x{ff1d}\x{ff20}])"  # the last four are of full width
_SIGNED_WORD = r"^([-+@][\w.,@-]*|-[0-9]*[.,]?[0-9]+[eE]\+[0-9]+)$"  # an id, a handle or a number, which calls nothing
_ANY_TYPE = "write to .jsonl or .csv, which take any values"
_CAST_ERRORS = (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError)


class TableOutput:
    def __init__(self, file: IO[bytes], kind: Kind, keep: list[str], signature: Signature) -> None:
        self._file, self._kind = file, kind
        self._empty = {name: score_column(column) for name, column in no_scores(signature).items()}
        if ERROR in self._empty:
            raise ConfigError(f"the model has an output named {ERROR!r}, which only JSON Lines can hold")
        self._names = kept_names(keep, (*self._empty, ERROR))
        self._parquet: Any = None
        self._has_begun = False

    def write(self, part: Part, scored: Scored) -> None:
        as_column = _as_column if self._kind == "parquet" else _as_texts
        kept = {
            self._names[name]: as_column(name, cells) if isinstance(cells, list) else cells
            for name, cells in part.kept.items()
        }
        scores = {name: score_column(column) for name, column in scored.scores.items()}
        errors = pa.nulls(part.size, pa.string())
        if part.failures:
            failed = list(part.failures)
            rows, causes = np.full((2, part.size), -1)
            rows[scored.entries] = np.arange(len(scored.entries))
            rows[failed], causes[failed] = -1, np.arange(len(failed))
            scores = {name: _taken(column, rows) for name, column in scores.items()}
            errors = _taken(pa.array(list(map(str, part.failures.values())), pa.string()), causes)
        self._write(pa.table(kept | scores | {ERROR: errors}))

    def close(self) -> None:
        if not self._has_begun:
            kept = dict.fromkeys(self._names.values(), pa.nulls(0))
            self._write(pa.table(kept | self._empty | {ERROR: pa.nulls(0)}))
        if self._parquet:
            self._parquet.close()

    def _write(self, table: pa.Table) -> None:
        if self._kind == "parquet":
            self._write_parquet(table)
        else:
            names = _as_text_cells(pa.array(table.column_names)).to_pylist()
            options = pa.csv.WriteOptions(
                include_header=not self._has_begun, delimiter="\t" if self._kind == "tsv" else ","
            )
            pa.csv.write_csv(
                pa.table(list(map(_for_csv, table.columns, table.column_names)), names), self._file, options
            )
        self._has_begun = True

    def _write_parquet(self, table: pa.Table) -> None:
        """The first part decides each column's type."""
        if self._parquet is None:
            kinds = [pa.string() if pa.types.is_null(kind) else kind for kind in table.schema.types]
            schema = pa.schema(list(zip(table.column_names, kinds, strict=True)))
            # Scores hardly repeat, and a dictionary of them would take longer than they did.
            self._parquet = pq.ParquetWriter(self._file, schema, use_dictionary=[ERROR])
        schema = self._parquet.schema
        self._parquet.write_table(pa.table(list(map(_cast_without_loss, table.columns, schema)), schema=schema))


def _cast_without_loss(column: pa.ChunkedArray, field: pa.Field) -> pa.ChunkedArray:
    """Arrow's own "safe" cast makes 7 of "007", and drops a struct's new fields."""
    if column.type == field.type:
        return column
    with suppress(*_CAST_ERRORS):
        cast = column.cast(field.type)
        if cast.to_pylist() == column.to_pylist() or cast.cast(column.type).equals(column):
            return cast
    change = f"from {field.type!s:.100} to {column.type!s:.100}"
    raise ConfigError(f"the kept column {field.name!r} changes its type along the input, {change}; {_ANY_TYPE}")


def _as_column(name: str, cells: list[Any]) -> pa.Array:
    try:
        with suppress(OverflowError):
            return pa.array(cells)
        return pa.array(cells, pa.uint64() if all(type(cell) is int for cell in cells if cell is not None) else None)
    except (pa.ArrowException, OverflowError) as error:
        raise ConfigError(f"can't keep {name!r}, whose values have no one type: {error!s:.200}; {_ANY_TYPE}") from None


def _as_texts(name: str, cells: list[Any]) -> pa.Array:
    """Whatever is no string goes as JSON."""
    return pa.array([c if c is None or isinstance(c, str) else JSON.encode(c).decode() for c in cells], pa.string())


def _taken(column: pa.Array, rows: np.ndarray) -> pa.Array:
    """Null where a row is negative."""
    return column.take(pa.array(rows, mask=rows < 0))


def _for_csv(column: pa.ChunkedArray, name: str) -> Any:
    """CSV has no lists, so they go as JSON."""
    if pa.types.is_nested(column.type):
        return _as_texts(name, column.to_pylist())
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return column
    try:
        return _as_text_cells(column.cast(pa.string()))
    except _CAST_ERRORS as error:
        raise ConfigError(f"can't keep {name!r} as text: {error!s:.200}; write to .parquet") from None


def _as_text_cells(texts: Any) -> Any:
    """What a spreadsheet would run as a formula gets an apostrophe before it."""
    is_formula = pc.and_not(*(pc.match_substring_regex(texts, pattern) for pattern in (_FORMULA, _SIGNED_WORD)))
    if not pc.any(is_formula).as_py():
        return texts
    return pc.if_else(is_formula, pc.utf8_replace_slice(texts, 0, 0, "'"), texts)
