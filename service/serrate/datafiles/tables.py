"""An Arrow table of features, from Parquet or CSV, as `FileRows`."""

from contextlib import suppress
from typing import Any

import pyarrow as pa

from serrate.core.bounds import Feature
from serrate.core.rows import Ints, Rows
from serrate.core.rules import FeatureRules
from serrate.datafiles.csv_cells import CellReader
from serrate.datafiles.rows import Failure, find_failures
from serrate.wire.arrow.columns import ID_TYPES, feature_column
from serrate.wire.arrow.requests import document_of, without_decimals
from serrate.wire.decode import Decoder


class TableRows:
    def __init__(self, decoder: Decoder, table: pa.Table, texts: CellReader | None = None) -> None:
        """Each column is a feature. Those that `texts` has are text, and it reads them."""
        self._decoder, self._table = decoder, table
        self._cells = read = texts.read(table) if texts else {}
        self._typed = table.drop_columns(list(read))
        self.unreadable = {row: failure for cells in reversed(read.values()) for row, failure in cells.failures.items()}
        """The rows with a text that has no one reading. They must never be decoded."""

    def __len__(self) -> int:
        return len(self._table)

    def decode(self, chosen: Ints) -> Rows:
        return self._decoder.decode_objects(self._document(chosen)).rows

    def failures(self, chosen: Ints) -> dict[int, Failure]:
        return find_failures(self._decoder, chosen, self._document)

    def typed(self) -> pa.Table:
        """With the values that a request would send in place of text. Only for rows that have all been decoded."""
        spec, table = self._decoder.spec, self._typed
        columns = {name: without_decimals(table[name], spec.features[name], spec) for name in table.column_names}
        for name, cells in self._cells.items():
            columns[name] = _typed_column(cells.values.tolist(), spec.features[name], spec.rules[name])
        return pa.table(columns)

    def _document(self, chosen: Ints) -> dict[str, Any]:
        columns = {name: cells.at(chosen) for name, cells in self._cells.items()}
        if self._typed.num_columns:
            is_run = chosen[-1] - chosen[0] + 1 == len(chosen)
            typed = self._typed.slice(chosen[0], len(chosen)) if is_run else self._typed.take(chosen)
            columns |= document_of(typed, self._decoder.spec)["inputs"]
        return {"inputs": columns, "rows": len(chosen)}


def _typed_column(cells: list[Any], feature: Feature, rules: FeatureRules) -> pa.Array:
    for id_type in ID_TYPES[:-1]:
        with suppress(OverflowError):
            return feature_column(cells, feature, rules, id_type)
    return feature_column(cells, feature, rules, ID_TYPES[-1])
