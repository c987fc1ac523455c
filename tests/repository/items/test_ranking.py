import math

import numpy as np
import pytest

from serrate.core.ranking import Ranking, best, take_scores
from serrate.core.rows import Column


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64", "uint8", "bool"])
def test_ties_go_to_the_earlier_row_and_nan_comes_last(dtype):
    rng = np.random.default_rng(0)
    for _ in range(200):
        scores = rng.integers(0, rng.choice([2, 5, 200]), rng.choice([0, 1, 7, 200, 3000])).astype(dtype)
        if "float" in dtype:
            for odd in (np.nan, -np.inf, np.inf, -0.0, -1.5, -2.5):
                scores[rng.random(len(scores)) < rng.choice([0, 0.01, 0.999])] = odd
        numbers, count = scores.tolist(), int(rng.choice([1, 3, 50, 5000]))
        order = sorted(range(len(numbers)), key=lambda at: (1, 0) if math.isnan(numbers[at]) else (0, -numbers[at]))
        assert best(scores, count).tolist() == order[:count]


def test_every_output_follows_the_best_rows():
    scores = {"p": Column(np.array([[1.0], [3], [2]])), "lists": Column(np.arange(4), np.array([1, 0, 3]))}
    rows, which = Ranking(2, (("p", 1),)).pick(scores)
    found = take_scores(scores, rows)
    assert which == {"indices": [1, 2]}
    assert (found["lists"].values.tolist(), found["lists"].lengths.tolist()) == ([1, 2, 3], [0, 3])
