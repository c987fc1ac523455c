"""The one way from a file's bytes to its text. Only Unicode is read, since nothing in a file names a code page."""

import io
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

from serrate.errors import ConfigError


def unicode_form(start: bytes) -> str:
    """The encoding that a byte-order mark in the first four bytes names, or else UTF-8. It decodes without the mark."""
    found = json.detect_encoding(start)
    return found if found in ("utf-16", "utf-32") else "utf-8-sig"


def as_text(data: bytes, place: Path | str) -> str:
    """As `open_text`, and every line ends in LF."""
    with open_text(io.BytesIO(data), place, newline=None) as lines:
        return "".join(lines)


@contextmanager
def open_text(
    file: IO[bytes], place: Path | str, newline: str | None = ""
) -> Iterator[Iterator[str]]:
    """Its lines, which raise `ConfigError` at the first that is no Unicode. It leaves the file open."""
    buffered = io.BufferedReader(cast(Any, file))
    text = io.TextIOWrapper(buffered, unicode_form(buffered.peek(4)), "surrogateescape", newline)
    try:
        yield _valid_lines(text, place)
    except UnicodeDecodeError:
        raise ConfigError(f"{place} starts as {text.encoding.upper()}, and is damaged or cut short") from None
    finally:
        text.detach().detach()


def _valid_lines(lines: Iterable[str], place: Path | str) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        try:
            line.encode()
        except UnicodeEncodeError as error:
            raise ConfigError(  # it quotes nothing, since the line may be an API key
                f"{place}, line {number}: character {error.start + 1} is not UTF-8, and serrate guesses no code page; "
                'save the file as UTF-8 (in Excel, "CSV UTF-8")'
            ) from None
        yield line
