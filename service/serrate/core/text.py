"""The one way from a file's bytes to its text. Only Unicode is read, since nothing in a file names a code page."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

from serrate.errors import ConfigError

UNDECODED = re.compile("[\udc80-\udcff]")


def unicode_form(start: bytes) -> str:
    """The encoding that a byte-order mark in the first four bytes names, or else UTF-8. It decodes without the mark."""
    found = json.detect_encoding(start)
    return found if found in ("utf-16", "utf-32") else "utf-8-sig"


def as_text(data: bytes, place: Path | str, strict: bool = True) -> str:
    """As `open_text`, and every line ends in LF. With `strict`, all of it must be Unicode."""
    with open_text(io.BytesIO(data), place, newline=None) as lines:
        text = lines.read()
    if strict and (found := UNDECODED.search(text)):
        raise not_unicode(place, text.count("\n", 0, found.start()) + 1)
    return text


@contextmanager
def open_text(file: IO[bytes], place: Path | str, newline: str | None = "") -> Iterator[IO[str]]:
    """A byte that is no UTF-8 becomes an `UNDECODED` character, which must never reach a value. The file stays open."""
    buffered = io.BufferedReader(cast(Any, file))
    text = io.TextIOWrapper(buffered, unicode_form(buffered.peek(4)), "surrogateescape", newline)
    try:
        yield text
    except UnicodeDecodeError:
        raise ConfigError(f"{place} starts as {text.encoding.upper()}, and is damaged or cut short") from None
    finally:
        text.detach().detach()


def not_unicode(place: Path | str, line: int) -> ConfigError:
    """It quotes nothing, since the line may be an API key."""
    advice = 'save the file as UTF-8 (in Excel, "CSV UTF-8")'
    return ConfigError(f"{place}, line {line}: this is not UTF-8, and serrate guesses no code page; {advice}")
