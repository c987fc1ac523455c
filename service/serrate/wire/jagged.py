"""Every spelling of sparse features, for the general reader: a value per row, flat columns and whole KJTs."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from serrate.errors import InvalidRequest, UnknownFeature
from serrate.rows import Array, Ints, offsets_of, ranges
from serrate.signature import SparseFeature
from serrate.wire.numbers import Numbers, flat_run, is_array, items_of, to_counts, to_floats, to_ids, unpack
from serrate.wire.wording import nearest, require_known_fields, shown

FLAT_FIELDS = ("values", "lengths", "offsets", "weights")
KJT_FIELDS = ("keys", *FLAT_FIELDS, "stride_per_key_per_rank", "inverse_indices")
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


def read_cells(cells: Sequence[Any], feature: SparseFeature, cell_path: Callable[[int], str]) -> Bags:
    """A bag from each cell, which is one row's value."""
    ids: list[Any] = []
    lengths = []
    weighted: dict[int, Array] = {}  # by the position of the cell's first id
    for bag, cell in enumerate(cells):
        if isinstance(cell, dict | np.ndarray):
            cell, weights = read_long_cell(cell, feature, cell_path(bag))
            if weights is not None:
                weighted[len(ids)] = weights
        elif not isinstance(cell, list | tuple):
            cell = () if cell is None else (cell,)
        ids += cell
        lengths.append(len(cell))

    def path(bag: int, item: int | None) -> str:
        cell = cells[bag]
        if item is None or not isinstance(cell, list | tuple | dict | np.ndarray):
            return cell_path(bag)
        return f"{cell_path(bag)}{'.values' if isinstance(cell, dict) and 'values' in cell else ''}[{item}]"

    def locate(position: int) -> str:
        offsets = [0, *accumulate(lengths)]
        bag = bisect_right(offsets, position) - 1
        return path(bag, position - offsets[bag])

    bags = Bags(to_ids(ids, locate), None, np.array(lengths, np.int64), path)
    if weighted:
        bags.weights = np.ones(len(ids), np.float32)
        for start, weights in weighted.items():
            bags.weights[start : start + len(weights)] = weights
    return bags


def read_long_cell(cell: Any, feature: SparseFeature, path: str) -> tuple[Sequence[Any], Array | None]:
    """The ids and weights of a cell that is an object or an array."""
    weights = None
    if is_array(cell):
        ids = flat_run(cell, path)
    else:
        require_known_fields(cell, ("values", "weights"), path)
        ids = flat_run(cell.get("values"), f"{path}.values")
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


def read_array(value: object, path: str) -> Bags:
    """A packed column: one id per row, or as many as its second dimension."""
    array = unpack(value, path)
    if array.ndim not in (1, 2) or 0 in array.shape[1:]:
        raise InvalidRequest(f"expected shape [rows] or [rows, ids], found {list(array.shape)}", path)
    width = array.shape[1] if array.ndim == 2 else 1

    def item_path(bag: int, item: int | None) -> str:
        return f"{path}[{bag}]" if item is None or array.ndim == 1 else f"{path}[{bag}][{item}]"

    ids = to_ids(array.ravel(), lambda position: item_path(*divmod(position, width)))
    return Bags(ids, None, np.full(len(array), width), item_path)


def read_flat(
    form: Mapping[Any, Any], features: Sequence[SparseFeature], path: str, admit_ids: Callable[[int], None]
) -> Bags:
    """`values` with `lengths`, `offsets` or both. `admit_ids` may refuse their number before they are gathered."""
    values = flat_run(form.get("values"), f"{path}.values")
    starts, lengths = read_spans(form, len(values), path)
    total = int(lengths.sum())
    admit_ids(total)
    weights, positions = None, None
    if total == 0 and 0 < len(values) <= KJT_PADDING:
        values = ()
    else:
        weights = weights_beside(form, len(values), features, path)
        if form.get("lengths") is not None and form.get("offsets") is not None:
            positions = ranges(starts, lengths)
            used = np.zeros(len(values), np.bool_)
            used[positions] = True
            values, weights = blanked(values, used), None if weights is None else blanked(weights, used)
        elif total != len(values):
            field = "offsets" if form.get("lengths") is None else "lengths"
            raise InvalidRequest(f"the {field} cover {total} values, but there are {len(values)}", f"{path}.{field}")

    def item_path(bag: int, item: int | None) -> str:
        if item is not None:
            return f"{path}.values[{starts[bag] + item}]"
        return f"{path}.{'offsets' if form.get('lengths') is None else 'lengths'}[{bag}]"

    ids = to_ids(values, items_of(f"{path}.values"))
    floats = None if weights is None else to_floats(weights, "float32", items_of(f"{path}.weights"))
    if positions is None:
        return Bags(ids, floats, lengths, item_path)
    return Bags(ids[positions], None if floats is None else floats[positions], lengths, item_path)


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


