"""A whole KeyedJaggedTensor, for the general reader."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from serrate.core.rows import offsets_of
from serrate.core.signature import SparseFeature
from serrate.errors import InvalidRequest, TooLarge, UnknownFeature
from serrate.wire.convert import Converter
from serrate.wire.jagged import FLAT_FIELDS, KJT_PADDING, Bags, read_flat
from serrate.wire.numbers import Admit, Locate, flat_run, is_array, size_of, to_counts, to_ids, unpack
from serrate.wire.wording import nearest, require_known_fields, shown

KJT_FIELDS = ("keys", *FLAT_FIELDS, "stride_per_key_per_rank", "inverse_indices")
MAX_RANKS = 2**16

Skips = Callable[[str], bool]
"""Whether to ignore a key that the KJT does not have."""


def read_kjt(
    form: object, by_key: Mapping[str, SparseFeature], path: str, admit_ids: Admit, convert: Converter, skips: Skips
) -> Iterator[tuple[SparseFeature, Bags]]:
    """A whole KeyedJaggedTensor, key by key. A variable batch stays as it came: distinct lists and an index."""
    if not isinstance(form, dict):
        raise InvalidRequest(f"expected a KeyedJaggedTensor with 'keys' and 'values', found {shown(form)}", path)
    require_known_fields(form, KJT_FIELDS, path)
    features = read_keys(form.get("keys"), by_key, f"{path}.keys", skips)
    known = [feature for feature in features if feature]
    complete = len(known) == len(features)  # if not, weights and strings may belong to a key that is ignored
    whole = read_flat(form, known if complete else [], path, admit_ids)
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

    def values_from(start: int) -> Locate:
        return lambda position: f"{path}.values[{start + position}]"

    # With no rules, all keys take one step.
    alike = to_ids(whole.sent, values_from(0)) if complete and convert.is_plain else None
    first = 0
    for k, (feature, stride) in enumerate(zip(features, strides, strict=True)):
        if feature is None:
            first += stride
            continue
        ids = slice(offsets[first], offsets[first + stride])
        weights = whole.weights[ids] if feature.weighted and whole.weights is not None else None
        index = None if indices is None else to_counts(indices[k], stride - 1, f"{path}.inverse_indices[{k}]")
        values = convert.ids(whole.sent[ids], feature, values_from(ids.start)) if alike is None else alike[ids]
        yield feature, Bags(values, weights, whole.lengths[first : first + stride], paths_from(first), index)
        first += stride


def rows_in(form: Mapping[Any, Any], keys: int) -> int:
    """At least how many rows a flat form or a KJT speaks of, by the sizes of its fields alone."""
    indices = form.get("inverse_indices")
    sizes = [size_of(form.get("lengths")) // keys, (size_of(form.get("offsets")) - 1) // keys]
    sizes += map(size_of, indices[:keys]) if isinstance(indices, list | tuple) else [size_of(indices) // keys]
    return max(sizes)


def read_keys(keys: object, by_key: Mapping[str, SparseFeature], path: str, skips: Skips) -> list[SparseFeature | None]:
    """None stands for a key that is ignored."""
    if not isinstance(keys, list | tuple):
        raise InvalidRequest(f"expected a list of feature names, found {shown(keys)}", path)
    found: dict[str, SparseFeature | None] = {}
    for position, key in enumerate(keys):
        if not isinstance(key, str):
            raise InvalidRequest(f"expected a feature's name, found {shown(key)}", f"{path}[{position}]")
        if key not in by_key and not skips(key):
            raise UnknownFeature(f"this KJT has no key {shown(key)}{nearest(key, by_key)}", f"{path}[{position}]")
        if key in found:
            raise InvalidRequest(f"key {key!r} is given twice", f"{path}[{position}]")
        found[key] = by_key.get(key)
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
