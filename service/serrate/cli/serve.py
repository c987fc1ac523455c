"""`serrate serve`: check what can be checked at once, listen, and hand over to the supervisor or to Ray."""

import logging
import os
import signal
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from time import monotonic, sleep

import uvloop

from serrate.cli.summary import summary
from serrate.core.cache.cache import cache_dir_of
from serrate.core.host import raise_open_file_limit, usable_cpus
from serrate.core.settings import LogFormat, Settings
from serrate.errors import ConfigError, LoadError
from serrate.repository.follower import open_source
from serrate.repository.layout import scan, why_empty
from serrate.repository.pipelines import PIPELINE
from serrate.repository.record import read_record
from serrate.server.grpc.port import reserved_port
from serrate.server.http.server import listen, url_of
from serrate.server.processes.layout import count_gpus, lay_out
from serrate.server.processes.supervisor import Supervisor
from serrate.server.ray.cluster import LOCAL, connect, require_ray
from serrate.serving.model import ModelInfo
from serrate.serving.telemetry.logs import configure_logs, printable
from serrate.serving.telemetry.tracing import check_tracing

log = logging.getLogger(__name__)


def serve_until_stopped(source: Path | str, settings: Settings) -> None:
    """A string is a URL."""
    _require_models(source, settings)
    configure_logs(settings.log_format, "supervisor")
    raise_open_file_limit()
    check_tracing()
    if address := settings.ray or (LOCAL if settings.shards else None):
        _serve_on_ray(source, replace(settings, ray=address), address)
    else:
        _serve_here(source, settings)
    _say("Stopped.", settings)


def _serve_here(source: Path | str, settings: Settings) -> None:
    def announce(infos: list[ModelInfo]) -> None:
        _say(summary(infos, url, monotonic() - start, [spec.role for spec in specs], settings), settings)

    if settings.min_replicas > 1 or settings.max_replicas:
        raise ConfigError("--min-replicas and --max-replicas need --ray; without it, use --workers")
    start = monotonic()
    with listen(settings.host, settings.port) as listener, reserved_port(settings) as grpc_port:
        settings, url = replace(settings, grpc_port=grpc_port), url_of(listener, tls=settings.tls_cert is not None)
        specs = lay_out(settings, usable_cpus(), count_gpus(settings.device))
        supervisor = Supervisor(open_source(source, settings), settings, specs, announce)
        uvloop.run(supervisor.run(listener, lambda: _say_listening(url, source, settings)))


def _serve_on_ray(source: Path | str, settings: Settings, address: str) -> None:
    require_ray()
    from serrate.server.ray.application import require_supported
    from serrate.server.ray.running import deploy, listening

    start = monotonic()
    require_supported(settings)
    with suppress(KeyboardInterrupt), connect(address):
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray's own handler would not drain
        with listening(settings) as url:
            _say_listening(url, source, settings)
            infos = deploy(source, settings)
            _say(summary(infos, url, monotonic() - start, ["replica"] * settings.min_replicas, settings), settings)
            while True:
                sleep(1)


def _say_listening(url: str, source: Path | str, settings: Settings) -> None:
    _say(printable(f"Listening on {url}, and loading {source}"), settings)


def _say(text: str, settings: Settings) -> None:
    log.info("%s", text) if settings.log_format is LogFormat.JSON else print(text, flush=True)


def _require_models(location: Path | str, settings: Settings) -> None:
    """A bucket is asked later, since it may be slow. An empty folder that has served before may be a lost mount."""
    source = open_source(location, settings)
    if isinstance(location, str):
        return
    if not os.path.lexists(location):
        raise LoadError(f"{location} does not exist; give a .pt2 archive or a folder of models")
    if location.name == PIPELINE or os.path.lexists(location / PIPELINE):
        raise LoadError(f"{location} is a pipeline; give the folder of models that holds it and its stages")
    if not read_record(cache_dir_of(settings), source) and (why := why_empty(scan(source, {}), source)):
        raise LoadError(f"{why}; to see serrate work without one, try --demo")
