"""The supervisor's hold on one child process: start it, hear from it, hand it sockets, and start it again."""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

from serrate.core.processes.channel import Channel
from serrate.core.processes.child import ChildProcess
from serrate.core.processes.fork_server import ForkServer
from serrate.core.tasks import in_thread
from serrate.server.processes.layout import ProcessSpec
from serrate.server.processes.messages import Poll, Start, Status, Stop
from serrate.server.processes.restarts import Restarts
from serrate.serving.credentials import CredentialFiles
from serrate.serving.telemetry.metrics import Snapshot, add_up, counters_of

log = logging.getLogger(__name__)

MAIN = "serrate.server.processes.main"
SUSPECT_AFTER_SECONDS = 5.0


class Child:
    def __init__(
        self, spec: ProcessSpec, forks: ForkServer, files: CredentialFiles, on_message: Callable[["Child", Any], None]
    ) -> None:
        self.spec, self._forks, self._files, self._on_message = spec, forks, files, on_message
        self.restarts = Restarts()
        self.process: ChildProcess | None = None
        self.status = Status(0, "the model is still loading", {})
        self.answered = 0
        """The number of the last poll that it answered."""
        self.counters_before_restart: Snapshot = {}
        """What earlier processes of this name had counted when last heard from."""
        self._channel = Channel(self._receive)
        self._sockets: socket.socket | None = None
        self._has_served = False
        self._silence: float | None = None  # counted only once it has been ready: importing torch can take long
        self._stopping = asyncio.Event()

    @property
    def pid(self) -> int | None:
        return process.pid if (process := self.process) else None

    @property
    def reachable(self) -> bool:
        return self._sockets is not None

    @property
    def not_ready(self) -> str | None:
        if (self._silence or 0) > min(SUSPECT_AFTER_SECONDS, self.spec.settings.hang_seconds / 2):
            return f"{self.spec.name} has stopped answering"
        return self.status.not_ready

    def send(self, message: object) -> None:
        self._channel.send(message)

    def hand(self, kind: bytes, connection: socket.socket) -> bool:
        """Give the child a copy of `connection`. False where it is gone, or too far behind to take one."""
        with suppress(OSError):
            return self._sockets is not None and bool(socket.send_fds(self._sockets, [kind], [connection.fileno()]))
        return False

    async def keep_running(self, on_start: Callable[["Child"], None], on_exit: Callable[["Child", int], None]) -> None:
        """Returns once it has been told to stop, and has."""
        while not self._stopping.is_set():
            try:
                fate = f"ended with status {(status := await self._run(on_start))}"
            except OSError as error:
                status, fate = 0, f"could not start ({error.strerror or error})"
            self.counters_before_restart = add_up([self.counters_before_restart, counters_of(self.status.snapshot)])
            self.status = Status(0, f"{self.spec.name} stopped, and is being restarted", {})
            if not self._stopping.is_set():
                on_exit(self, status)
                log.error("%s %s, and is being restarted", self.spec.name, fate)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._stopping.wait(), self.restarts.note_exit())

    def stop(self) -> None:
        self._stopping.set()
        self.send(Stop())

    def kill(self) -> None:
        if self.process:
            self.process.kill()

    def poll(self, seconds_since_last: float) -> None:
        """Kills a child that has hung. Silence is counted in polls, so that a paused supervisor blames nobody."""
        self.send(Poll(0))
        if self._silence is None:
            return
        self._silence += seconds_since_last
        if self._silence > self.spec.settings.hang_seconds:
            log.error("%s has not answered for %g seconds", self.spec.name, self.spec.settings.hang_seconds)
            self._silence = None
            self.status = Status(0, f"{self.spec.name} hung, and is being restarted", self.status.snapshot)
            self.kill()

    def _launch(self) -> ChildProcess:
        """It blocks. Where forking fails, a new interpreter either works or can say what is wrong."""
        if self.spec.is_forked:
            try:
                return ChildProcess(self._forks.fork, self.spec.name, sockets=2)
            except OSError as error:
                if self._stopping.is_set():
                    raise
                log.warning("can't fork %s (%s), so it imports torch by itself", self.spec.name, error)
        return ChildProcess(MAIN, self.spec.name, sockets=2)

    async def _run(self, on_start: Callable[["Child"], None]) -> int:
        self.process = process = await in_thread(self._launch)
        messages, sockets = process.sockets
        with sockets:
            sockets.setblocking(False)
            channel = Channel(self._receive)
            await channel.open(messages)
            # Nothing is awaited from here to `on_start`, so `Start` comes first, and no pair is linked twice.
            self._sockets, self._channel = sockets, channel
            spec, keys = self.spec, self._files.current
            self.send(Start(spec.name, spec.role, spec.settings, keys, self._has_served))
            if self._stopping.is_set():
                self.stop()
            on_start(self)
            code = await in_thread(process.wait)
            await asyncio.sleep(0.01)  # its last words may still be on their way
            self._channel.close()
            self._sockets = self._silence = self.process = None
        return code

    def _receive(self, message: Any) -> None:
        if isinstance(message, Status):
            self.status, self.answered = message, max(self.answered, message.number)
            if not message.not_ready:
                self.restarts.note_ready(monotonic())
                self._has_served = True
            if self._silence is not None or not message.not_ready:
                self._silence = 0.0
        self._on_message(self, message)
