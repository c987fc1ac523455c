"""Parquet and CSV as parts."""

import os
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from serrate.cli.predict.parts import Part, rows_in_a_part
from serrate.core.settings import Settings
from serrate.core.text import open_text
from serrate.datafiles.csv_cells import CellReader
from serrate.datafiles.csv_file import CsvFile, columns_called
from serrate.datafiles.formats import format_of
from serrate.datafiles.parquet import (
    column_names,
    open_parquet,
    parquet_files,
    partition_of,
    read_parquet,
    refuse_range_index,
)
from serrate.datafiles.tables import TableRows
from serrate.errors import ConfigError
from serrate.wire.arrow.log_files import FEATURES, ROW, has_stored_values
from serrate.wire.decode import Decoder
from serrate.wire.wording import nearest

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


class _TableInput:
    unit = " rows"

    def __init__(self, source: Path, keep: list[str], decoder: Decoder, settings: Settings) -> None:
        self._source, self._keep, self._decoder = source, keep, decoder
        self._features, self._most_rows = decoder.signature.features, rows_in_a_part(decoder, settings)

    def _require_kept(self, place: Path, names: list[str]) -> None:
        if missing := next((name for name in self._keep if name not in names), None):
            raise ConfigError(f"{place} has no column {missing!r} to keep{nearest(missing, names)}")

    def _features_among(self, place: Path, names: list[str]) -> list[str]:
        """A column that is no feature may be a misspelt one, whose lists would then be empty in every row."""
        for name in names:
            is_used = name in self._features or name in self._keep
            if is_used and names.count(name) > 1:
                raise ConfigError(f"{place} has two columns named {name!r}")
            if not is_used and not self._decoder.spec.ignores_unknown:
                raise ConfigError(
                    f"{place} has a column {name!r:.80}, and the model has no such feature"
                    f"{nearest(name, self._features)} (to pass it through, --keep it; "
                    "to leave all such columns out, use --unknown-features ignore)"
                )
        if not (found := [name for name in names if name in self._features]):
            raise ConfigError(f"no column of {place} is a feature of the model; serrate inspect lists them")
        return found

    def _part(
        self, features: pa.Table, kept: pa.Table, texts: CellReader | None = None, decoder: Decoder | None = None
    ) -> Part:
        rows = TableRows(decoder or self._decoder, features, texts)
        return Part(len(rows), rows, len(rows), {name: kept[name] for name in self._keep}, dict(rows.unreadable))


class CsvInput(_TableInput):
    def total(self) -> None:
        return None

    def __iter__(self) -> Iterator[Part]:
        source, wanted = self._source, list(dict.fromkeys([*self._features, *self._keep]))
        with (
            source.open("rb") as file,
            format_of(source).reading(file, source) as plain,
            open_text(plain, source) as lines,
        ):
            csv = CsvFile(lines, source, wanted)
            found = columns_called(self._features, csv.names) | columns_called(self._keep, csv.names)
            pairs = [(name, column) for name, columns in found.items() for column in columns]
            names, columns = [name for name, _ in pairs], [column for _, column in pairs]
            others = [column for column in csv.names if column not in columns]
            self._require_kept(source, names + others)
            features = self._features_among(source, names + others)
            texts = CellReader(self._decoder, features, csv.delimiter)
            for block in csv.blocks(self._most_rows, columns):
                table = block.select(columns).rename_columns(names)
                yield self._part(table.select(features), table, texts)


class ParquetInput(_TableInput):
    def total(self) -> int:
        return sum(open_parquet(path, path).metadata.num_rows for path in parquet_files(self._source))

    def __iter__(self) -> Iterator[Part]:
        files = parquet_files(self._source)
        partitions = [partition_of(Path(os.path.normpath(path))) for path in files]
        self._words = {
            name
            for each in partitions
            for name, text in each.items()
            if text is not None and not _INTEGER.fullmatch(text)
        }
        """The partition columns that are kept as strings. The others are kept as integers."""
        for path, partition in zip(files, partitions, strict=True):
            with open_parquet(path, path) as file:
                schema = file.schema_arrow
                partition = {name: text for name, text in partition.items() if name not in schema.names}
                self._require_kept(path, [*schema.names, *partition])
                is_log = FEATURES in schema.names and pa.types.is_struct(schema.field(FEATURES).type)
                read = self._logged if is_log and FEATURES not in self._features else self._plain
                yield from read(path, file, partition)

    def _plain(self, path: Path, file: pq.ParquetFile, partition: dict[str, str | None]) -> Iterator[Part]:
        """A partition that is no feature, such as the day, is refused only where it may be a misspelt one."""
        refuse_range_index(file.schema_arrow, path, self._features.keys() - partition.keys())
        own = column_names(file.schema_arrow)
        suspects = partition_of(path.relative_to(self._source)) if self._features.keys() - {*own, *partition} else {}
        names = self._features_among(path, own + [n for n in partition if n in self._features or n in suspects])
        texts = CellReader(self._decoder, [name for name in names if name in partition])
        read = [name for name in dict.fromkeys([*names, *self._keep]) if name not in partition]
        for table in read_parquet(file, path, self._most_rows, read):
            features = {name: _repeated(partition[name], table) if name in partition else table[name] for name in names}
            yield self._part(pa.table(features), self._with_kept(table, partition), texts)

    def _logged(self, path: Path, file: pq.ParquetFile, partition: dict[str, str | None]) -> Iterator[Part]:
        """A file of the log is small, and is read whole so that no request is cut."""
        schema = file.schema_arrow
        names = self._features_among(path, [field.name for field in schema.field(FEATURES).type])
        items = self._decoder.spec.items
        decoder = self._without_items if items and has_stored_values(schema, items.features) else self._decoder
        for table in read_parquet(file, path, 2**62 if ROW in schema.names else self._most_rows, None):
            features, kept = (
                pa.Table.from_struct_array(table[FEATURES]).select(names),
                self._with_kept(table, partition),
            )
            rows = table[ROW].to_numpy() if ROW in schema.names else np.zeros(len(table))
            starts = np.flatnonzero(np.diff(rows, prepend=np.inf) != 1)
            edges = starts[np.unique(starts // self._most_rows, return_index=True)[1]].tolist()
            for start, end in pairwise([*edges, len(table)]):
                part = self._part(features[start:end], kept[start:end], decoder=decoder)
                part.starts = (starts[(start <= starts) & (starts < end)] - start).tolist()
                yield part

    @cached_property
    def _without_items(self) -> Decoder:
        return self._decoder.without_items()

    def _with_kept(self, table: pa.Table, partition: dict[str, str | None]) -> pa.Table:
        for name in partition.keys() & self._keep:
            column = _repeated(partition[name], table)
            table = table.append_column(name, column if name in self._words else column.cast(pa.int64()))
        return table


def _repeated(text: str | None, table: pa.Table) -> pa.Array:
    return pa.repeat(pa.scalar(text, pa.string()), len(table))
