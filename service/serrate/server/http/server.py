"""uvicorn, tuned for small requests, serving the connections that it is handed."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic

import uvicorn

from serrate.errors import ConfigError
from serrate.server.http.app import Metrics, create_app
from serrate.server.http.connection import Connection, Site, SpareConnection
from serrate.server.http.descriptors import Descriptors
from serrate.server.http.groups import Gatherer
from serrate.serving.call import Gateway
from serrate.serving.credentials import tls_context

BACKLOG = 4096
NO_ROOM_SECONDS = 0.005
SPARE_SECONDS = 0.1  # after this, a spare connection gives way to one that is waiting


def listen(host: str, port: int, flags: str = "--host or --port") -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:  # TypeError is how bind refuses a host name that can't be encoded
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise ConfigError(f"can't listen on {host!r}, port {port}: {cause}; choose another {flags}") from None


def url_of(listener: socket.socket, tls: bool) -> str:
    """Where a caller on this machine finds the server."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http{'s' * tls}://{f'[{host}]' if ':' in host else host}:{port}"


class Server(uvicorn.Server):
    """Without `keep_alive`, every connection closes after one answer."""

    def __init__(self, gateway: Gateway, metrics: Metrics, keep_alive: bool = True) -> None:
        app, catalogue, settings = create_app(gateway, metrics), gateway.catalogue, gateway.settings
        config = uvicorn.Config(
            app,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            server_header=False,
        )
        super().__init__(config)
        self._site = Site(gateway, app, self.server_state, Gatherer(gateway))
        self._catalogue, self._stall_seconds, self._keep_alive = catalogue, settings.stall_seconds, keep_alive
        self._drain_seconds, self._descriptors = settings.drain_seconds, Descriptors()
        self._spares: dict[asyncio.Task[None], tuple[SpareConnection, float]] = {}  # each with when it came

    def make_room(self) -> bool:
        """Call it before accepting each connection. If it says no, ask again in `NO_ROOM_SECONDS`."""
        if self._descriptors.has_room(can_free_one=bool(self._spares)):
            return True
        for task, (spare, since) in self._spares.items():
            if monotonic() - since > SPARE_SECONDS and not spare.being_answered:
                task.cancel()
        return False

    def take(self, connection: socket.socket) -> None:
        if self._descriptors.scarce:
            spare = SpareConnection(self._site)
            task = asyncio.create_task(self._take(connection, spare))
            self._spares[task] = spare, monotonic()
            task.add_done_callback(self._spares.pop)
        else:
            keep_alive = self._keep_alive and not self.should_exit
            task = asyncio.create_task(self._take(connection, Connection(self._site, keep_alive)))
        self.server_state.tasks.add(task)
        task.add_done_callback(self.server_state.tasks.discard)

    async def run_until_drained(self) -> None:
        await self.serve(sockets=[])

    def drain(self) -> None:
        """Each connection gets the answer to the request that it has sent or is about to, and is then closed."""
        self._catalogue.draining = self.should_exit = True
        for connection in list(self.server_state.connections):
            connection.shutdown()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn's own would not wait for a connection that is still being handed over, or shaking hands."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._drain_seconds):
                await asyncio.sleep(0.1)
                while self.server_state.connections or self.server_state.tasks:
                    await asyncio.sleep(0.05)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are for the process to handle, not for uvicorn."""
        yield

    async def _take(self, connection: socket.socket, protocol: Connection) -> None:
        certificate = self._site.gateway.certificate
        with suppress(OSError):  # the caller left, or failed the handshake
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: protocol,
                connection,
                ssl=tls_context(certificate) if certificate else None,
                ssl_handshake_timeout=self._stall_seconds if certificate else None,
            )
            if self.should_exit:
                protocol.shutdown()
            if isinstance(protocol, SpareConnection):
                await protocol.until_lost()
