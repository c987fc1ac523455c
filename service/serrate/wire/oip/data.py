"""One tensor's elements, from JSON, bytes or typed contents, as a flat array. Strings come as an array of objects."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from serrate.core.rows import Array
from serrate.errors import InvalidRequest
from serrate.wire.arrays import PACKED_DTYPES, items_of, to_doubles
from serrate.wire.tensors import DATATYPE_OF
from serrate.wire.wording import shown

DTYPES = {datatype: PACKED_DTYPES[name] for name, datatype in DATATYPE_OF.items()} | {"BF16": np.dtype("<f2")}
DATATYPES = (*DTYPES, "BYTES")


def from_json(data: list[Any], datatype: str, shape: Sequence[int], path: str) -> Array:
    elements = _flat(data, shape, path)
    if datatype in ("BYTES", "BOOL"):
        kind = str if datatype == "BYTES" else bool
        if not set(map(type, elements)) <= {kind}:
            raise _not_of(datatype, elements, [type(element) is kind for element in elements].index(False), path)
        return np.array(elements, object if kind is str else bool)
    if DTYPES[datatype].kind == "f":
        # Rounded once, to the feature's own dtype. Rounding an id to FP32 on the way would make it another id.
        return to_doubles(elements, items_of(path))
    held = np.iinfo(DTYPES[datatype].name)
    least, most = held.min, held.max
    if not (set(map(type, elements)) == {int} and least <= min(elements) and max(elements) <= most):
        for position, number in enumerate(elements):
            whole = type(number) is int or (type(number) is float and number.is_integer() and abs(number) < 2**53)
            if not (whole and least <= number <= most):
                raise _not_of(datatype, elements, position, path)
        elements = list(map(int, elements))
    return np.array(elements, DTYPES[datatype])


def from_binary(data: bytes | memoryview, datatype: str, shape: Sequence[int], path: str) -> Array:
    count = math.prod(shape)
    if datatype == "BYTES":
        return np.array(_strings(data, count, path), object)
    if len(data) != (size := count * DTYPES[datatype].itemsize):
        message = f"shape {list(shape)} of {datatype} takes {size} bytes, but its binary data has {len(data)}"
        raise InvalidRequest(message, path)
    if datatype == "BF16":  # the upper half of a float32
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, DTYPES[datatype])


def from_contents(contents: Sequence[Any], datatype: str, shape: Sequence[int], path: str) -> Array:
    """gRPC's typed contents, which carry the narrow integers in 32 bits."""
    if len(contents) != (count := math.prod(shape)):
        raise InvalidRequest(f"shape {list(shape)} has {count} elements, but the contents have {len(contents)}", path)
    if datatype == "BYTES":
        return np.array([_text(data, position, path) for position, data in enumerate(contents)], object)
    dtype = DTYPES[datatype]
    if dtype.kind not in "iu" or dtype.itemsize >= 4:
        return np.asarray(contents, dtype)
    wide = np.asarray(contents, np.int64)
    if (changed := wide.astype(dtype) != wide).any():
        raise _not_of(datatype, contents, int(changed.argmax()), path)
    return wide


def _flat(data: list[Any], shape: Sequence[int], path: str) -> list[Any]:
    """`data` is flat already, or nested exactly as `shape` says."""
    if not (data and type(data[0]) is list):
        if len(data) != math.prod(shape):
            raise InvalidRequest(f"shape {list(shape)} has {math.prod(shape)} elements, but data has {len(data)}", path)
        return data
    level = [data]
    for size in shape:
        for item in level:
            if type(item) is not list or len(item) != size:
                raise InvalidRequest(f"data is not nested as shape {list(shape)} says: found {shown(item)}", path)
        level = list(chain.from_iterable(level))
    return level


def _strings(data: bytes | memoryview, count: int, path: str) -> list[str]:
    """Each is a length of four bytes, and then that many bytes."""
    strings, end = [], 0
    for position in range(count):
        start = end + 4
        end = start + int.from_bytes(data[end:start], "little")
        if end > len(data):
            raise InvalidRequest(f"the data ends within this string, one of {count}", f"{path}[{position}]")
        strings.append(_text(data[start:end], position, path))
    if end != len(data):
        raise InvalidRequest(f"{len(data) - end} bytes are left after the {count} strings of its shape", path)
    return strings


def _text(data: bytes | memoryview, position: int, path: str) -> str:
    try:
        return str(data, "utf-8")
    except UnicodeDecodeError:
        raise InvalidRequest("this string is not UTF-8", f"{path}[{position}]") from None


def _not_of(datatype: str, elements: Sequence[Any], position: int, path: str) -> InvalidRequest:
    return InvalidRequest(f"{shown(elements[position])} is not a value of datatype {datatype}", f"{path}[{position}]")
