"""Writes scored rows, a part at a time."""

from typing import Any, BinaryIO

import msgspec
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from serrate.errors import ConfigError
from serrate.wire.arrow import Format

ERROR = "error"
_JSON = msgspec.json.Encoder(enc_hook=str)


class ScoreWriter:
    """A table has the kept columns, the `outputs`, and then `ERROR`."""

    def __init__(self, file: BinaryIO, format: Format, outputs: list[str]) -> None:
        self._file, self._format, self._outputs = file, format, outputs
        self._writer: Any = None

    def write(self, table: pa.Table) -> None:
        if self._format == "jsonl":
            self._file.write(_JSON.encode_lines(map(self._line, table.to_pylist())))
            return
        if self._format == "csv":
            table = pa.table(list(map(_flat, table.columns)), table.column_names)
        if self._writer is None:
            kinds = [pa.string() if pa.types.is_null(kind) else kind for kind in table.schema.types]
            self._schema = pa.schema(list(zip(table.column_names, kinds, strict=True)))
            if self._format == "csv":
                self._writer = pa.csv.CSVWriter(self._file, self._schema)
            else:  # scores hardly repeat, and a dictionary of them would take longer than they did
                self._writer = pq.ParquetWriter(self._file, self._schema, use_dictionary=[ERROR])
        try:
            self._writer.write_table(table.cast(self._schema))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
            raise ConfigError(f"a kept column changes its type along the input: {error!s:.300}") from None

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _line(self, row: dict[str, Any]) -> dict[str, Any]:
        error, outputs = row.pop(ERROR), {name: row.pop(name) for name in self._outputs}
        return row | ({ERROR: error} if error else {"outputs": outputs})


def _flat(column: pa.ChunkedArray) -> Any:
    """CSV has no lists, so they go as JSON."""
    if not pa.types.is_nested(column.type):
        return column
    return pa.array([None if c is None else _JSON.encode(c).decode() for c in column.to_pylist()], pa.string())
