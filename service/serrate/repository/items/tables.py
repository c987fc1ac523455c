"""Lays an Arrow table of items out as an `ItemTable`, with its features read by the model's own decoder."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from serrate.core.cache.entries import EntryRef
from serrate.core.items.filters import kind_of_column
from serrate.core.items.join import only
from serrate.core.items.table import Header, ItemTable
from serrate.core.ranking import column_counts
from serrate.core.rows import Ints, Rows, with_lengths
from serrate.core.rules import NO_RULES, FeatureRules, OutOfRange, Rules, UnknownFeatures
from serrate.core.settings import Settings
from serrate.core.signature import Signature
from serrate.core.vocabulary import PackedKeys, Vocabulary, Word, key_of
from serrate.datafiles.csv_cells import CellReader
from serrate.datafiles.rows import Failure
from serrate.datafiles.tables import TableRows
from serrate.engine.summary import summary_of
from serrate.errors import ConfigError, IdOutOfRange, RequestError
from serrate.repository.mapping import map_config
from serrate.repository.revision import RulesFacts
from serrate.wire.arrow.streams import as_stream
from serrate.wire.decode import Decoder
from serrate.wire.items import fallback_key
from serrate.wire.request import Limits
from serrate.wire.values import ValueRules
from serrate.wire.words import word_of

PART_ROWS = 16_384
NO_LIMITS = Limits(2**40, 2**40)


class ItemLayout:
    """For one model under its rules. Its methods raise `ConfigError`, and `path` is what that calls the table."""

    def __init__(self, prepared: EntryRef, rules: RulesFacts, settings: Settings) -> None:
        config = map_config(rules)
        self.signature, self._rules = config.apply(summary_of(prepared.open()).signature, settings.out_of_range)
        key, entry = config.item_key(self.signature), config.items
        assert key
        assert entry
        self.key, self.key_rules = key, self._rules.get(key, NO_RULES)
        self.attributes, self.output = entry.attributes, entry.output
        self.is_lenient = config.over(settings).unknown_features is UnknownFeatures.IGNORE
        """Whether a column that is neither a feature nor an attribute is left out."""

    def column_for(self, name: str) -> str | None:
        """What a column of that name is called once it is stored. None if it has no use."""
        feature = self.signature.stored_as(name)
        if feature and (self.output is None or feature.name == self.key):
            return feature.name
        return name if name in self.attributes else None

    def is_feature(self, name: str) -> bool:
        return self.output is None and name in self.signature.features

    def keys(self, table: pa.Table, path: str) -> tuple[Vocabulary, "_Cells"]:
        """Its keys, which are distinct, as a table finds them and as the file spells them."""
        cells = _Cells(_require_one(table[self.key], path, self.key))
        packed = PackedKeys(map(key_of, self._checked(cells, path)))
        if repeat := packed.first_repeat():
            row, first = repeat
            raise ConfigError(f"{path}, row {row + 1}: {self.key} {cells[row]!r:.80} is also in row {first + 1}")
        are_integers = not self.key_rules.takes_words or self.key_rules.base == 16
        return Vocabulary(packed.table(are_integers and len(cells) > 0)), cells

    def laid_out(
        self, table: pa.Table, path: str, delimiter: str | None = None, next_order: int = 0, **changes: Ints
    ) -> bytes:
        """With a `delimiter` the features are text. `changes` are `hidden` and `order`, for a table of those."""
        names = list(filter(self.is_feature, table.column_names))
        stored = _stored(names, path, self.signature, self._rules)
        decoder = Decoder(
            stored, NO_LIMITS, {name: own for name, own in self._rules.items() if name in stored.features}
        )
        parts = [with_lengths(stored, np.zeros((len(table), len(stored.sparse)), np.int64))]
        if names and len(table):
            _require_one(table[self.key], path, self.key)  # for a missing key, this says more than the decoder would
            others = table.drop_columns(names)
            rows = TableRows(
                decoder, table.select(names), CellReader(decoder, names, delimiter, self.key) if delimiter else None
            )
            _refuse_first(rows.unreadable, path)
            starts = range(0, len(rows), PART_ROWS)
            parts = [_decoded(rows, np.arange(start, min(start + PART_ROWS, len(rows))), path) for start in starts]
            table = rows.typed()
            table = pa.table([*table.columns, *others.columns], [*table.column_names, *others.column_names])
        keys, spelled = self.keys(table, path)
        header = Header(self.key, [f.name for f in stored.sparse], [f.name for f in stored.dense], len(keys))
        header.next_order, header.is_csv = next_order, bool(delimiter)
        header.unsigned = not self.key_rules.takes_words and pa.types.is_unsigned_integer(spelled.column.type)
        for field in (field for field in table.schema if field.name != self.key):
            if kind := kind_of_column(field.type):
                header.kinds[field.name] = kind
            elif field.name in self.attributes:
                raise ConfigError(
                    f"{path}: attribute {field.name!r} holds {field.type}, and a filter reads only numbers, strings, "
                    "truth values, times and lists of those"
                )
        if self.output is not None:
            words = spelled if self.key_rules.takes_words else list(self._checked(spelled, path))
            changes["ids"] = self._columns_of(words, path, may_be_none=bool(changes))
        elif not changes:
            _add_stand_in(header, parts, keys, decoder, self.key_rules)
        stream = as_stream(table)
        pa.default_memory_pool().release_unused()  # Arrow keeps what it frees, which by now is twice the table
        return ItemTable.laid_out(header, parts, keys, spelled if self.key_rules.base == 16 else (), stream, **changes)

    def _checked(self, keys: Sequence[object], path: str) -> Iterator[Word]:
        for row, key in enumerate(keys):
            try:
                yield word_of(key, self.key, self.key_rules)
            except RequestError as error:
                raise ConfigError(f"{path}, row {row + 1}, {self.key}: {error}") from None

    def _columns_of(self, keys: Sequence[Word], path: str, may_be_none: bool) -> Ints:
        """An item that the model does not know is never scored as another. Where the key's rule allows, it has -1."""
        assert self.output is not None
        count, ids = column_counts(self.signature)[self.output], np.full(len(keys), -1)
        uses = Counter[tuple[str, str]]()
        is_lenient = self.key_rules.out_of_range in (OutOfRange.DROP, OutOfRange.FALLBACK)
        strict = replace(self.key_rules, out_of_range=OutOfRange.REJECT) if is_lenient else self.key_rules
        rules = ValueRules(self.signature.features[self.key], strict)
        for row, key in enumerate(keys):
            try:
                if not 0 <= (found := int(rules.convert(key, 0, uses) or 0)) < count:
                    raise IdOutOfRange(f"its id is {found}, and output {self.output!r} has columns 0 to {count - 1}")
                ids[row] = found
            except RequestError as error:
                if not is_lenient or (row == len(keys) - 1 and not may_be_none and ids.max() < 0):
                    hint = "" if is_lenient else f' (to leave such items out, give {self.key!r} out_of_range = "drop")'
                    raise ConfigError(f"{path}, row {row + 1}, {self.key}: {error}{hint}") from None
        return ids


