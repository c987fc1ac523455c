"""The process that users start. It owns the port, deals connections to its children, and keeps them running.

While no child is ready it answers by itself, so that the health routes and `/metrics` never fall silent.
"""

import asyncio
import itertools
import logging
import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from ipaddress import ip_address
from typing import Any

from serrate.core.processes import jobs
from serrate.core.processes.fork_server import FORK_SERVER, ForkServer
from serrate.core.settings import Settings
from serrate.core.tasks import Tasks
from serrate.errors import LoadError
from serrate.repository.follower import Follower
from serrate.repository.plan import Plan, WorkerReport
from serrate.repository.sources import Source
from serrate.server.http.server import Server
from serrate.server.processes.layout import ProcessSpec
from serrate.server.processes.listener import Acceptor
from serrate.server.processes.messages import (
    CALLER,
    LINK,
    CannotStart,
    Health,
    Poll,
    Scrape,
    Serving,
    Status,
)
from serrate.server.processes.worker import MAIN, Child
from serrate.serving.call import Gateway
from serrate.serving.catalogue import Catalogue
from serrate.serving.credentials import CredentialFiles
from serrate.serving.model import ModelInfo
from serrate.serving.recording import require_writable
from serrate.serving.telemetry.metrics import Snapshot, add_up
from serrate.serving.telemetry.prometheus import exposition
from serrate.serving.telemetry.usage import usage_of
from serrate.wire.arrow import require_arrow

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
SCRAPE_PATIENCE_SECONDS = 2.0
KUBERNETES_LAME_DUCK_SECONDS = 5.0


