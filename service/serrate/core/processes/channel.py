"""Messages between two of the server's own processes, over a socket pair that nobody else can reach.

A frame is its size, the number of its segments, the size of each, and then the segments: a pickle, and the contents of
each `PickleBuffer` in it. Those arrive as aligned views of the memory that the socket wrote to, with no further copy.
"""

import asyncio
import pickle
import socket
import struct
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from serrate.core.rows import Array

CHUNK_BYTES = 512 * 1024
SEND_BYTES = 4 * 1024 * 1024  # Linux may allow less. Each time that it fills, the reader must wake.
ALIGNMENT = 16
_HEAD = struct.Struct("QQ")

Packed = tuple[tuple[int, ...], str, Any] | None


class Channel(asyncio.BufferedProtocol):
    """All that is sent in one turn of the event loop travels together, so requests that came together stay so."""

    def __init__(self, on_message: Callable[[Any], None], on_close: Callable[[], None] = lambda: None) -> None:
        self._on_message, self._on_close = on_message, on_close
        self._transport: asyncio.Transport | None = None
        self._chunk = memoryview(b"")  # messages may refer to it, so it is never written twice
        self._start = self._end = 0  # of the frame that is arriving, so far
        self._needed = _HEAD.size  # its size, once that is known
        self._outgoing: list[Any] = []

    async def open(self, end: socket.socket) -> None:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BYTES)
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=end)

    def send(self, message: object) -> None:
        """A message to a process that has gone is dropped; `on_close` tells of that."""
        if not self._outgoing:
            asyncio.get_running_loop().call_soon(self.flush)
        self._outgoing.append(message)

    def flush(self) -> None:
        messages, self._outgoing = self._outgoing, []
        if messages and self._transport and not self._transport.is_closing():
            self._transport.write(frame(messages))

    def close(self) -> None:
        if self._transport:
            self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, _: Exception | None) -> None:
        self._on_close()

    def get_buffer(self, _: int) -> memoryview:
        arrived = self._end - self._start
        # Between frames a new chunk is free. Within one, what has arrived must move there.
        if len(self._chunk) - self._start < (self._needed if arrived else CHUNK_BYTES // 2):
            chunk = np.empty(max(CHUNK_BYTES, self._needed), np.uint8).data
            chunk[:arrived] = self._chunk[self._start : self._end]
            self._chunk, self._start, self._end = chunk, 0, arrived
        return self._chunk[self._end :]

    def buffer_updated(self, count: int) -> None:
        self._end += count
        while self._end - self._start >= _HEAD.size:
            start = self._start
            self._needed = size = _HEAD.unpack_from(self._chunk, start)[0]
            if self._end - start < size:
                return
            self._start, self._needed = start + size, _HEAD.size
            for message in _messages(self._chunk[start : start + size]):
                self._on_message(message)


def pack(array: Array | None) -> Packed:
    """Several times quicker than pickling the array. It must not change until the channel has been flushed."""
    if array is None:
        return None
    return array.shape, array.dtype.char, pickle.PickleBuffer(cast(Any, np.ascontiguousarray(array)))


def unpack(packed: Packed) -> Any:
    return packed and np.ndarray(*packed)


def read_frame(read: Callable[[int], bytes | bytearray]) -> list[Any]:
    """The messages of one frame, for a process with no event loop. `read` blocks until it has that many bytes."""
    if len(head := read(_HEAD.size)) < _HEAD.size:
        raise EOFError
    return list(_messages(memoryview(head + read(_HEAD.unpack(head)[0] - _HEAD.size))))


def frame(messages: list[Any]) -> bytes:
    buffers: list[pickle.PickleBuffer] = []
    segments: list[Any] = [pickle.dumps(messages, pickle.HIGHEST_PROTOCOL, buffer_callback=buffers.append), *buffers]
    sizes = [memoryview(segment).nbytes for segment in segments]
    parts: list[Any] = [struct.pack(f"{len(sizes)}Q", *sizes)]
    end = _HEAD.size + len(parts[0])
    for segment, size in zip(segments, sizes, strict=True):
        parts += bytes(gap := -end % ALIGNMENT), segment
        end += gap + size
    gap = -end % ALIGNMENT
    return b"".join([_HEAD.pack(end + gap, len(sizes)), *parts, bytes(gap)])


def _messages(data: memoryview) -> Any:
    count, segments = _HEAD.unpack_from(data)[1], []
    end = _HEAD.size + 8 * count
    for size in data[_HEAD.size : end].cast("Q"):
        start = end + -end % ALIGNMENT
        segments.append(data[start : (end := start + size)])
    return pickle.loads(segments[0], buffers=segments[1:])