class _Cells(Sequence[Word]):
    """A column whose cells become Python objects a part at a time. All at once would take far more memory."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        self.column = column

    def __len__(self) -> int:
        return len(self.column)

    def __getitem__(self, row: Any) -> Any:
        return self.column[row].as_py()

    def __iter__(self) -> Iterator[Word]:
        for start in range(0, len(self), PART_ROWS):
            yield from self.column.slice(start, PART_ROWS).to_pylist()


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


def _require_one(column: pa.ChunkedArray, path: str, key: str) -> pa.ChunkedArray:
    """The keys, out of any lists of one."""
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


def _add_stand_in(header: Header, parts: list[Rows], keys: Vocabulary, decoder: Decoder, rules: FeatureRules) -> None:
    """The item with the fallback id or, failing that, one with only the key's rule and the other features' defaults."""
    if rules.out_of_range not in (OutOfRange.FALLBACK, OutOfRange.DROP):
        return
    cell: object = []
    if rules.out_of_range is OutOfRange.FALLBACK:
        cell = fallback_key(decoder.signature.features[header.key], rules)
        header.stand_in = keys.find(word_of(cell, header.key, rules))
    if header.stand_in is None:
        with suppress(RequestError):  # a stored feature has no default, so an unknown key gets an error
            parts.append(decoder.decode_document({"instances": [{header.key: cell}]}).rows)
            header.stand_in = header.count
