"""When to restart a process, and when to admit that restarting does not help. No I/O, and no clock of its own."""

from dataclasses import dataclass

HEALTHY_AFTER_SECONDS = 60.0
HOPELESS_AFTER_FAILURES = 3
LONGEST_PAUSE_SECONDS = 30.0


@dataclass
class Restarts:
    total: int = 0
    _in_a_row: int = 0
    _ready_since: float | None = None

    def note_ready(self, now: float) -> None:
        if self._ready_since is None:
            self._ready_since = now
        if now - self._ready_since >= HEALTHY_AFTER_SECONDS:
            self._in_a_row = 0

    def note_exit(self) -> float:
        """Returns the seconds to wait before the next start: none at first, and then ever more."""
        self.total += 1
        self._in_a_row += 1
        self._ready_since = None
        return min(0.25 * (2.0 ** min(self._in_a_row - 1, 10) - 1), LONGEST_PAUSE_SECONDS)

    @property
    def hopeless(self) -> bool:
        """It is down again, and none of its last few starts lasted."""
        return self._in_a_row >= HOPELESS_AFTER_FAILURES and self._ready_since is None
