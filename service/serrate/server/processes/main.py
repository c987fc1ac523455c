"""The entry point of a worker, a front or an engine, and of the fork server that workers come from."""

import asyncio
import gc
import itertools
import logging
import os
import signal
import socket
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

import uvloop

from serrate.core.processes import job_main
from serrate.core.processes.channel import Channel
from serrate.core.processes.child import join_parent
from serrate.core.processes.fork_server import FORK_SERVER, serve_forks
from serrate.core.tasks import Tasks
from serrate.errors import SerrateError
from serrate.repository.plan import Plan, WorkerReport
from serrate.server.http.server import NO_ROOM_SECONDS, Server
from serrate.server.processes.link import EngineEnd, FrontEnd
from serrate.server.processes.messages import (
    CALLER,
    CannotStart,
    Health,
    Poll,
    Scrape,
    Serving,
    Start,
    Status,
    Stop,
)
from serrate.serving.call import Gateway
from serrate.serving.catalogue import Catalogue
from serrate.serving.credentials import Credentials
from serrate.serving.loader import Loader
from serrate.serving.opening import gpu_snapshot, import_engine
from serrate.serving.recording import Recording
from serrate.serving.telemetry.logs import configure_logs
from serrate.serving.telemetry.tracing import start_tracing

if TYPE_CHECKING:
    from serrate.server.grpc.server import GrpcServer
    from serrate.serving.prediction_log import PredictionLog

log = logging.getLogger("serrate.server.processes.main")

GIL_SWITCH_SECONDS = 0.0005  # at Python's 5 ms, a thread that loads a model would add that much to every request


