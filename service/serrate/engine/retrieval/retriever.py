"""Answers a batch of retrievals over one revision's items. Users who rank by the same outputs share one pass."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from serrate.core.collate import split
from serrate.core.items.filters import RecentMasks
from serrate.core.items.stored import Items
from serrate.core.ranking import is_one_output, weighted_sum
from serrate.core.rows import Array, Column, Ints, Rows, Scores
from serrate.core.search import POSITIONS, Blend, Filter, Search
from serrate.engine.device import upload
from serrate.engine.retrieval.candidates import Candidates
from serrate.engine.retrieval.linear_scan import LinearScan
from serrate.engine.retrieval.scan import BestItems, Found, Wanted
from serrate.engine.retrieval.sides import Scorer, Sides
from serrate.engine.retrieval.values import Block
from serrate.errors import NotReady, RequestError, TooLarge
from serrate.wire.request import Limits

_NARROW_SHARE = 0.1
"""Where a filter keeps less of the items, torch scores only those, in a pass for that filter."""
_SIFTED_SHARE = 0.05
"""Where a filter keeps less of the items, the linear scan scores all those, with no first pass."""


class _User(NamedTuple):
    row: int
    search: Search
    wanted: Wanted
    share: float
    """Of the items, that pass its filter. 0 where a pass over all of them is too much."""


class Retriever:
    """One thread at a time may use it. `no_room` says why the items' values are not held, where that is for memory."""

    def __init__(
        self,
        sides: Sides,
        items: Items,
        blocks: list[Block],
        limits: Limits,
        linear: LinearScan | None = None,
        no_room: str = "",
        candidates: Candidates | None = None,
    ) -> None:
        self.candidates = candidates
        """Where the items' values also serve requests that send their keys."""
        self._sides, self._items, self._blocks, self._limits, self._no_room = sides, items, blocks, limits, no_room
        self._linear, self._masks = linear, RecentMasks(items)

    @property
    def scanned_outputs(self) -> list[str]:
        """Those for which all the items cost one matrix product."""
        return [name for name in self._sides.outputs if self._scans([name])]

    def search(self, users: Rows, searches: Sequence[Search]) -> list[Scores | RequestError]:
        """For each of the first rows, its best items' scores, best first, with their `POSITIONS`.

        Raises `IdOutOfRange`, or whatever the model does.
        """
        outcomes, by_blend = dict[int, Scores | RequestError](), defaultdict[Blend, list[_User]](list)
        masks, scans = cache(self._masks.of), cache(lambda blend: self._scans(_names(blend)))
        for row, search in enumerate(searches):
            try:
                by_blend[search.rank_by].append(self._user(row, search, masks, scans(search.rank_by)))
            except RequestError as error:
                outcomes[row] = error.with_traceback(None)
        values = self._sides.user_tower(len(users), lambda: users, {}) if any(by_blend.values()) else None
        with torch.inference_mode():
            for rank_by, group in by_blend.items():
                for chosen, found in self._passes(users, values, rank_by, group) if group else ():
                    answers = self._scores(users, values, chosen, found)
                    outcomes |= zip((user.row for user in chosen), answers, strict=True)
        return [outcomes[row] for row in range(len(searches))]

    def _scans(self, names: Sequence[str]) -> bool:
        return self._blocks[0].values is not None and self._sides.is_product(names)

    def _user(self, row: int, search: Search, masks: Callable[[Filter], tuple[Array, int]], scans: bool) -> _User:
        items = self._items
        if search.stored != items.features or any(c.column not in (*items.kinds, items.key) for c in search.filter):
            raise NotReady("the stored items have just got other columns; try again")
        mask, count = masks(search.filter) if search.filter else (None, items.count)
        limit, flag = (self._limits.max_ids, "--max-ids") if scans else (self._limits.max_rows, "--max-rows")
        if count > limit:
            raise TooLarge(
                f"the request ranks {count} stored items, and this model may rank {limit} at once{self._no_room}: "
                f"filter them, send candidates by key, or raise {flag}"
            )
        wanted = Wanted(min(search.top_k, len(items.alive)), mask, items.positions_of(search.exclude))
        return _User(row, search, wanted, count / max(1, items.count) if scans and items.count <= limit else 0.0)

    def _passes(
        self, users: Rows, values: Any, rank_by: Blend, group: list[_User]
    ) -> Iterator[tuple[list[_User], Found]]:
        """One linear scan for all whom it can take, whatever their filters, and torch's passes for the others."""
        if self._linear and self._linear.takes(rank_by):
            queries = self._linear.queries(rank_by, values, len(users))
            # With an infinity, as from a division by zero, a score depends on the order of the model's own operators.
            is_finite = (np.isfinite(queries.vectors).all(1) & np.isfinite(queries.offsets)).tolist()
            if chosen := [user for user in group if is_finite[user.row]]:
                wanted, sifts = [user.wanted for user in chosen], [user.share > _SIFTED_SHARE for user in chosen]
                yield chosen, self._linear.best(queries, _rows_of(chosen), wanted, sifts)
            group = [user for user in group if not is_finite[user.row]]
        for mask, chosen in self._by_mask(group):
            scorer = self._sides.scorer(self._items, users, values, _rows_of(chosen), _names(rank_by))
            yield chosen, self._scan(scorer, rank_by, [user.wanted for user in chosen], mask)

    def _by_mask(self, group: list[_User]) -> Iterator[tuple[Array | None, list[_User]]]:
        """Those who share one of torch's passes, with the items that it scores, or None for all."""
        if wide := [user for user in group if user.share > _NARROW_SHARE]:
            yield None, wide
        by_filter = defaultdict[Filter, list[_User]](list)
        for user in (user for user in group if user.share <= _NARROW_SHARE):
            by_filter[user.search.filter].append(user)
        for conditions, narrow in by_filter.items():
            yield narrow[0].wanted.passing if conditions else self._items.ranked, narrow

    def _scan(self, scorer: Scorer, rank_by: Blend, wanted: list[Wanted], mask: Array | None) -> Found:
        """Over the items of a `mask`, or all."""
        top = BestItems(wanted, self._items.order_of)
        spans = partial(top.chunks, most_pairs=self._sides.most_pairs(_names(rank_by)))
        for block in self._blocks:
            for places in _chunks(block, mask, spans):
                scores, *others = self._score(scorer, block, places)
                if not is_one_output(rank_by) or scores.dtype is not torch.float32:
                    scores = weighted_sum([output.double() for output in (scores, *others)], rank_by)
                top.add(scores.contiguous(), partial(_locate, block, places), loses_ties=block is self._blocks[0])
        return top.finish()

    def _score(self, scorer: Scorer, block: Block, places: slice | Ints) -> list[Tensor]:
        def positions() -> Ints:
            return block.positions(np.arange(places.start, places.stop) if isinstance(places, slice) else places)

        @cache
        def chunk(at: int) -> Tensor:
            if block.values is None:
                return computed[at]
            held = block.values[at]
            if isinstance(places, slice):
                return upload(held[places], self._sides.device)
            return upload(held.index_select(0, torch.from_numpy(places).to(held.device)), self._sides.device)

        computed = self._sides.item_values(self._items, positions()) if block.values is None else []
        return scorer(chunk, positions, places.stop - places.start if isinstance(places, slice) else len(places))

    def _scores(self, users: Rows, values: Any, chosen: list[_User], found: Found) -> list[Scores]:
        """What the scan did not give is computed for the best items alone."""
        rank_by, shapes, scores = chosen[0].search.rank_by, self._sides.shapes, {POSITIONS: Column(found.positions)}
        if is_one_output(rank_by) and (name := rank_by[0][0]) in shapes:
            scores[name] = Column(found.scores.reshape(-1, *shapes[name]))
        asked = dict.fromkeys(chain(*dict.fromkeys(user.search.outputs for user in chosen), _names(rank_by)))
        if others := tuple(name for name in asked if name not in scores):
            rows = _rows_of(chosen).repeat(found.counts)
            scores = self._sides.scores(self._items, users, values, rows, found.positions, others) | scores
        return split(scores, found.counts)


def _names(blend: Blend) -> tuple[str, ...]:
    return tuple(name for name, _ in blend)


def _rows_of(users: list[_User]) -> Ints:
    return np.array([user.row for user in users])


def _chunks(block: Block, mask: Array | None, spans: Callable[[int], Iterator[slice]]) -> Iterator[slice | Ints]:
    if mask is None:
        return spans(len(block.current))
    places = block.places_in(mask)
    return (places[span] for span in spans(len(places)))


def _locate(block: Block, places: slice | Ints, chosen: Ints) -> tuple[Ints, Array]:
    own = places.start + chosen if isinstance(places, slice) else places[chosen]
    return block.positions(own), block.current[own]
