"""Gives a type to a CSV column that is no feature, so that no model says what it holds."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from serrate.datafiles.csv_cells import NO_NUMBER

_INTEGER = r"[+-]?(0|[1-9][0-9]*)"  # so that a code such as 007 stays text


def typed_attribute(column: pa.ChunkedArray, delimiter: str, is_text: bool = False) -> pa.Array:
    """The first of these that every cell is: truth values, numbers, ISO times, JSON lists. An empty cell is null.

    So is `NA`, but among strings.
    """
    texts = pc.utf8_trim_whitespace(column.combine_chunks())
    texts = pc.if_else(pc.equal(texts, ""), None, texts)
    if texts.null_count == len(texts):
        return pa.nulls(len(texts))
    given = pc.if_else(pc.is_in(texts, NO_NUMBER), None, texts)
    if is_text or given.null_count == len(given) or (delimiter == ";" and _may_be_thousands(given)):
        return texts
    mark = "," if delimiter == ";" and not _all(given, r"[^,]*") else r"\."
    readings: list[tuple[str, Callable[[pa.Array], Any]]] = [
        ("(?i)true|false", lambda own: pc.equal(pc.utf8_lower(own), "true")),
        (_INTEGER, lambda own: pc.utf8_ltrim(own, "+").cast(pa.int64())),
        (_INTEGER, lambda own: pc.utf8_ltrim(own, "+").cast(pa.uint64())),
        (
            rf"{_INTEGER}({mark}[0-9]+)?([eE][+-]?[0-9]+)?",
            lambda own: pc.replace_substring(own, ",", ".").cast(pa.float64()),
        ),
        (r"[0-9]{4}-[0-9]{2}-[0-9]{2}.*", lambda own: own.cast(pa.timestamp("us"))),
        (r"[0-9]{4}-[0-9]{2}-[0-9]{2}.*", lambda own: own.cast(pa.timestamp("us", "UTC"))),
        (r"(?s)\[.*\]", lambda own: pa.array([cell and msgspec.json.decode(cell) for cell in own.to_pylist()])),
    ]
    for pattern, read in readings:
        with suppress(pa.ArrowException, msgspec.DecodeError, OverflowError):
            if _all(given, pattern):
                return read(given)
    return texts


def _may_be_thousands(texts: pa.Array) -> bool:
    """As with 1.200, where no other number shows that the mark sets off decimals."""
    return not _all(texts, _INTEGER) and _all(texts, rf"{_INTEGER}|[+-]?[1-9][0-9]{{0,2}}[.,][0-9]{{3}}")


def _all(texts: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(texts, f"^(?:{pattern})$")).as_py())
