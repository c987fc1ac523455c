"""The forms of one feature's column: a value for each row, an array, or values with lengths or offsets."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from serrate.core.bounds import Feature
from serrate.core.rows import Array, Ints, offsets_of, ranges
from serrate.core.signature import DenseFeature, SparseFeature
from serrate.errors import InvalidRequest, RequestError, TooLarge
from serrate.wire.arrays import (
    Values,
    as_array,
    flat_run,
    is_array,
    items_of,
    size_of,
    taken,
    to_counts,
    to_weights,
    unpack,
)
from serrate.wire.columns import HERE, Columns, Spelling
from serrate.wire.wording import require_known_fields, shown

SPAN_FIELDS = ("values", "lengths", "offsets")
FLAT_FIELDS = (*SPAN_FIELDS, "weights")
KJT_PADDING = 2  # TorchRec pads a KJT with no ids to this many values
_PLAIN = {int, float, str}

PartPath = Callable[[str], str]
"""The path of a flat form's field."""


class Flat(NamedTuple):
    """A flat form without its holes."""

    values: Values
    weights: Array | None  # (values,)
    lengths: Ints  # (cells,)
    spell: Spelling


def read_column(columns: Columns, feature: Feature, sent: Any, path: str) -> None:
    if isinstance(sent, np.ndarray) and sent.ndim == 1 and (sent.dtype.kind in "OUT" or np.ma.is_masked(sent)):
        sent = sent.tolist()  # as a column of a DataFrame is, whose cells may be lists or missing
    if isinstance(sent, list | tuple):
        columns.count_rows(len(sent), path)
        return read_cells(columns, feature, sent, items_of(path))
    if is_array(sent):
        return read_array(columns, feature, unpack(sent, path), path)
    if not isinstance(sent, dict) or not takes_flat_form(feature, feature.name in columns.spec.listed):
        raise InvalidRequest(f"expected a list with a value per row, or an array; found {shown(sent)}", path)
    require_known_fields(sent, FLAT_FIELDS if isinstance(feature, SparseFeature) else SPAN_FIELDS, path)
    return read_flat_column(columns, feature, sent, path, lambda part: f"{path}.{part}")


def takes_flat_form(feature: Feature, is_listed: bool) -> bool:
    return isinstance(feature, SparseFeature) or (is_listed and len(feature.shape) == 1)


def read_cells(columns: Columns, feature: Feature, cells: Sequence[Any], cell_path: Callable[[int], str]) -> None:
    def spell(at: int, item: int | None) -> str:
        if item is None or not isinstance(cell := cells[at], list | tuple | dict | np.ndarray):
            return cell_path(at)
        return f"{cell_path(at)}{'.values' if isinstance(cell, dict) and 'values' in cell else ''}[{item}]"

    column, free = columns.add(feature.name, spell), _own_size(feature)
    if set(map(type, cells)) <= _PLAIN:
        columns.count_ids(len(cells) * (not free))
        column.values, column.lengths = cells, np.ones(len(cells), np.int64)
        return
    is_sparse, item_size = isinstance(feature, SparseFeature), math.prod(item_shape(feature))
    values, lengths, nulls, weighted = list[Any](), list[int](), list[int](), dict[int, Array]()
    for at, cell in enumerate(cells):
        items: Sequence[Any] = ()
        try:
            if cell is None:
                nulls.append(at)
            elif is_array(cell):
                columns.count_ids(size_of(cell) - free)
                items = _items_in(unpack(cell, HERE), feature).tolist()
            elif is_sparse and isinstance(cell, dict):
                items, weights = _long_cell(columns, feature, cell)
                weighted |= {} if weights is None else {len(values): weights}
            else:
                items = cell if isinstance(cell, list | tuple) and holds_lists(feature) else (cell,)
                columns.count_ids(len(items) * item_size - free)
        except TooLarge:
            raise
        except RequestError as error:
            column.refuse(at, error)
        values += items
        lengths.append(len(items))
    column.values, column.lengths, column.nulls = values, np.array(lengths, np.int64), np.array(nulls, np.int64)
    if weighted:
        column.weights = np.ones(len(values), np.float32)
        for start, weights in weighted.items():
            column.weights[start : start + len(weights)] = weights


