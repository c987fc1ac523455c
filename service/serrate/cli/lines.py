"""A stream of JSON Lines, cut into lines in bounded memory, and what kind of thing each line is."""

import codecs
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import msgspec

from serrate.core.text import unicode_form
from serrate.errors import ConfigError, InvalidRequest, MalformedBody, TooLarge
from serrate.wire.document import FIELDS
from serrate.wire.parse import parse
from serrate.wire.request import Encoding

READ_BYTES = 2**20
_NO_LINES = {b"PAR1": ("Parquet", ".parquet"), b"\x1f\x8b": ("gzip", ".gz")}

_parse_keys = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Line(NamedTuple):
    number: int
    text: bytes | None  # None where it was too long to keep


def read_lines(read: Callable[[int], bytes], max_bytes: int) -> Iterator[list[Line]]:
    """The whole lines that each `read` brings, so that a slow writer gets its answers as it goes."""
    number, start = 1, bytearray()  # of the line that is not whole yet
    for chunk in _as_utf8(read):
        *texts, rest = chunk.split(b"\n")
        if texts:
            texts[0], start = bytes(start) + texts[0], bytearray()
            yield [_line(at, text, max_bytes) for at, text in enumerate(texts, number)]
            number += len(texts)
        if len(start) <= max_bytes:
            start += rest
    if start:
        yield [_line(number, bytes(start), max_bytes)]


def _as_utf8(read: Callable[[int], bytes]) -> Iterator[bytes]:
    """A byte that is not UTF-8 stays as it is, and fails only its own line."""
    chunk = b""
    while len(chunk) < 4 and b"\n" not in chunk and (more := read(READ_BYTES)):
        chunk += more
    for start, (kind, suffix) in _NO_LINES.items():
        if chunk.startswith(start):
            raise ConfigError(f"the input is {kind}; give it as a file whose name ends in {suffix}")
    decoder = codecs.getincrementaldecoder(encoding := unicode_form(chunk))("surrogateescape")
    try:
        while chunk:
            yield decoder.decode(chunk).encode(errors="surrogateescape")
            chunk = read(READ_BYTES)
        yield decoder.decode(b"", final=True).encode(errors="surrogateescape")
    except UnicodeError:
        raise ConfigError(f"the input starts as {encoding.upper()}, and is damaged or cut short") from None


def _line(number: int, text: bytes, max_bytes: int) -> Line:
    return Line(number, None if len(text) > max_bytes else text.strip())


def is_row(text: bytes, features: Collection[str]) -> bool:
    """False for a whole request. Raises a `RequestError` unless `text` is exactly one JSON object.

    A feature may be called `instances` or `inputs`, so a line that has one is a request only if no row could look so.
    """
    try:
        keys = _parse_keys(text)
        if "instances" not in keys and "inputs" not in keys:
            return not {"items", "top_k"} <= keys.keys() - set(features)
        if any(field in keys and field not in features for field in FIELDS):
            return False
        instances, inputs = (msgspec.json.decode(keys.get(field, b"null")) for field in ("instances", "inputs"))
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"a line is a JSON object, either a row or a request: {error}") from None
    except (msgspec.DecodeError, ValueError) as error:
        try:
            parse(text, Encoding.JSON, 200)
        except MalformedBody as named:
            if named.path:
                raise
        raise MalformedBody(f"the line is not valid JSON: {error}") from None
    except RecursionError:
        raise TooLarge("the line is nested too deeply") from None
    return not (_holds_rows(instances) or _holds_columns(inputs))


def _holds_rows(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def _holds_columns(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() not in ({"values"}, {"values", "weights"})
