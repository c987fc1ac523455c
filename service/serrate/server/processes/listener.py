"""The port, as a stream of connections."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Callable

from serrate.server.http.server import BACKLOG, NO_ROOM_SECONDS
from serrate.serving.telemetry.logs import SELDOM

log = logging.getLogger(__name__)


class Acceptor:
    def __init__(self, port: socket.socket, make_room: Callable[[], bool]) -> None:
        self._make_room = make_room
        self._socket, self._readable, self._closing = port, asyncio.Event(), False

    async def arrivals(self) -> AsyncIterator[socket.socket]:
        """After `close` come those that the kernel had already accepted, since their callers take them to be open."""
        loop, last = asyncio.get_running_loop(), False
        self._socket.setblocking(False)
        while not last:
            loop.add_reader(self._socket.fileno(), self._readable.set)
            await self._readable.wait()
            loop.remove_reader(self._socket.fileno())
            if not (last := self._closing):
                self._readable.clear()
            try:
                for _ in range(BACKLOG):
                    while not self._make_room() and not self._closing:
                        await asyncio.sleep(NO_ROOM_SECONDS)
                    yield self._socket.accept()[0]
            except BlockingIOError:
                pass
            except OSError as error:
                log.error("can't accept a connection: %s", error.strerror, extra=SELDOM)
                await asyncio.sleep(0.1)
        self._socket.close()

    def close(self) -> None:
        self._closing = True
        self._readable.set()
