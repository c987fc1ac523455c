"""A parsed request, in serrate's own spelling, as `Columns`."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from serrate.core.bounds import Feature
from serrate.core.signature import SparseFeature
from serrate.errors import InvalidRequest, UnknownFeature
from serrate.wire.columns import Columns
from serrate.wire.forms import read_cells, read_column
from serrate.wire.kjt import read_kjt
from serrate.wire.spec import InputSpec
from serrate.wire.wording import below, nearest, require_known_fields, shown

OPTIONS = ("outputs", "packed", "top_k", "rank_by", "filter", "exclude", "explain")
"""The fields that say what to answer, and not what to score."""
FIELDS = ("instances", "inputs", "shared", "rows", "items", *OPTIONS)


def read_document(document: object, spec: InputSpec, collects_faults: bool = False) -> Columns:
    """NumPy arrays may stand wherever a packed array may."""
    if not isinstance(document, dict):
        raise InvalidRequest(f"a request is an object with 'instances' or 'inputs', not {shown(document)}")
    require_known_fields(document, FIELDS, "")
    instances, inputs, shared, rows, items = map(document.get, FIELDS[:5])
    rows = int(rows) if type(rows) is float and rows.is_integer() else rows  # to JSON Schema, 2.0 is an integer too
    for field, value, valid, expected in (
        ("instances", instances, isinstance(instances, list | tuple), "a list of rows"),
        ("inputs", inputs, isinstance(inputs, dict), "an object with a column per feature"),
        ("shared", shared, isinstance(shared, dict), "an object with a value per feature"),
        ("rows", rows, type(rows) is int and rows >= 0, "a whole number, 0 or more"),
        ("items", items, isinstance(items, str) and items == "all", '"all"'),
    ):
        if value is not None and not valid:
            raise InvalidRequest(f"{field!r} must be {expected}, not {shown(value)}", field)
    reader = _Reader(columns := Columns(spec, collects_faults))
    if items is not None:
        _require_retrieval(document, spec)
        columns.retrieves, columns.container, rows = True, "shared.", 1
    elif (instances is None) == (inputs is None):
        raise InvalidRequest("give exactly one of 'instances' (by row) and 'inputs' (by column)")
    if rows is not None:
        columns.count_rows(rows, "rows")
    reader.read_shared(shared or {})
    if instances is not None:
        reader.read_instances(instances)
    reader.read_inputs(inputs or {})
    if not columns.counted_in:
        raise InvalidRequest("with every column left out, 'rows' must give the number of rows", "rows")
    return columns


def _require_retrieval(document: Mapping[str, Any], spec: InputSpec) -> None:
    for field in ("instances", "inputs", "rows"):
        if document.get(field) is not None:
            raise InvalidRequest(f"with 'items', the stored items are the rows: leave {field!r} out", field)
    require_user_alone(spec, {name: below("shared", name) for name in document.get("shared") or ()})


def require_user_alone(spec: InputSpec, paths: Mapping[Any, str]) -> None:
    """For a retrieval. `paths` has each feature that it sent."""
    if not spec.may_retrieve:
        raise InvalidRequest(
            "this model stores no items, and has no output with a column for each; give it [items] in its TOML file",
            "items",
        )
    for name, path in paths.items():
        if spec.items and name in spec.items.features:
            raise InvalidRequest("with 'items', each item has its stored value of this", path)


class _Reader:
    def __init__(self, columns: Columns) -> None:
        self._columns, self._spec = columns, columns.spec
        self._places: dict[str, str] = {}  # the path at which each feature was given

    def read_shared(self, shared: Mapping[Any, Any]) -> None:
        for name, cell in shared.items():
            if not self._skips(name):
                read_cells(self._columns, self._claim(name, "shared"), [cell], partial(_in_shared, name))
                self._columns[name].shared = True

    def read_instances(self, instances: Sequence[Any]) -> None:
        columns, present = self._columns, dict[str, list[int]]()  # the rows that name each feature
        columns.container = "instances[0]."
        columns.count_rows(len(instances), "instances")
        for row, instance in enumerate(instances):
            if not isinstance(instance, dict):
                self._refuse_row(row, "", InvalidRequest(f"a row is an object of features, not {shown(instance)}"))
                continue
            for name in instance:
                if name in present:
                    present[name].append(row)
                elif name in self._spec.features:
                    self._claim(name, f"instances[{row}]")
                    present[name] = [row]
                elif not self._skips(name):
                    self._refuse_row(row, below("", name), self._unknown(name, None))
        for name, rows in present.items():
            feature, index = self._spec.features[name], None
            if not isinstance(feature, SparseFeature):
                rows = list(range(len(instances)))
            elif len(rows) < len(instances):  # the first row without the feature stands for all of them
                index = np.full(len(instances), len(rows))
                index[rows] = np.arange(len(rows))
                rows.append(int(index.argmax()))
            cells = [instances[row].get(name) if isinstance(instances[row], dict) else None for row in rows]
            read_cells(columns, feature, cells, partial(_in_instances, name, rows))
            columns[name].index = index

    def read_inputs(self, inputs: Mapping[Any, Any]) -> None:
        for name, sent in inputs.items():
            if self._skips(name):
                continue
            by_key, path = self._spec.kjts.get(name), below("inputs", name)
            if by_key and (name not in self._spec.features or (isinstance(sent, dict) and "keys" in sent)):
                read_kjt(self._columns, by_key, sent, path, partial(self._claim, container=path))
            elif (feature := self._claim(name, "inputs")) and sent is not None:
                read_column(self._columns, feature, sent, path)

    def _skips(self, name: object) -> bool:
        self._columns.had_unknown |= (ignored := self._spec.ignores(name))
        return ignored

    def _claim(self, name: Any, container: str) -> Feature:
        path = below(container, name)
        if name not in self._spec.features:
            raise self._unknown(name, path)
        if name in self._places:
            raise InvalidRequest(f"feature {name!r} is also given at {self._places[name]}; give it once", path)
        self._places[name] = path
        return self._spec.features[name]

    def _unknown(self, name: object, path: str | None) -> UnknownFeature:
        hint = "; that is a whole KJT, which can stand only in 'inputs'" if name in self._spec.kjts else None
        return UnknownFeature(
            f"the model has no feature {shown(name)}{hint or nearest(name, self._spec.features)}", path
        )

    def _refuse_row(self, row: int, name: str, cause: InvalidRequest | UnknownFeature) -> None:
        self._columns.new(name, lambda *_: f"instances[{row}]{name and '.'}{name}").refuse(row, cause)


def _in_shared(name: str, _: int) -> str:
    return f"shared.{name}"


def _in_instances(name: str, rows: list[int], cell: int) -> str:
    return f"instances[{rows[cell]}].{name}"
