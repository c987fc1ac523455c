"""A Serve replica is a whole server in one process: the same reconciler, loader, app and scheduler."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import ray
from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from ray import serve
from ray.serve.exceptions import RayServeException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serrate.core.settings import Settings
from serrate.errors import NotReady
from serrate.repository.follower import Follower, open_source
from serrate.server.http.app import create_app
from serrate.server.http.asgi import PredictRoutes
from serrate.server.ray.cluster import keep_replica_on_loopback
from serrate.serving.call import Gateway
from serrate.serving.catalogue import Catalogue
from serrate.serving.credentials import Credentials
from serrate.serving.loader import Loader
from serrate.serving.model import ModelInfo
from serrate.serving.opening import gpu_snapshot
from serrate.serving.telemetry.logs import configure_logs
from serrate.serving.telemetry.metrics import Snapshot
from serrate.serving.telemetry.prometheus import Families
from serrate.serving.telemetry.tracing import start_tracing
from serrate.serving.telemetry.usage import usage_of

SCRAPE_SECONDS = 3.0


class Replica:
    async def __init__(self, source: Path | str, settings: Settings, credentials: Credentials) -> None:  # type: ignore[misc]
        """Serve awaits this, and sends no request until the models are warm."""
        self._id = serve.get_replica_context().replica_id.unique_id
        configure_logs(settings.log_format, f"replica-{self._id}")
        keep_replica_on_loopback()
        if settings.device != "cpu" and ray.get_gpu_ids():
            settings = replace(settings, device="cuda:0")  # Ray shows a replica only its own GPU
        elif settings.device == "auto":
            settings = replace(settings, device="cpu")
        self._settings, self._catalogue = settings, Catalogue(settings.default_model)
        self._credentials = credentials
        loader = Loader(self._catalogue, settings, lambda report: follower.report(self._id, report))
        follower = Follower(open_source(source, settings), settings, [self._id], lambda _, plan: loader.follow(plan))
        self._following = [asyncio.create_task(work) for work in (follower.run(must_serve=True), loader.run())]
        while self._catalogue.unavailable:
            self.check_health()
            await asyncio.sleep(0.05)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        gateway = Gateway(self._catalogue, self._settings, self._credentials)
        gateway.tracer = start_tracing()
        return _BehindProxy(PredictRoutes(gateway, create_app(gateway, self._metrics)))

    def check_health(self) -> None:
        """Serve replaces a replica for which this raises."""
        for task in (task for task in self._following if task.done()):
            task.result()
        if fault := self._catalogue.fault:
            raise NotReady(fault)

    async def infos(self) -> list[ModelInfo]:
        return [model.info.for_another_host() for model in self._catalogue]

    async def snapshot(self) -> tuple[str, Snapshot]:
        """This replica's id and metrics."""
        snapshot = self._catalogue.snapshot()
        snapshot["serrate_ready",] = [not self._catalogue.not_ready]
        if self._settings.device.startswith("cuda") and not self._catalogue.not_ready:
            snapshot |= gpu_snapshot(self._settings.device)
        snapshot |= await asyncio.to_thread(usage_of, "replica", os.getpid(), 0)
        return self._id, snapshot

    async def _metrics(self) -> bytes:
        """Any replica may get the scrape, so it answers for all that respond in time."""
        context, answers = serve.get_replica_context(), []
        with suppress(TimeoutError, RayServeException):
            asked = serve.get_deployment_handle(context.deployment, context.app_name).broadcast("snapshot")
            answers = await asked.results_async(timeout_s=SCRAPE_SECONDS, return_exceptions=True)
        snapshots = dict[str, Snapshot](
            answer for answer in (*answers, await self.snapshot()) if isinstance(answer, tuple)
        )
        return await asyncio.to_thread(generate_latest, _ByReplica(snapshots))


@dataclass(frozen=True)
class _BehindProxy:
    """Serve's proxy leaves the route prefix in the path, and adds X-Request-Id to every answer itself."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_without_id(message: Message) -> None:
            if "headers" in message:
                message["headers"] = [header for header in message["headers"] if header[0] != b"x-request-id"]
            await send(message)

        if scope["type"] == "http":
            scope = {**scope, "path": scope["path"].removeprefix(scope.get("root_path", "")), "root_path": ""}
        await self.app(scope, receive, send_without_id)


@dataclass(frozen=True)
class _ByReplica(Collector):
    """Without the label, a counter would fall whenever a replica went away."""

    snapshots: dict[str, Snapshot]

    def collect(self) -> Iterator[Metric]:
        for families in zip(*(Families(snapshot).collect() for snapshot in self.snapshots.values()), strict=True):
            families[0].samples = [
                sample._replace(labels=sample.labels | {"replica": replica})
                for replica, family in zip(self.snapshots, families, strict=True)
                for sample in family.samples
            ]
            yield families[0]
