"""The fields of a request that say what to answer: which outputs, which rows, and whether to explain them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from serrate.core.items.filters import candidates_passing, passing
from serrate.core.items.join import Join
from serrate.core.items.stored import Items, Kept
from serrate.core.ranking import Ranking, rankable_outputs
from serrate.core.rows import Ints
from serrate.core.rules import NO_RULES
from serrate.core.search import Blend, Condition, Filter, Search
from serrate.core.vocabulary import Word
from serrate.errors import InvalidRequest, TooLarge
from serrate.wire.arrays import flat_run, listed
from serrate.wire.bind import Bound
from serrate.wire.columns import NO_INTS
from serrate.wire.filters import read_filter
from serrate.wire.items import RowItems
from serrate.wire.request import Request
from serrate.wire.spec import InputSpec
from serrate.wire.wording import below, nearest, shown
from serrate.wire.words import word_of

MOST_EXPLAINED = 2**21


class Options:
    """With `searches`, the engine can rank all the items by itself. Without, they become the request's rows."""

    def __init__(self, spec: InputSpec, items: Items | None, join: Join | None, searches: bool) -> None:
        self._spec, self._items, self._join, self._searches = spec, items, join, searches
        self._outputs = tuple(output.name for output in spec.signature.outputs)
        self._rankable = rankable_outputs(spec.signature)
        self._key_rules = spec.rules[items.key] if items and items.is_declared else NO_RULES

    def apply(self, request: Request, sent: Mapping[str, Any], bound: Bound, among: Kept | None) -> None:
        """A retrieval may be `among` some items only, of which it leaves out those that it does not have."""
        for field in ("packed", "explain"):
            if (value := sent.get(field)) is not None and not isinstance(value, bool):
                raise InvalidRequest(f"{field!r} must be true or false, not {shown(value)}", field)
        request.packed, top_k, rank_by = bool(sent.get("packed")), sent.get("top_k"), sent.get("rank_by")
        by_column = self._items.outputs if bound.retrieves and self._items else ()
        if (names := sent.get("outputs")) is not None or by_column:
            request.outputs = by_column if names is None else self._picked(names, by_column)
        if top_k is not None or rank_by is not None:
            request.ranking = Ranking(_count(top_k), self._blend(rank_by, request.outputs, by_column))
        elif bound.retrieves or sent.get("filter") is not None:
            field = "items" if bound.retrieves else "filter"
            raise InvalidRequest(f"with {field!r}, 'top_k' must say how many to return", "top_k")
        if not bound.retrieves and sent.get("exclude") is not None:
            raise InvalidRequest("'exclude' is only for a request with 'items'", "exclude")
        if bound.retrieves:
            self._retrieve(request, sent, among)
        elif request.ranking and bound.items:
            self._rank_candidates(request, self._filter(sent), bound.items)
        elif sent.get("filter") is not None:
            raise InvalidRequest("'filter' is only for stored items: all of them, or candidates by key", "filter")
        if sent.get("explain"):
            self._admit_explaining(request)
            request.explain = self._spec.signature

    def _admit_explaining(self, request: Request) -> None:
        """A shared value is shown once for each row, so a small request could ask for a huge answer."""
        rows, ranking = request.rows, request.ranking
        count = self._items.count if self._items and rows.search else len(rows)
        in_a_row = rows.lengths[rows.index].sum(1).max(initial=0) + sum(block[:1].size for block in rows.dense.blocks)
        if int(in_a_row) * min(count, ranking.top_k if ranking else count) > MOST_EXPLAINED:
            raise TooLarge(f"the answer could show over {MOST_EXPLAINED} values; explain fewer rows", "explain")

    def _picked(self, names: object, by_column: Sequence[str]) -> tuple[str, ...]:
        if not isinstance(names, list | tuple):
            raise InvalidRequest(f"'outputs' must be a list of names, not {shown(names)}", "outputs")
        if not names:
            raise InvalidRequest("name at least one output, or leave 'outputs' out to get them all", "outputs")
        for at, name in enumerate(names):
            if not isinstance(name, str) or name not in self._outputs:
                message = f"the model has no output {shown(name)}{nearest(name, self._outputs)}"
                raise InvalidRequest(message, f"outputs[{at}]")
            if by_column and name not in by_column:
                raise InvalidRequest(f"output {name!r} has no column for each item", f"outputs[{at}]")
        return tuple(dict.fromkeys(names))

    def _blend(self, sent: object, outputs: Sequence[str] | None, by_column: Sequence[str]) -> Blend:
        """By default it is the only output that can be ranked, among all or among those asked for."""
        rankable = by_column or self._rankable
        if sent is None and len(rankable) == 1:
            return ((rankable[0], 1.0),)
        choices = [name for name in rankable if name in (outputs or ())] or rankable
        is_named = bool(by_column and self._items and self._items.is_declared and by_column[0] in choices)
        sent = choices[0] if sent is None and (len(choices) == 1 or is_named) else sent
        weights: Mapping[Any, Any] = sent if isinstance(sent, Mapping) else {sent if isinstance(sent, str) else None: 1}
        for name, weight in weights.items():
            path = below("rank_by", name) if weights is sent else "rank_by"
            if name not in rankable:
                has = "a column for each item" if by_column else "one number in a row"
                hint = "; to rank the columns of an output, send 'items'" * bool(
                    self._items and self._items.outputs and not rankable
                )
                cause = f"this model has {', '.join(map(repr, rankable)) or 'none'}{hint}"
                raise InvalidRequest(f"'rank_by' must name an output with {has}; {cause}", path)
            is_number = isinstance(weight, int | float | np.integer | np.floating) and not isinstance(weight, bool)
            if not is_number or not abs(weight) < 2**1023 or not math.isfinite(weight):
                raise InvalidRequest(f"a weight must be a finite number, not {shown(weight)}", path)
        if not (blend := tuple((name, float(weight)) for name, weight in sorted(weights.items()) if weight)):
            raise InvalidRequest("'rank_by' needs an output whose weight is not 0", "rank_by")
        return blend

    def _filter(self, sent: Mapping[str, Any]) -> Filter:
        assert self._items
        given = sent.get("filter")
        return () if given is None else read_filter(given, self._items, self._key_rules, self._spec.limits.max_rows)

    def _rank_candidates(self, request: Request, filter: Filter, found: RowItems) -> None:
        """Those that fail the filter are never scored."""
        items, ranking, (positions, named, unknown, _) = self._items, request.ranking, found
        assert items
        assert ranking
        if filter:
            words = {row: None if key is None else self._word(key) for row, key in unknown.items()}
            ranking.places = places = np.flatnonzero(candidates_passing(items, filter, named, words))
            request.rows, request.stored = request.rows.take(places), (items, positions[places])

        def keys(rows: Ints) -> list[Any]:
            rows = places[rows] if filter else rows
            if not unknown:
                return items.keys_at(named[rows])
            known = items.keys_at(named[rows].clip(0))
            return [unknown.get(row, key) for row, key in zip(rows.tolist(), known, strict=True)]

        ranking.keys = keys

    def _retrieve(self, request: Request, sent: Mapping[str, Any], among: Kept | None) -> None:
        spec, items, ranking, filter = self._spec, self._items, request.ranking, self._filter(sent)
        assert items
        assert ranking
        excluded = () if sent.get("exclude") is None else flat_run(sent["exclude"], "exclude")
        if len(excluded) > spec.limits.max_rows:
            raise TooLarge(f"'exclude' has {len(excluded)} keys, and the limit is {spec.limits.max_rows}", "exclude")
        exclude = list(listed(excluded))
        if not self._are_words(exclude):
            exclude = [self._word(key, f"exclude[{at}]") for at, key in enumerate(exclude)]
        known, ranking.retrieves = NO_INTS, True
        if among:
            known = self._positions_of(among)
            found = np.count_nonzero(items.ranked[known]) if items.outputs else len(known)
            request.missing = len(among.positions) - int(found)
        if self._searches and not (among and self._join):
            spec.admit_rows(min(ranking.top_k, items.count), items.row_values)
            filter += (Condition(items.key, self._words_of(*among)),) if among else ()
            search = Search(
                ranking.top_k, ranking.rank_by, request.outputs or self._outputs, filter, exclude, items.features
            )
            request.rows = replace(request.rows, search=search)
            return
        if not self._join:
            raise InvalidRequest("with its tables on shards, the model can't rank the columns of an output", "items")
        if among is None:
            positions = np.flatnonzero(passing(items, filter))
        else:
            positions = known[candidates_passing(items, filter, known, {})] if filter else known
        positions = positions[~np.isin(positions, items.positions_of(exclude))] if exclude else positions
        if len(positions) > spec.limits.max_rows:
            raise TooLarge(
                f"the {len(positions)} stored items would each be a row, and the limit is {spec.limits.max_rows}: "
                "filter them, send candidates by key, raise --max-rows, or export the model with serrate.export"
            )
        positions = positions[items.order_of(positions).argsort()] if among is None else positions
        spec.admit_rows(len(positions), items.row_values)
        request.rows = self._join.for_one_row(request.rows, positions)
        request.rank_items(items, positions)

    def _positions_of(self, kept: Kept) -> Ints:
        """Of those that this model has. Only the items that lie elsewhere here are looked up by key."""
        items, positions = self._items, kept.positions
        assert items
        if not len(moved := (~items.holds_in_place(kept)).nonzero()[0]):
            return positions
        found = items.positions_of(self._words_of(kept.items, positions[moved]))
        if len(moved) == len(positions):
            return found
        if len(found) < len(moved):
            return items.positions_of(self._words_of(*kept))
        (positions := positions.copy())[moved] = found
        return positions

    def _words_of(self, items: Items, positions: Ints) -> tuple[Word, ...]:
        keys = items.keys_at(positions)
        return tuple(keys if self._are_words(keys) else self._readable(keys))

    def _are_words(self, keys: Sequence[Any]) -> bool:
        """Whether `_word` would plainly give each as it is, which is far quicker to tell for all at once."""
        rules, kinds = self._key_rules, set(map(type, keys))
        if rules.takes_words:
            return kinds <= {str} and rules.base != 16 and "".join(keys).isascii()
        return kinds <= {int} and min(keys, default=0) >= -(2**63) and max(keys, default=0) < 2**64

    def _readable(self, keys: Sequence[Any]) -> Iterator[Word]:
        """Another model's keys are not the caller's fault. One that this model can't spell is one that it lacks."""
        for key in keys:
            try:
                yield self._word(key)
            except InvalidRequest:
                continue

    def _word(self, key: object, path: str | None = None) -> Word:
        assert self._items
        return word_of(key, self._items.key, self._key_rules, path)


def _count(top_k: object) -> int:
    top_k = int(top_k) if isinstance(top_k, np.integer) or (type(top_k) is float and top_k.is_integer()) else top_k
    if type(top_k) is not int or top_k < 1:
        raise InvalidRequest(f"'top_k' must be a whole number, 1 or more, not {shown(top_k)}", "top_k")
    return min(top_k, 2**62)
