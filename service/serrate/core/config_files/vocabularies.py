"""A vocabulary's file: a word on each line, and the first has id 0."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from serrate.core.config_files.source import ConfigSource
from serrate.core.text import as_text
from serrate.core.vocabulary import PackedKeys, Vocabulary, bits_of, hex_bits_of, key_of
from serrate.errors import ConfigError

_NO_TEXT = re.compile(r"[\0\ufeff\ufffe]")
"""Left by a failed write, by UTF-16 with no byte-order mark, or by joining files that each began with one."""
_QUOTED_CELL = re.compile(r'"([^"]|"")*"')
_CHUNK_CHARACTERS = 1 << 16


def read_vocabulary(source: ConfigSource, name: str, base: int | None) -> Vocabulary:
    """With a `base`, the words are integers."""
    return Vocabulary(_distinct_keys(source, name, base).table(base is not None))


class _Lines:
    """A text's lines, split a few at a time: a list of millions would take many times the text's memory."""

    def __init__(self, text: str) -> None:
        end = text.find("\n", len(text.rstrip()))  # blank lines at the end shift nothing
        self._text, self._end = text, len(text) if end < 0 else end
        self.count = text.count("\n", 0, self._end) + 1
        self._has_spaces = False
        self._has_spaces = self.count > 1 and all(line.endswith(" ") for line in self)  # what wrote them put it there

    def __iter__(self) -> Iterator[str]:
        start = 0
        while start <= self._end:
            found = self._text.find("\n", start + _CHUNK_CHARACTERS, self._end)
            lines = self._text[start : (end := self._end if found < 0 else found)].split("\n")
            yield from (line[:-1] for line in lines) if self._has_spaces else lines
            start = end + 1

    def at(self, index: int) -> str:
        return next(islice(self, index, None))


def _distinct_keys(source: ConfigSource, name: str, base: int | None) -> PackedKeys:
    """Whatever might shift an id or hide a word is refused."""
    text = as_text(source.read(name), path := source.place(name))
    if found := _NO_TEXT.search(text):
        number, what = text.count("\n", 0, found.start()) + 1, "a NUL" if found[0] == "\0" else "a byte-order mark"
        raise ConfigError(f"{path}, line {number}: it has {what}, which no word does; save the file as UTF-8")
    _refuse_csv(lines := _Lines(text), path)
    keys = PackedKeys(_keys(lines, path, base))
    if repeat := keys.first_repeat():
        again, first = repeat
        raise ConfigError(f"{path}, line {again + 1}: {lines.at(again)!r:.80} is also on line {first + 1}")
    return keys


def _keys(lines: _Lines, path: Path, base: int | None) -> Iterator[bytes]:
    for number, line in enumerate(lines, 1):
        if not line or line != line.strip() or "\t" in line:
            message = f"expected one word, with no tab and no space around it; found {line!r:.80}"
            raise ConfigError(f"{path}, line {number}: {message}")
        word = line if base is None else hex_bits_of(line) if base == 16 else bits_of(line)
        if word is None:
            raise ConfigError(f"{path}, line {number}: expected a 64-bit integer in base {base}; found {line!r:.80}")
        yield key_of(word)


def _refuse_csv(lines: _Lines, path: Path) -> None:
    """What a spreadsheet or pandas adds around a word would make it another, which no request has."""
    if all(len(line) > 1 and line[0] == line[-1] == '"' for line in lines):
        raise ConfigError(f"{path}: every line is in quotes, as in a CSV; write the words without them")
    quoted = {number: line for number, line in enumerate(lines, 1) if '"' in line}
    if all(map(_QUOTED_CELL.fullmatch, quoted.values())):  # a CSV has no quote but in such a cell
        for number, line in quoted.items():
            if re.search('[,;"]', line[1:-1]):
                raise ConfigError(
                    f"{path}, line {number}: {line!r:.80} is in quotes, as in a CSV; write it without them"
                )
    for mark in ",;":
        has_columns = lines.count > 1 and all(mark in line for line in lines)
        if has_columns and any(_is_empty_or_counts(lines, mark, column) for column in (0, -1)):
            raise ConfigError(
                f"{path} has a second column, as in {lines.at(1)!r:.80}; write only the words, with no header"
            )


def _is_empty_or_counts(lines: _Lines, mark: str, column: int) -> bool:
    def cells() -> Iterator[str]:
        return (line.split(mark)[column] for line in islice(lines, 1, None))  # the first line may be a header

    counts = (all(cell == str(at) for at, cell in enumerate(cells(), start)) for start in (0, 1, 2))
    return not any(cells()) or (lines.count > 2 and any(counts))
