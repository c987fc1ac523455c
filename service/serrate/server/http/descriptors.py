"""Keeps a process from running out of file descriptors, which would leave it deaf to probes and unable to load."""

import logging
import os
import resource
from contextlib import suppress

from serrate.serving.telemetry.logs import SELDOM

log = logging.getLogger(__name__)


class Descriptors:
    """The last few are a reserve: two thirds for connections that get one quick answer, and the rest for files."""

    def __init__(self) -> None:
        self.scarce = False
        """Whether, at the last look, only the reserve was left."""
        self._last_resort: int | None = _lowest_free()

    def has_room(self, can_free_one: bool) -> bool:
        """Whether to take a connection now. Unless the caller `can_free_one`, even the last descriptor will do."""
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        reserve, left = min(max(limit // 8, 48), limit // 2, 1024), 0
        with suppress(OSError):
            if self._last_resort is None:
                self._last_resort = _lowest_free()
            os.close(number := _lowest_free())
            left = limit - number
        self.scarce = left <= reserve
        if self.scarce:
            advice = "raise the limit (ulimit -n), add workers, or have callers keep fewer connections"
            log.error("out of file descriptors (%d), so new callers are refused; %s", limit, advice, extra=SELDOM)
        if can_free_one:
            return left > reserve // 3
        if left or self._last_resort is None:
            return left > 0
        os.close(self._last_resort)  # something other than connections has taken the reserve
        self._last_resort = None
        return True


def _lowest_free() -> int:
    """Opens it. The kernel always gives the lowest, so its number says how many are taken."""
    return os.open(os.devnull, os.O_RDONLY)