def read_kjt(
    form: object, by_key: Mapping[str, SparseFeature], path: str, admit_ids: Callable[[int], None]
) -> Iterator[tuple[SparseFeature, Bags]]:
    """A whole KeyedJaggedTensor, key by key. A variable batch stays as it came: distinct lists and an index."""
    if not isinstance(form, dict):
        raise InvalidRequest(f"expected a KeyedJaggedTensor with 'keys' and 'values', found {shown(form)}", path)
    require_known_fields(form, KJT_FIELDS, path)
    features = read_keys(form.get("keys"), by_key, f"{path}.keys")
    whole = read_flat(form, features, path, admit_ids)
    offsets = offsets_of(whole.lengths)
    if form.get("lengths") is not None and form.get("offsets") is not None:
        sent = to_counts(form["offsets"], 2**62, f"{path}.offsets")
        if not np.array_equal(sent, offsets) or len(flat_run(form["values"], path)) > (offsets[-1] or KJT_PADDING):
            raise InvalidRequest("a KJT has no holes: its values, lengths and offsets must agree", f"{path}.offsets")
    strides = read_strides(form, len(features), len(whole.lengths), path)
    indices = form.get("inverse_indices")
    if indices is not None:
        indices = per_key(indices, len(features), f"{path}.inverse_indices")
    elif len(set(strides)) > 1:
        raise InvalidRequest("keys with different strides need 'inverse_indices'", path)

    def paths_from(first: int) -> Callable[[int, int | None], str]:
        return lambda bag, item: whole.path(first + bag, item)

    first = 0
    for k, (feature, stride) in enumerate(zip(features, strides, strict=True)):
        ids = slice(offsets[first], offsets[first + stride])
        weights = whole.weights[ids] if feature.weighted and whole.weights is not None else None
        index = None if indices is None else to_counts(indices[k], stride - 1, f"{path}.inverse_indices[{k}]")
        yield feature, Bags(whole.values[ids], weights, whole.lengths[first : first + stride], paths_from(first), index)
        first += stride


def read_keys(keys: object, by_key: Mapping[str, SparseFeature], path: str) -> list[SparseFeature]:
    if not isinstance(keys, list | tuple):
        raise InvalidRequest(f"expected a list of feature names, found {shown(keys)}", path)
    found: dict[str, SparseFeature] = {}
    for position, key in enumerate(keys):
        if not isinstance(key, str):
            raise InvalidRequest(f"expected a feature's name, found {shown(key)}", f"{path}[{position}]")
        if key not in by_key:
            raise UnknownFeature(f"this KJT has no key {shown(key)}{nearest(key, by_key)}", f"{path}[{position}]")
        if key in found:
            raise InvalidRequest(f"key {key!r} is given twice", f"{path}[{position}]")
        found[key] = by_key[key]
    return list(found.values())


def read_strides(form: Mapping[Any, Any], keys: int, bags: int, path: str) -> list[int]:
    """How many lists each key has."""
    if form.get("stride_per_key_per_rank") is None:
        strides = [bags // keys for _ in range(keys)]
        if sum(strides) != bags:
            raise InvalidRequest(f"{bags} lists can't be divided evenly among {keys} keys", path)
        return strides
    path = f"{path}.stride_per_key_per_rank"
    per_rank = per_key(form["stride_per_key_per_rank"], keys, path)
    strides = [int(to_counts(ranks, bags, f"{path}[{k}]").sum()) for k, ranks in enumerate(per_rank)]
    if sum(strides) != bags:
        raise InvalidRequest(f"the strides add up to {sum(strides)}, but there are {bags} lists", path)
    return strides


def per_key(value: Any, keys: int, path: str) -> Sequence[Any]:
    if is_array(value) and (array := unpack(value, path)).ndim == 2 and len(array) == keys:
        return list(array)
    if not isinstance(value, list | tuple) or len(value) != keys:
        raise InvalidRequest(f"expected a list for each of the {keys} keys, found {shown(value)}", path)
    return value
