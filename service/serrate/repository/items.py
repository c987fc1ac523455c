"""Reads a Parquet or CSV file of items through the model's own decoder, into an `ItemTable`'s bytes."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePath
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from serrate.core.bounds import id_columns
from serrate.core.cache.entries import EntryRef, write_entry
from serrate.core.items import Header, ItemTable, only
from serrate.core.processes.job_main import Progress
from serrate.core.rows import Ints, Rows
from serrate.core.rules import NO_RULES, FeatureRules, OutOfRange, Rules, UnknownFeatures
from serrate.core.settings import Settings
from serrate.core.signature import Signature
from serrate.core.text import open_text
from serrate.core.vocabulary import Word, key_of
from serrate.datafiles.csv_cells import CellReader
from serrate.datafiles.csv_file import CsvFile, columns_called
from serrate.datafiles.formats import format_of
from serrate.datafiles.parquet import column_names, open_parquet, read_parquet
from serrate.datafiles.rows import Failure
from serrate.datafiles.tables import TableRows
from serrate.engine.summary import summary_of
from serrate.errors import ConfigError, RequestError
from serrate.repository.mapping import map_config
from serrate.repository.revision import RulesFacts
from serrate.repository.sources import LocalFile
from serrate.wire.decode import Decoder
from serrate.wire.request import Limits
from serrate.wire.wording import nearest
from serrate.wire.words import word_of

PART_ROWS = 16_384
NO_LIMITS = Limits(2**40, 2**40)


def write_items(
    cache_dir: Path,
    name: str,
    items: LocalFile,
    prepared: EntryRef,
    rules: RulesFacts,
    settings: Settings,
    progress: Progress | None,
) -> None:
    """What the preparing process does."""
    config = map_config(rules)
    signature, fitted = config.apply(summary_of(prepared.open()).signature, settings.out_of_range)
    key, lenient = config.item_key(signature), settings.unknown_features is UnknownFeatures.IGNORE
    assert key
    with items.open() as file:
        data = read_items(file, items.place, key, signature, fitted, lenient)
    write_entry(cache_dir, name, b"{}", [data], len(data))


def read_items(file: BinaryIO, path: str, key: str, signature: Signature, rules: Rules, lenient: bool) -> bytes:
    """With `lenient`, columns that are no feature are left out. Raises `ConfigError`."""
    is_parquet = file.read(4) == b"PAR1" or format_of(PurePath(path)).kind == "parquet"
    file.seek(0)
    table, delimiter = (_read_parquet if is_parquet else _read_csv)(file, path, key, signature, lenient)
    if not len(table):
        raise ConfigError(f"{path} has no rows")
    stored = _stored(table.column_names, path, signature, rules)
    decoder = Decoder(stored, NO_LIMITS, {name: own for name, own in rules.items() if name in stored.features})
    _keys(table[key], path, key)  # for a missing key, this says more than the decoder would
    rows = TableRows(decoder, table, CellReader(decoder, table.column_names, delimiter, key) if delimiter else None)
    _refuse_first(rows.unreadable, path)
    starts = range(0, len(rows), PART_ROWS)
    parts = [_decoded(rows, np.arange(start, min(start + PART_ROWS, len(rows))), path) for start in starts]
    table = rows.typed()
    keys = (key_column := _keys(table[key], path, key)).to_pylist()
    key_rules = rules.get(key, NO_RULES)
    words = [word_of(each, key, key_rules) for each in keys]
    positions: dict[bytes, int] = {}
    for row, word in enumerate(map(key_of, words)):
        if (first := positions.setdefault(word, row)) != row:
            raise ConfigError(f"{path}, row {row + 1}: {key} {keys[row]!r:.80} is also in row {first + 1}")
    header = Header(key, [f.name for f in stored.sparse], [f.name for f in stored.dense], len(keys))
    header.unsigned = not key_rules.takes_words and pa.types.is_unsigned_integer(key_column.type)
    _add_stand_in(header, parts, positions, decoder, key_rules)
    return ItemTable.laid_out(header, parts, words, keys if key_rules.base == 16 else words, _as_stream(table))


def _read_parquet(file: BinaryIO, path: str, key: str, signature: Signature, lenient: bool) -> tuple[pa.Table, None]:
    """The features' columns, by their names."""
    parquet = open_parquet(file, path)
    columns = _columns([(name, name) for name in column_names(parquet.schema_arrow)], path, key, signature, lenient)
    return _joined(read_parquet(parquet, path, PART_ROWS, list(columns)), columns), None


