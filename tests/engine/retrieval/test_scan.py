import math

import numpy as np
import pytest
import torch

from serrate.engine.retrieval.scan import BestItems, Wanted


@pytest.mark.parametrize("seed", range(30))
def test_a_scan_keeps_the_best_with_ties_by_order_and_nan_last(seed):
    rng = np.random.default_rng(seed)
    count, users = int(rng.choice([1, 50, 9000])), int(rng.choice([1, 5]))
    scores = rng.integers(0, rng.choice([1, 3, 10**6]), (users, count)).astype(rng.choice(["float32", "float64"]))
    for odd in (np.nan, -np.inf, np.inf):
        scores[rng.random(scores.shape) < rng.choice([0, 0.01, 0.999])] = odd
    first = count * 2 // 3  # the later items have changed, and keep any place among the others
    order = np.concatenate([np.arange(first), rng.random(count - first) * count])
    wanted = [Wanted(int(rng.choice([1, 20, 500])), rng.random(count) < 0.5, rng.choice(count, 9)) for _ in scores]
    top = BestItems(wanted, order.__getitem__)
    for start, stop in ((0, first), (first, count)):
        for span in top.chunks(stop - start, 4096):
            own = np.arange(start + span.start, start + span.stop)
            chunk = torch.from_numpy(scores[:, own].T.copy())
            top.add(
                chunk, lambda columns, own=own: (own[columns], np.ones(len(columns), bool)), not start and first > 0
            )
    positions, _, counts = top.finish()
    best = np.split(positions, np.cumsum(counts)[:-1])
    for numbers, (top_k, passing, excluded), found in zip(scores.tolist(), wanted, best, strict=True):
        ranks = [(1, 0, at) if math.isnan(n) else (0, -n, at) for n, at in zip(numbers, order, strict=True)]
        allowed = [at for at in range(count) if passing[at] and at not in excluded]
        assert found.tolist() == sorted(allowed, key=ranks.__getitem__)[:top_k]
