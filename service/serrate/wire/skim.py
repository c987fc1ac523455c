"""Cursors that count what a JSON or msgpack body holds, in bounded memory and without building any of it.

Their counts are right up to a body's first mistake, which is also as far as a parser would get.
"""

import io
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

import msgpack
import numpy as np

STEP = 2**16
"""The bytes between two counts. Other threads can run at least that often."""

HARMLESS_BYTES = 2**20
"""Counting msgpack is slow, so a body of this size has only its outermost lists measured."""

STRING = rb'"(?:[^"\\]++|\\.)*+"'
SPACE = rb"[ \t\r\n]*+"
LONGEST_KEY = 2**12


class Counts(NamedTuple):
    """What one value has held so far."""

    items: int  # its own, if it is a list
    nodes: int  # lists, objects and keys, at any depth
    keys: int
    scalars: int  # all but the nodes


class Malformed(Exception):
    """The cursor can't go on. A parser will say why."""


class JsonCursor:
    _START = re.compile(rb"%b(.)" % SPACE, re.DOTALL)
    _KEY = re.compile(rb"%b(?:,?%b(%b)%b:|})" % (SPACE, SPACE, STRING, SPACE), re.DOTALL)
    _SCALAR = re.compile(rb'%b|[^,\]}"]++' % STRING, re.DOTALL)
    _IS_MARK = bytes(byte in b'"[]{},:' for byte in range(256))
    _STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)

    def __init__(self, body: bytes) -> None:
        self._body, self._at = body, 0

    def at_object(self) -> bool:
        return self._first_byte() == b"{"

    def keys(self) -> Iterator[object]:
        """Those of the object that `at_object` found. The caller takes each one's value."""
        self._at += 1
        while key := self._take(self._KEY)[1]:
            try:
                yield json.loads(key) if len(key) <= LONGEST_KEY else key[1:LONGEST_KEY].decode(errors="replace")
            except ValueError:
                raise Malformed from None

    def counts(self) -> Iterator[Counts]:
        """Takes the next value. An empty list or object counts as if it held one scalar."""
        if (first := self._first_byte()) not in b"[{":
            self._take(self._SCALAR)
            return
        depth, quoted, step = 0, False, 2**10
        items, nodes, keys, scalars = 1, 0, 0, 1
        while chunk := self._body[self._at : self._at + step]:
            if b"\\" in chunk:  # with escapes blanked, every quote starts or ends a string
                chunk = chunk.replace(b"\\\\", b"__").replace(b'\\"', b"__")
                chunk = chunk[:-1] if len(chunk) > 1 and chunk.endswith(b"\\") else chunk
            places = np.flatnonzero(np.frombuffer(chunk.translate(self._IS_MARK), np.bool_))
            marks = np.frombuffer(chunk, np.uint8).take(places)
            if quoted or b'"' in chunk:
                inside = np.logical_xor.accumulate(marks == ord('"')) ^ quoted
                marks, quoted = marks * ~inside, quoted ^ (chunk.count(b'"') % 2 == 1)
            steps = self._STEPS.take(marks)
            depths = steps.cumsum(dtype=np.int32) + depth
            if ended := not depths.all():
                last = int((depths == 0).argmax())
                marks, steps, depths = marks[:last], steps[:last], depths[:last]
                chunk = chunk[: places[last] + 1]
            commas = marks == ord(",")
            items += int(np.count_nonzero(commas & (depths == 1)))
            colons = int(np.count_nonzero(marks == ord(":")))
            nodes, keys = nodes + int(np.count_nonzero(steps > 0)) + colons, keys + colons
            scalars += int(np.count_nonzero(commas))
            self._at += len(chunk)
            yield Counts(items if first == b"[" else 0, nodes, keys, scalars)
            if ended:
                return
            depth, step = int(depths[-1]) if len(depths) else depth, min(4 * step, STEP)
        raise Malformed

    def _first_byte(self) -> bytes:
        first = self._take(self._START)[1]
        self._at -= 1
        return first

    def _take(self, pattern: re.Pattern[bytes]) -> re.Match[bytes]:
        if not (found := pattern.match(self._body, self._at)):
            raise Malformed
        self._at = found.end()
        return found


