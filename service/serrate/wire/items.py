"""The decoder of a model with stored items. It looks keys up as they are sent, since rules may give two the same id.

A request that gives no stored feature is read with its keys as positions in the table. Any other is read in full, with
a made-up value in each gap, and its items' values then take those places.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from serrate.core.bounds import Feature
from serrate.core.items import ItemTable, Join, only
from serrate.core.ranking import Search
from serrate.core.rows import Array, Ints, Rows, offsets_of
from serrate.core.rules import NO_RULES, FeatureRules, OutOfRange, Rules, UnknownFeatures
from serrate.core.signature import DenseFeature, Signature, SparseFeature
from serrate.errors import IdOutOfRange, InvalidRequest, RequestError, TooLarge
from serrate.wire.cells import rows_as_sent
from serrate.wire.convert import words_of
from serrate.wire.decode import Decoder
from serrate.wire.numbers import flat_run, items_of
from serrate.wire.request import Encoding, Limits, Request
from serrate.wire.schema import example_request
from serrate.wire.wording import below, shown


class ItemDecoder(Decoder):
    """With `searches`, the engine can rank all the items by itself. Without, they become the request's rows."""

    def __init__(
        self,
        signature: Signature,
        limits: Limits,
        rules: Rules,
        native: bool,
        unknown_features: UnknownFeatures,
        table: ItemTable,
        searches: bool,
    ) -> None:
        super().__init__(signature, limits, rules, False, unknown_features)
        self._table, self._searches, self._key = table, searches, signature.features[table.header.key]
        key, stand_in, self._unknown = self._key, table.header.stand_in, len(table) + 1
        self._key_rules = own = rules.get(key.name, NO_RULES)
        self._join, self._example = (
            Join(table, signature, signature, self.assembler.admit_ids),
            example_request(signature, rules)["instances"][0],
        )
        self._row_values = sum(math.prod(f.shape) for f in signature.dense if f.name in table.features)
        self._counted = {name: own.length_of for name, own in rules.items() if own.length_of in table.features}

        as_position = FeatureRules(vocabulary=table.positions, base=key_base(own))
        given = only(signature, signature.features.keys() - table.features)
        position = DenseFeature(key.name, key.shape if isinstance(key, DenseFeature) else (1,), "int64", self._unknown)
        by_id = table.positions_by_id
        given = replace(given, dense=(*given.dense, position if by_id is None else replace(position, ids=len(by_id))))
        fast = as_position if stand_in is None else _falling_back(as_position, stand_in)
        keyed = {name: own for name, own in rules.items() if name not in table.features}
        keyed |= {key.name: fast} if by_id is None else {}
        self._by_key = Decoder(given, limits, keyed, native, unknown_features, self.general.names)
        self._join_by_key = Join(table, given, signature, self.assembler.admit_ids)

        alone: dict[str, Any] = {"dense": (position.with_ranges(()),)}
        if isinstance(key, SparseFeature):
            alone = {"sparse": (replace(key, ids=None, dtype="int64", min_id=0, min_length=0, max_length=None),)}
        finding = {key.name: _falling_back(as_position, self._unknown)}
        self._keys = Decoder(Signature(**alone), limits, finding, False, UnknownFeatures.IGNORE)

    @property
    def is_native(self) -> bool:
        return self._by_key.is_native

    def decode_quickly(self, body: bytes, encoding: Encoding) -> Request | None:
        if request := self._by_key.decode_quickly(body, encoding):
            positions = request.rows.dense[-1].ravel()
            if (by_id := self._table.positions_by_id) is not None:
                positions = by_id.take(positions).astype(np.int64)
                if positions.min() < 0 and not self._stand_in_for(positions, request):
                    return None
            request.rows = self._admitted(self._join_by_key(request.rows, self._affordable(positions)))
            if request.rule_uses:
                request.rule_uses.pop((self._key.name, "vocabulary"), None)
        return request

    def decode_document(self, document: object) -> Request:
        if not isinstance(document, dict):
            return super().decode_document(document)
        if document.get("items") is not None:
            return self._decode_retrieval(document)
        filled, found = self._with_gaps_filled(document)
        request = super().decode_document(filled)
        gaps = {name: np.full(len(request.rows), found.get(name, False)) for name in self._table.features}
        gaps |= {name: gaps[source] for name, source in self._counted.items()}
        if (wanting := np.any(list(gaps.values()), axis=0)).any():
            positions, gaps[self._key.name] = self._positions(document, request.rows, wanting)
            request.rows = self._admitted(self._join(request.rows, self._affordable(positions), gaps))
            request.rule_uses = {use: n for use, n in (request.rule_uses or {}).items() if use[0] not in found}
        return request

    def _stand_in_for(self, positions: Ints, request: Request) -> bool:
        """Whether those below 0 could be replaced."""
        if (stand_in := self._table.header.stand_in) is not None:
            use = self._key.name, self._key_rules.out_of_range.value
            request.rule_uses = (request.rule_uses or {}) | {use: int(np.count_nonzero(positions < 0))}
            positions[positions < 0] = stand_in
        return stand_in is not None

    def _with_gaps_filled(self, document: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Also the rows that lack each feature, or True for all. What is malformed is left for the decoder."""
        instances, inputs, shared = (document.get(field) for field in ("instances", "inputs", "shared"))
        by_row = isinstance(instances, list | tuple) and all(isinstance(row, dict) for row in instances)
        if not isinstance(shared, dict | None) or not (by_row or isinstance(inputs, dict)):
            return document, {}
        self.assembler.admit_rows(len(instances or ()) if by_row else 0)
        rows, shared, gaps = list(map(dict, instances or ())) if by_row else [], dict(shared or {}), dict[str, Any]()
        columns: dict[str, Any] = {} if by_row else dict(inputs or {})
        for name in self._table.features - {self._key.name, *self._counted}:
            feature, example = self.signature.features[name], self._example[name]
            for place in (shared, columns, *rows):
                if place.get(name, True) is None:
                    del place[name]
            is_used = any(name in place for place in (shared, columns, *rows))
            if not is_used and not _is_in_a_kjt(feature, columns):
                shared[name], gaps[name] = example, True
            elif is_used and name not in shared and by_row:
                gaps[name] = [name not in row for row in rows]
                for row in rows:
                    row.setdefault(name, example)
            elif isinstance(columns.get(name), list | tuple):
                gaps[name] = [cell is None for cell in columns[name]]
                columns[name] = [example if cell is None else cell for cell in columns[name]]
        return document | {"shared": shared} | ({"instances": rows} if by_row else {"inputs": columns}), gaps

    def _positions(self, document: dict[str, Any], rows: Rows, wanting: Array) -> tuple[Ints, Array]:
        """Each row's item, and whether that is another than its key named."""
        name, sent = self._key.name, {field: document.get(field) for field in ("instances", "inputs", "shared")}
        found = self._keys.decode_document(sent | {"rows": len(rows)}).rows
        positions, single = _ids_of(found, self._keys.signature, name)
        if (wrong := wanting & ~single).any():
            message = f"give one {name!r} in a row that leaves out a stored feature"
            raise InvalidRequest(message, self._path(document, int(wrong.argmax())))
        replaced = wanting & (positions == self._unknown)
        if self._key_rules.out_of_range is OutOfRange.MODULO:
            ids = _ids_of(rows, self.signature, name)[0][replaced].tolist()
            positions[replaced] = [self._table.positions.get(each, self._unknown) for each in ids]
        elif (stand_in := self._table.header.stand_in) is not None:
            positions[replaced] = stand_in
        if (wrong := wanting & (positions == self._unknown)).any():
            cell = rows_as_sent(document, len(rows), self.general)[row := int(wrong.argmax())].get(name)
            key = cell[0] if isinstance(cell, list) else cell
            raise IdOutOfRange(f"there is no stored item whose {name!r} is {shown(key)}", self._path(document, row))
        return np.where(wanting, positions, 0), replaced

    def _path(self, document: dict[str, Any], row: int) -> str:
        name = self._key.name
        if name in (document.get("shared") or ()):
            return below("shared", name)
        return f"{below('inputs', name)}[{row}]" if document.get("instances") is None else f"instances[{row}].{name}"

    def _affordable(self, positions: Ints) -> Ints:
        self.assembler.admit_rows(len(positions), self._row_values)
        return positions

    def _admitted(self, rows: Rows) -> Rows:
        if len(rows.values) * len(rows) > self.limits.max_ids:
            self.assembler.admit_ids(rows.lookups(self.signature))
        return rows

    def _decode_retrieval(self, document: dict[str, Any]) -> Request:
        table, shared = self._table, document.get("shared")
        if not isinstance(document["items"], str) or document["items"] != "all":
            raise InvalidRequest(f"'items' must be \"all\", not {shown(document['items'])}", "items")
        for field in ("instances", "inputs", "rows"):
            if document.get(field) is not None:
                raise InvalidRequest(f"with 'items', the stored items are the rows: leave {field!r} out", field)
        if document.get("top_k") is None:
            raise InvalidRequest("with 'items', 'top_k' must say how many to return", "top_k")
        for name in shared if isinstance(shared, dict) else ():
            if name in table.features:
                raise InvalidRequest("with 'items', each item has its stored value of this", below("shared", name))
        sent = () if document.get("exclude") is None else flat_run(document["exclude"], "exclude")
        if len(sent) > self.limits.max_rows:
            raise TooLarge(f"'exclude' has {len(sent)} keys, and the limit is {self.limits.max_rows}", "exclude")
        exclude = list(words_of(sent, self._key, key_base(self._key_rules), items_of("exclude")))
        first = {"items": None, "exclude": None, "inputs": {self._key.name: table.keys_at(np.zeros(1, np.int64))}}
        try:
            request = self.decode_objects(document | first)
        except RequestError as error:
            if error.path and error.path.startswith("inputs."):  # a feature that is missing
                error.path = "shared" + error.path.removeprefix("inputs").removesuffix("[0]")
            raise
        ranking = request.ranking
        assert ranking
        if self._searches:
            self.assembler.admit_rows(min(ranking.top_k, len(table)), self._row_values)
            outputs = request.outputs or tuple(output.name for output in self.signature.outputs)
            ranking.search = Search(ranking.top_k, ranking.rank_by, outputs, exclude, table.features)
            return request
        if len(table) > self.limits.max_rows:
            raise TooLarge(
                f"the {len(table)} stored items would each be a row, and the limit is {self.limits.max_rows}: "
                "send candidates by key, raise --max-rows, or export the model with serrate.export"
            )
        positions = np.delete(np.arange(len(table)), table.positions_of(exclude))
        request.rows = self._admitted(self._join.for_one_row(request.rows, self._affordable(positions)))
        ranking.keys = lambda rows: table.keys_at(positions[rows])
        return request


def key_base(rules: FeatureRules) -> Any:
    """The `base` of a vocabulary that holds such keys as they are sent."""
    return rules.base or (None if rules.takes_words else 10)


def _falling_back(rules: FeatureRules, position: int) -> FeatureRules:
    return replace(rules, out_of_range=OutOfRange.FALLBACK, fallback_id=position)


def _is_in_a_kjt(feature: Feature, columns: dict[str, Any]) -> bool:
    if not isinstance(feature, SparseFeature) or not isinstance(kjt := columns.get(feature.kjt or ""), dict):
        return False
    return isinstance(keys := kjt.get("keys"), list | tuple) and (feature.key or feature.name) in keys


def _ids_of(rows: Rows, signature: Signature, name: str) -> tuple[Ints, Array]:
    """Each row's first id of a feature, and whether that is its only one."""
    feature = signature.features[name]
    if isinstance(feature, DenseFeature):
        return rows.dense[signature.dense.index(feature)].astype(np.int64).ravel(), np.ones(len(rows), np.bool_)
    bags = rows.index[:, signature.sparse.index(feature)]
    return np.append(rows.values, 0)[offsets_of(rows.lengths)[bags]], rows.lengths[bags] == 1
