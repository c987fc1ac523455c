"""Messages between two of the server's own processes, over a socket pair that nobody else can reach."""

import asyncio
import pickle
import socket
import struct
from collections.abc import Callable
from typing import Any, cast

_LENGTH = struct.Struct("Q")


class Channel(asyncio.Protocol):
    """All that is sent in one turn of the event loop travels together, so requests that came together stay so."""

    def __init__(self, on_message: Callable[[Any], None], on_close: Callable[[], None] = lambda: None) -> None:
        self._on_message, self._on_close = on_message, on_close
        self._transport: asyncio.Transport | None = None
        self._received = bytearray()
        self._outgoing: list[Any] = []

    async def open(self, end: socket.socket) -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=end)

    def send(self, message: object) -> None:
        """A message to a process that has gone is dropped; `on_close` tells of that."""
        if not self._outgoing:
            asyncio.get_running_loop().call_soon(self.flush)
        self._outgoing.append(message)

    def flush(self) -> None:
        messages, self._outgoing = self._outgoing, []
        if messages and self._transport and not self._transport.is_closing():
            frame = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
            self._transport.writelines([_LENGTH.pack(len(frame)), frame])

    def close(self) -> None:
        if self._transport:
            self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, _: Exception | None) -> None:
        self._on_close()

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        while len(received) >= _LENGTH.size and len(received) >= (
            end := _LENGTH.size + _LENGTH.unpack_from(received)[0]
        ):
            with memoryview(received) as view:
                messages = pickle.loads(view[_LENGTH.size : end])
            del received[:end]
            for message in messages:
                self._on_message(message)
