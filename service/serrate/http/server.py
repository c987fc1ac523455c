"""uvicorn, tuned for small requests, serving the connections that it is handed."""

import asyncio
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn

from serrate.config import Settings
from serrate.errors import ConfigError
from serrate.http.app import Metrics, create_app
from serrate.http.connection import Connection, Site
from serrate.serving.call import Gateway

BACKLOG = 4096


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:  # TypeError is how bind refuses a host name that can't be encoded
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise ConfigError(f"can't listen on {host!r}, port {port}: {cause}; choose another --host or --port") from None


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
        self._site = Site(gateway, app, self.server_state)
        self._catalogue, self._stall_seconds, self._keep_alive = catalogue, settings.stall_seconds, keep_alive
        self._tls, self._drain_seconds = _tls_context(settings), settings.drain_seconds

    def take(self, connection: socket.socket) -> None:
        task = asyncio.create_task(self._take(connection))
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

    async def _take(self, connection: socket.socket) -> None:
        keep_alive = self._keep_alive and not self.should_exit
        protocol = Connection(self._site, keep_alive)
        handshake = self._stall_seconds if self._tls else None
        with suppress(OSError):  # the caller left, or failed the handshake
            loop = asyncio.get_running_loop()
            await loop.connect_accepted_socket(
                lambda: protocol, connection, ssl=self._tls, ssl_handshake_timeout=handshake
            )
            if self.should_exit:
                protocol.shutdown()


def _tls_context(settings: Settings) -> ssl.SSLContext | None:
    if settings.tls_cert is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")  # never prompt for one
    except OSError as error:
        files = " and ".join(str(file) for file in (settings.tls_cert, settings.tls_key) if file)
        raise ConfigError(
            f"can't use {files} for TLS ({error}); give a PEM certificate and its unencrypted key"
        ) from None
    return context