class Supervisor:
    def __init__(
        self,
        source: Source,
        settings: Settings,
        specs: list[ProcessSpec],
        on_ready: Callable[[list[ModelInfo]], None],
    ) -> None:
        if settings.profile_dir:
            require_writable(settings.profile_dir, "--profile-dir")
        if settings.prediction_log:
            require_arrow("--prediction-log")
            require_writable(settings.prediction_log, "--prediction-log")
        self._settings, self._on_ready = settings, on_ready
        self._files = CredentialFiles(settings)
        self._forks = jobs.fork_server = ForkServer(MAIN)
        self._children = [Child(spec, self._forks, self._files, self._on_message) for spec in specs]
        self._loaders = {child.spec.name: child for child in self._children if child.spec.role != "front"}
        engine_settings = next(iter(self._loaders.values())).spec.settings
        self._follower = Follower(source, engine_settings, self._loaders, self._send_plan)
        self._fronts = [child for child in self._children if child.spec.role != "engine"]
        self._engines = [child for child in self._children if child.spec.role == "engine"]
        self._catalogue = Catalogue()  # stays empty
        self._gateway = Gateway(self._catalogue, settings, self._files.current)
        self._server = Server(self._gateway, self._metrics, keep_alive=False)
        self._tasks, self._polls, self._turns = Tasks(), itertools.count(1), itertools.count()
        self._stopping, self._hurry, self._news = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._health = Health()
        self._infos: list[ModelInfo] = []
        self._announced = self._ever_ready = False
        self._failure: str | None = None

    async def run(self, port: socket.socket, on_listening: Callable[[], None]) -> None:
        """Returns after a signal and the drain. Raises `LoadError` if the server never got going."""
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        on_listening()
        following = asyncio.create_task(self._follow())
        running = {
            child: asyncio.create_task(child.keep_running(self._on_start, self._on_exit)) for child in self._children
        }
        serving = asyncio.create_task(self._server.run_until_drained())
        listener = Acceptor(port, self._server.make_room)
        dealing = asyncio.create_task(self._deal(listener))
        self._tasks.start(self._watch())
        self._tasks.start(self._follow_credentials())
        await self._stopping.wait()

        following.cancel()
        self._tell_health()
        if self._ever_ready:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._hurry.wait(), lame_duck_seconds(self._settings, port.getsockname()[0]))
        listener.close()
        await dealing
        self._server.drain()
        for group in filter(None, (self._fronts, self._engines)):  # engines outlive the fronts that feed them
            for child in group:
                child.stop()
            self._forks.close()
            await asyncio.wait([running[child] for child in group], timeout=self._settings.drain_seconds + 2)
            for child in group:
                child.kill()
        await asyncio.gather(serving, *running.values())
        if self._failure:
            raise LoadError(self._failure)

    async def _follow(self) -> None:
        try:
            await self._follower.run()
        except LoadError as error:
            self._give_up(str(error))
        except Exception as error:
            log.exception("can't follow the repository")
            self._give_up(f"{type(error).__name__}: {error}")

    def _send_plan(self, name: str, plan: Plan) -> None:
        self._catalogue.problems = list(plan.problems)
        self._loaders[name].send(plan)

    def _on_start(self, child: Child) -> None:
        self._link(child)
        if child.spec.name in self._loaders:
            self._follower.worker_started(child.spec.name)

    def _on_exit(self, child: Child, status: int) -> None:
        if child.spec.name in self._loaders:
            self._follower.worker_exited(child.spec.name, status)

    def _give_up(self, reason: str) -> None:
        self._failure = reason
        self._stopping.set()
        for child in self._children:
            child.stop()

    def _on_signal(self, number: int) -> None:
        if self._stopping.is_set() and number == signal.SIGINT:
            self._hurry.set()
            for child in self._children:
                child.stop()
                child.kill()
        self._stopping.set()

    async def _deal(self, listener: Acceptor) -> None:
        """In turn, since connections that are kept alive would otherwise crowd on the quickest child."""
        async for connection in listener.arrivals():
            while ready := self._ready_fronts():
                if ready[next(self._turns) % len(ready)].hand(CALLER, connection):
                    connection.close()
                    break
                await asyncio.sleep(0.001)
            else:
                self._server.take(connection)

    def _ready_fronts(self) -> list[Child]:
        """The first connections wait for every child, or they would all stay with the first for good."""
        if not self._announced and not any(child.restarts.total for child in self._children):
            return []
        down = {engine.spec.name for engine in self._engines if engine.not_ready}
        return [front for front in self._fronts if not front.not_ready and front.spec.engine not in down]

    def _link(self, started: Child) -> None:
        """Join a child that has just started to its engine, or to its fronts."""
        for front, engine in itertools.product(self._fronts, self._engines):
            paired = front.spec.engine == engine.spec.name
            if paired and started in (front, engine) and front.reachable and engine.reachable:
                for child, end in zip((front, engine), socket.socketpair(), strict=True):
                    with end:
                        child.hand(LINK, end)
        started.send(self._health)

    def _on_message(self, child: Child, message: Any) -> None:
        match message:
            case Status():
                self._ever_ready |= not message.not_ready
                self._news.set()
                self._tell_health()
            case WorkerReport() if not self._stopping.is_set():
                self._follower.report(child.spec.name, message)
            case Serving(infos):
                self._infos = infos
            case Scrape(number):
                self._tasks.start(self._answer_scrape(child, number))
            case CannotStart(reason) if self._ever_ready:
                log.error("%s", reason)
            case CannotStart(reason):
                self._give_up(reason)
        if not self._announced and not self._stopping.is_set() and not any(c.not_ready for c in self._children):
            self._announced = True
            self._on_ready(self._infos)

    async def _watch(self) -> None:
        seconds = min(POLL_SECONDS, self._settings.hang_seconds / 5)
        while True:
            for child in self._children:
                child.poll(seconds)
            self._tell_health()
            await asyncio.sleep(seconds)

    async def _follow_credentials(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if await asyncio.to_thread(self._files.refresh):
                self._gateway.keys, self._gateway.certificate = credentials = self._files.current
                for child in self._fronts:
                    child.send(credentials)

    def _tell_health(self) -> None:
        groups = filter(None, (self._engines, self._fronts))
        hopeless = any(all(child.restarts.hopeless for child in group) for group in groups)
        health = Health(
            "the server is shutting down" if self._stopping.is_set() else None,
            "its processes keep failing, and restarting them does not help" if hopeless else None,
        )
        reasons = filter(None, (child.not_ready for child in self._children))
        self._catalogue.unavailable = health.not_ready or next(reasons, "the server is starting")
        self._catalogue.not_live = health.not_live
        if health != self._health:
            self._health = health
            for child in self._fronts:
                child.send(health)

    async def _answer_scrape(self, child: Child, number: int) -> None:
        child.send(Scrape(number, await self._metrics()))

    async def _metrics(self) -> bytes:
        """Asks every child afresh, so that the counts are exact. One that is slow counts as last heard from."""
        number, asked = next(self._polls), [child for child in self._children if child.status.snapshot]
        for child in asked:
            child.send(Poll(number))
        with suppress(TimeoutError):
            async with asyncio.timeout(SCRAPE_PATIENCE_SECONDS):
                while any(child.process and child.answered < number for child in asked):
                    self._news.clear()
                    await self._news.wait()
        snapshots = [*await asyncio.to_thread(self._usage), self._catalogue.snapshot()]
        for child in self._children:
            snapshots += [child.status.snapshot, child.counters_before_restart]
        ready = not self._stopping.is_set() and bool(self._ready_fronts())
        return exposition(add_up([*snapshots, {("serrate_ready",): [ready]}]))

    def _usage(self) -> list[Snapshot]:
        """Slow for large models, since the kernel walks every mapped page."""
        usage = [usage_of(child.spec.name, child.pid, child.restarts.total) for child in self._children]
        usage += [usage_of(FORK_SERVER, pid, 0)] if (pid := self._forks.pid) else []
        return [usage_of("supervisor", os.getpid(), 0), *usage]


def lame_duck_seconds(settings: Settings, address: str) -> float:
    """Kubernetes goes on sending a pod connections for a few seconds after SIGTERM."""
    if settings.lame_duck_seconds is not None:
        return settings.lame_duck_seconds
    is_behind_a_service = "KUBERNETES_SERVICE_HOST" in os.environ and not ip_address(address).is_loopback
    return KUBERNETES_LAME_DUCK_SECONDS if is_behind_a_service else 0.0
