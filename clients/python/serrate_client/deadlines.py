"""Holds a blocking request to its deadline. httpx's own limits start again at each read and write of a socket."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import httpx

from serrate_client.errors import SerrateError
from serrate_client.retries import Budget

WRITE_BYTES = 64 * 1024
_budget: ContextVar[Budget] = ContextVar("budget")
"""Of the request that this thread is sending. A connection outlives the request that opened it."""


@contextmanager
def within(budget: Budget, request: httpx.Request) -> Iterator[None]:
    request.extensions = {**request.extensions, "timeout": _Countdown(), "trace": _limit_new_stream}
    token = _budget.set(budget)
    try:
        yield
    finally:
        _budget.reset(token)


class _Countdown(dict[str, float | None]):
    """httpx looks up the limit for a wait in its pool, or for a new connection, as that starts."""

    def get(self, phase: str, default: Any = None, /) -> Any:
        try:
            return _budget.get().seconds_left()
        except SerrateError:
            return 1e-6  # httpx must time out by itself, to put its pool in order


def _limit_new_stream(event: str, info: dict[str, Any]) -> None:
    if not event.endswith((".connect_tcp.complete", ".start_tls.complete")):
        return
    stream = info["return_value"]
    read, write = stream.read, stream.write

    def read_in_time(max_bytes: int, timeout: float | None = None) -> Any:
        return read(max_bytes, _budget.get().seconds_left())

    def write_in_time(buffer: bytes, timeout: float | None = None) -> None:
        for start in range(0, len(buffer), WRITE_BYTES):
            write(buffer[start : start + WRITE_BYTES], _budget.get().seconds_left())

    stream.read, stream.write = read_in_time, write_in_time