class Process:
    def __init__(self, sockets: socket.socket) -> None:
        self._sockets, self._tasks = sockets, Tasks()
        self._channel = Channel(self._on_message, lambda: self._exit(1))  # no child outlives its supervisor
        self._catalogue = Catalogue()
        self._server: Server | None = None
        self._grpc: GrpcServer | None = None
        self._recording: Recording | None = None
        self._predictions: PredictionLog | None = None
        self._loader: Loader | None = None
        self._has_been_ready = False
        self._stop = asyncio.Event()
        self._scrapes: dict[int, asyncio.Future[bytes]] = {}
        self._numbers = itertools.count()

    async def live(self, messages: socket.socket) -> NoReturn:
        await self._channel.open(messages)
        await self._stop.wait()
        if self._server:
            self._server.drain()
            self._report(0)  # so that it is dealt no more connections
            if self._grpc:
                await self._grpc.drain()
            await self._serving
            if self._gateway.tracer:
                await asyncio.to_thread(self._gateway.tracer.close)
        if self._predictions:
            await asyncio.to_thread(self._predictions.close)
        if self._recording:
            await self._recording.finish()
        self._report(0)
        self._exit(1 if self._catalogue.fault and self._role != "front" else 0)

    def _start(self, start: Start) -> None:
        loop, settings = asyncio.get_running_loop(), start.settings
        configure_logs(settings.log_format, start.name)
        self._role, self._settings = start.role, settings
        self._catalogue.default = settings.default_model
        self._catalogue.watchers.append(self._on_change)
        if start.role != "engine":
            self._gateway = Gateway(self._catalogue, settings, start.credentials)
            self._gateway.tracer = start_tracing()
            self._server = Server(self._gateway, self._metrics)
            self._serving = asyncio.create_task(self._server.run_until_drained())
            if settings.grpc_port:
                from serrate.server.grpc.server import GrpcServer

                self._grpc = GrpcServer(self._gateway)
            if settings.prediction_log:
                from serrate.serving.prediction_log import PredictionLog

                self._predictions = PredictionLog(settings.prediction_log, settings.prediction_log_share)
                self._gateway.after_answer.append(self._predictions)
            if settings.profile_dir or settings.feature_metrics:
                self._recording = Recording(self._catalogue, settings)
                self._tasks.start(self._recording.keep_ticking())
                self._tasks.start(self._recording.keep_saving())
        if start.role != "front":
            self._loader = Loader(self._catalogue, settings, self._send_now)
            self._tasks.start(self._load(self._loader, start.has_served))
        # A service manager may signal every process at once. Engines wait for their fronts to finish.
        loop.add_signal_handler(signal.SIGTERM, self._stop.set if self._server else lambda: None)
        self._sockets.setblocking(False)
        loop.add_reader(self._sockets, self._take_sockets)
        gc.freeze()

    async def _load(self, loader: Loader, has_served: bool) -> None:
        try:
            await loader.run(has_served)
        except SerrateError as error:
            if self._catalogue.lost:  # the next start leaves out what faulted
                log.error("%s", self._catalogue.lost)
            else:
                self._channel.send(CannotStart(str(error)))
        except Exception as error:
            log.exception("can't load models")
            self._channel.send(CannotStart(f"{type(error).__name__}: {error}"))
        finally:
            self._exit(1)

    def _on_message(self, message: Any) -> None:
        match message:
            case Start():
                self._start(message)
            case Poll(number):
                self._report(number)
            case Health(not_ready, not_live):
                self._catalogue.leaving, self._catalogue.not_live = not_ready, not_live
            case Scrape(number, text) if not (waiting := self._scrapes.pop(number)).done():
                waiting.set_result(text)
            case Credentials():
                self._gateway.keys, self._gateway.certificate = message
            case Plan() if self._loader:
                self._loader.follow(message)
            case Stop():
                self._stop.set()

    def _on_change(self) -> None:
        if not self._has_been_ready and not self._catalogue.unavailable:
            self._has_been_ready = True
            self._channel.send(Serving([model.info for model in self._catalogue]))
        self._report(0)

    def _send_now(self, report: WorkerReport) -> None:
        self._channel.send(report)
        self._channel.flush()

    def _report(self, number: int) -> None:
        if self._role != "front" and self._catalogue.fault:
            self._stop.set()  # only a new process helps
        if self._grpc and not self._catalogue.not_ready:
            try:
                self._grpc.listen()
            except SerrateError as error:
                self._channel.send(CannotStart(str(error)))
                self._exit(1)
        snapshot, device = self._catalogue.snapshot(), self._settings.device
        if self._role != "front" and device.startswith("cuda") and not self._catalogue.not_ready:
            snapshot |= gpu_snapshot(device)
        if self._predictions:
            snapshot |= self._predictions.snapshot()
        if self._recording:
            snapshot |= self._recording.snapshot
        self._channel.send(Status(number, self._catalogue.not_ready, snapshot))

    def _take_sockets(self) -> None:
        """All that are waiting: on a busy loop, one for each turn would keep a burst of callers out for long."""
        with suppress(BlockingIOError):
            while not self._server or self._server.make_room():  # without room, the kernel would drop the socket
                kind, descriptors, _, _ = socket.recv_fds(self._sockets, 1, 1)
                if not kind:
                    return
                for descriptor in descriptors:
                    os.set_inheritable(descriptor, False)
                    self._take_socket(kind, socket.socket(fileno=descriptor))
            loop = asyncio.get_running_loop()
            loop.remove_reader(self._sockets)
            loop.call_later(NO_ROOM_SECONDS, loop.add_reader, self._sockets, self._take_sockets)

    def _take_socket(self, kind: bytes, taken: socket.socket) -> None:
        if kind == CALLER and self._server:
            self._server.take(taken)
        else:
            end = FrontEnd(self._catalogue, self._settings) if self._server else EngineEnd(self._catalogue)
            self._tasks.start(end.open(taken))

    async def _metrics(self) -> bytes:
        number = next(self._numbers)
        self._scrapes[number] = asyncio.get_running_loop().create_future()
        self._channel.send(Scrape(number))
        return await self._scrapes[number]

    def _exit(self, code: int) -> NoReturn:
        """At once: a thread may be loading a model or be stuck in one, and Python would wait for it."""
        self._channel.flush()
        sys.stdout.flush()
        os._exit(code)


async def _main(messages: socket.socket, sockets: socket.socket) -> None:
    await Process(sockets).live(messages)


if __name__ == "__main__":
    if sys.argv[1] == FORK_SERVER:
        serve_forks(import_engine)
    if sys.argv[1] == job_main.PREPARING:
        job_main.main()
        sys.exit()
    sys.setswitchinterval(GIL_SWITCH_SECONDS)
    gc.set_threshold(20_000)  # by default, every batch of requests would set off several collections
    uvloop.run(_main(*join_parent()))
