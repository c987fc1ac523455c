"""The extension's scan gives what a plain sort gives, on numbers that are chosen to break its bound."""

from functools import cache

import numpy as np
import pytest

from serrate.core import extension

pytestmark = pytest.mark.skipif(bool(extension.NO_KERNELS), reason="needs the extension's kernels")


@pytest.fixture(params=[8, 16])
def native(request):
    if not extension.native.use_lanes(request.param):
        pytest.skip(f"this processor has no vectors of {request.param} lanes")
    yield extension.native
    extension.native.use_lanes(16)


def hostile(rng, count, width):
    """Whole numbers times powers of two, so that sums in 64 bits are exact in any order, or as good as exact."""
    kind = rng.choice(["normal", "few values", "alike", "one sign", "sparse", "one pair", "off centre"])
    numbers = np.round(rng.normal(size=(count, width)) * 1000)
    if kind == "few values":
        numbers = np.sign(numbers)
    elif kind == "alike":  # they differ by less than one code
        numbers = numbers[:1] * rng.choice([-1, 1], (count, 1)) + rng.integers(-1, 2, numbers.shape)
    elif kind == "one sign":  # the largest sums in 16 bits
        numbers = rng.choice([-1000, 1000], (count, 1)) + rng.integers(-3, 4, numbers.shape)
    elif kind == "sparse":
        numbers = numbers * (rng.random(numbers.shape) < 0.02)
    elif kind == "one pair":  # the largest sums of two neighbours
        numbers[:, :2] = rng.choice([-1, 1, 2**-10], (count, 1), p=[0.01, 0.01, 0.98]) * 2**20
    elif kind == "off centre":
        numbers += 2**22
    numbers = numbers * 2.0 ** (rng.integers(-6, 7, width) * rng.choice([0, 0, 1]))
    numbers *= 2.0 ** (rng.integers(-40, 41, (count, 1)) * (rng.random((count, 1)) < rng.choice([0, 0.01, 1])))
    numbers[rng.random(count) < rng.choice([0, 0.3])] = 0
    return (numbers * 2.0 ** rng.choice([-10, -10, -10, -150, 55])).astype(np.float32)


def scores_of(items, vector, offset, link):
    with np.errstate(all="ignore"):
        sums = (items.astype(np.float64) * vector).sum(1) + offset
        if link == "sigmoid":
            return 1 / (1 + np.exp(-sums).astype(np.float32))
        return sums.astype(np.float32) if link == "rounding" else sums


def scan_of(native, items):
    scan = native.ItemScan(len(items))
    scan.add([items], native.sketch([items]), np.ones(len(items), bool), 0, None, None)
    return scan


def best_of(scan, users, top_k):
    wanted = [(top_k, None, np.empty(0, np.int64))] * len(users)
    positions, _, _, scored = scan.best(users, np.zeros(len(users)), [True], "none", wanted, [True] * len(users))
    return positions.reshape(len(users), -1), scored / len(users)


