"""A whole KeyedJaggedTensor."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from serrate.core.rows import offsets_of
from serrate.core.signature import SparseFeature
from serrate.errors import InvalidRequest, TooLarge, UnknownFeature
from serrate.wire.arrays import is_array, size_of, to_counts, unpack
from serrate.wire.columns import Columns
from serrate.wire.forms import FLAT_FIELDS, KJT_PADDING, read_flat
from serrate.wire.wording import nearest, require_known_fields, shown

KJT_FIELDS = ("keys", *FLAT_FIELDS, "stride_per_key_per_rank", "inverse_indices")
MAX_RANKS = 2**16


def read_kjt(
    columns: Columns, by_key: Mapping[str, SparseFeature], form: object, path: str, claim: Callable[[str], object]
) -> None:
    """A variable batch stays as it came: distinct lists and an index. `claim` hears each feature's name first."""
    if not isinstance(form, dict):
        raise InvalidRequest(f"expected a KeyedJaggedTensor with 'keys' and 'values', found {shown(form)}", path)
    require_known_fields(form, KJT_FIELDS, path)
    columns.spec.admit_rows(rows_in(form, len(by_key)))
    features = read_keys(columns, form.get("keys"), by_key, f"{path}.keys")
    known = [feature for feature in features if feature]
    # Weights may belong to a key that is ignored.
    whole = read_flat(columns, form, known if len(known) == len(features) else [], path, lambda part: f"{path}.{part}")
    offsets = offsets_of(whole.lengths)
    if form.get("lengths") is not None and form.get("offsets") is not None:
        sent = to_counts(form["offsets"], 2**62, f"{path}.offsets")
        if not np.array_equal(sent, offsets) or size_of(form["values"]) > (offsets[-1] or KJT_PADDING):
            raise InvalidRequest("a KJT has no holes: its values, lengths and offsets must agree", f"{path}.offsets")
    strides, indices = read_strides(form, len(features), len(whole.lengths), path), form.get("inverse_indices")
    if indices is not None:
        indices = per_key(indices, len(features), f"{path}.inverse_indices")
    elif len(set(strides)) > 1:
        raise InvalidRequest("keys with different strides need 'inverse_indices'", path)
    for k, (feature, stride, end) in enumerate(zip(features, strides, accumulate(strides), strict=True)):
        if feature is None:
            continue
        claim(feature.name)
        column = columns.add(feature.name, partial(lambda skip, at, item: whole.spell(skip + at, item), end - stride))
        ids = slice(offsets[end - stride], offsets[end])
        column.values, column.lengths = whole.values[ids], whole.lengths[end - stride : end]
        column.weights = whole.weights[ids] if feature.weighted and whole.weights is not None else None
        if indices is None:
            columns.count_rows(stride, path)
        else:
            column.index = to_counts(indices[k], stride - 1, f"{path}.inverse_indices[{k}]")
            columns.count_rows(len(column.index), f"{path}.inverse_indices")


def rows_in(form: Mapping[Any, Any], keys: int) -> int:
    """At least how many rows it speaks of, by the sizes of its fields alone."""
    indices = form.get("inverse_indices")
    sizes = [size_of(form.get("lengths")) // keys, (size_of(form.get("offsets")) - 1) // keys]
    sizes += map(size_of, indices[:keys]) if isinstance(indices, list | tuple) else [size_of(indices) // keys]
    return max(sizes)


def read_keys(
    columns: Columns, keys: object, by_key: Mapping[str, SparseFeature], path: str
) -> list[SparseFeature | None]:
    """None stands for a key that is ignored."""
    if not isinstance(keys, list | tuple):
        raise InvalidRequest(f"expected a list of feature names, found {shown(keys)}", path)
    found: dict[str, SparseFeature | None] = {}
    for position, key in enumerate(keys):
        if not isinstance(key, str):
            raise InvalidRequest(f"expected a feature's name, found {shown(key)}", f"{path}[{position}]")
        if key not in by_key and not columns.spec.ignores(key):
            raise UnknownFeature(f"this KJT has no key {shown(key)}{nearest(key, by_key)}", f"{path}[{position}]")
        if key in found:
            raise InvalidRequest(f"key {key!r} is given twice", f"{path}[{position}]")
        found[key] = by_key.get(key)
        columns.had_unknown |= key not in by_key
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
    if any(size_of(ranks) > MAX_RANKS for ranks in per_rank):
        raise TooLarge(f"a key may have strides for at most {MAX_RANKS} ranks", path)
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
