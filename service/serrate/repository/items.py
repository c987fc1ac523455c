"""Reads a file of items through the model's own decoder, into an `ItemTable`'s bytes."""

from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from serrate.core.bounds import id_columns
from serrate.core.cache.entries import EntryRef, write_entry
from serrate.core.items import Header, ItemTable, only
from serrate.core.processes.job_main import Progress
from serrate.core.rows import Rows
from serrate.core.rules import NO_RULES, FeatureRules, OutOfRange, Rules, UnknownFeatures
from serrate.core.settings import Settings
from serrate.core.signature import Signature
from serrate.core.vocabulary import Word, key_of
from serrate.engine.summary import summary_of
from serrate.errors import ConfigError, RequestError
from serrate.repository.mapping import map_config
from serrate.repository.revision import RulesFacts
from serrate.repository.sources import LocalFile
from serrate.wire.arrow.reading import column_names
from serrate.wire.arrow.requests import decode_table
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
    try:
        parquet = pq.ParquetFile(file, pre_buffer=False)
        columns = _columns(column_names(parquet.schema_arrow), path, key, signature, lenient)
        stored = _stored(columns, path, signature, rules)
        decoder = Decoder(stored, NO_LIMITS, {name: own for name, own in rules.items() if name in stored.features})
        parts, keys, column = list[Rows](), list[Word](), next(name for name in columns if columns[name] == key)
        tables = list[pa.Table]()
        for table in map(pa.table, parquet.iter_batches(PART_ROWS, columns=list(columns), use_threads=False)):
            own = _keys(table[column], path, key, len(keys))
            tables.append(table.rename_columns([columns[name] for name in table.column_names]))
            parts.append(_decoded(decoder, tables[-1], path, len(keys)))
            keys += own.to_pylist()
    except (OSError, pa.ArrowException) as error:
        raise ConfigError(f"can't read {path} as Parquet: {error!s:.300}") from None
    if not keys:
        raise ConfigError(f"{path} has no rows")
    key_rules = rules.get(key, NO_RULES)
    words = [word_of(each, key, key_rules) for each in keys]
    positions: dict[bytes, int] = {}
    for row, word in enumerate(map(key_of, words)):
        if (first := positions.setdefault(word, row)) != row:
            raise ConfigError(f"{path}, row {row + 1}: {key} {keys[row]!r:.80} is also in row {first + 1}")
    header = Header(key, [f.name for f in stored.sparse], [f.name for f in stored.dense], len(keys))
    header.unsigned = not key_rules.takes_words and pa.types.is_unsigned_integer(own.type)
    _add_stand_in(header, parts, positions, decoder, key_rules)
    return ItemTable.laid_out(header, parts, words, keys if key_rules.base == 16 else words, _as_stream(tables))


def _as_stream(tables: list[pa.Table]) -> pa.Buffer:
    """In one batch, from which a few rows are quick to take."""
    table, sink = pa.concat_tables(tables).combine_chunks(), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def _columns(names: list[str], path: str, key: str, signature: Signature, lenient: bool) -> dict[str, str]:
    """From each column to read to its feature's name."""
    features = signature.features
    columns = {name: feature.name for name in names if (feature := signature.stored_as(name))}
    if key not in columns.values():
        raise ConfigError(f"{path} has no column {key!r}, which is the key{nearest(key, names)}")
    if not lenient and (other := next((name for name in names if name not in columns), None)):
        raise ConfigError(
            f"{path} has a column {other!r:.80}, and the model has no such feature{nearest(other, features)} "
            '(to leave such columns out, set unknown_features = "ignore")'
        )
    return columns


def _stored(columns: dict[str, str], path: str, signature: Signature, rules: Rules) -> Signature:
    """A feature that counts a stored one's lists is stored with it."""
    names = set(columns.values())
    for name in sorted(names):
        if getattr(signature.features[name], "width", None):
            raise ConfigError(f"{path}: {name!r} takes lists of any width, so only a request can give it")
        if (source := rules.get(name, NO_RULES).length_of) and source not in names:
            raise ConfigError(f"{path}: {name!r} counts the lists of {source!r}, so store both or neither")
    for name, own in rules.items():
        if own.aligned_with and (name in names) != (own.aligned_with in names):
            raise ConfigError(f"{path}: {name!r} is aligned with {own.aligned_with!r}, so store both or neither")
    return only(signature, names | {name for name, own in rules.items() if own.length_of in names})


def _keys(column: pa.ChunkedArray, path: str, key: str, first: int) -> pa.ChunkedArray:
    wrong = column.is_null()
    if pa.types.is_nested(column.type):
        wrong = pc.not_equal(pc.list_value_length(column), 1).fill_null(True)
        column = pc.list_flatten(column)
    if (row := pc.index(wrong, True).as_py()) >= 0:
        raise ConfigError(f"{path}, row {first + row + 1}: give exactly one {key!r}")
    return column


def _decoded(decoder: Decoder, table: pa.Table, path: str, first: int) -> Rows:
    try:
        return decode_table(decoder, table).rows
    except RequestError as error:
        if len(table) == 1:
            column = (error.path or "").removeprefix("inputs.").partition("[")[0].removesuffix(".values")
            raise ConfigError(f"{path}, row {first + 1}, {column}: {error}") from None
        half = len(table) // 2
        _decoded(decoder, table[:half], path, first)
        _decoded(decoder, table[half:], path, first + half)
        raise ConfigError(f"{path}: {error}") from None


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