@pytest.mark.parametrize("seed", range(150))
def test_it_is_a_plain_sort_with_ties_by_order_and_nan_last(native, seed):
    rng = np.random.default_rng(seed)
    count, width = int(rng.choice([1, 33, 3000, 3000])), int(rng.choice([1, 3, 16, 64, 96, 97, 200]))
    items, users = hostile(rng, count, width), hostile(rng, int(rng.integers(1, 8)), width).astype(np.float64)
    users[0] = items[rng.integers(count)]
    for odd in (np.nan, np.inf, -np.inf):
        items[rng.random(count) < rng.choice([0, 0, 0.002, 0.5]), rng.integers(width)] = odd
    users[-1, -1] = rng.choice([users[-1, -1], np.nan, np.inf], p=[0.9, 0.05, 0.05])
    link, offsets = rng.choice(["none", "rounding", "sigmoid"]), rng.choice([0, 0, 0, 3, -(2**20)], len(users))
    if link == "none":
        offsets *= 0  # or the order of a sum would show
    items = items[scores_of(items, users[0], 0, "none").argsort()[:: rng.choice([1, -1])]]

    first, cut = int(rng.choice([count, count * 2 // 3])), int(rng.integers(width))
    order = np.concatenate([2 * np.arange(first), 2 * rng.permutation(count)[first:] + 1])
    current, later = rng.random(count) < rng.choice([1, 0.7]), np.flatnonzero(rng.random(first) < 0.2)
    unused, scan = np.full((count, 2), rng.choice([1, np.nan]), np.float32), native.ItemScan(count)
    for start, at in ((0, np.arange(first)), (0, later), (first, np.arange(first, count))):
        is_later, matrix = at is later, np.array(items[at], order=rng.choice(["C", "F"]))
        parts = [matrix[:, cut:], unused[at], *[matrix[:, :cut]] * bool(cut)]
        counted = current[at] & (np.isin(at, later) == is_later)
        scan.add(parts, native.sketch(parts), counted, start, at if is_later else None, order[at])
    wanted = [
        (int(rng.choice([1, 20, 500])), [None, rng.random(count) < 0.5][rng.integers(2)], rng.choice(count, 9))
        for _ in users
    ]
    vectors = np.hstack([users[:, cut:], np.zeros((len(users), 2)), users[:, :cut]])
    used, sifts = [True, False, True][: 2 + bool(cut)], (rng.random(len(users)) < 0.9).tolist()
    positions, scores, counts, _ = scan.best(vectors, offsets.astype(float), used, link, wanted, sifts)

    found = zip(*(np.split(each, np.cumsum(counts)[:-1]) for each in (positions, scores)), strict=True)
    for user, offset, (top_k, passing, excluded), (own, numbers) in zip(users, offsets, wanted, found, strict=True):
        expected = scores_of(items, user, offset, link)
        allowed = np.setdiff1d(np.flatnonzero(current if passing is None else current & passing), excluded)
        best = allowed[np.lexsort((order[allowed], -expected[allowed]))][:top_k]
        assert own.tolist() == best.tolist()
        np.testing.assert_allclose(numbers, expected[best], rtol=1e-12)


@cache
def catalogue():
    rng = np.random.default_rng(0)
    return rng.normal(size=(20_000, 64)).astype(np.float32), rng.normal(size=(5, 64))


def with_wild_items(items, users):
    items[::500] *= 1e30
    items[1::500, 3] = np.nan
    return items, users


SHAPES = {
    "plain": lambda items, users: (items, users),
    "the best come last": lambda items, users: (items[(items @ users[0]).argsort()], users[:1]),
    "far from zero": lambda items, users: (items + 100, users),
    "a huge column": lambda items, users: (items * (wide := np.float32([1e6] + [1] * 63)), users / wide),
    "tiny": lambda items, users: (items * np.float32(1e-35), users),
    "wild items": with_wild_items,
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_first_pass_leaves_few_items_to_score(native, shape):
    items, users = SHAPES[shape](*(each.copy() for each in catalogue()))
    found, scored = best_of(scan_of(native, items), users, 50)
    assert found.tolist() == [(-scores_of(items, user, 0, "none")).argsort()[:50].tolist() for user in users]
    assert scored < len(items) / 25


def test_a_floor_that_was_guessed_too_high_loses_no_item(native):
    """The scan visits the items in steps of about their number over the golden ratio, and here meets the best first."""
    count = 10_007  # a prime, so that any step will do
    items = np.empty((count, 1), np.float32)
    items[np.arange(count) * int(count * 0.6180339887) % count, 0] = -np.arange(count)
    found, scored = best_of(scan_of(native, items), np.ones((1, 1)), 2000)
    assert found[0].tolist() == (-items[:, 0]).argsort()[:2000].tolist()
    assert scored < count / 2


@pytest.mark.parametrize("width", [64, 200])
def test_the_bound_holds_where_all_the_rounding_goes_one_way(native, width):
    """Items with the same codes, whose rests lie along the user's vector or against it."""
    rng = np.random.default_rng(0)
    user = rng.choice([-1.0, 1.0], width)
    items = rng.choice([-1, 0, 1], (12_000, width)).astype(np.float32)  # so each centre is 0, and each spread 1
    items[:240] = np.where(np.arange(width) < 8, 100 * user, 0)
    items[:240, 8:] = rng.uniform(-0.79, 0.79, (240, 1)) * user[8:]  # a code is 100 * sqrt(8) / 176, or 1.6
    found, _ = best_of(scan_of(native, items), user[None], 5)
    assert found[0].tolist() == (-(items @ user)).argsort()[:5].tolist()