def read_array(columns: Columns, feature: Feature, array: Array, path: str) -> None:
    """Its first dimension is the rows, unless it is a dense feature's and flat."""
    has_items = array.ndim > 1
    if isinstance(feature, SparseFeature):
        if array.ndim not in (1, 2) or 0 in array.shape[1:]:
            raise InvalidRequest(f"expected shape [rows] or [rows, ids], found {list(array.shape)}", path)
    else:
        if array.ndim == 1 and (size := math.prod(feature.shape)) and len(array) % size == 0:
            array = array.reshape(-1, *feature.shape)
        any_width = feature.name in columns.spec.listed and array.ndim > 1
        if not array.ndim or array.shape[1 + any_width :] != feature.shape[any_width:]:
            raise wrong_shape(feature, f"a column of shape {list(array.shape)}", path)
        has_items = bool(feature.shape)
    rows, width = len(array), array.shape[1] if array.ndim > 1 else 1
    columns.count_rows(rows, path)
    columns.count_ids(array.size - rows * _own_size(feature))
    column = columns.add(
        feature.name, lambda row, item: f"{path}[{row}]" + (f"[{item}]" if has_items and item is not None else "")
    )
    column.values, column.lengths = array.reshape(rows * width, *item_shape(feature)), np.full(rows, width)


def read_flat_column(columns: Columns, feature: Feature, form: Mapping[Any, Any], path: str, part: PartPath) -> None:
    columns.spec.admit_rows(max(size_of(form.get("lengths")), size_of(form.get("offsets")) - 1))
    flat = read_flat(columns, form, [feature], path, part)
    columns.count_rows(len(flat.lengths), part("offsets" if form.get("lengths") is None else "lengths"))
    column = columns.add(feature.name, flat.spell)
    column.values, column.weights, column.lengths = flat[:3]


def read_flat(
    columns: Columns, form: Mapping[Any, Any], features: Sequence[Feature], path: str, part: PartPath
) -> Flat:
    """`values` with `lengths`, `offsets` or both. What lies in a hole is never read."""
    values = flat_run(form.get("values"), part("values"))
    starts, lengths = _read_spans(form, len(values), path, part)
    total, counted = int(lengths.sum()), "offsets" if form.get("lengths") is None else "lengths"

    def spell(cell: int, item: int | None) -> str:
        return f"{part(counted)}[{cell}]" if item is None else f"{part('values')}[{starts[cell] + item}]"

    if total == 0 and 0 < len(values) <= KJT_PADDING:
        return Flat((), None, lengths, spell)
    columns.count_ids(max(total, len(values)) - len(lengths) * sum(map(_own_size, features)))
    sent = _weights_beside(form, len(values), features, part("weights"))
    if total != len(values) and (form.get("lengths") is None or form.get("offsets") is None):
        raise InvalidRequest(f"the {counted} cover {total} values, but there are {len(values)}", part(counted))
    if form.get("lengths") is not None and form.get("offsets") is not None:
        values = _for_gathering(columns, values, starts, lengths, part("offsets"))
    used = ranges(starts, lengths)
    weights = None if sent is None else to_weights(taken(sent, used), lambda at: f"{part('weights')}[{used[at]}]")
    return Flat(taken(values, used), weights, lengths, spell)


def holds_lists(feature: Feature) -> bool:
    return isinstance(feature, SparseFeature) or bool(feature.shape)


def item_shape(feature: Feature) -> tuple[int, ...]:
    return feature.shape[1:] if isinstance(feature, DenseFeature) else ()


