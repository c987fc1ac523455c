"""The fields of a request that say what to answer: which outputs, which rows, and whether to explain them."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from serrate.core.items import Join
from serrate.core.ranking import Ranking, Search, rankable_outputs
from serrate.core.rows import Rows
from serrate.core.vocabulary import Word
from serrate.errors import InvalidRequest, NotReady, TooLarge
from serrate.wire.arrays import flat_run, listed
from serrate.wire.encode import model_inputs
from serrate.wire.request import Request
from serrate.wire.spec import InputSpec
from serrate.wire.wording import nearest, shown
from serrate.wire.words import word_of

MOST_EXPLAINED = 2**21


class Options:
    """With `searches`, the engine can rank all the stored items by itself. Without, they become the request's rows."""

    def __init__(self, spec: InputSpec, join: Join | None, searches: bool) -> None:
        self._spec, self._join, self._searches = spec, join, searches
        self._outputs = tuple(output.name for output in spec.signature.outputs)
        self._rankable = rankable_outputs(spec.signature)

    def apply(self, request: Request, sent: Mapping[str, Any], retrieves: bool) -> None:
        for field in ("packed", "explain"):
            if not isinstance(value := sent.get(field), bool | None):
                raise InvalidRequest(f"{field!r} must be true or false, not {shown(value)}", field)
        request.packed, top_k, rank_by = bool(sent.get("packed")), sent.get("top_k"), sent.get("rank_by")
        if (names := sent.get("outputs")) is not None:
            request.outputs = self._picked(names)
        if top_k is not None or rank_by is not None:
            request.ranking = self._ranking(top_k, rank_by, request.outputs)
        user = request.rows if retrieves else None
        if retrieves:
            self._retrieve(request, sent.get("exclude"))
        elif sent.get("exclude") is not None:
            raise InvalidRequest("'exclude' is only for a request with 'items'", "exclude")
        if sent.get("explain"):
            self._admit_explaining(request)
            request.explain = partial(self._explained, user or request.rows)

    def _admit_explaining(self, request: Request) -> None:
        """A shared value is shown once for each row, so a small request could ask for a huge answer."""
        rows, ranking = request.rows, request.ranking
        count = len(self._spec.items or ()) if ranking and ranking.search else len(rows)
        in_a_row = rows.lengths[rows.index].sum(1).max(initial=0) + sum(block[:1].size for block in rows.dense.blocks)
        if int(in_a_row) * min(count, ranking.top_k if ranking else count) > MOST_EXPLAINED:
            raise TooLarge(f"the answer could show over {MOST_EXPLAINED} values; explain fewer rows", "explain")

    def _picked(self, names: object) -> tuple[str, ...]:
        if not isinstance(names, list | tuple):
            raise InvalidRequest(f"'outputs' must be a list of names, not {shown(names)}", "outputs")
        if not names:
            raise InvalidRequest("name at least one output, or leave 'outputs' out to get them all", "outputs")
        for at, name in enumerate(names):
            if not isinstance(name, str) or name not in self._outputs:
                message = f"the model has no output {shown(name)}{nearest(name, self._outputs)}"
                raise InvalidRequest(message, f"outputs[{at}]")
        return tuple(dict.fromkeys(names))

    def _ranking(self, top_k: object, rank_by: object, outputs: Sequence[str] | None) -> Ranking:
        """By default it is by the only output that has one number in a row, among all or among those asked for."""
        top_k = int(top_k) if isinstance(top_k, np.integer) or (type(top_k) is float and top_k.is_integer()) else top_k
        if type(top_k) is not int or top_k < 1:
            raise InvalidRequest(f"'top_k' must be a whole number, 1 or more, not {shown(top_k)}", "top_k")
        choices = [name for name in self._rankable if name in (outputs or ())] or self._rankable
        rank_by = choices[0] if rank_by is None and len(choices) == 1 else rank_by
        if not isinstance(rank_by, str) or rank_by not in self._rankable:
            cause = f"this model has {', '.join(map(repr, self._rankable)) or 'none'}"
            raise InvalidRequest(f"'rank_by' must name an output with one number in a row; {cause}", "rank_by")
        return Ranking(min(top_k, 2**62), rank_by)

    def _retrieve(self, request: Request, excluded: object) -> None:
        spec, table, ranking = self._spec, self._spec.items, request.ranking
        assert table is not None
        assert self._join
        if ranking is None:
            raise InvalidRequest("with 'items', 'top_k' must say how many to return", "top_k")
        sent = () if excluded is None else flat_run(excluded, "exclude")
        if len(sent) > spec.limits.max_rows:
            raise TooLarge(f"'exclude' has {len(sent)} keys, and the limit is {spec.limits.max_rows}", "exclude")
        exclude = self._keys(listed(sent))
        if self._searches:
            spec.admit_rows(min(ranking.top_k, len(table)), table.row_values)
            outputs = request.outputs or self._outputs
            ranking.search = Search(ranking.top_k, ranking.rank_by, outputs, exclude, table.features)
            return
        if len(table) > spec.limits.max_rows:
            raise TooLarge(
                f"the {len(table)} stored items would each be a row, and the limit is {spec.limits.max_rows}: "
                "send candidates by key, raise --max-rows, or export the model with serrate.export"
            )
        positions = np.delete(np.arange(len(table)), table.positions_of(exclude))
        spec.admit_rows(len(positions), table.row_values)
        request.rows = self._join.for_one_row(request.rows, positions)
        ranking.keys = lambda rows: table.keys_at(positions[rows])

    def _keys(self, sent: Sequence[Any]) -> list[Word]:
        assert self._spec.items is not None
        name = self._spec.items.header.key
        return [word_of(key, name, self._spec.rules[name], f"exclude[{at}]") for at, key in enumerate(sent)]

    def _explained(self, rows: Rows, which: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
        """The inputs of the rows that the answer has."""
        if "indices" in which:
            rows = rows.take(np.array(which["indices"], np.int64))
        elif "items" in which and self._join:
            rows = self._join.for_one_row(rows, self._join.table.positions_of(self._keys(which["items"])))
            if len(rows) < len(which["items"]):
                raise NotReady("the stored items were replaced meanwhile; try again")
        return model_inputs(rows, self._spec.signature)
