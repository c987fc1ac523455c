"""The last step of both readers: limits, id ranges and list lengths are checked here, on the flat arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from serrate.core.bounds import UINT64, Bounds, dtype_range, id_range, max_length, overlap
from serrate.core.dense import DenseBlocks
from serrate.core.ranking import Ranking, rankable_outputs
from serrate.core.rows import Array, Rows, offsets_of
from serrate.core.rules import NO_RULES, Rules, RuleUses
from serrate.core.signature import IdRange, Signature
from serrate.errors import IdOutOfRange, InvalidRequest, TooLarge
from serrate.wire.repair import Repairer
from serrate.wire.request import Limits
from serrate.wire.wording import nearest, shown

HARMLESS_CELLS = 2**20  # always admitted, so that a tight limit on ids does not also shut out wide models


class Paths:
    """Where a reader found each value. This one kept no record."""

    def of_bag(self, bag: int, item: int | None) -> str | None:
        return None

    def of_dense(self, name: str, position: int) -> str | None:
        return None


NO_PATHS = Paths()


class Assembler:
    def __init__(self, signature: Signature, limits: Limits, rules: Rules | None = None) -> None:
        self.signature, self.limits, self.rules = signature, limits, rules or {}
        self._repairer = Repairer(signature, self.rules) if Repairer.is_needed(self.rules) else None
        ranges = [id_range(feature) for feature in signature.sparse]
        # An id is in range if, less its floor and read as unsigned, it is at most its span: one comparison.
        floors = [0 if most - least == 2**64 - 1 else least for least, most in ranges]
        self._floors = np.array(floors, np.int64) if any(floors) else None  # (features,)
        self._spans = np.array([max(0, most - least) for least, most in ranges], UINT64)  # (features,)
        self._narrowest = np.array(self._spans.min(initial=2**64 - 1))  # NumPy compares with an array soonest
        self._same_spans = len(set(self._spans.tolist())) <= 1
        self._shortest = np.array([feature.min_length for feature in signature.sparse], np.int64)  # (features,)
        longest = [2**62 if most is None else most for most in map(max_length, signature.sparse)]
        self._longest = np.array(longest, np.int64)  # (features,)
        self._bounds_lengths = bool(self._shortest.any() or (self._longest < 2**62).any())
        self._dense_bounds = [
            Bounds(f) if f.ranges or self.rules.get(f.name, NO_RULES).vocabulary is not None else None
            for f in signature.dense
        ]
        self.most_cells = max(HARMLESS_CELLS, limits.max_ids)
        self.most_rows = min(limits.max_rows, self.most_cells // max(1, len(signature.sparse)))
        self._output_names = [output.name for output in signature.outputs]

    def admit_rows(self, rows: int, shared_values: int = 0) -> None:
        """Call before making anything with an entry per row. `shared_values` are dense ones that each row repeats."""
        if rows > self.limits.max_rows:
            raise TooLarge(
                f"the request has {shown(rows)} rows or more, and the limit is {self.limits.max_rows}; split it"
            )
        cells = rows * (len(self.signature.sparse) + shared_values)
        if cells > (limit := self.most_cells):
            raise TooLarge(f"{rows} rows make {cells} lists and shared values, and the limit is {limit}; split them")

    def admit_ids(self, ids: int) -> None:
        if ids > self.limits.max_ids:
            raise TooLarge(f"the request looks up {ids} ids or more, and the limit is {self.limits.max_ids}; split it")

    def admit_defaults(self, values: int) -> None:
        if values > (limit := self.most_cells):
            raise TooLarge(f"the request needs {values} padding or default values, and the limit is {limit}; split it")

    def assemble(
        self, rows: Rows, flat: Sequence[Array], paths: Paths, uses: RuleUses, unsigned: Array | None = None
    ) -> Rows:
        """Check `rows`, and give them their dense features, which are as `to_dense` made them: one row if shared.

        `uses` and `unsigned` are as `Repairer` takes them.
        """
        count, ids, repairer = len(rows.index), len(rows.values), self._repairer
        if repairer and ids:
            self.admit_ids(ids)
            dropped = repairer.replace_ids(rows, unsigned, uses)
            self._check_ids(rows, paths)
            repairer.shorten(rows, dropped, uses)
        if ids * (count or 1) > self.limits.max_ids:
            self.admit_ids(max(ids, rows.lookups(self.signature)))
        if self._bounds_lengths:
            self._check_lengths(rows, paths)
        if ids and not repairer:
            self._check_ids(rows, paths)
        if rows.shared:
            pairs = zip(self.signature.dense, flat, strict=True)
            self.admit_rows(count, sum([array.size for feature, array in pairs if feature.name in rows.shared]))
        dense = []
        for feature, bounds, array in zip(self.signature.dense, self._dense_bounds, flat, strict=True):
            if repairer:
                array = repairer.replace_dense_ids(feature.name, array, uses)
            if bounds:
                array = checked_dense_ids(bounds, array, paths).astype(feature.array_dtype, copy=False)
            shape = (-1, *feature.shape[1:]) if feature.width and array.size else feature.shape
            if count != 1 and feature.name in rows.shared:
                row = array.reshape(shape)
                dense.append(np.broadcast_to(row, (count, *row.shape)))
            else:
                dense.append(array.reshape((count, *shape)))
        rows.dense = DenseBlocks.of(dense)
        if self.signature.free_widths:
            self.admit_ids(rows.lookups(self.signature))
        return rows

    def pick_outputs(self, names: Sequence[Any]) -> tuple[str, ...]:
        if not names:
            raise InvalidRequest("name at least one output, or leave 'outputs' out to get them all", "outputs")
        for position, name in enumerate(names):
            if not isinstance(name, str) or name not in self._output_names:
                message = f"the model has no output {shown(name)}{nearest(name, self._output_names)}"
                raise InvalidRequest(message, f"outputs[{position}]")
        return tuple(dict.fromkeys(names))

    def pick_ranking(self, top_k: object, rank_by: object, outputs: Sequence[str] | None) -> Ranking | None:
        """By default it is by the only output that has one number in a row, among all or among those asked for."""
        if top_k is None and rank_by is None:
            return None
        top_k = int(top_k) if isinstance(top_k, np.integer) or (type(top_k) is float and top_k.is_integer()) else top_k
        if type(top_k) is not int or top_k < 1:
            raise InvalidRequest(f"'top_k' must be a whole number, 1 or more, not {shown(top_k)}", "top_k")
        fit = rankable_outputs(self.signature)
        choices = [name for name in fit if name in (outputs or ())] or fit
        rank_by = choices[0] if rank_by is None and len(choices) == 1 else rank_by
        if not isinstance(rank_by, str) or rank_by not in fit:
            cause = f"this model has {', '.join(map(repr, fit)) or 'none'}"
            raise InvalidRequest(f"'rank_by' must name an output with one number in a row; {cause}", "rank_by")
        return Ranking(min(top_k, 2**62), rank_by)

    def _check_lengths(self, rows: Rows, paths: Paths) -> None:
        wrong = (rows.lengths < self._shortest[rows.features]) | (rows.lengths > self._longest[rows.features])
        if np.count_nonzero(wrong):
            bag = int(wrong.argmax())
            f, length = rows.features[bag], rows.lengths[bag]
            feature = self.signature.sparse[f]
            takes = f"at least {feature.min_length}" if length < feature.min_length else f"at most {self._longest[f]}"
            message = f"feature {feature.name!r} takes {takes} ids in a row, and this one has {length}"
            raise InvalidRequest(message, paths.of_bag(bag, None))

    def _check_ids(self, rows: Rows, paths: Paths) -> None:
        values = rows.values
        if self._floors is not None:
            values = values - self._floors[rows.features].repeat(rows.lengths)
        spans = self._narrowest if self._same_spans else self._spans.take(rows.features).repeat(rows.lengths)
        outside = values.view(UINT64) > spans
        if np.count_nonzero(outside):
            first, offsets = int(outside.argmax()), offsets_of(rows.lengths)
            bag = int(offsets.searchsorted(first, "right")) - 1
            feature = self.signature.sparse[rows.features[bag]]
            path = paths.of_bag(bag, first - int(offsets[bag]))
            raise out_of_range(int(rows.values[first]), f"feature {feature.name!r}", id_range(feature), path)


def checked_dense_ids(bounds: Bounds, values: Array, paths: Paths) -> Array:
    outside = bounds.outside(bounds.ids_in(values))
    if not np.count_nonzero(outside):
        return bounds.rounded(values)
    feature, first = bounds.feature, int(outside.argmax())
    column, path = first % len(bounds.ranges), paths.of_dense(feature.name, first)
    value = float(bounds.rounded(values)[first]) if bounds.is_float else int(values[first])
    if (ids := bounds.ranges[column]) is None:
        raise InvalidRequest(f"{value} does not fit in {feature.dtype}", path)
    place = f"column {column} of " * (len(set(bounds.ranges)) > 1) + f"feature {feature.name!r}"
    raise out_of_range(value, place, overlap(ids, dtype_range(feature.dtype)), path)


def out_of_range(value: float, place: str, ids: IdRange, path: str | None) -> IdOutOfRange:
    # A hash from 2^63 up has turned negative by now, and its sender would not know it.
    unsigned = f" ({value % 2**64} unsigned)" if type(value) is int and value < -(2**32) else ""
    return IdOutOfRange(f"id {value}{unsigned} is outside {place}, which has ids {ids.min} to {ids.max}", path)
