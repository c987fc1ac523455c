"""Columns of text as the values that a request would send. An empty cell is missing, and a list is JSON."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from serrate.core.rows import Array, Ints
from serrate.core.signature import SparseFeature
from serrate.datafiles.csv_numbers import NumberColumn, marks_shown
from serrate.datafiles.rows import Failure
from serrate.errors import InvalidRequest, RequestError
from serrate.wire.decode import Decoder
from serrate.wire.parse import parse
from serrate.wire.request import Encoding

NO_NUMBER = pa.array(["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"])
_ARTEFACT = r'^="|^[0-9][.,][0-9]+E\+[0-9]{2}$|\x00|' + "\ufeff"
"""What a spreadsheet or an export may have made of a word."""
_LIST_START = r"""^[\[{]|^\(\s*["']"""
_SEPARATORS = r"[,;|\t\r\n]"
_PYTHON_WORD = r"'([^'\\]*)'"
_PYTHON_WORDS = re.compile(rf"\[\s*{_PYTHON_WORD}(\s*,\s*{_PYTHON_WORD})*\s*\]")  # as pandas writes a list


class Cells(NamedTuple):
    values: Array  # (rows,) numbers, or objects
    failures: dict[int, Failure]

    def at(self, rows: Ints) -> Array | list[Any]:
        """A request's column."""
        values = self.values[rows]
        return values.tolist() if values.dtype == object else values


class CellReader:
    """For one file. Most cells are read a column at a time, and only the unusual ones by Python."""

    def __init__(self, decoder: Decoder, names: Collection[str], delimiter: str = ",", key: str | None = None) -> None:
        """`names` are the features that come as text. The `key` has one value in a row, whatever the model takes."""
        self._spec, self._names, self._delimiter = decoder.spec, names, delimiter
        self._key = key or (self._spec.items.key if self._spec.items else None)
        self._marks = {name: set[str]() for name in names if not self._spec.rules[name].takes_words}
        """The decimal marks that each column of numbers has shown so far."""

    def read(self, table: pa.Table) -> dict[str, Cells]:
        raw = {name: table[name].combine_chunks() for name in self._names}
        texts = {name: pc.utf8_trim_whitespace(column) for name, column in raw.items()}
        for name, marks in self._marks.items():
            if not (self._is_whole(name) and self._may_be_list(name)):
                marks |= marks_shown(texts[name], {".", ","} - marks)
        return {
            name: self._numbers(name, text) if name in self._marks else self._words(name, text, raw[name])
            for name, text in texts.items()
        }

    def _numbers(self, name: str, texts: pa.Array) -> Cells:
        feature, column = self._spec.features[name], self._number_column(name)
        texts = pc.if_else(pc.is_in(texts, NO_NUMBER), None, texts)
        numbers = column.read_plain(texts)
        is_sparse = isinstance(feature, SparseFeature)  # whose arrays are of one id a row
        if (is_sparse or not column.may_be_list) and not numbers.null_count:
            return Cells(numbers.to_numpy(), {})
        values = np.full(len(texts), None, object)
        values[numbers.is_valid().to_numpy(zero_copy_only=False)] = numbers.drop_null().to_numpy()
        return _with_unusual(
            values, name, texts, pc.and_not(texts.is_valid(), numbers.is_valid()), partial(_number, column)
        )

    def _words(self, name: str, texts: pa.Array, raw: pa.Array) -> Cells:
        unusual = "|".join([_ARTEFACT, _LIST_START, *[_SEPARATORS] * self._may_be_list(name)])
        is_unusual = pc.or_(pc.match_substring_regex(texts, unusual), pc.not_equal(texts, raw))
        values = pc.if_else(pc.equal(texts, ""), None, texts).to_numpy(zero_copy_only=False)
        return _with_unusual(values, name, raw, is_unusual, partial(self._word, name))

    def _word(self, name: str, cell: str) -> Any:
        rules, text = self._spec.rules[name], cell.strip()
        words = _words_in(text)
        is_known = (
            rules.vocabulary is not None and not rules.base and rules.vocabulary.find_in_any_form(text) is not None
        )
        if words is not None and is_known:
            raise InvalidRequest(f"{text!r:.80} is both a list and a word of the vocabulary")
        if words is not None or is_known or not text:
            return (text or None) if words is None else words
        if text != cell and (rules.hash or text.startswith('"')):
            raise InvalidRequest(f"{cell!r:.80} has space around it, which may or may not be part of the word")
        if re.search(_ARTEFACT, text):
            raise InvalidRequest(
                f"{text!r:.80} looks like what an export made of a word; save the column as plain text"
            )
        if self._may_be_list(name) and re.search(f"{_LIST_START}|{_SEPARATORS}", text):
            advice = 'write it as JSON: ["red, blue"] is one word, and ["red", "blue"] two'
            raise InvalidRequest(f"{text!r:.80} may be one word or a list; {advice}")
        return text

    def _number_column(self, name: str) -> NumberColumn:
        """A file that shows no decimal mark has a point, unless its semicolons hint at a comma."""
        own, in_file = self._marks[name], set[str]().union(*self._marks.values())
        if not in_file and self._delimiter != ";":
            in_file = {"."}
        shown, usual = (next(iter(marks)) if len(marks) == 1 else None for marks in (own, in_file))
        return NumberColumn(self._is_whole(name), self._may_be_list(name), shown, usual)

    def _is_whole(self, name: str) -> bool:
        return "float" not in self._spec.features[name].dtype

    def _may_be_list(self, name: str) -> bool:
        feature = self._spec.features[name]
        if isinstance(feature, SparseFeature):
            return feature.max_length != 1 and name != self._key
        return name in self._spec.listed or feature.shape not in ((), (1,))


def _with_unusual(values: Array, name: str, texts: pa.Array, which: pa.Array, read: Callable[[str], Any]) -> Cells:
    """Reads the `texts` that the mask picks into `values`."""
    failures, rows = {}, pc.indices_nonzero(which)
    for row, text in zip(rows.to_numpy().tolist(), texts.take(rows).to_numpy(zero_copy_only=False), strict=True):
        try:
            values[row] = read(text)
        except RequestError as error:
            values[row], failures[row] = None, Failure.of(error, name)
    return Cells(values, failures)


def _number(column: NumberColumn, text: str) -> Any:
    """What is no number is left to the decoder, which says so."""
    if text[0] in "[{":
        if (value := _json(text)) is None:
            raise InvalidRequest(f"expected a number or a list in JSON, such as [4, 9]; found {text!r:.80}")
        if column.usual_mark == "," and not column.is_whole and "." not in text and re.search(r"\d,\d", text):
            raise InvalidRequest(f"a comma in {text!r:.80} may set off decimals; write a list as [1.5, 2]")
        return value
    number = column.read(text)
    return {"true": True, "false": False}.get(text.lower(), text) if number is None else number


def _words_in(text: str) -> Any:
    """None unless it is a list, or words with their weights."""
    value = _json(text) if text.startswith(("[", "{")) else None
    return re.findall(_PYTHON_WORD, text) if value is None and _PYTHON_WORDS.fullmatch(text) else value


def _json(text: str) -> Any:
    with suppress(msgspec.DecodeError, RecursionError):
        value = msgspec.json.decode(text)
        return parse(text.encode(), Encoding.JSON, 2) if type(value) is dict else value  # which refuses a repeated key
    return None
