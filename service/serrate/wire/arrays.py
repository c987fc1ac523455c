"""Lists and packed arrays as they are sent, and the counts and weights that they may hold."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from serrate.core.rows import Array, Ints
from serrate.core.vocabulary import integer_of
from serrate.errors import InvalidRequest
from serrate.wire.wording import require_known_fields, shown

Values: TypeAlias = Sequence[Any] | Array
"""A flat run of values as the caller sent them, still unchecked."""
Locate: TypeAlias = Callable[[int], str]
"""From a position in a flat run to its path in the request."""

INTEGER_NAMES = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
PACKED_DTYPES = {
    name: np.dtype(name).newbyteorder("<") for name in (*INTEGER_NAMES, "float16", "float32", "float64", "bool")
}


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
        if value.dtype.kind in "OUT" or np.ma.is_masked(value):  # a masked number becomes None
            return np.array(value.tolist() if np.ma.is_masked(value) else value, object)
        if value.dtype.name not in PACKED_DTYPES:
            raise InvalidRequest(f"an array must hold numbers or strings, not {value.dtype.name}", path)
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


def flat_run(value: object, path: str) -> Values:
    """A field that holds a list or an array of one dimension."""
    if isinstance(value, list | tuple):
        return value
    if not is_array(value):
        raise InvalidRequest(f"expected a list or a packed array, found {shown(value)}", path)
    array = unpack(value, path)
    if array.ndim != 1:
        raise InvalidRequest(f"expected an array of one dimension, found shape {list(array.shape)}", path)
    return array


def taken(values: Values, positions: Ints) -> Values:
    return values[positions] if isinstance(values, np.ndarray) else [values[at] for at in positions.tolist()]


def as_array(values: Values, kinds: str) -> Array | None:
    """None unless all are plainly numbers of those NumPy kinds, so that none needs a closer look."""
    if isinstance(values, np.ndarray) and values.dtype != object:
        return values if values.dtype.kind in kinds else None
    with suppress(OverflowError):
        if set(map(type, values)) <= ({int, float} if "f" in kinds else {int}):
            return np.array(values, np.float64 if "f" in kinds else np.int64)
    return None


def as_integer(value: object, path: str | None = None) -> int:
    """An id in any spelling, from -2^63 to 2^64 - 1."""
    if (number := integer_of(value)) is None:
        spellings = "an integer of at most 64 bits, as a number, a decimal string or a whole float below 2^53"
        raise InvalidRequest(f"expected {spellings}; found {shown(value)}", path)
    return number


def as_float(value: object, path: str | None = None) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | np.integer | np.floating):
        raise InvalidRequest(f"expected a number, found {shown(value)}", path)
    return float(value) if not isinstance(value, int) or abs(value) < 2**1023 else math.inf


def to_counts(value: object, most: int, path: str) -> Ints:
    """Lengths, offsets or indices, from 0 to `most`. That bound keeps their sums from overflowing."""
    sent = flat_run(value, path)
    if (counts := as_array(sent, "iu")) is None:
        counts = np.array([as_integer(count, f"{path}[{at}]") for at, count in enumerate(listed(sent))], object)
    if (wrong := (counts < 0) | (counts > most)).any():
        first = wrong.argmax()
        raise InvalidRequest(f"expected a number from 0 to {most}, found {counts[first]}", f"{path}[{first}]")
    return counts.astype(np.int64)


def to_doubles(values: Values, locate: Locate) -> Array:
    if (numbers := as_array(values, "iuf")) is None:
        numbers = np.array([as_float(value, locate(at)) for at, value in enumerate(listed(values))])
    with np.errstate(invalid="ignore"):
        return numbers.astype(np.float64)


def to_weights(values: Values, locate: Locate) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        weights = (sent := to_doubles(values, locate)).astype(np.float32)
    if not (finite := np.isfinite(weights)).all():
        raise InvalidRequest(f"{sent[finite.argmin()]} is not a finite float32", locate(int(finite.argmin())))
    return weights


def listed(values: Values) -> Sequence[Any]:
    items: Sequence[Any] = values.tolist() if isinstance(values, np.ndarray) else values
    return items
