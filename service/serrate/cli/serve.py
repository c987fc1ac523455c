"""`serrate serve`: check what can be checked at once, listen, and hand over to the supervisor."""

import logging
from dataclasses import replace
from pathlib import Path
from time import monotonic

import uvloop

from serrate.cli.summary import summary
from serrate.config import LogFormat, Settings
from serrate.errors import LoadError
from serrate.http.keys import read_keys
from serrate.http.server import listen, url_of
from serrate.processes.layout import count_gpus, lay_out
from serrate.processes.supervisor import Supervisor
from serrate.resources import raise_open_file_limit, usable_cpus
from serrate.serving.model import Card
from serrate.serving.repository import scan
from serrate.telemetry.logs import configure_logs, printable

log = logging.getLogger(__name__)


def serve_until_stopped(source: Path, settings: Settings) -> None:
    def say(text: str) -> None:
        log.info("%s", text) if settings.log_format is LogFormat.JSON else print(text, flush=True)

    def announce(cards: list[Card]) -> None:
        say(summary(cards, url, monotonic() - start, seats, settings))

    start = monotonic()
    _require_models(source)
    configure_logs(settings.log_format, "supervisor")
    raise_open_file_limit()
    settings = replace(settings, api_key=read_keys(settings), api_keys_file=None)  # so that every process has the same
    seats = lay_out(settings, usable_cpus(), count_gpus(settings.device))
    supervisor = Supervisor(source, settings, seats, announce)
    with listen(settings.host, settings.port) as listener:
        url = url_of(listener, tls=settings.tls_cert is not None)
        uvloop.run(supervisor.run(listener, lambda: say(printable(f"Listening on {url}, and loading {source}"))))
    say("Stopped.")


def _require_models(source: Path) -> None:
    try:
        folders = scan(source).values()
        if not any(folder.versions for folder in folders):
            advice = f"{source} holds no model: put an archive at {source / 'NAME/VERSION/model.pt2'}, or try --demo"
            raise LoadError(next((folder.error for folder in folders if folder.error), advice))
    except FileNotFoundError:
        raise LoadError(f"{source} does not exist; give a .pt2 archive or a folder of models") from None
    except OSError as error:
        raise LoadError(f"can't read {error.filename}: {error.strerror}") from None
