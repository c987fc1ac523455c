"""How errors quote a caller's text: escaped, cut short, and with the nearest right name."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

from serrate.errors import InvalidRequest

LONGEST = 80


def shown(value: object) -> str:
    """A value from a request, as a message names it."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        return repr(value[:LONGEST]) + "..." * (len(value) > LONGEST)
    if isinstance(value, int) and value.bit_length() > 128:
        return "a huge integer"
    if isinstance(value, int | float):
        return str(value)
    if isinstance(value, list | tuple):
        return f"a list of {len(value)}"
    return "an object" if isinstance(value, dict) else f"a value of type {type(value).__name__}"


def below(path: str, key: object) -> str:
    """The path of a key that the caller chose."""
    name = key if isinstance(key, str) and key.isprintable() and 0 < len(key) <= LONGEST else shown(key)
    return f"{path}.{name}" if path else name


def nearest(name: object, known: Collection[str]) -> str:
    """The end of a sentence about an unknown name."""
    close = difflib.get_close_matches(name[:LONGEST], known, n=1, cutoff=0) if isinstance(name, str) else []
    return f"; did you mean {close[0]!r}?" if close else ""


def require_known_fields(found: Mapping[Any, Any], known: Collection[str], path: str) -> None:
    for key in found:
        if key not in known:
            raise InvalidRequest(f"unknown field {shown(key)}{nearest(key, known)}", below(path, key))
