"""Runs the application on the connected cluster, for as long as `serrate serve` does."""

import logging
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import ray
from ray import serve

from serrate.core.settings import Settings
from serrate.errors import ConfigError, LoadError
from serrate.server.http.server import listen, url_of
from serrate.server.ray.application import QUIET, application, room_for_replicas
from serrate.server.ray.cluster import LOCAL
from serrate.serving.model import ModelInfo

NAME = "serrate"


@contextmanager
def listening(settings: Settings) -> Iterator[str]:
    """Starts Serve, and yields its URL. At the end, accepted requests finish and Serve is shut down."""
    if settings.ray == LOCAL and (room := room_for_replicas(settings)) < settings.min_replicas:
        raise ConfigError(
            f"this machine has the cores and GPUs for {room} replicas, not {settings.min_replicas}: "
            "lower --min-replicas or --threads, or use --device cpu"
        )
    logging.getLogger("ray.serve").setLevel(logging.ERROR)  # this process's only; the summary says the rest
    status = serve.status()
    if status.proxies or status.applications:
        raise ConfigError("Serve already runs on this cluster: add serrate to its config file, or end it first")
    with listen(settings.host, settings.port) as probe:  # the proxy would share a port that is taken, and not say
        port, url = probe.getsockname()[1], url_of(probe, tls=False)
    if settings.ray != LOCAL and settings.host == "0.0.0.0":
        head = next(node for node in ray.nodes() if "node:__internal_head__" in node["Resources"])
        url = f"http://{head['NodeManagerAddress']}:{port}"
    with ExitStack() as stack:
        stack.callback(serve.shutdown)
        serve.start("EveryNode", http_options={"host": settings.host, "port": port}, logging_config=QUIET)
        stack.callback(serve.delete, NAME)  # shutting down would end the proxies without waiting for the answers
        yield url


def deploy(source: Path | str, settings: Settings) -> list[ModelInfo]:
    """Returns once the least number of replicas is ready."""
    try:
        handle = serve.run(application(source, settings), name=NAME)
    except RuntimeError as error:
        deployments = [each for app in serve.status().applications.values() for each in app.deployments.values()]
        causes = re.findall(r"serrate\.errors\.\w+: (.*)", "\n".join(each.message for each in deployments))
        raise LoadError(causes[-1] if causes else str(error)) from None
    infos: list[ModelInfo] = handle.infos.remote().result()
    return infos
