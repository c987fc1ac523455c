"""The reader that takes every spelling of a parsed request, or says exactly what is wrong with it and where."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from serrate.core.dense import NO_DENSE
from serrate.core.rows import Rows
from serrate.core.rules import NO_RULES
from serrate.core.signature import DenseFeature, Signature, SparseFeature
from serrate.errors import InvalidRequest, UnknownFeature
from serrate.wire.assemble import Assembler, Paths
from serrate.wire.convert import Converter
from serrate.wire.dense import Tensor, missing, read_dense_cells, read_dense_column
from serrate.wire.jagged import FLAT_FIELDS, Bags, read_array, read_cells, read_flat_column
from serrate.wire.kjt import read_kjt, rows_in
from serrate.wire.lengths import Claims, lengths_of, read_claim_cells, read_claim_column
from serrate.wire.numbers import is_array
from serrate.wire.padded import PaddedLists, read_list_cells, read_list_column, takes_lists, widths_of
from serrate.wire.request import Request
from serrate.wire.wording import below, nearest, require_known_fields, shown

FIELDS = ("instances", "inputs", "shared", "rows", "outputs", "packed", "top_k", "rank_by", "items", "exclude")
NO_INTS = np.empty(0, np.int64)


class GeneralReader:
    def __init__(self, signature: Signature, assembler: Assembler, ignores_unknown: bool) -> None:
        self.signature, self.assembler, self.ignores_unknown = signature, assembler, ignores_unknown
        self.features, rules = signature.features, assembler.rules
        self.listed = {f.name for f in signature.dense if takes_lists(f, rules.get(f.name, NO_RULES))}
        self.counted = {name: own.length_of for name, own in rules.items() if own.length_of is not None}
        """From a length feature to the one whose lists it counts."""
        self.kjts: dict[str, dict[str, SparseFeature]] = {}  # by argument, then by key
        for feature in signature.sparse:
            if feature.kjt is not None:
                self.kjts.setdefault(feature.kjt, {})[feature.name if feature.key is None else feature.key] = feature
        self.names = {*self.features, *self.kjts}

    def ignores(self, name: object) -> bool:
        return self.ignores_unknown and isinstance(name, str) and name not in self.names

    def feature(self, name: Any, container: str) -> SparseFeature | DenseFeature:
        if (feature := self.features.get(name)) is None:
            hint = nearest(name, self.features)
            if name in self.kjts:
                hint = "; that is a whole KJT, which can stand only in 'inputs'"
            raise UnknownFeature(f"the model has no feature {shown(name)}{hint}", below(container, name))
        return feature

    def read(self, document: object) -> Request:
        if not isinstance(document, dict):
            raise InvalidRequest(f"a request is an object with 'instances' or 'inputs', not {shown(document)}")
        require_known_fields(document, FIELDS, "")
        instances, inputs, shared, rows, outputs, packed, top_k, rank_by, items, exclude = map(document.get, FIELDS)
        if items is not None:
            raise InvalidRequest("this model stores no items; give it [items] in its TOML file", "items")
        if exclude is not None:
            raise InvalidRequest("'exclude' is only for a request with 'items'", "exclude")
        if type(rows) is float and rows.is_integer():  # to JSON Schema, 2.0 is an integer too
            rows = int(rows)
        if (instances is None) == (inputs is None):
            raise InvalidRequest("give exactly one of 'instances' (by row) and 'inputs' (by column)")
        for field, value, valid, expected in (
            ("instances", instances, isinstance(instances, list | tuple), "a list of rows"),
            ("inputs", inputs, isinstance(inputs, dict), "an object with a column per feature"),
            ("shared", shared, isinstance(shared, dict), "an object with a value per feature"),
            ("rows", rows, type(rows) is int and rows >= 0, "a whole number, 0 or more"),
            ("outputs", outputs, isinstance(outputs, list | tuple), "a list of names"),
            ("packed", packed, isinstance(packed, bool), "true or false"),
        ):
            if value is not None and not valid:
                raise InvalidRequest(f"{field!r} must be {expected}, not {shown(value)}", field)
        picked = None if outputs is None else self.assembler.pick_outputs(outputs)
        ranking, reading = self.assembler.pick_ranking(top_k, rank_by, picked), Reading(self)
        if rows is not None:
            reading.agree_on_rows(rows, "rows")
        reading.add_shared(shared or {})
        if instances is not None:
            reading.add_instances(instances)
        else:
            reading.add_inputs(inputs or {})
        joined = reading.join()
        flat = [reading.dense[feature.name].values for feature in self.assembler.signature.dense]
        uses = dict(+reading.convert.uses)  # without the zeros
        checked = self.assembler.assemble(joined, flat, reading, uses)
        return Request(checked, picked, bool(packed), uses, had_unknown=reading.had_unknown, ranking=ranking)


class Reading(Paths):
    """One request's features as they are found, and where each came from."""

    def __init__(self, reader: GeneralReader) -> None:
        self.reader = reader
        self.convert = Converter(reader.assembler.rules, reader.assembler.admit_defaults)
        self.sparse: dict[str, Bags] = {}
        self.dense: dict[str, Tensor] = {}
        self.lists: dict[str, PaddedLists] = {}  # dense features that still lack their width
        self.claims: dict[str, Claims] = {}  # length features that are still unchecked
        self.places: dict[str, str] = {}  # the path at which each feature was given
        self.shared: frozenset[str] = frozenset()
        self.rows: int | None = None
        self.counted_in = ""  # the path that first told the number of rows
        self.ids = 0
        self.had_unknown = False
        self.container = "inputs"  # where a feature that was left out would stand

    def add_shared(self, shared: Mapping[Any, Any]) -> None:
        for name, cell in shared.items():
            if not self._skips(name):
                self._add_cells(self._claim(name, "shared"), [cell], partial(in_shared, name))
        self.shared = frozenset(self.places)

    def add_instances(self, instances: Sequence[Any]) -> None:
        self.container = "instances[0]"
        self.agree_on_rows(len(instances), "instances")
        present: dict[str, list[int]] = {}  # the rows that name each feature
        for row, instance in enumerate(instances):
            if not isinstance(instance, dict):
                raise InvalidRequest(f"a row is an object of features, not {shown(instance)}", f"instances[{row}]")
            for name in instance:
                if name not in present:
                    if self._skips(name):
                        continue
                    self._claim(name, f"instances[{row}]")
                    present[name] = []
                present[name].append(row)
        for name, rows in present.items():
            feature, index = self.reader.features[name], None
            if isinstance(feature, DenseFeature):
                rows = list(range(len(instances)))
            elif len(rows) < len(instances):
                # The first row without the feature stands for all of them.
                index = np.full(len(instances), len(rows))
                index[rows] = np.arange(len(rows))
                rows.append(int(index.argmax()))
            self._add_cells(feature, [instances[row].get(name) for row in rows], partial(in_instances, name, rows))
            if index is not None:
                self.sparse[feature.name].index = index

    def add_inputs(self, inputs: Mapping[Any, Any]) -> None:
        for name, column in inputs.items():
            if self._skips(name):
                continue
            by_key, path = self.reader.kjts.get(name), below("inputs", name)
            if isinstance(column, dict):
                self.reader.assembler.admit_rows(rows_in(column, len(by_key) if by_key else 1))
            if by_key and (name not in self.reader.features or (isinstance(column, dict) and "keys" in column)):
                for feature, bags in read_kjt(column, by_key, path, self._admit_ids, self.convert, self._skips):
                    self._claim(feature.name, path)
                    self._add_column(feature, bags, path if bags.index is None else f"{path}.inverse_indices")
                continue
            named = self._claim(name, "inputs")
            if column is None:
                continue
            if isinstance(named, SparseFeature):
                self._add_column(named, self._read_sparse_column(column, named, path), path)
            else:
                self._add_dense_column(named, column, path)

    def agree_on_rows(self, rows: int, path: str) -> None:
        if self.rows is None:
            self.reader.assembler.admit_rows(rows)
            self.rows, self.counted_in = rows, path
        elif rows != self.rows:
            raise InvalidRequest(f"{path} has {rows} rows, but {self.counted_in!r} gives {self.rows}", path)

    def join(self) -> Rows:
        """All features in the model's order, as `Assembler.assemble` takes them."""
        signature, rows = self.reader.signature, self.rows
        if rows is None:
            raise InvalidRequest("with every column left out, 'rows' must give the number of rows", "rows")
        self._finish_dense(rows)
        columns, first = [], 0
        index = np.empty((rows, len(signature.sparse)), np.int64)
        for f, feature in enumerate(signature.sparse):
            bags = self.sparse.get(feature.name)
            if bags is None or feature.name in self.shared:
                bags = bags or self._left_out(feature, rows)
                index[:, f] = first
            else:
                index[:, f] = np.arange(first, first + rows) if bags.index is None else bags.index + first
            columns.append(bags)
            first += len(bags.lengths)
        weights = None
        if signature.weighted:
            weights = np.concatenate(
                [np.ones(len(bags.values), np.float32) if bags.weights is None else bags.weights for bags in columns]
            )
        return Rows(
            np.concatenate([NO_INTS, *[bags.values for bags in columns]]),
            weights,
            np.concatenate([NO_INTS, *[bags.lengths for bags in columns]]),
            np.arange(len(columns)).repeat(np.array([len(bags.lengths) for bags in columns], np.int64)),
            index,
            NO_DENSE,
            self.shared,
        )

    def of_bag(self, bag: int, item: int | None) -> str:
        columns = [self.sparse[feature.name] for feature in self.reader.signature.sparse]
        firsts = list(accumulate((len(bags.lengths) for bags in columns), initial=0))
        f = bisect_right(firsts, bag) - 1
        return columns[f].path(bag - firsts[f], item)

    def of_dense(self, name: str, position: int) -> str | None:
        return self.dense[name].locate(position)

    def _skips(self, name: object) -> bool:
        ignored = self.reader.ignores(name)
        self.had_unknown |= ignored
        return ignored

    def _claim(self, name: Any, container: str) -> SparseFeature | DenseFeature:
        feature, path = self.reader.feature(name, container), below(container, name)
        if (other := self.places.get(feature.name)) is not None:
            raise InvalidRequest(f"feature {feature.name!r} is also given at {other}; give it once", path)
        self.places[feature.name] = path
        return feature

    def _add_cells(self, feature: SparseFeature | DenseFeature, cells: list[Any], path: Callable[[int], str]) -> None:
        if isinstance(feature, SparseFeature):
            self.sparse[feature.name] = read_cells(cells, feature, path, self._admit_ids, self.convert)
        elif feature.name in self.reader.listed:
            self.lists[feature.name] = read_list_cells(cells, feature, path, self.convert, self._admit_ids)
        elif feature.name in self.reader.counted:
            self.claims[feature.name] = read_claim_cells(cells, feature, path)
        else:
            self.dense[feature.name] = read_dense_cells(cells, feature, path, self.convert)

    def _add_dense_column(self, feature: DenseFeature, column: object, path: str) -> None:
        name, admit_rows = feature.name, partial(self.agree_on_rows, path=path)
        if name in self.reader.listed:
            self.lists[name] = read_list_column(column, feature, path, self.convert, admit_rows, self._admit_ids)
        elif name in self.reader.counted:
            self.claims[name] = read_claim_column(column, feature, path, admit_rows)
        else:
            self.dense[name] = read_dense_column(column, feature, path, self.convert, admit_rows)

    def _finish_dense(self, rows: int) -> None:
        """Fill in the features that were left out, pad the lists, and count them."""
        features, counted = self.reader.signature.dense, self.reader.counted
        for feature in features:
            if feature.name not in self.dense and feature.name not in self.lists and feature.name not in counted:
                path = f"{self.container}.{feature.name}"
                if rows and not self.convert.has_default(feature):
                    raise missing(feature, path)
                self._add_dense_column(feature, [None] * rows, path)
        widths = dict(zip(self.lists, widths_of(list(self.lists.values())), strict=True))
        self.dense |= {name: lists.tensor(widths[name]) for name, lists in self.lists.items()}
        for feature in (feature for feature in features if feature.name in counted):
            name, source, claims = feature.name, counted[feature.name], self.claims.get(feature.name)
            self.dense[name] = lengths_of(self.lists[source], widths[source], feature, claims, self.convert)
            alike = source in self.shared and (claims is None or name in self.shared)
            self.shared = self.shared | {name} if alike else self.shared - {name}

    def _add_column(self, feature: SparseFeature, bags: Bags, path: str) -> None:
        self.agree_on_rows(bags.rows, path)
        self.sparse[feature.name] = bags

    def _read_sparse_column(self, column: object, feature: SparseFeature, path: str) -> Bags:
        if isinstance(column, list | tuple):
            self.agree_on_rows(len(column), path)
            return read_cells(column, feature, lambda row: f"{path}[{row}]", self._admit_ids, self.convert)
        if is_array(column):
            admit_rows = partial(self.agree_on_rows, path=path)
            return read_array(column, feature, path, admit_rows, self._admit_ids, self.convert)
        if not isinstance(column, dict):
            raise InvalidRequest(f"expected a list with a value per row or a flat form, found {shown(column)}", path)
        require_known_fields(column, FLAT_FIELDS, path)
        return read_flat_column(column, feature, path, self._admit_ids, self.convert)

    def _admit_ids(self, ids: int) -> None:
        self.ids += ids
        self.reader.assembler.admit_ids(self.ids)

    def _left_out(self, feature: SparseFeature, rows: int) -> Bags:
        """One empty bag for all rows, if there are any."""
        path = f"{self.container}.{feature.name}"
        self.sparse[feature.name] = Bags(NO_INTS, None, np.zeros(min(rows, 1), np.int64), lambda *_: path)
        return self.sparse[feature.name]


def in_shared(name: str, _: int) -> str:
    return f"shared.{name}"


def in_instances(name: str, rows: list[int], cell: int) -> str:
    return f"instances[{rows[cell]}].{name}"
