"""CSV as people and spreadsheets save it, into columns of text, so that no guess at a type can change an id."""

import csv
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from serrate.core.text import UNDECODED, not_unicode
from serrate.datafiles.formats import format_of
from serrate.errors import ConfigError

DELIMITERS = ",;\t|"
TITLE_LINES = 100
"""The header is looked for among so many lines."""
LONGEST_CELL = 16 << 20
_QUOTE_ADVICE = 'put a cell that has a quote in quotes, and double its own: "12"" single"'
_DELIMITER_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_LIST = re.compile(r"\s*\[.*\]\s*", re.DOTALL)
_NUMBER = re.compile(r"\s*-?[0-9.]+\s*")


class CsvFile:
    """Its header is the line that names most of the `known` columns. What stands above that is a title."""

    def __init__(self, text: Iterator[str], place: Path | str, known: Collection[str]) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
        self._place, head = place, list(islice(text, TITLE_LINES))
        if any("\0" in line for line in head[:1]):
            raise ConfigError(f"{place} is no text, or is UTF-16 with no byte-order mark; save it as CSV UTF-8")
        self._title_lines, self.delimiter = _find_header(head, place, known)
        is_spaced = all(name.startswith(" ") for name in head[self._title_lines].split(self.delimiter)[1:] or [""])
        lines = chain(head[self._title_lines :], text)
        self._reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=is_spaced, strict=True)
        self._header = [name.strip() for name in next(self._records())]
        if UNDECODED.search("".join(self._header)):
            raise not_unicode(place, self._title_lines + 1)
        self.names = list(filter(None, self._header))
        """A column with no name, such as the index that pandas writes, is left out."""

    def blocks(self, rows: int, names: Collection[str]) -> Iterator[pa.Table]:
        """Those columns of that many rows, without the empty rows. The other columns may be in any code page.

        Raises `ConfigError` where cells or rows can't be told apart.
        """
        places = [at for at, name in enumerate(self._header) if name in names]
        records = self._rows()
        while numbered := list(islice(records, rows)):
            try:
                cells = pa.array([record for _, record in numbered], pa.list_(pa.large_string()))
                columns = [pc.list_element(cells, at).cast(pa.string()) for at in places]
            except UnicodeEncodeError:
                for line, _ in (row for row in numbered if any(UNDECODED.search(row[1][at]) for at in places)):
                    raise not_unicode(self._place, self._title_lines + line) from None
                columns = [pa.array([record[at] for _, record in numbered], pa.string()) for at in places]
            yield pa.table(columns, [self._header[at] for at in places])

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each with its line. All have the same number of empty cells at their end, whatever the header has."""
        named, width = max(at for at, name in enumerate(self._header) if name) + 1, 0
        for record in self._records():
            if not (record and record[0].strip()) and _is_empty(record, len(self._header)):
                continue
            width = width or max(len(record), named)
            if len(record) != width or (width > len(self._header) and "".join(record[len(self._header) :]).strip()):
                expected = len(self._header) if len(record) == width else width
                found = f"found {len(record)} in {self.delimiter.join(record)!r:.80}"
                advice = f"a cell that holds {self.delimiter!r} needs quotes around it"
                raise self._error(self._reader.line_num, f"expected {expected} cells, {found}; {advice}")
            yield self._reader.line_num, record

    def _records(self) -> Iterator[list[str]]:
        reader = self._reader
        line = reader.line_num + 1
        try:
            for record in reader:
                if reader.line_num > line and self._swallows_rows(record):
                    last = self._title_lines + reader.line_num
                    cause = f"a quote here closes on line {last}, and the lines between look like rows of their own"
                    raise self._error(line, f"{cause}; {_QUOTE_ADVICE}")
                line = reader.line_num + 1
                yield record
        except csv.Error:
            raise self._error(line, f"a quote opens a cell, and none closes it at its end; {_QUOTE_ADVICE}") from None

    def _swallows_rows(self, record: list[str]) -> bool:
        """Whether a record of several lines may as well be several rows, between two stray quotes."""
        cells = [cell if re.search(r"[\r\n]", cell) and not _LIST.fullmatch(cell) else "" for cell in record]
        lines = [line for line in re.split(r"[\r\n]", self.delimiter.join(cells)) if line.strip(" ")]
        return len(lines) > 1 and all(line.count(self.delimiter) == len(record) - 1 for line in lines)

    def _error(self, line: int, message: str) -> ConfigError:
        return ConfigError(f"{self._place}, line {self._title_lines + line}: {message}")


def columns_called(wanted: Iterable[str], names: list[str]) -> dict[str, list[str]]:
    """The columns that each wanted name may mean: its own or, failing that, those that differ in case or spaces."""
    wanted = list(wanted)
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(_folded(name), []).append(name)
    found = {name: alike.get(_folded(name), []) for name in wanted}
    return {
        name: [column for column in columns if (column == name if name in names else column not in wanted)]
        for name, columns in found.items()
    }


def _folded(name: str) -> str:
    return "_".join(unicodedata.normalize("NFKC", name).casefold().split())


def _find_header(head: list[str], place: Path | str, known: Collection[str]) -> tuple[int, str]:
    """The number of lines above it, and the delimiter. Where no line names a known column, it is the first."""
    hint = _DELIMITER_HINT.fullmatch(head[0]) if head else None  # Excel's
    by_name = "\t" * (format_of(Path(place)).kind != "csv")  # it wins a tie, as in a file of one column
    delimiters, folded = hint[1] if hint else by_name + DELIMITERS, set(map(_folded, known))
    lines = [at for at, line in enumerate(head) if line.strip(f'{delimiters}" \r\n') and not (hint and at == 0)]
    if not lines:
        raise ConfigError(f"{place} has no header; a line at its top must name the columns")

    def fit(at: int, delimiter: str) -> tuple[int, int, int]:
        cells = _cells(head[at], delimiter)
        return len(folded.intersection(map(_folded, cells))), -at, len(cells)

    at, delimiter = max(((at, each) for at in lines for each in delimiters), key=lambda found: fit(*found))
    names, above = _cells(head[at], delimiter), _cells(head[at - 1], delimiter) if at else []
    if len(above) == len(names) and any(
        _folded(name) in folded and _NUMBER.fullmatch(cell) for name, cell in zip(names, above, strict=True)
    ):
        raise ConfigError(f"{place}, line {at + 1}: the header has rows above it; move it to the top")
    return at, delimiter


def _cells(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return []


def _is_empty(record: list[str], columns: int) -> bool:
    """In a file of one column, `""` is a row whose value is missing."""
    return not "".join(record).strip() and (columns > 1 or record != [""])