def _read_csv(file: BinaryIO, path: str, key: str, signature: Signature, lenient: bool) -> tuple[pa.Table, str]:
    """The features' columns as text, by their names, and the delimiter."""
    with format_of(PurePath(path)).reading(file, path) as plain, open_text(plain, path, has_words=True) as text:
        csv = CsvFile(text, path, signature.features)
        meant = {
            column: name for name, found in columns_called(signature.features, csv.names).items() for column in found
        }
        columns = _columns([(column, meant.get(column, column)) for column in csv.names], path, key, signature, lenient)
        return _joined(csv.blocks(PART_ROWS), columns), csv.delimiter


def _joined(tables: Iterable[pa.Table], columns: dict[str, str]) -> pa.Table:
    renamed = [table.select(list(columns)).rename_columns(list(columns.values())) for table in tables]
    return pa.concat_tables(renamed) if renamed else pa.table({})


def _as_stream(table: pa.Table) -> pa.Buffer:
    """In one batch, from which a few rows are quick to take."""
    table, sink = table.combine_chunks(), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def _columns(found: list[tuple[str, str]], path: str, key: str, signature: Signature, lenient: bool) -> dict[str, str]:
    """From each column to read to its feature's name. `found` has each column, and the name that it means."""
    features, names = signature.features, [column for column, _ in found]
    pairs = [(column, feature.name) for column, name in found if (feature := signature.stored_as(name))]
    columns, counts = dict(pairs), Counter(name for _, name in pairs)
    if key not in counts:
        raise ConfigError(f"{path} has no column {key!r}, which is the key{nearest(key, names)}")
    if twice := next((name for name in counts if counts[name] > 1), None):
        raise ConfigError(f"{path} has two columns named {twice!r}")
    if not lenient and (other := next((name for name in names if name not in columns), None)):
        raise ConfigError(
            f"{path} has a column {other!r:.80}, and the model has no such feature{nearest(other, features)} "
            '(to leave such columns out, set unknown_features = "ignore")'
        )
    return columns


def _stored(columns: list[str], path: str, signature: Signature, rules: Rules) -> Signature:
    """A feature that counts a stored one's lists is stored with it."""
    names = set(columns)
    for name in sorted(names):
        if getattr(signature.features[name], "width", None):
            raise ConfigError(f"{path}: {name!r} takes lists of any width, so only a request can give it")
        if (source := rules.get(name, NO_RULES).length_of) and source not in names:
            raise ConfigError(f"{path}: {name!r} counts the lists of {source!r}, so store both or neither")
    for name, own in rules.items():
        if own.aligned_with and (name in names) != (own.aligned_with in names):
            raise ConfigError(f"{path}: {name!r} is aligned with {own.aligned_with!r}, so store both or neither")
    return only(signature, names | {name for name, own in rules.items() if own.length_of in names})


def _keys(column: pa.ChunkedArray, path: str, key: str) -> pa.ChunkedArray:
    wrong = column.is_null()
    if pa.types.is_nested(column.type):
        wrong = pc.not_equal(pc.list_value_length(column), 1).fill_null(True)
        column = pc.list_flatten(column)
    if (row := pc.index(wrong, True).as_py()) >= 0:
        raise ConfigError(f"{path}, row {row + 1}: give exactly one {key!r}")
    return column


def _decoded(rows: TableRows, chosen: Ints, path: str) -> Rows:
    try:
        return rows.decode(chosen)
    except RequestError as error:
        with suppress(RequestError):
            _refuse_first(rows.failures(chosen), path)
        raise ConfigError(f"{path}: {Failure.of(error)}") from None


def _refuse_first(failures: dict[int, Failure], path: str) -> None:
    if failures:
        row, failure = min(failures.items())
        raise ConfigError(f"{path}, row {row + 1}, {(failure.place or '').partition('[')[0]}: {failure.message}")


def _add_stand_in(
    header: Header, parts: list[Rows], positions: dict[bytes, int], decoder: Decoder, rules: FeatureRules
) -> None:
    """The item with the fallback id or, failing that, one with only the key's rule and the other features' defaults."""
    if rules.out_of_range not in (OutOfRange.FALLBACK, OutOfRange.DROP):
        return
    cell: object = []
    if rules.out_of_range is OutOfRange.FALLBACK:
        fallback, words = id_columns(decoder.signature.features[header.key], rules)[0].fallback, rules.vocabulary
        word: Word = fallback
        if words is not None:
            unknown = next(each for each in range(len(words) + 1) if each not in words) if words.integers else "\n"
            word = words.word(fallback) if 0 <= fallback < len(words) else unknown
        header.stand_in, cell = positions.get(key_of(word)), f"{int(word) % 2**64:x}" if rules.base == 16 else word
    if header.stand_in is None:
        with suppress(RequestError):  # a stored feature has no default, so an unknown key gets an error
            parts.append(decoder.decode_document({"instances": [{header.key: cell}]}).rows)
            header.stand_in = header.count
