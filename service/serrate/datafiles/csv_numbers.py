"""Numbers as spreadsheets spell them. A text with two readings has none."""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from serrate.errors import InvalidRequest

# Arrow tries these on whole columns.
_PLAIN_WHOLE = r"^-?[0-9]{1,18}$"
_PLAIN_DECIMAL = r"^-?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"
_TWO_READINGS = r"^[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}$"

EXACT_DIGITS = 15
"""A spreadsheet keeps no more."""
_MINUS = "\N{MINUS SIGN}"
_NUMBER_START = re.compile(r"[+-]?[.,]?[0-9]")


def _spelling(mark: str, other: str) -> str:
    """With that decimal mark. Thousands may be set off by the other mark, a space or an apostrophe."""
    grouped = "|".join(f"[1-9][0-9]{{0,2}}(?:[{gap}][0-9]{{3}}){{1,9}}" for gap in (other, "'", " \xa0\u202f"))
    decimals = f"(?:[{mark}](?P<fraction>[0-9]*))?(?P<exponent>[eE][+-]?[0-9]+)?"
    return f"^(?P<whole>[+-]?(?:[0-9]{{0,99}}|{grouped})){decimals}$"


_SPELLINGS = {".": re.compile(_spelling(".", ",")), ",": re.compile(_spelling(",", "."))}


def marks_shown(column: pa.Array, marks: Collection[str]) -> set[str]:
    """Those of `marks` that some number in the column can only have as its decimal mark."""
    if not _holds(column, "".join(marks)):
        return set()
    shown, texts = set(), column.filter(pc.match_substring_regex(column, r"^[^\[{].*[.,]|^[.,]"))
    for mark in marks:
        fitting = texts.filter(pc.match_substring_regex(texts, _SPELLINGS[mark].pattern))
        if len(fitting) and not pc.all(pc.match_substring_regex(fitting, _TWO_READINGS)).as_py():
            shown.add(mark)
    return shown


def _holds(column: pa.Array, characters: str) -> bool:
    """Whether a text may have any of them. It searches the column's bytes as one run, which is far quicker."""
    data = column.buffers()[2].to_pybytes()
    return any(character in data for character in characters.encode())


class NumberColumn(NamedTuple):
    is_whole: bool
    may_be_list: bool
    shown_mark: str | None
    """The decimal mark that the column itself has shown. Only that makes the other mark one for thousands."""
    usual_mark: str | None
    """The decimal mark of the rest of its file."""

    def read_plain(self, texts: pa.Array) -> pa.Array:
        """Those that Arrow reads rightly. The others are null."""
        kind, has_point = pa.int64() if self.is_whole else pa.float64(), "." in (self.shown_mark, self.usual_mark)
        if not _holds(texts, "[xXnN" + "." * (not has_point)):  # Arrow would take 0x10, inf and nan
            with suppress(pa.ArrowInvalid):
                return texts.cast(kind)
        is_plain = pc.match_substring_regex(texts, _PLAIN_WHOLE if self.is_whole else _PLAIN_DECIMAL)
        if not has_point:
            is_plain = pc.and_not(is_plain, pc.match_substring_regex(texts, _TWO_READINGS))
        return pc.if_else(is_plain, texts, None).cast(kind)

    def read(self, text: str) -> int | float | None:
        """None where it is no number."""
        spelled = text.replace(_MINUS, "-")
        if not _NUMBER_START.match(spelled):
            return None
        readings = {mark: found for mark, spelling in _SPELLINGS.items() if (found := spelling.match(spelled))}
        if not readings:
            return None
        if self.may_be_list and ("," in text or " " in text):
            raise InvalidRequest(f"{text!r:.80} may be one number or a list; write a list in brackets, as [4, 9]")
        is_plain = len(readings) == 1 or not ("." in text or "," in text)
        reading = next(iter(readings.values())) if is_plain else readings[self._mark_for(text)]
        whole, fraction, exponent = re.sub(r"[^0-9-]", "", reading["whole"]), reading["fraction"], reading["exponent"]
        if fraction is None and exponent is None:
            return int(whole)
        number = float(f"{whole}.{fraction or 0}{exponent or ''}")
        if self.is_whole and _has_lost_digits(number, whole + (fraction or "")):
            raise InvalidRequest(f"expected every digit of an id, found {text!r:.80}; format the column as text")
        return number

    def _mark_for(self, text: str) -> str:
        if self.shown_mark:
            return self.shown_mark
        if self.usual_mark and self.usual_mark in text:
            return self.usual_mark
        raise InvalidRequest(
            f"the mark in {text!r:.80} may set off decimals or thousands, and its column does not show which; "
            "save the numbers with a decimal point and no thousands separator, in a file with commas"
        )


def _has_lost_digits(number: float, digits: str) -> bool:
    """1.2E+11 is how a spreadsheet shows 123456789012, and then saves it."""
    return abs(number) >= 10.0 ** min(EXACT_DIGITS, len(digits.lstrip("-0")))
