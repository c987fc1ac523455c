"""uvicorn, tuned for small requests, on a socket that is open before any model has loaded."""

import signal
import socket
from functools import partial
from types import FrameType
from typing import Any, cast

import uvicorn

from serrate.config import Settings
from serrate.errors import ConfigError
from serrate.http.app import create_app
from serrate.http.connection import Connection
from serrate.serving.catalogue import Catalogue

BACKLOG = 4096


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:  # TypeError is how bind refuses a host name that can't be encoded
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise ConfigError(f"can't listen on {host!r}, port {port}: {cause}; choose another --host or --port") from None


def url_of(listener: socket.socket) -> str:
    """Where a caller on this machine finds the server."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    def __init__(self, catalogue: Catalogue, settings: Settings) -> None:
        config = uvicorn.Config(
            create_app(catalogue, settings),
            http=cast(Any, partial(Connection, patience=settings.stall_seconds)),
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_graceful_shutdown=settings.drain_seconds,
        )
        super().__init__(config)
        self._catalogue = catalogue

    def drain(self) -> None:
        """Fail readiness, take no new requests, finish the accepted ones, and return from `serve`."""
        self._catalogue.draining = True
        self.should_exit = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own would raise the signal again after the drain, and so exit with a failure."""
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.drain()
