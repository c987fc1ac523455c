"""The few batch sizes that CUDA graphs are captured for, and padding a batch up to one."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from serrate.core.rows import Array, Rows
from serrate.core.signature import Shapes


def buckets_for(shapes: Shapes, most_rows: int) -> tuple[int, ...]:
    """Past 32 rows there are four to each doubling, so padding adds less than a quarter."""
    sizes = [1, 2, 4, 8, 16, 32]
    while sizes[-1] < most_rows:
        sizes.append(sizes[-1] + (1 << sizes[-1].bit_length() - 3))
    return tuple(sorted({shapes.nearest(min(size, most_rows)) for size in sizes}))


def bucket_of(rows: int, buckets: Sequence[int]) -> int | None:
    at = bisect_left(buckets, rows)
    return buckets[at] if at < len(buckets) else None


def padded(rows: Rows, count: int, row: int, by_request: bool) -> Rows:
    """To `count` rows, with copies of one that is real. They share its bags, so no id is added.

    Where work is done `by_request`, requests of no rows make their number 1 or a power of two from 4.
    """
    missing, requests = count - len(rows.index), rows.requests
    if requests:
        absent = max(4, 1 << (len(requests) - 1).bit_length()) - len(requests) if by_request else 0
        requests = [*[0] * absent, *requests[:-1], requests[-1] + missing]
    elif not missing:
        return rows

    def longer(array: Array) -> Array:
        if not missing:
            return array
        result = np.empty((count, *array.shape[1:]), array.dtype)
        result[:-missing], result[-missing:] = array, array[row]
        return result

    index, dense = longer(rows.index), rows.dense.map(longer)
    return Rows(rows.values, rows.weights, rows.lengths, rows.features, index, dense, rows.shared, requests=requests)
