"""Keeps refusals from crowding out the requests that are scored. Pure logic: no I/O, and no clock of its own."""

from random import Random

REFUSAL_SECONDS, SKIP_SECONDS_PER_BYTE = 100e-6, 0.4e-9
"""About what it costs to refuse a request, and to read its body and throw it away."""
GROUPED_SECONDS = 25e-6
"""To refuse one with the rest of its group."""
REFUSALS_SHARE = 0.1
BURST_SECONDS = 1.0
MEAN_PAUSE_SECONDS, PAUSE_SECONDS_PER_BYTE = 2.0, 1e-6
"""The most, for a flood from thousands of connections."""


class Backoff:
    """Callers who try again at once could fill all of the event loop's time.

    So while refusals take more than their share of it, a connection that has had its 429 is not read for a moment.
    The pauses differ, or the callers would all come back together and leave the engine idle in between.
    """

    def __init__(self) -> None:
        self._paid_at = 0.0  # when the refusals so far will have had no more than their share
        self._draw = Random(0)

    def pause_after(self, body_bytes: int, now: float, grouped: bool = False) -> float:
        """Seconds, which are 0 unless there is a flood."""
        cost = (GROUPED_SECONDS if grouped else REFUSAL_SECONDS) + body_bytes * SKIP_SECONDS_PER_BYTE
        longest = MEAN_PAUSE_SECONDS + body_bytes * PAUSE_SECONDS_PER_BYTE
        self._paid_at = min(max(self._paid_at, now - BURST_SECONDS) + cost / REFUSALS_SHARE, now + longest)
        return max(0.0, self._paid_at - now) * self._draw.uniform(0, 2)