LIST, MAP, TEXT, BINARY, SCALAR = range(5)
TAGS: dict[int, tuple[int, int, int]] = {
    # the kind, the bytes that state its length, and what to add to that length
    **dict.fromkeys([*range(0x80), *range(0xE0, 0x100), 0xC0, 0xC2, 0xC3], (SCALAR, 0, 0)),
    **{0x80 + size: (MAP, 0, size) for size in range(16)},
    **{0x90 + size: (LIST, 0, size) for size in range(16)},
    **{0xA0 + size: (TEXT, 0, size) for size in range(32)},
    **{tag + i: (kind, 2**i, 0) for tag, kind in ((0xC4, BINARY), (0xD9, TEXT)) for i in range(3)},
    **{tag + i: (kind, 2 * 2**i, 0) for tag, kind in ((0xDC, LIST), (0xDE, MAP)) for i in range(2)},
    **{tag + i: (SCALAR, 0, 2**i) for tag in (0xCC, 0xD0) for i in range(4)},  # integers
    **{0xCA + i: (SCALAR, 0, 4 * 2**i) for i in range(2)},  # floats
    **{0xC7 + i: (BINARY, 2**i, 1) for i in range(3)},  # extension types
    **{0xD4 + i: (BINARY, 0, 1 + 2**i) for i in range(5)},
}


class MsgpackCursor:
    _RUN = 16
    _NUMBERS = re.compile(
        rb"(?:[\0-\x7f\xe0-\xff\xc0\xc2\xc3]|[\xcd\xd1]..|[\xca\xce\xd2]....|[\xcc\xd0].|[\xcb\xcf\xd3].{8}){%d}"
        % _RUN,
        re.DOTALL,
    )

    def __init__(self, body: bytes) -> None:
        self._body, self._at = body, 0

    def at_object(self) -> bool:
        return self._head()[0] == MAP

    def keys(self) -> Iterator[object]:
        """Those of the next map. The caller takes each one's value."""
        _, entries, self._at = self._head()
        for _ in range(entries):
            kind, size, start = self._head()
            if kind in (LIST, MAP):
                raise Malformed
            self._at, key = start + size, self._body[start : start + min(size, LONGEST_KEY)]
            yield key.decode(errors="replace") if kind == TEXT else key

    def counts(self) -> Iterator[Counts]:
        """Takes the next value. A list's items are known from its head, and are counted first."""
        kind, size, _ = self._head()
        items = size if kind == LIST and size < len(self._body) else 0
        nodes, keys, scalars, left = 0, 0, 0, 1
        if len(self._body) <= HARMLESS_BYTES:
            self._skip()
            left = 0
        while left:
            yield Counts(items, nodes, keys, scalars)
            stop = self._at + STEP
            while left and self._at < stop:
                if left >= self._RUN and (numbers := self._NUMBERS.match(self._body, self._at)):
                    left, scalars, self._at = left - self._RUN, scalars + self._RUN, numbers.end()
                    continue
                for _ in range(min(left, self._RUN)):
                    kind, size, self._at = self._head()
                    if kind == LIST:
                        left, nodes = left + size - 1, nodes + 1
                    elif kind == MAP:
                        left, nodes, keys, scalars = left + 2 * size - 1, nodes + 1 + size, keys + size, scalars - size
                    else:
                        left, scalars, self._at = left - 1, scalars + 1, self._at + size
            if left > len(self._body) - self._at:
                raise Malformed
        yield Counts(items, nodes, keys, scalars)

    def _skip(self) -> None:
        stream = io.BytesIO(self._body)
        stream.seek(self._at)
        unpacker = msgpack.Unpacker(stream, read_size=2**12)
        try:
            unpacker.skip()
        except (ValueError, msgpack.OutOfData):
            raise Malformed from None
        self._at += unpacker.tell()

    def _head(self) -> tuple[int, int, int]:
        """The next value's kind, its number of items or of bytes, and where those start."""
        try:
            kind, width, size = TAGS[self._body[self._at]]
        except LookupError:
            raise Malformed from None
        start = self._at + 1 + width
        return kind, size + int.from_bytes(self._body[self._at + 1 : start]) if width else size, start


Cursor = JsonCursor | MsgpackCursor


def path_at(text: bytes, end: int) -> list[str | int]:
    """The keys and positions that lead to the value at byte `end` of JSON, which is sound until there."""
    steps: list[str | int] = []
    last = 0
    for token in re.compile(rb"(%b)(%b:)?|[\[\]{}]|\Z" % (STRING, SPACE), re.DOTALL).finditer(text, 0, end):
        if steps and isinstance(steps[-1], int):
            steps[-1] += text.count(b",", last, token.start())
        last = token.end()
        if token[0] in (b"[", b"{"):
            steps.append(0 if token[0] == b"[" else "")
        elif token[0] in (b"]", b"}"):
            steps.pop()
        elif token[2]:
            steps[-1] = json.loads(token[1].decode(errors="replace"))
    return steps
