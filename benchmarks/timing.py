"""Times calls within this process."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from time import process_time


def microseconds(calls: Sequence[Callable[[], object]], options: Namespace) -> list[list[float]]:
    """A sample of each call for each round. They alternate, and count processor time, which a busy machine spares."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(options.rounds):
        for call, own in zip(calls, samples, strict=True):
            start, count = process_time(), 0
            while (elapsed := process_time() - start) < options.seconds:
                call()
                count += 1
            own.append(1e6 * elapsed / count)
    return samples
