"""Scores into an inference response."""

import json
import math
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from serrate.core.rows import Array, Scores
from serrate.wire.encode import as_asked
from serrate.wire.oip.request import InferRequest
from serrate.wire.tensors import DATATYPE_OF, Tensors


def encode_response(
    tensors: Tensors, model: str, version: str, scores: Scores, request: InferRequest
) -> tuple[bytes, int | None]:
    """With the size of the JSON, where binary tensors follow it."""
    outputs, buffers = [], []
    for (output, array), binary in zip(output_tensors(tensors, scores, request), request.wanted.values(), strict=True):
        if binary:
            buffers.append(as_bytes(array))
            output["parameters"] = {"binary_data_size": len(buffers[-1])}
        else:
            output["data"] = _elements(array)
        outputs.append(output)
    echoed = {} if request.id is None else {"id": request.id}
    head = msgspec.json.encode({"model_name": model, "model_version": version, **echoed, "outputs": outputs})
    return b"".join([head, *buffers]), len(head) if buffers else None


def output_tensors(tensors: Tensors, scores: Scores, request: InferRequest) -> Iterator[tuple[dict[str, Any], Array]]:
    """For each that is wanted: its name, datatype and shape, and its elements."""
    scores, which = as_asked(scores, request)
    for name in request.wanted:
        if slot := tensors.outputs.get(name):
            values, lengths = scores[slot.output]
            array = lengths.astype(np.int64, copy=False) if slot.is_lengths and lengths is not None else values
        else:
            array = np.array(which["indices"], np.int64) if name == tensors.indices else _keys(which["items"], tensors)
        yield {"name": name, "datatype": DATATYPE_OF.get(array.dtype.name, "BYTES"), "shape": array.shape}, array


def as_bytes(array: Array) -> bytes:
    """Each string has its size before it."""
    if array.dtype != object:
        return array.tobytes()
    return b"".join(len(data).to_bytes(4, "little") + data for data in map(str.encode, array.tolist()))


def _keys(keys: list[Any], tensors: Tensors) -> Array:
    """A tensor has no null, so a row with no key has an empty string or -1."""
    if tensors.has_text_keys:
        return np.array([key or "" for key in keys], object)
    bits = np.array([(-1 if key is None else key) % 2**64 for key in keys], np.uint64)
    return bits if any(key and key >= 2**63 for key in keys) else bits.view(np.int64)


def _elements(array: Array) -> list[Any]:
    """JSON has no NaN, and the protocol's schema no null. So those are the strings "NaN", "Infinity", "-Infinity"."""
    elements: list[Any] = array.ravel().tolist()
    if array.dtype == object or np.isfinite(array).all():
        return elements
    return [number if math.isfinite(number) else json.dumps(number) for number in elements]
