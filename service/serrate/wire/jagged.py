"""Every spelling of sparse features, for the general reader: a value per row, and flat columns."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from serrate.core.rows import Array, Ints, offsets_of, ranges
from serrate.core.signature import SparseFeature
from serrate.errors import InvalidRequest
from serrate.wire.convert import Converter
from serrate.wire.numbers import Admit, Numbers, flat_run, is_array, items_of, to_counts, to_floats, unpack
from serrate.wire.wording import require_known_fields

FLAT_FIELDS = ("values", "lengths", "offsets", "weights")
KJT_PADDING = 2  # TorchRec pads a KJT with no ids to this many values


@dataclass(slots=True)
class Bags:
    """One feature's lists. Their ids are converted, but not yet checked against its range."""

    values: Ints  # (ids,)
    weights: Array | None  # (ids,)
    lengths: Ints  # (bags,)
    path: Callable[[int, int | None], str]  # of a bag, or of an item in it
    index: Ints | None = None  # (rows,) each row's bag; None where row i has bag i

    @property
    def rows(self) -> int:
        return len(self.lengths if self.index is None else self.index)


@dataclass(slots=True)
class Flat:
    """A flat form whose ids are still as they were sent, since each feature in it may read them its own way."""

    sent: Numbers
    weights: Array | None  # (ids,)
    lengths: Ints  # (bags,)
    path: Callable[[int, int | None], str]
    positions: Ints | None  # (ids,) where each id lies in `sent`; None where they lie end to end


def read_cells(
    cells: Sequence[Any], feature: SparseFeature, cell_path: Callable[[int], str], admit_ids: Admit, convert: Converter
) -> Bags:
    """A bag from each cell, which is one row's value."""
    ids: list[Any] = []
    lengths = []
    weighted: dict[int, Array] = {}  # by the position of the cell's first id
    admitted = 0
    for bag, cell in enumerate(cells):
        if isinstance(cell, dict | np.ndarray):
            cell, weights = read_long_cell(cell, feature, cell_path(bag), admit_ids)
            admitted += len(cell)
            if weights is not None:
                weighted[len(ids)] = weights
        elif not isinstance(cell, list | tuple):
            cell = () if cell is None else (cell,)
        ids += cell
        lengths.append(len(cell))
    admit_ids(len(ids) - admitted)

    def path(bag: int, item: int | None) -> str:
        cell = cells[bag]
        if item is None or not isinstance(cell, list | tuple | dict | np.ndarray):
            return cell_path(bag)
        return f"{cell_path(bag)}{'.values' if isinstance(cell, dict) and 'values' in cell else ''}[{item}]"

    def locate(position: int) -> str:
        offsets = [0, *accumulate(lengths)]
        bag = bisect_right(offsets, position) - 1
        return path(bag, position - offsets[bag])

    bags = Bags(convert.ids(ids, feature, locate), None, np.array(lengths, np.int64), path)
    if weighted:
        bags.weights = np.ones(len(ids), np.float32)
        for start, weights in weighted.items():
            bags.weights[start : start + len(weights)] = weights
    return bags


def read_long_cell(
    cell: Any, feature: SparseFeature, path: str, admit_ids: Admit
) -> tuple[Sequence[Any], Array | None]:
    """The ids and weights of a cell that is an object or an array."""
    weights = None
    if is_array(cell):
        admit_ids(len(ids := flat_run(cell, path)))
    else:
        require_known_fields(cell, ("values", "weights"), path)
        admit_ids(len(ids := flat_run(cell.get("values"), f"{path}.values")))
        if (sent := weights_beside(cell, len(ids), [feature], path)) is not None:
            weights = to_floats(sent, "float32", items_of(f"{path}.weights"))
    return ids.tolist() if isinstance(ids, np.ndarray) else ids, weights


def weights_beside(form: Mapping[Any, Any], ids: int, features: Sequence[SparseFeature], path: str) -> Numbers | None:
    if form.get("weights") is None:
        return None
    path = f"{path}.weights"
    if features and not any(feature.weighted for feature in features):
        raise InvalidRequest(f"feature {features[0].name!r} takes no weights", path)
    weights = flat_run(form["weights"], path)
    if len(weights) != ids:
        raise InvalidRequest(f"there are {len(weights)} weights for {ids} values", path)
    return weights


