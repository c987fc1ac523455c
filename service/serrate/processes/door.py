"""The port, as a stream of connections."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator

from serrate.http.server import BACKLOG

log = logging.getLogger(__name__)


class Door:
    def __init__(self, listener: socket.socket) -> None:
        self._listener, self._knock, self._closing = listener, asyncio.Event(), False

    async def arrivals(self) -> AsyncIterator[socket.socket]:
        """After `close` come those that the kernel had already accepted, since their callers take them to be open."""
        loop, last = asyncio.get_running_loop(), False
        self._listener.setblocking(False)
        while not last:
            loop.add_reader(self._listener.fileno(), self._knock.set)
            await self._knock.wait()
            loop.remove_reader(self._listener.fileno())
            if not (last := self._closing):
                self._knock.clear()
            try:
                for _ in range(BACKLOG):
                    yield self._listener.accept()[0]
            except BlockingIOError:
                pass
            except OSError as error:
                log.error("can't accept a connection: %s", error.strerror)
                await asyncio.sleep(0.1)
        self._listener.close()

    def close(self) -> None:
        self._closing = True
        self._knock.set()
