"""CSV as spreadsheets save it. Every cell is read as text, so that no guess at a type can change an id."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from serrate.core.bounds import Feature
from serrate.core.rules import FeatureRules
from serrate.core.signature import DenseFeature, SparseFeature
from serrate.errors import ConfigError, InvalidRequest

BLOCK_BYTES = 4 << 20
NO_NUMBER = pa.array(["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"])
_WHOLE = re.compile(r"([+-]?[0-9]{1,20})|([+-]?[0-9]{1,15})\.0*")  # not 1.2E+15, which has lost its digits
_DECIMAL = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


def read_csv(path: Path) -> Iterator[pa.Table]:
    """Its delimiter is the one that its header has most of. A column with no name is left out."""
    with pa.input_stream(path) as stream:
        head = stream.read(BLOCK_BYTES).splitlines()[:2] or [b""]
    skipped = int(len(head) > 1 and b"sep=" in head[0][:8])  # Excel's hint
    try:
        header = head[skipped].decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8; save it as CSV UTF-8") from None
    delimiter = max(",;\t", key=header.count)
    names = [name.strip() for name in next(csv.reader([header], delimiter=delimiter, skipinitialspace=True), [])]
    if not any(names):
        raise ConfigError(f"{path} has no header; its first line must name the columns")
    numbers = list(map(str, range(len(names))))
    options = (
        pa.csv.ReadOptions(use_threads=False, block_size=BLOCK_BYTES, skip_rows=skipped + 1, column_names=numbers),
        pa.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=len(names) > 1,
            invalid_row_handler=_skip_if_blank,
        ),
        pa.csv.ConvertOptions(column_types=dict.fromkeys(numbers, pa.string())),
    )
    named = [at for at, name in enumerate(names) if name]
    try:
        for batch in pa.csv.open_csv(path, *options):
            yield pa.table(batch).select(named).rename_columns([names[at] for at in named])
    except pa.ArrowInvalid as error:
        raise ConfigError(f"{path}: {error}{'; save it as CSV UTF-8' * ('UTF8' in str(error))}") from None


def from_text(column: pa.ChunkedArray, feature: Feature, rules: FeatureRules) -> Any:
    """A request's column. An empty cell is missing, a list is JSON, and what is no number is left to the decoder."""
    holds_lists = isinstance(feature, SparseFeature) or bool(feature.shape)
    if rules.takes_words:
        texts = (trimmed := pc.utf8_trim_whitespace(column)).to_pylist()  # no word of a vocabulary has space around it
        if rules.hash and (row := pc.index(pc.equal(trimmed, column), False).as_py()) >= 0:
            message = f"{column[row].as_py()!r:.80} has space around it, which would change its hash"
            raise InvalidRequest(message, f"inputs.{feature.name}[{row}]")
        return [
            _parsed(text) if holds_lists and text.startswith(('["', "['", "[]")) else text or None for text in texts
        ]
    column = pc.utf8_trim_whitespace(column)
    column = pc.if_else(pc.is_in(column, NO_NUMBER), None, column)
    whole = "int" in feature.dtype
    if feature.dtype != "bool" and not pc.any(pc.match_substring(column, "x", ignore_case=True)).as_py():  # as in 0x10
        with suppress(pa.ArrowInvalid):
            numbers = column.cast(pa.int64() if whole else pa.float64())
            scalar = not isinstance(feature, DenseFeature) or feature.shape in ((), (1,))
            return numbers.to_numpy() if scalar and not numbers.null_count else numbers.to_pylist()
    return [text and _number(text, whole) for text in column.to_pylist()]


def _skip_if_blank(row: Any) -> str:
    return "error" if row.text.strip() else "skip"


def _number(text: str, whole: bool) -> Any:
    if found := _WHOLE.fullmatch(text):
        return int(found[1] or found[2])
    if not whole and _DECIMAL.fullmatch(text):
        return float(text)
    return _parsed(text) if text[0] in "[{" else {"true": True, "false": False}.get(text.lower(), text)


def _parsed(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return [[text]]  # which no feature takes, so the error shows it
