"""Answers a batch of retrievals over one revision's items. Users who rank by the same outputs share one pass."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from serrate.core.collate import split
from serrate.core.items.filters import passing
from serrate.core.items.stored import Items
from serrate.core.ranking import is_one_output
from serrate.core.rows import Array, Column, Ints, Rows, Scores
from serrate.core.search import POSITIONS, Blend, Filter, Search
from serrate.engine.retrieval.scan import BestItems, Wanted
from serrate.engine.retrieval.sides import Scorer, Sides
from serrate.engine.retrieval.values import Block
from serrate.errors import NotReady, RequestError, TooLarge
from serrate.wire.request import Limits

_NARROW_SHARE = 0.1
"""A filter that keeps less of the items has a pass of its own, over only those."""


class _Pass(NamedTuple):
    rank_by: Blend
    filter: Filter | None
    """None for a pass over all the items."""


class Retriever:
    """One thread at a time may use it. `no_room` says why the items' values are not held, where that is for memory."""

    def __init__(self, sides: Sides, items: Items, blocks: list[Block], limits: Limits, no_room: str = "") -> None:
        self._sides, self._items, self._blocks, self._limits, self._no_room = sides, items, blocks, limits, no_room

    @property
    def scanned_outputs(self) -> list[str]:
        """Those for which all the items cost one matrix product."""
        return [name for name in self._sides.outputs if self._scans([name])]

    def search(self, users: Rows, searches: Sequence[Search]) -> list[Scores | RequestError]:
        """For each of the first rows, its best items' scores, best first, with their `POSITIONS`.

        Raises `IdOutOfRange`, or whatever the model does.
        """
        outcomes, passes = dict[int, Scores | RequestError](), defaultdict[_Pass, list[int]](list)
        masks = cache(self._passing)
        for user, search in enumerate(searches):
            try:
                passes[self._pass_for(search, masks)].append(user)
            except RequestError as error:
                outcomes[user] = error.with_traceback(None)
        values = self._sides.user_values(users) if passes else None
        with torch.inference_mode():
            for (rank_by, narrow), chosen in passes.items():
                own, index = [searches[user] for user in chosen], np.array(chosen)
                wanted = [
                    self._wanted(each, masks(each.filter)[0] if each.filter and narrow is None else None)
                    for each in own
                ]
                scorer = self._sides.scorer(self._items, users, values, index, _names(rank_by))
                found = self._scan(scorer, rank_by, wanted, None if narrow is None else masks(narrow)[0])
                outcomes |= zip(chosen, self._scores(users, values, index, own, found), strict=True)
        return [outcomes[user] for user in range(len(searches))]

    def _passing(self, filter: Filter) -> tuple[Array, int]:
        mask = passing(self._items, filter) if filter else self._items.ranked
        return mask, int(np.count_nonzero(mask)) if filter else self._items.count

    def _scans(self, names: Sequence[str]) -> bool:
        return self._blocks[0].values is not None and self._sides.is_product(names)

    def _pass_for(self, search: Search, masks: Callable[[Filter], tuple[Array, int]]) -> _Pass:
        items = self._items
        if search.stored != items.features or any(c.column not in (*items.kinds, items.key) for c in search.filter):
            raise NotReady("the stored items have just got other columns; try again")
        count, scans = masks(search.filter)[1], self._scans(_names(search.rank_by))
        limit, flag = (self._limits.max_ids, "--max-ids") if scans else (self._limits.max_rows, "--max-rows")
        if count > limit:
            raise TooLarge(
                f"the request ranks {count} stored items, and this model may rank {limit} at once{self._no_room}: "
                f"filter them, send candidates by key, or raise {flag}"
            )
        is_wide = scans and items.count <= limit and count > _NARROW_SHARE * items.count
        return _Pass(search.rank_by, None if is_wide else search.filter)

    def _wanted(self, search: Search, mask: Array | None) -> Wanted:
        return Wanted(
            min(search.top_k, len(self._items.alive)), mask, np.sort(self._items.positions_of(search.exclude))
        )

    def _scan(
        self, scorer: Scorer, rank_by: Blend, wanted: list[Wanted], mask: Array | None
    ) -> list[tuple[Ints, Array]]:
        """Over the items of a `mask`, or all."""
        top = BestItems(wanted, self._items.order_of)
        spans = partial(top.chunks, most_pairs=self._sides.most_pairs(_names(rank_by)))
        for block in self._blocks:
            for places in _chunks(block, mask, spans):
                scores = _blended(self._score(scorer, block, places), rank_by)
                top.add(scores, partial(_locate, block, places), loses_ties=block is self._blocks[0])
        return top.finish()

    def _score(self, scorer: Scorer, block: Block, places: slice | Ints) -> list[Tensor]:
        def positions() -> Ints:
            return block.positions(np.arange(places.start, places.stop) if isinstance(places, slice) else places)

        @cache
        def chunk(at: int) -> Tensor:
            if block.values is None:
                return computed[at]
            held = block.values[at]
            return (
                held[places]
                if isinstance(places, slice)
                else held.index_select(0, torch.from_numpy(places).to(held.device))
            )

        computed = self._sides.item_values(self._items, positions()) if block.values is None else []
        return scorer(chunk, positions, places.stop - places.start if isinstance(places, slice) else len(places))

    def _scores(
        self, users: Rows, values: Any, chosen: Ints, searches: list[Search], found: list[tuple[Ints, Array]]
    ) -> list[Scores]:
        """What the scan did not give is computed for the best items alone."""
        rank_by, shapes = searches[0].rank_by, self._sides.shapes
        scanned = rank_by[0][0] if is_one_output(rank_by) and rank_by[0][0] in shapes else None
        asked = (name for search in searches for name in (*search.outputs, *_names(rank_by)))
        others, counts = tuple(name for name in dict.fromkeys(asked) if name != scanned), [len(own) for own, _ in found]
        answers: list[Scores] = [{} for _ in found]
        if others:
            positions = np.concatenate([own for own, _ in found])
            answers = split(
                self._sides.scores(self._items, users, values, chosen.repeat(counts), positions, others), counts
            )
        for answer, (positions, scores) in zip(answers, found, strict=True):
            answer |= {scanned: Column(scores.reshape(-1, *shapes[scanned]))} if scanned else {}
            answer[POSITIONS] = Column(positions)
        return answers


def _names(blend: Blend) -> tuple[str, ...]:
    return tuple(name for name, _ in blend)


def _blended(outputs: list[Tensor], blend: Blend) -> Tensor:
    """As `core.ranking.blended`."""
    if is_one_output(blend) and outputs[0].dtype is torch.float32:
        return outputs[0].contiguous()
    terms = [scores.double() * weight for scores, (_, weight) in zip(outputs, blend, strict=True)]
    return sum(terms[1:], terms[0]).contiguous()


def _chunks(block: Block, mask: Array | None, spans: Callable[[int], Iterator[slice]]) -> Iterator[slice | Ints]:
    if mask is None:
        return spans(len(block.current))
    places = block.places_in(mask)
    return (places[span] for span in spans(len(places)))


def _locate(block: Block, places: slice | Ints, chosen: Ints) -> tuple[Ints, Array]:
    own = places.start + chosen if isinstance(places, slice) else places[chosen]
    return block.positions(own), block.current[own]
