"""A vocabulary's file: a word on each line, and the first has id 0."""

import re
from pathlib import Path

from serrate.core.config_files.source import ConfigSource
from serrate.core.text import as_text
from serrate.core.vocabulary import Vocabulary, bits_of, hex_bits_of, key_of, table_of
from serrate.errors import ConfigError

_NO_TEXT = re.compile(r"[\0\ufeff\ufffe]")
"""Left by a failed write, by UTF-16 with no byte-order mark, or by joining files that each began with one."""
_QUOTED_CELL = re.compile(r'"([^"]|"")*"')


def read_vocabulary(source: ConfigSource, name: str, base: int | None) -> Vocabulary:
    """With a `base`, the words are integers."""
    return Vocabulary(table_of(_keys(source.read(name), source.place(name), base), base is not None))


def _keys(data: bytes, path: Path, base: int | None) -> list[bytes]:
    """Whatever might shift an id or hide a word is refused."""
    text = as_text(data, path)
    if found := _NO_TEXT.search(text):
        number, what = text.count("\n", 0, found.start()) + 1, "a NUL" if found[0] == "\0" else "a byte-order mark"
        raise ConfigError(f"{path}, line {number}: it has {what}, which no word does; save the file as UTF-8")
    end = text.find("\n", len(text.rstrip()))  # blank lines at the end shift nothing
    lines = (text if end < 0 else text[:end]).split("\n")
    if len(lines) > 1 and all(line.endswith(" ") for line in lines):  # what wrote them put it there
        lines = [line[:-1] for line in lines]
    _refuse_csv(lines, path)
    keys = []
    for number, line in enumerate(lines, 1):
        if not line or line != line.strip() or "\t" in line:
            message = f"expected one word, with no tab and no space around it; found {line!r:.80}"
            raise ConfigError(f"{path}, line {number}: {message}")
        word = line if base is None else hex_bits_of(line) if base == 16 else bits_of(line)
        if word is None:
            raise ConfigError(f"{path}, line {number}: expected a 64-bit integer in base {base}; found {line!r:.80}")
        keys.append(key_of(word))
    if len(set(keys)) < len(keys):
        firsts: dict[bytes, int] = {}
        for number, key in enumerate(keys, 1):
            if (first := firsts.setdefault(key, number)) != number:
                raise ConfigError(f"{path}, line {number}: {lines[number - 1]!r:.80} is also on line {first}")
    return keys


def _refuse_csv(lines: list[str], path: Path) -> None:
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
        if len(lines) > 1 and all(mark in line for line in lines):
            firsts, lasts = [line.partition(mark)[0] for line in lines], [line.rpartition(mark)[2] for line in lines]
            if _is_empty_or_counts(firsts[1:]) or _is_empty_or_counts(lasts[1:]):  # the first line may be a header
                raise ConfigError(
                    f"{path} has a second column, as in {lines[1]!r:.80}; write only the words, with no header"
                )


def _is_empty_or_counts(cells: list[str]) -> bool:
    counts = ([str(at) for at in range(start, start + len(cells))] for start in (0, 1, 2))
    return not any(cells) or (len(cells) > 1 and cells in counts)
