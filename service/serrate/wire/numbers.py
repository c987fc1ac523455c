"""Lists and packed arrays into NumPy arrays. Every id is converted here: see `pack_ids` and `to_ids`."""

import math
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from serrate.core.rows import Array, Ints
from serrate.core.signature import DenseFeature
from serrate.core.vocabulary import bits_of
from serrate.errors import InvalidRequest
from serrate.wire.wording import require_known_fields, shown

Numbers: TypeAlias = Sequence[Any] | Array
"""A flat run of values as the caller sent them, still unchecked."""
Locate: TypeAlias = Callable[[int], str | None]
"""From a position in a flat run to its path in the request."""
Admit: TypeAlias = Callable[[int], None]
"""Raises where a number of rows or ids is past its limit. Call it before making anything of that size."""

INT64, FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)
INTEGER_NAMES = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
PACKED_DTYPES = {
    name: np.dtype(name).newbyteorder("<") for name in (*INTEGER_NAMES, "float16", "float32", "float64", "bool")
}
BFLOAT16_OVERFLOW = 2.0**128 - 2.0**119  # the least magnitude that rounds to infinity


def nowhere(_: int) -> None:
    """The `Locate` of a reader that keeps no paths."""


def items_of(path: str) -> Locate:
    return lambda position: f"{path}[{position}]"


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or (isinstance(value, dict) and ("data" in value or "dtype" in value))


def size_of(value: object) -> int:
    """How many items a list or an array holds, before any is converted or checked. 0 for all else."""
    if isinstance(value, np.ndarray):
        return value.size
    if isinstance(value, dict) and isinstance(data := value.get("data"), bytes | bytearray):
        name = value.get("dtype")
        return len(data) // PACKED_DTYPES[name].itemsize if isinstance(name, str) and name in PACKED_DTYPES else 0
    return len(value) if isinstance(value, list | tuple) else 0


def unpack(value: Any, path: str) -> Array:
    """A packed array, or a copy of a NumPy one: its owner could change it after it is checked."""
    if isinstance(value, np.ndarray):
        if value.dtype.name not in PACKED_DTYPES:
            raise InvalidRequest(f"an array must hold numbers, not {value.dtype.name}", path)
        return np.array(value, value.dtype.name)
    require_known_fields(value, ("dtype", "data", "shape"), path)
    name, data, shape = value.get("dtype"), value.get("data"), value.get("shape")
    if not isinstance(name, str) or name not in PACKED_DTYPES:
        raise InvalidRequest(f"dtype is {shown(name)}; use one of {', '.join(PACKED_DTYPES)}", f"{path}.dtype")
    if not isinstance(data, bytes | bytearray):
        raise InvalidRequest(f"data must be binary, which only msgpack has; it is {shown(data)}", f"{path}.data")
    if len(data) % PACKED_DTYPES[name].itemsize:
        raise InvalidRequest(f"{len(data)} bytes are not a whole number of {name} values", f"{path}.data")
    array = np.frombuffer(bytes(data), PACKED_DTYPES[name])
    if shape is None:
        return array
    if isinstance(shape, list | tuple) and all(type(size) is int and size >= 0 for size in shape):
        with suppress(ValueError, OverflowError):
            return array.reshape(shape)
    raise InvalidRequest(f"shape must be a list of sizes that multiply to {len(array)} values", f"{path}.shape")


def flat_run(value: object, path: str) -> Numbers:
    """A field that holds a list or an array of one dimension."""
    if isinstance(value, list | tuple):
        return value
    if not is_array(value):
        raise InvalidRequest(f"expected a list or a packed array, found {shown(value)}", path)
    array = unpack(value, path)
    if array.ndim != 1:
        raise InvalidRequest(f"expected an array of one dimension, found shape {list(array.shape)}", path)
    return array


def pack_ids(ids: Sequence[Any]) -> bytes:
    """Integers as int64, with those from 2^63 up keeping their bits. Raises `struct.error` on anything else."""
    try:
        return struct.pack(f"{len(ids)}q", *ids)
    except struct.error:
        return struct.pack(f"{len(ids)}Q", *ids)


