"""Open-loop load: Poisson arrivals that don't wait for answers, each timed from when it was due.

wrk has no such mode. A late send counts against the server, so `late_ms` and `cpu_share` say how far to trust a run.
"""

import random
import resource
import select
import socket
from dataclasses import dataclass, field
from itertools import cycle
from time import perf_counter, process_time
from typing import NamedTuple

import httptools
import numpy as np

from benchmarks.flattening import is_json

DRAIN_SECONDS = 10
AFTER_MARKER_SECONDS = 0.3
NO_ANSWER = 0


class Answer(NamedTuple):
    due: float  # seconds from the start
    done: float
    status: int


@dataclass
class Run:
    answers: list[Answer] = field(default_factory=list)
    late_ms: list[float] = field(default_factory=list)
    seconds: float = 0.0
    cpu_share: float = 0.0
    saw_marker: bool = False

    @property
    def latencies_ms(self) -> list[float]:
        """Of the requests that got a score."""
        return [1e3 * (answer.done - answer.due) for answer in self.answers if answer.status == 200]

    @property
    def unscored(self) -> int:
        return sum(answer.status != 200 for answer in self.answers)


def percentile(samples: list[float], rank: float) -> float:
    return float(np.percentile(samples, rank)) if samples else float("nan")


class _Connection:
    def __init__(self, port: int) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.parser = httptools.HttpResponseParser(self)
        self.status, self.keep_alive, self.body = NO_ANSWER, True, b""

    def on_body(self, body: bytes) -> None:
        self.body += body

    def on_message_complete(self) -> None:
        self.status, self.keep_alive = self.parser.get_status_code(), self.parser.should_keep_alive()


class _Pool:
    """It opens a connection whenever none is idle."""

    def __init__(self, port: int) -> None:
        self._port, self._epoll = port, select.epoll()
        self._open: dict[int, _Connection] = {}
        self._idle: list[int] = []
        self.due: dict[int, float] = {}

    def send(self, request: bytes, due: float) -> None:
        if not self._idle:
            connection = _Connection(self._port)
            self._open[connection.socket.fileno()] = connection
            self._idle.append(connection.socket.fileno())
            self._epoll.register(connection.socket, select.EPOLLIN)
        number = self._idle.pop()
        connection, self.due[number] = self._open[number], due
        connection.status, connection.body = NO_ANSWER, b""
        try:
            connection.socket.sendall(request)
        except ConnectionError:
            return  # the next read finds it closed

    def receive(self, seconds: float) -> list[tuple[float, int, bytes]]:
        """When each finished request was due, its status and its body."""
        select.select([self._epoll], [], [], max(seconds, 0))  # epoll alone would wait whole milliseconds
        finished = []
        for number, _ in self._epoll.poll(0):
            connection = self._open[number]
            try:
                data = connection.socket.recv(1 << 16)
            except ConnectionError:
                data = b""
            connection.parser.feed_data(data)
            if number in self.due and (connection.status or not data):
                finished.append((self.due.pop(number), connection.status, connection.body))
                self._idle.append(number)
            if not data or not connection.keep_alive:
                self._idle.remove(number)
                self._open.pop(number).socket.close()
        return finished

    def close(self) -> None:
        for connection in self._open.values():
            connection.socket.close()
        self._epoll.close()


def offer(port: int, bodies: list[bytes], rate: float, seconds: float, marker: bytes | None = None) -> Run:
    """Send `rate` requests a second for `seconds`, or until shortly after an answer holds `marker`."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    requests, draw = cycle([_request(body) for body in bodies]), random.Random(0)
    run, pool = Run(seconds=seconds), _Pool(port)
    start, cpu_start, due, now = perf_counter(), process_time(), draw.expovariate(rate), 0.0
    while due < run.seconds or (pool.due and now < run.seconds + DRAIN_SECONDS):
        finished = pool.receive(due - (perf_counter() - start) if due < run.seconds else 0.1)
        now = perf_counter() - start
        for was_due, status, body in finished:
            run.answers.append(Answer(was_due, now, status))
            if marker and not run.saw_marker and marker in body:
                run.saw_marker, run.seconds = True, now + AFTER_MARKER_SECONDS
        while due <= now and due < run.seconds:
            run.late_ms.append(1e3 * (perf_counter() - start - due))
            pool.send(next(requests), due)
            due += draw.expovariate(rate)
    run.answers += [Answer(was_due, now, NO_ANSWER) for was_due in pool.due.values()]
    run.cpu_share = (process_time() - cpu_start) / (perf_counter() - start)
    pool.close()
    return run


def content_type(body: bytes) -> str:
    return "application/json" if is_json(body) else "application/msgpack"


def _request(body: bytes) -> bytes:
    head = f"POST /predict HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: {content_type(body)}\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body
