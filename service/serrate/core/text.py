"""The one way from a file's bytes to its text."""

import io
import json
import logging
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO

from serrate.errors import ConfigError

log = logging.getLogger(__name__)

GUESS = "cp1252"
"""What Excel and Notepad write in Western Europe and the Americas, unless they are asked for Unicode."""
BLOCK_CHARACTERS = 1 << 20
_GARBLED = re.compile(r"\ufffd|[^\0-\x7f]{4}|[À-ÿ]{3}")  # Western words have few accents in a row
_GUESSED_WORD = re.compile(r"\w{0,20}[^\0-\x7f]\w{0,20}")


def unicode_form(start: bytes) -> str:
    """The encoding that a byte-order mark in the first four bytes names, or else UTF-8. It decodes without the mark."""
    found = json.detect_encoding(start)
    return found if found in ("utf-16", "utf-32") else "utf-8-sig"


def as_text(data: bytes, place: Path | str, has_words: bool = False) -> str:
    """As `open_text`, and every line ends in LF."""
    with open_text(io.BytesIO(data), place, has_words, newline=None) as text:
        return text.read()


def open_text(
    file: IO[bytes], place: Path | str, has_words: bool, newline: str | None = ""
) -> AbstractContextManager[IO[str]]:
    """Unicode, or else Windows-1252. It reads the file through beforehand, and raises `ConfigError` if it is neither.

    Nothing in a file proves that it is Windows-1252. So if it `has_words` that scores depend on, a warning shows one.
    """
    encoding = unicode_form(file.read(4))
    try:
        with _from_start(file, encoding) as text:
            while text.read(BLOCK_CHARACTERS):
                pass
    except UnicodeError:
        if encoding != "utf-8-sig":
            raise ConfigError(f"{place} starts as {encoding.upper()}, and is damaged or cut short") from None
        word, encoding = _first_guessed_word(file, place), GUESS
        if has_words:
            advice = "if that is wrong, so are the scores: save the file as UTF-8"
            log.warning("%s is not UTF-8, so it is read as Windows-1252, which gives %r; %s", place, word, advice)
    return _from_start(file, encoding, newline)


def _first_guessed_word(file: IO[bytes], place: Path | str) -> str:
    """Refuses a file that Windows-1252 would garble: one that is partly UTF-8, or is in another script."""
    word = ""
    with _from_start(file, "latin-1") as lines:
        for number, line in enumerate(lines, 1):
            if line.isascii():
                continue
            guess = (data := line.encode("latin-1")).decode(GUESS, "replace")
            if not data.decode(errors="ignore").isascii() or _GARBLED.search(guess):
                message = "the file is neither all UTF-8 nor all Windows-1252; save it as UTF-8"
                raise ConfigError(f"{place}, line {number}: {message}")
            word = word or _GUESSED_WORD.findall(guess)[0]
    return word


@contextmanager
def _from_start(file: IO[bytes], encoding: str, newline: str | None = None) -> Iterator[IO[str]]:
    """It leaves the file open."""
    file.seek(0)
    text = io.TextIOWrapper(file, encoding, newline=newline)
    try:
        yield text
    finally:
        text.detach()