def wrong_shape(feature: DenseFeature, found: str, path: str | None = None) -> InvalidRequest:
    return InvalidRequest(f"feature {feature.name!r} has shape {list(feature.shape)} in each row; found {found}", path)


def _own_size(feature: Feature) -> int:
    """The values in a row that do not count as ids."""
    return math.prod(feature.shape) if isinstance(feature, DenseFeature) else 0


def _items_in(array: Array, feature: Feature) -> Array:
    """Of one row's value that is an array."""
    if isinstance(feature, SparseFeature):
        return np.asarray(flat_run(array, HERE))
    shape, size = item_shape(feature), math.prod(item_shape(feature))
    if not size or array.size % size or (array.ndim > 1 and (array.shape[1:] != shape or not shape)):
        raise wrong_shape(feature, f"shape {list(array.shape)}")
    return array.reshape(-1, *shape)


def _long_cell(columns: Columns, feature: Feature, cell: Mapping[Any, Any]) -> tuple[Sequence[Any], Array | None]:
    require_known_fields(cell, ("values", "weights"), HERE)
    columns.count_ids(len(ids := flat_run(cell.get("values"), f"{HERE}.values")))
    sent = _weights_beside(cell, len(ids), [feature], path := f"{HERE}.weights")
    return ids.tolist() if isinstance(ids, np.ndarray) else ids, None if sent is None else to_weights(
        sent, items_of(path)
    )


def _weights_beside(form: Mapping[Any, Any], ids: int, features: Sequence[Feature], path: str) -> Values | None:
    if form.get("weights") is None:
        return None
    if features and not any(isinstance(feature, SparseFeature) and feature.weighted for feature in features):
        raise InvalidRequest(f"feature {features[0].name!r} takes no weights", path)
    if len(weights := flat_run(form["weights"], path)) != ids:
        raise InvalidRequest(f"there are {len(weights)} weights for {ids} values", path)
    return weights


def _for_gathering(columns: Columns, values: Values, starts: Ints, lengths: Ints, path: str) -> Array:
    """As an array, since rows that overlap may read a few values a great many times."""
    if (numbers := as_array(values, "iu")) is not None:
        return numbers
    array = values if isinstance(values, np.ndarray) else np.fromiter(values, object, len(values))
    if array.dtype == object:
        sizes = [1 + len(each.encode(errors="replace")) if isinstance(each, str) else 0 for each in values]
        before = offsets_of(np.array(sizes, np.int64))
        columns.count_repeats(int((before[starts + lengths] - before[starts]).sum() - before[-1]), path)
    return array


def _read_spans(form: Mapping[Any, Any], values: int, path: str, part: PartPath) -> tuple[Ints, Ints]:
    """Where each list starts in the values, and its length."""
    lengths, offsets = (
        None if form.get(field) is None else to_counts(form[field], values, part(field))
        for field in ("lengths", "offsets")
    )
    if offsets is None:
        if lengths is None:
            raise InvalidRequest("'values' needs 'lengths' or 'offsets' beside it, to tell the rows apart", path)
        return offsets_of(lengths)[:-1], lengths
    if lengths is None:
        if not len(offsets) or offsets[0]:
            raise InvalidRequest("offsets must start at 0, and have one entry more than the rows", part("offsets"))
        if (falls := np.diff(offsets) < 0).any():
            raise InvalidRequest("offsets must never fall", f"{part('offsets')}[{falls.argmax() + 1}]")
        return offsets[:-1], np.diff(offsets)
    if len(offsets) - len(lengths) not in (0, 1):
        raise InvalidRequest(f"there are {len(offsets)} offsets for {len(lengths)} lengths", part("offsets"))
    if (past := offsets[: len(lengths)] + lengths > values).any():
        raise InvalidRequest(
            f"this row runs past the end of the {values} values", f"{part('lengths')}[{past.argmax()}]"
        )
    return offsets[: len(lengths)], lengths
