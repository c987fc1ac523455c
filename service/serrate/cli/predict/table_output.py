"""Scored parts as Parquet, CSV or TSV: the kept columns, the outputs, and then `error`."""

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
_NEGATIVE_NUMBER = r"^-[0-9]*[.,]?[0-9]+([eE][+-]?[0-9]+)?$"
_CAST_ERRORS = (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError)


class TableOutput:
    def __init__(self, file: IO[bytes], kind: Kind, keep: list[str], signature: Signature) -> None:
        self._file, self._kind = file, kind
        self._empty = {name: score_column(column) for name, column in no_scores(signature).items()}
        if ERROR in self._empty:
            raise ConfigError(f"the model has an output named {ERROR!r}, which only JSON Lines can hold")
        self._names = kept_names(keep, (*self._empty, ERROR))
        self._writer: Any = None

    def write(self, part: Part, scored: Scored) -> None:
        kept = {self._names[name]: _as_column(name, cells) for name, cells in part.kept.items()}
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
        if self._writer is None:
            kept = dict.fromkeys(self._names.values(), pa.nulls(0))
            self._write(pa.table(kept | self._empty | {ERROR: pa.nulls(0)}))
        self._writer.close()

    def _write(self, table: pa.Table) -> None:
        if self._kind != "parquet":
            names = _as_text_cells(pa.array(table.column_names)).to_pylist()
            table = pa.table(list(map(_for_csv, table.columns, table.column_names)), names)
        if self._writer is None:
            kinds = [pa.string() if pa.types.is_null(kind) else kind for kind in table.schema.types]
            self._schema = pa.schema(list(zip(table.column_names, kinds, strict=True)))
            if (
                self._kind == "parquet"
            ):  # scores hardly repeat, and a dictionary of them would take longer than they did
                self._writer = pq.ParquetWriter(self._file, self._schema, use_dictionary=[ERROR])
            else:
                options = pa.csv.WriteOptions(delimiter="\t" if self._kind == "tsv" else ",")
                self._writer = pa.csv.CSVWriter(self._file, self._schema, write_options=options)
        try:
            self._writer.write_table(table.cast(self._schema))
        except _CAST_ERRORS as error:
            raise ConfigError(f"a kept column changes its type along the input: {error!s:.300}") from None


def _as_column(name: str, cells: Any) -> Any:
    try:
        return pa.array(cells) if isinstance(cells, list) else cells
    except (pa.ArrowException, OverflowError) as error:
        raise ConfigError(f"can't keep {name!r}, whose values have no one type: {error!s:.200}") from None


def _taken(column: pa.Array, rows: np.ndarray) -> pa.Array:
    """Null where a row is negative."""
    return column.take(pa.array(rows, mask=rows < 0))


def _for_csv(column: pa.ChunkedArray, name: str) -> Any:
    """CSV has no lists, so they go as JSON."""
    if pa.types.is_nested(column.type):
        return pa.array([None if c is None else JSON.encode(c).decode() for c in column.to_pylist()], pa.string())
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return column
    try:
        return _as_text_cells(column.cast(pa.string()))
    except _CAST_ERRORS as error:
        raise ConfigError(f"can't keep {name!r} as text: {error!s:.200}; write to .parquet") from None


def _as_text_cells(texts: Any) -> Any:
    """What a spreadsheet would run as a formula gets an apostrophe before it."""
    is_formula = pc.and_not(*(pc.match_substring_regex(texts, pattern) for pattern in (_FORMULA, _NEGATIVE_NUMBER)))
    if not pc.any(is_formula).as_py():
        return texts
    return pc.if_else(is_formula, pc.utf8_replace_slice(texts, 0, 0, "'"), texts)