def read_array(
    value: object, feature: SparseFeature, path: str, admit_rows: Admit, admit_ids: Admit, convert: Converter
) -> Bags:
    """A packed column: one id per row, or as many as its second dimension."""
    array = unpack(value, path)
    if array.ndim not in (1, 2) or 0 in array.shape[1:]:
        raise InvalidRequest(f"expected shape [rows] or [rows, ids], found {list(array.shape)}", path)
    admit_rows(len(array))
    admit_ids(array.size)
    width = array.shape[1] if array.ndim == 2 else 1

    def item_path(bag: int, item: int | None) -> str:
        return f"{path}[{bag}]" if item is None or array.ndim == 1 else f"{path}[{bag}][{item}]"

    ids = convert.ids(array.ravel(), feature, lambda position: item_path(*divmod(position, width)))
    return Bags(ids, None, np.full(len(array), width), item_path)


def read_flat_column(
    form: Mapping[Any, Any], feature: SparseFeature, path: str, admit_ids: Admit, convert: Converter
) -> Bags:
    flat, locate = read_flat(form, [feature], path, admit_ids), items_of(f"{path}.values")
    if flat.positions is None:
        return Bags(convert.ids(flat.sent, feature, locate), flat.weights, flat.lengths, flat.path)
    used = np.flatnonzero(np.bincount(flat.positions))  # whatever lies in a hole is never read
    sent = flat.sent[used] if isinstance(flat.sent, np.ndarray) else [flat.sent[i] for i in used.tolist()]
    ids = np.empty(len(flat.sent), np.int64)
    ids[used] = convert.ids(sent, feature, lambda i: locate(used[i]))
    return Bags(ids[flat.positions], flat.weights, flat.lengths, flat.path)


def read_flat(form: Mapping[Any, Any], features: Sequence[SparseFeature], path: str, admit_ids: Admit) -> Flat:
    """`values` with `lengths`, `offsets` or both. `admit_ids` may refuse their number before they are gathered."""
    values = flat_run(form.get("values"), f"{path}.values")
    starts, lengths = read_spans(form, len(values), path)
    total = int(lengths.sum())
    admit_ids(max(total, len(values)) if len(values) > KJT_PADDING else total)
    weights, positions = None, None
    if total == 0 and 0 < len(values) <= KJT_PADDING:
        values = ()
    else:
        weights = weights_beside(form, len(values), features, path)
        if form.get("lengths") is not None and form.get("offsets") is not None:
            positions = ranges(starts, lengths)
            if weights is not None:
                weights = blanked(weights, np.bincount(positions, minlength=len(values)) > 0)
        elif total != len(values):
            field = "offsets" if form.get("lengths") is None else "lengths"
            raise InvalidRequest(f"the {field} cover {total} values, but there are {len(values)}", f"{path}.{field}")

    def item_path(bag: int, item: int | None) -> str:
        if item is not None:
            return f"{path}.values[{starts[bag] + item}]"
        return f"{path}.{'offsets' if form.get('lengths') is None else 'lengths'}[{bag}]"

    floats = None if weights is None else to_floats(weights, "float32", items_of(f"{path}.weights"))
    if floats is not None and positions is not None:
        floats = floats[positions]
    return Flat(values, floats, lengths, item_path, positions)


def read_spans(form: Mapping[Any, Any], values: int, path: str) -> tuple[Ints, Ints]:
    """Where each list starts in the values, and its length."""
    if form.get("offsets") is None:
        if form.get("lengths") is None:
            raise InvalidRequest("'values' needs 'lengths' or 'offsets' beside it, to tell the rows apart", path)
        lengths = to_counts(form["lengths"], values, f"{path}.lengths")
        return offsets_of(lengths)[:-1], lengths
    offsets = to_counts(form["offsets"], values, f"{path}.offsets")
    if form.get("lengths") is None:
        if not len(offsets) or offsets[0]:
            raise InvalidRequest("offsets must start at 0, and have one entry more than the rows", f"{path}.offsets")
        lengths = np.diff(offsets)
        if (falls := lengths < 0).any():
            raise InvalidRequest("offsets must never fall", f"{path}.offsets[{falls.argmax() + 1}]")
        return offsets[:-1], lengths
    lengths = to_counts(form["lengths"], values, f"{path}.lengths")
    if len(offsets) - len(lengths) not in (0, 1):
        raise InvalidRequest(f"there are {len(offsets)} offsets for {len(lengths)} lengths", f"{path}.offsets")
    starts = offsets[: len(lengths)]
    if (past := starts + lengths > values).any():
        raise InvalidRequest(f"this row runs past the end of the {values} values", f"{path}.lengths[{past.argmax()}]")
    return starts, lengths


def blanked(numbers: Numbers, used: Array) -> Numbers:
    """Zeros in the holes, so that whatever lay there passes every check."""
    if isinstance(numbers, np.ndarray):
        return np.where(used, numbers, np.zeros((), numbers.dtype))
    return [number if keep else 0 for number, keep in zip(numbers, used.tolist(), strict=True)]
