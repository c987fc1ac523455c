"""A body into Python's values, or an error that says why it is not JSON or msgpack."""

import re
from typing import Any

import msgspec

from serrate.errors import InvalidRequest, MalformedBody, TooLarge
from serrate.wire.request import Encoding
from serrate.wire.skim import path_at
from serrate.wire.wording import below

FAULTY_BYTE = re.compile(r"\(byte (\d+)\)$")
NOT_FINITE = re.compile(rb"NaN|-?Infinity")  # as Python's `json.dumps` writes them


def parse(body: bytes, encoding: Encoding, kind: Any, max_depth: int) -> Any:
    name, codec = ("JSON", msgspec.json) if encoding is Encoding.JSON else ("msgpack", msgspec.msgpack)
    try:
        return codec.decode(body, type=kind)
    except RecursionError:
        raise too_deep(max_depth) from None
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"the body holds a value that can't be read: {error}") from None
    except (msgspec.DecodeError, ValueError, TypeError, OverflowError) as error:
        if encoding is Encoding.JSON and (named := not_finite(body, error)):
            raise named from None
        raise MalformedBody(f"the body is not valid {name}: {error}" if body else "the body is empty") from None


def too_deep(max_depth: int) -> TooLarge:
    return TooLarge(f"the body is nested too deeply; the limit is {max_depth} levels")


def not_finite(text: bytes, error: Exception) -> MalformedBody | None:
    """The error to give in place of msgspec's, if that one stopped at NaN or an infinity."""
    if not (faulty := FAULTY_BYTE.search(str(error))):
        return None
    at = int(faulty[1])
    if not (word := NOT_FINITE.match(text, max(0, at - 1)) or NOT_FINITE.match(text, at)):
        return None
    path = ""
    for step in path_at(text, word.start()):
        path = f"{path}[{step}]" if isinstance(step, int) else below(path, step)
    place = f"{path or 'the body'} is {word[0].decode()}"
    return MalformedBody(f"{place}, which JSON does not have; send a finite number", path or None)
