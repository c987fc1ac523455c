"""The input of `serrate predict` as parts, whatever its format: some rows to score, and the columns to keep."""

import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from serrate.cli.lines import Line, read_lines
from serrate.core.rules import NO_RULES
from serrate.core.settings import Settings
from serrate.errors import ConfigError, MalformedBody, TooLarge
from serrate.wire.arrow import format_of
from serrate.wire.arrow.csv_text import from_text, read_csv
from serrate.wire.arrow.log_files import FEATURES, ROW
from serrate.wire.arrow.reading import column_names, open_parquet, parquet_files, read_parquet
from serrate.wire.arrow.requests import decode_table
from serrate.wire.decode import Decoder
from serrate.wire.request import Request
from serrate.wire.wording import nearest

PART_BATCHES = 4
"""A part is this many of the largest batches, so that its fixed costs are small beside them."""


class TablePart(NamedTuple):
    rows: int
    decode: Callable[[int, int], Request]
    """The rows from a start to an end. Raises a `RequestError`."""
    kept: dict[str, Any]
    starts: list[int] | None = None
    """Where each request begins, in a prediction log."""


class Parts:
    def __init__(self, source: Path, keep: list[str], decoder: Decoder, settings: Settings) -> None:
        self._source, self._keep, self._decoder, self._settings = source, keep, decoder, settings
        self._features, self._format = decoder.signature.features, format_of(source)
        self._rows = min(PART_BATCHES * settings.batch_rows, decoder.spec.most_rows)

    def total(self) -> int | None:
        """The rows in all, where that is known beforehand."""
        if self._format != "parquet":
            return None
        return sum(open_parquet(path).metadata.num_rows for path in parquet_files(self._source))

    def __iter__(self) -> Iterator[TablePart]:
        return {"parquet": self._parquet, "csv": self._csv, "jsonl": self._json_lines}[self._format]()

    def _parquet(self) -> Iterator[TablePart]:
        for path in parquet_files(self._source):
            schema = open_parquet(path).schema_arrow
            if (
                FEATURES in schema.names
                and FEATURES not in self._features
                and pa.types.is_struct(schema.field(FEATURES).type)
            ):
                yield from self._logged(path, schema)
                continue
            names = self._features_among(column_names(schema), schema.names)
            for table in read_parquet(path, self._rows, list(dict.fromkeys([*names, *self._keep]))):
                yield TablePart(len(table), partial(self._decode_table, table.select(names)), self._kept(table))

    def _logged(self, path: Path, schema: pa.Schema) -> Iterator[TablePart]:
        """A file of the log is small, and is read whole so that no request is cut."""
        names = self._features_among([field.name for field in schema.field(FEATURES).type], schema.names)
        for table in read_parquet(path, 2**62 if ROW in schema.names else self._rows):
            features = pa.Table.from_struct_array(table[FEATURES]).select(names)
            rows = table[ROW].to_numpy() if ROW in schema.names else np.zeros(len(table))
            starts = np.flatnonzero(np.diff(rows, prepend=np.inf) != 1)
            edges = starts[np.unique(starts // self._rows, return_index=True)[1]].tolist()
            for start, end in pairwise([*edges, len(table)]):
                own = starts[(start <= starts) & (starts < end)] - start
                decode = partial(self._decode_table, features[start:end])
                yield TablePart(end - start, decode, self._kept(table[start:end]), own.tolist())

    def _csv(self) -> Iterator[TablePart]:
        for block in read_csv(self._source):
            names = self._features_among(block.column_names, block.column_names)
            for start in range(0, len(block), self._rows):
                table = block.slice(start, self._rows)
                yield TablePart(len(table), partial(self._decode_text, table.select(names)), self._kept(table))

    def _json_lines(self) -> Iterator[TablePart]:
        with nullcontext(sys.stdin.buffer) if self._source == Path("-") else self._source.open("rb") as file:
            for lines in read_lines(file.read, self._settings.max_body_bytes):
                if rows := [_row(line) for line in lines if line.text != b""]:
                    kept = {name: _kept_values(name, rows) for name in self._keep}
                    yield TablePart(len(rows), partial(self._decode_rows, rows), kept)

    def _features_among(self, names: list[str], columns: list[str]) -> list[str]:
        """A column that is no feature may be a misspelt one, whose lists would then be empty in every row."""
        for name in self._keep:
            if name not in columns:
                raise ConfigError(f"{self._source} has no column {name!r} to keep{nearest(name, columns)}")
        for name in names:
            if names.count(name) > 1:
                raise ConfigError(f"{self._source} has two columns named {name!r}")
            if name not in self._features and name not in self._keep and not self._decoder.spec.ignores_unknown:
                raise ConfigError(
                    f"{self._source} has a column {name!r:.80}, and the model has no such feature"
                    f"{nearest(name, self._features)} (to pass it through, --keep it; "
                    "to leave all such columns out, use --unknown-features ignore)"
                )
        if not (found := [name for name in names if name in self._features]):
            raise ConfigError(f"no column of {self._source} is a feature of the model; serrate inspect lists them")
        return found

    def _kept(self, table: pa.Table) -> dict[str, Any]:
        return {name: table[name] for name in self._keep}

    def _decode_table(self, table: pa.Table, start: int, end: int) -> Request:
        return decode_table(self._decoder, table[start:end])

    def _decode_text(self, table: pa.Table, start: int, end: int) -> Request:
        features, rules = self._features, self._decoder.spec.rules
        columns = {
            name: from_text(table[name][start:end], features[name], rules.get(name, NO_RULES))
            for name in table.column_names
        }
        return self._decoder.decode_objects({"inputs": columns})

    def _decode_rows(self, rows: list[Any], start: int, end: int) -> Request:
        others = set(self._keep) - self._features.keys()
        if error := next((row for row in rows[start:end] if isinstance(row, Exception)), None):
            raise error
        instances = [{name: cell for name, cell in row.items() if name not in others} for row in rows[start:end]]
        return self._decoder.decode_objects({"instances": instances})


def _row(line: Line) -> dict[str, Any] | Exception:
    if line.text is None:
        return TooLarge(f"line {line.number} is too long; raise --max-body-bytes")
    try:
        return msgspec.json.decode(line.text, type=dict[str, Any])
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        return MalformedBody(f"line {line.number} is not a JSON object: {error}")


def _kept_values(name: str, rows: list[Any]) -> pa.Array:
    try:
        return pa.array([row.get(name) if isinstance(row, dict) else None for row in rows])
    except (pa.ArrowException, OverflowError) as error:
        raise ConfigError(f"can't keep {name!r}, whose values have no one type: {error!s:.200}") from None
