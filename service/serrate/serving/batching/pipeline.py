"""The batches in flight, and when to launch the next. Pure logic: no I/O, and no clock of its own."""

from collections import deque

NEWEST_SHARE = 0.25


class Pipeline:
    """Batches end in the order of their launches. Each has a cost: the seconds for which it holds up the next."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._costs: deque[float] = deque()
        self._lead = 0.0  # the seconds from a launch until the device has the batch
        self._free_at = 0.0  # when the device should be through with them all

    def __len__(self) -> int:
        return len(self._costs)

    @property
    def seconds(self) -> float:
        """The cost of all that is in flight."""
        return sum(self._costs)

    def has_room(self, now: float, full: bool) -> bool:
        """A batch that could still grow gains by waiting, so it goes only just in time to keep the device busy."""
        return not self._costs or (len(self._costs) < self._depth and (full or now + self._lead >= self._free_at))

    def launch(self, now: float, cost: float) -> None:
        self._costs.append(cost)
        self._free_at = max(self._free_at, now + self._lead) + cost

    def finish(self, now: float, lead: float | None = None) -> None:
        """The oldest has ended. `lead` is how long its launch took, unless it failed."""
        cost = self._costs.popleft()
        if lead is not None:
            self._lead += NEWEST_SHARE * (min(lead, cost) - self._lead)
        self._free_at = now + self.seconds