def to_ids(ids: Numbers, locate: Locate) -> Ints:
    """Ids in any spelling."""
    if isinstance(ids, np.ndarray):
        if ids.dtype.kind in "iu":
            return ids.astype(INT64, copy=False)
        with np.errstate(invalid="ignore"):
            wide = ids.astype(np.float64)
            wrong = ~(np.abs(wide) < 2**53) | (wide != np.trunc(wide)) | (ids.dtype.kind == "b")
        if wrong.any():
            raise not_an_id(ids[wrong.argmax()].item(), locate(int(wrong.argmax())))
        return wide.astype(INT64)
    if set(map(type, ids)) <= {int}:
        with suppress(struct.error):
            return np.frombuffer(pack_ids(ids), INT64)
    bits = list(map(bits_of, ids))
    if None in bits:
        raise not_an_id(ids[bits.index(None)], locate(bits.index(None)))
    return np.frombuffer(pack_ids(bits), INT64)


def not_an_id(value: object, path: str | None) -> InvalidRequest:
    spellings = "an integer of at most 64 bits, as a number, a decimal string or a whole float below 2^53"
    return InvalidRequest(f"expected {spellings}; found {shown(value)}", path)


def to_counts(value: object, most: int, path: str) -> Ints:
    """Lengths, offsets or indices, from 0 to `most`. That bound keeps their sums from overflowing."""
    counts = to_ids(flat_run(value, path), items_of(path))
    wrong = (counts < 0) | (counts > most)
    if wrong.any():
        first = wrong.argmax()
        raise InvalidRequest(f"expected a number from 0 to {most}, found {counts[first]}", f"{path}[{first}]")
    return counts


def to_floats(numbers: Numbers, dtype: str, locate: Locate) -> Array:
    """Numbers that are finite in `dtype`. Those of bfloat16 are held as float32."""
    held = FLOAT32 if dtype == "bfloat16" else PACKED_DTYPES[dtype]
    sent = numbers if isinstance(numbers, np.ndarray) else to_doubles(numbers, locate)
    array = sent
    if sent.dtype != held:
        if sent.dtype.kind == "b" and len(sent):
            raise InvalidRequest("expected numbers, found booleans", locate(0))
        with np.errstate(over="ignore", invalid="ignore"):
            array = sent.astype(held)
    finite = np.isfinite(array)
    if dtype == "bfloat16":
        finite &= np.abs(array) < BFLOAT16_OVERFLOW
    if np.count_nonzero(finite) != len(finite):
        first = int(finite.argmin())
        raise InvalidRequest(f"{sent[first]} is not a finite {dtype}", locate(first))
    return array


def to_doubles(numbers: Sequence[Any], locate: Locate) -> Array:
    if not set(map(type, numbers)) <= {int, float}:
        for position, number in enumerate(numbers):
            if isinstance(number, bool) or not isinstance(number, int | float | np.integer | np.floating):
                raise InvalidRequest(f"expected a number, found {shown(number)}", locate(position))
    try:
        return np.array(numbers, np.float64)
    except OverflowError:
        return np.array([number if abs(number) < 2**1023 else math.inf for number in numbers], np.float64)


def to_dense(numbers: Numbers, feature: DenseFeature, locate: Locate) -> Array:
    """A dense feature's values, flat. Integers that have a range stay int64 until it is checked."""
    dtype = feature.array_dtype
    if dtype.kind == "f":
        return to_floats(numbers, feature.dtype, locate)
    if dtype.kind == "b":
        if not isinstance(numbers, np.ndarray):
            numbers = [int(number) if isinstance(number, bool | np.bool_) else number for number in numbers]
        elif numbers.dtype == dtype:
            return numbers.view(np.uint8).astype(dtype)  # packed bytes may be other than 0 and 1
    integers = to_ids(numbers, locate)
    if feature.ranges:
        return integers
    array = integers.astype(dtype, copy=False)
    if dtype.itemsize < INT64.itemsize and (changed := array != integers).any():
        first = int(changed.argmax())
        raise InvalidRequest(f"{integers[first]} does not fit in {feature.dtype}", locate(first))
    return array
