"""The life of `serrate serve`: listen, load, announce, serve, drain."""

import asyncio
import gc
import socket
from pathlib import Path
from time import monotonic

import uvloop

from serrate.cli.summary import size, summary
from serrate.config import Settings
from serrate.errors import LoadError
from serrate.http.server import Server, listen, url_of
from serrate.serving.archive import load_model
from serrate.serving.catalogue import Catalogue

PROGRESS_EVERY_SECONDS = 2.0


def serve_until_stopped(path: Path, settings: Settings) -> None:
    catalogue = Catalogue()
    with listen(settings.host, settings.port) as listener:
        uvloop.run(_serve(path, settings, catalogue, listener))
    catalogue.close()
    print("Stopped.", flush=True)


async def _serve(path: Path, settings: Settings, catalogue: Catalogue, listener: socket.socket) -> None:
    server, url, start = Server(catalogue, settings), url_of(listener), monotonic()
    serving = asyncio.create_task(server.serve([listener]))
    await asyncio.sleep(0)  # the server takes over the signals before anyone is told that it is there
    print(f"Listening on {url}, and loading {path}", flush=True)
    try:
        model = await asyncio.to_thread(load_model, path, settings, _Progress(catalogue))
    except Exception:
        if not catalogue.draining:
            server.drain()
            raise
    else:
        gc.collect()
        gc.freeze()  # torch's objects live for good, and every full collection would walk them, mid-request
        gc.set_threshold(20_000)  # by default, every batch of requests would set off several collections
        catalogue.add(model)
        if not catalogue.draining:
            print(summary(model, url, monotonic() - start), flush=True)
    finally:
        await serving


class _Progress:
    """Prints how far a slow load has come, and gives it up once the server is stopping."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._due: float | None = None

    def __call__(self, done: int, total: int) -> None:
        if self._catalogue.draining:
            raise LoadError("stopped while loading")
        now = monotonic()
        if self._due is None:
            self._due = now + PROGRESS_EVERY_SECONDS
        elif now >= self._due:
            self._due = now + PROGRESS_EVERY_SECONDS
            print(f"  {size(done)} of {size(total)} loaded", flush=True)
