"""Keeps the best of the scores that torch computes, chunk by chunk. Few of them ever leave the device."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from serrate.core.ranking import best
from serrate.core.rows import Array, Ints, offsets_of

_GROUP = 16  # scores, whose largest stands for them all until it passes a user's floor
_FIRST_ITEMS, _FIRST_SCORES = 1024, 1 << 14
_CHUNK_ITEMS, _CHUNK_PAIRS = 1 << 17, 1 << 19  # so that a chunk's scores stay in the processor's cache


class Wanted(NamedTuple):
    """By one user."""

    top_k: int
    passing: Array | None
    """(positions,) where the pass is also over items that this user's filter leaves out."""
    excluded: Ints


class Found(NamedTuple):
    """The best items of some users, user after user and best first."""

    positions: Ints
    scores: Array
    counts: list[int]


class BestItems:
    """Each user's best items so far. A user who has enough of them has a floor, which a new score must pass."""

    def __init__(self, wanted: Sequence[Wanted], order_of: Callable[[Ints], Ints]) -> None:
        self._wanted, self._order_of = wanted, order_of
        self._excluded = [np.sort(each.excluded) for each in wanted]
        self._best = [(np.empty(0, np.int64), np.empty(0, np.float32))] * len(wanted)  # positions and scores
        self._new: list[tuple[Ints, Ints, Array]] = []  # users, positions and scores
        self._new_count, self._enough = 0, 2 * sum(each.top_k for each in wanted)
        self._floors = np.full(len(wanted), np.nan)

    def chunks(self, count: int, most_pairs: int) -> Iterator[slice]:
        """They start small, since every score of the first is kept."""
        most = max(1, min(_CHUNK_ITEMS, min(_CHUNK_PAIRS, most_pairs) // len(self._wanted)))
        start, size = 0, max(_FIRST_ITEMS, 2 * self._enough // len(self._wanted))
        size = max(size, _FIRST_SCORES // len(self._wanted))
        while start < count:
            step = min(size, most, count - start)
            step -= step % _GROUP if step > _FIRST_ITEMS or _GROUP < step < count - start else 0
            yield slice(start, start + step)
            start, size = start + step, 4 * size

    def add(self, scores: Tensor, locate: Callable[[Ints], tuple[Ints, Array]], loses_ties: bool) -> None:
        """`scores` is (items, users). `locate` gives some items' positions, and whether each counts at all."""
        floors = self._floors.astype(np.float32 if scores.dtype is torch.float32 else np.float64)
        if not loses_ties:
            with np.errstate(over="ignore"):
                floors = np.where(floors == -np.inf, np.nan, np.nextafter(floors, -np.inf, dtype=floors.dtype))
        users, items, found = _above(scores, floors)
        positions, counts = locate(items)
        self._new.append((users[counts], positions[counts], found[counts]))
        self._new_count += len(users)
        if self._new_count >= self._enough:
            self._settle()

    def finish(self) -> Found:
        self._settle()
        positions, scores = zip(*self._best, strict=True)
        return Found(np.concatenate(positions), np.concatenate(scores), list(map(len, positions)))

    def _settle(self) -> None:
        if not self._new:
            return
        users, positions, scores = map(np.concatenate, zip(*self._new, strict=True))
        self._new, self._new_count = [], 0
        by_user = users.astype(np.min_scalar_type(len(self._wanted))).argsort(kind="stable")
        ends = offsets_of(np.bincount(users, minlength=len(self._wanted))).tolist()
        for user, wanted in enumerate(self._wanted):
            new = by_user[ends[user] : ends[user + 1]]
            if wanted.passing is not None:
                new = new[wanted.passing[positions[new]]]
            if len(wanted.excluded):
                excluded = self._excluded[user]
                nearest = excluded.take(excluded.searchsorted(positions[new]), mode="clip")
                new = new[nearest != positions[new]]
            if len(new):
                own, numbers = (
                    np.concatenate([old, all_[new]])
                    for old, all_ in zip(self._best[user], (positions, scores), strict=True)
                )
                top = best(numbers, wanted.top_k, self._order_of(own))
                self._best[user] = own[top], numbers[top]
                self._floors[user] = numbers[top[-1]] if len(top) == wanted.top_k else np.nan


def _above(scores: Tensor, floors: Array) -> tuple[Ints, Ints, Array]:
    """The user, the item and the value of each score that is over its user's floor. A NaN on either side passes."""
    count, users = scores.shape
    if np.isnan(floors).all():
        return np.tile(np.arange(users), count), np.arange(count).repeat(users), scores.cpu().numpy().ravel()
    size = _GROUP if count % _GROUP == 0 else 1
    groups = scores.view(size, -1)  # a group's scores lie apart, so that many are compared at once
    largest = groups.amax(0).view(-1, users)
    hit = (~(largest <= torch.from_numpy(floors).to(scores.device))).view(-1).nonzero().view(-1)
    found, (first_items, hit_users) = groups.index_select(1, hit).cpu().numpy(), np.divmod(hit.cpu().numpy(), users)
    members, hits = np.divmod(np.flatnonzero(~(found <= floors[hit_users])), max(1, len(hit)))
    return hit_users[hits], members * (count // size) + first_items[hits], found[members, hits]
