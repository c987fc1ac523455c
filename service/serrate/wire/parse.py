"""A body into Python's values by a stock parser, or an error that says what is wrong with it and where."""

import gc
import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any, NamedTuple

import msgpack
import msgspec

from serrate.errors import CutShort, InvalidRequest, MalformedBody, RequestError, TooLarge
from serrate.wire.request import Encoding
from serrate.wire.spec import HARMLESS_CELLS, InputSpec
from serrate.wire.wording import below, shown

SMALL_BODY = 2**16  # too few bytes to do harm
LISTS_IN_A_CELL = 2  # {"values": []}, and one more with weights


class _Flaw(NamedTuple):
    """Stands in the parsed document until its path is known."""

    error: Callable[[str], RequestError]


def parse_request(body: bytes, encoding: Encoding, spec: InputSpec) -> Any:
    """A byte of a body can become a hundred in memory, so it may hold no more than a request within the limits can."""
    if len(body) <= SMALL_BODY:
        return parse(body, encoding, spec.limits.max_depth)
    shapes = [feature.shape for feature in spec.signature.dense]
    nested = sum(math.prod(shape[:depth]) for shape in shapes for depth in range(len(shape)))
    most_lists = HARMLESS_CELLS + (spec.most_rows + 1) * (
        1 + (LISTS_IN_A_CELL + spec.signature.weighted) * len(spec.features) + nested
    )
    most_lists += spec.most_cells * any(len(f.shape) > 1 and f.name in spec.listed for f in spec.signature.dense)

    def admit(lists: int, values: int) -> None:
        if lists > most_lists:
            raise TooLarge(f"the body has over {most_lists} lists and objects, more than its rows can use")
        spec.admit_values(values - lists)

    with _collector_paused():
        return parse(body, encoding, spec.limits.max_depth, admit)


def parse(body: bytes, encoding: Encoding, max_depth: int, admit: Callable[[int, int], None] | None = None) -> Any:
    """`admit` may refuse the number of lists and objects, and that of all values, before most of them are built."""
    if encoding is Encoding.JSON and (document := _plain_json(body, max_depth)) is not None:
        return document
    parser = _Parser(admit or (lambda *_: None))
    try:
        document = parser.json(body) if encoding is Encoding.JSON else parser.msgpack(body)
    except (RecursionError, msgpack.StackError):
        raise _too_deep(max_depth) from None
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        name, cause = "JSON" if encoding is Encoding.JSON else "msgpack", str(error) or "it breaks the format"
        kind, cause = (CutShort, "it is cut short") if _ends_too_soon(error) else (MalformedBody, cause)
        raise kind(f"the body is not valid {name}: {cause:.200}" if body else "the body is empty") from None
    if _deeper_than(document, max_depth):
        raise _too_deep(max_depth)
    if parser.is_flawed:
        raise next(_flaws(document, ""), MalformedBody("the body has an object with a repeated key as a key"))
    return document


def _plain_json(body: bytes, max_depth: int) -> Any:
    """The value of a small body that plainly has no flaw, or else None. It takes a fifth of `_Parser`'s time."""
    if len(body) <= SMALL_BODY and body.count(b"[") + body.count(b"{") <= min(max_depth, 100) and b"\\" not in body:
        with suppress(msgspec.DecodeError, ValueError):
            document = msgspec.json.decode(body)
            if msgspec.json.encode(document).count(b":") == body.count(b":"):  # a repeated key would take one away
                return document
    return None


class _Parser:
    def __init__(self, admit: Callable[[int, int], None]) -> None:
        self._admit, self._lists, self._values, self.is_flawed = admit, 0, 0, False

    def json(self, body: bytes) -> Any:
        self._admit(body.count(b"[") + body.count(b"{"), body.count(b","))
        return json.loads(body.decode("utf-8-sig"), object_pairs_hook=self._object, parse_constant=self._not_finite)

    def msgpack(self, body: bytes) -> Any:
        hooks = {"list_hook": self._counted, "object_pairs_hook": lambda pairs: self._object(self._counted(pairs))}
        unpacker = msgpack.Unpacker(
            max_buffer_size=len(body), strict_map_key=False, ext_hook=msgspec.msgpack.Ext, **hooks
        )
        unpacker.feed(body)
        document = unpacker.unpack()
        if unpacker.tell() < len(body):
            raise ValueError(f"more bytes follow its value, from byte {unpacker.tell()} on")
        return document

    def _counted(self, items: list[Any]) -> list[Any]:
        self._lists, self._values = self._lists + 1, self._values + len(items)
        self._admit(self._lists, self._values)
        return items

    def _object(self, pairs: list[tuple[Any, Any]]) -> Any:
        if len(found := dict(pairs)) == len(pairs):
            return found
        key = next(key for key, _ in pairs if found.pop(key, found) is found)  # the first that was met before
        return self._flaw(
            lambda path: InvalidRequest(f"the key {shown(key)} is repeated; give it once", below(path, key))
        )

    def _not_finite(self, word: str) -> _Flaw:
        hint = "which JSON does not have; send a finite number"
        return self._flaw(lambda path: MalformedBody(f"{path or 'the body'} is {word}, {hint}", path or None))

    def _flaw(self, error: Callable[[str], RequestError]) -> _Flaw:
        self.is_flawed = True
        return _Flaw(error)


def _flaws(node: Any, path: str) -> Iterator[RequestError]:
    if isinstance(node, _Flaw):
        yield node.error(path)
    elif isinstance(node, dict | list):
        for step, item in node.items() if isinstance(node, dict) else enumerate(node):
            if isinstance(item, dict | list | _Flaw):
                yield from _flaws(item, below(path, step) if isinstance(node, dict) else f"{path}[{step}]")


def _ends_too_soon(error: Exception) -> bool:
    if isinstance(error, json.JSONDecodeError):
        return error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated")
    return isinstance(error, msgpack.OutOfData) or (
        isinstance(error, UnicodeDecodeError) and error.end == len(error.object)
    )


def _too_deep(max_depth: int) -> TooLarge:
    return TooLarge(f"the body is nested too deeply; the limit is {max_depth} levels")


def _deeper_than(document: Any, depth: int) -> bool:
    level = [document] if type(document) in (dict, list) else []
    for _ in range(depth):
        if not level:
            break
        items = chain.from_iterable(node.values() if type(node) is dict else node for node in level)
        level = [item for item in items if type(item) is list or type(item) is dict]
    return bool(level)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A large body is a great many lists and no cycle: collecting them would triple the time."""
    if paused := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if paused:
            gc.enable()
