"""How long a batch will take, judged by earlier ones of about its size."""

import math

NEWEST_SHARE = 0.25


class Costs:
    """A running mean for each size of batch, where sizes step by powers of two in rows and in ids."""

    def __init__(self) -> None:
        self._seconds: dict[tuple[int, int], float] = {}

    def predict(self, rows: int, ids: int) -> float:
        """Seconds, or infinity for a size that has not run yet."""
        return self._seconds.get(_size(rows, ids), math.inf)

    def record(self, rows: int, ids: int, seconds: float) -> None:
        size = _size(rows, ids)
        mean = self._seconds.get(size, seconds)
        self._seconds[size] = mean + NEWEST_SHARE * (seconds - mean)


def _size(rows: int, ids: int) -> tuple[int, int]:
    return rows.bit_length(), (ids >> 10).bit_length()  # under a thousand ids, their number hardly shows
