"""An inference request into checked `Rows`: its tensors become columns, which go through the usual decoder."""

import codecs
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from serrate.core.rows import Array
from serrate.core.signature import DenseFeature
from serrate.errors import InvalidRequest, MalformedBody, RequestError, TooLarge, UnknownFeature
from serrate.wire.decode import Decoder
from serrate.wire.oip.data import DATATYPES, from_binary, from_json
from serrate.wire.oip.tensors import InputSlot, Tensors
from serrate.wire.parse import not_finite
from serrate.wire.request import Request
from serrate.wire.survey import SMALL_BODY
from serrate.wire.wording import below, nearest, shown

MOST_SIZE, MOST_DIMENSIONS = 2**40, 32
HEADER_LENGTH = re.compile(rb"\d{1,18}")
Size = Annotated[float, Meta(ge=0, le=MOST_SIZE, multiple_of=1)]  # to JSON Schema, 2.0 is an integer too


# The protocol lets a request carry fields and parameters that the server does not know, so those are skipped.


class Parameters(Struct):
    """Those of a request, an input and an output."""

    binary_data_output: bool = False
    binary_data_size: Size | None = None
    binary_data: bool | None = None
    shared_memory_region: str | None = None
    classification: int | None = None
    top_k: Any = None
    rank_by: Any = None


class Shaped(Struct):
    name: str
    datatype: str
    shape: Annotated[list[Size], Meta(max_length=MOST_DIMENSIONS)]


class Input(Shaped):
    data: list[Any] | None = None
    parameters: Parameters | None = None


class RequestedOutput(Struct):
    name: str
    parameters: Parameters | None = None


class Head(Struct):
    inputs: list[Input]
    outputs: list[RequestedOutput] | None = None
    id: str | None = None
    parameters: Parameters | None = None


class Outline(Struct):
    """A `Head` whose data is skipped."""

    inputs: list[Shaped]


Parsed = TypeVar("Parsed", Head, Outline)
NO_PARAMETERS = Parameters()

Elements = Callable[[int, list[int], str], Array]
"""Reads an input's elements, flat, given its position, its shape and its path. It is called for each input in turn."""


@dataclass(slots=True)
class InferRequest(Request):
    id: str | None = None
    wanted: dict[str, bool] = field(default_factory=dict)  # each output tensor, and whether it goes as binary
    document: dict[str, Any] = field(default_factory=dict)  # the same request, as serrate's own route spells it


def decode_request(tensors: Tensors, decoder: Decoder, header_length: bytes | None, body: bytes) -> InferRequest:
    """`header_length` is Inference-Header-Content-Length. Raises only `RequestError`."""
    size = _json_size(header_length, body)
    text = body[:size].removeprefix(codecs.BOM_UTF8)
    if len(text) > SMALL_BODY:
        decoder.surveyor.admit_json(text)
        _admit(_parse(text, Outline).inputs, tensors, decoder)
    head, binary = _parse(text, Head), memoryview(body)[size:]

    def elements(position: int, shape: list[int], path: str) -> Array:
        nonlocal binary
        tensor = head.inputs[position]
        size = (tensor.parameters or NO_PARAMETERS).binary_data_size
        if size is None and tensor.data is not None:
            array = from_json(tensor.data, tensor.datatype, shape, path)
        elif size is None or tensor.data:
            raise InvalidRequest("give exactly one of 'data' and the parameter 'binary_data_size'", path)
        elif size > len(binary):
            raise MalformedBody(f"binary_data_size is {size:.0f}, but only {len(binary)} bytes are left", path)
        else:
            array, binary = from_binary(binary[: int(size)], tensor.datatype, shape, path), binary[int(size) :]
        if binary and position == len(head.inputs) - 1:
            raise MalformedBody(f"the last {len(binary)} bytes of the body belong to no tensor's binary_data_size")
        return array

    return decode_tensors(tensors, decoder, head, elements)


def decode_tensors(tensors: Tensors, decoder: Decoder, head: Head, elements: Elements) -> InferRequest:
    """What HTTP and gRPC share. Raises only `RequestError`."""
    _admit(head.inputs, tensors, decoder)
    try:
        wanted = _wanted(head, tensors)
        arrays = _arrays(head.inputs, tensors, elements, decoder.ignores_unknown)
        asked = head.parameters or NO_PARAMETERS
        document = {"inputs": _columns(arrays, tensors), "top_k": asked.top_k, "rank_by": asked.rank_by}
        request = _decode(document, arrays, tensors, decoder)
    except RequestError as error:
        if error.path is None:
            raise
        # The protocol's clients show only the message.
        raise type(error)(f"{error.path}: {error}", error.path) from None
    had_unknown = len(arrays) < len(head.inputs)
    return InferRequest(
        request.rows,
        rule_uses=request.rule_uses,
        had_unknown=had_unknown,
        ranking=request.ranking,
        id=head.id,
        wanted=wanted,
        document=document,
    )


def _json_size(header: bytes | None, body: bytes) -> int:
    if header is None:
        return len(body)
    if not (HEADER_LENGTH.fullmatch(header.strip()) and 0 < int(header) <= len(body)):
        raise MalformedBody(
            f"Inference-Header-Content-Length is {shown(header.decode('latin-1'))}; "
            f"it must be the size of the JSON that starts the body, which has {len(body)} bytes"
        )
    return int(header)


def _admit(inputs: Sequence[Shaped], tensors: Tensors, decoder: Decoder) -> None:
    """Holds the tensors to the limits by their shapes, before their elements are read."""
    rows, ids = 0, 0
    for tensor in inputs:
        if (slot := tensors.inputs.get(tensor.name)) and tensor.shape:
            if slot.part not in ("values", "weights"):
                rows = max(rows, int(tensor.shape[0]) - (slot.part == "offsets"))
            size = math.prod(map(int, tensor.shape))
            if slot.part is None and isinstance(slot.feature, DenseFeature):
                size = max(0, size - int(tensor.shape[0]) * math.prod(slot.feature.shape))  # of a wider list
            ids += size if slot.part in (None, "values") else 0
    decoder.assembler.admit_rows(rows)
    decoder.assembler.admit_ids(ids)


def _parse(text: bytes, kind: type[Parsed]) -> Parsed:
    try:
        return msgspec.json.decode(text, type=kind)
    except RecursionError:
        raise TooLarge("the body is nested too deeply") from None
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"the body is not an inference request: {error}") from None
    except (msgspec.DecodeError, ValueError) as error:
        if named := not_finite(text, error):
            raise named from None
        hint = ""
        if b'"binary_data_size"' in text:
            hint = "; with binary tensors, Inference-Header-Content-Length must give the size of the JSON"
        raise MalformedBody(f"the body is not valid JSON: {error}{hint}" if text else "the body is empty") from None


def _wanted(head: Head, tensors: Tensors) -> dict[str, bool]:
    asked = head.parameters or NO_PARAMETERS
    binary, indices = asked.binary_data_output, [tensors.indices] * (asked.top_k is not None)
    wanted = {}
    for output in head.outputs or ():
        name, path = output.name, below("", output.name)
        if name not in tensors.outputs and name not in indices:
            raise InvalidRequest(f"the model has no such output tensor{nearest(name, tensors.outputs)}", path)
        if name in wanted:
            raise InvalidRequest("this output is asked for twice", path)
        own = _supported(output.parameters, path).binary_data
        wanted[name] = binary if own is None else own
    wanted = wanted or dict.fromkeys(tensors.outputs, binary)
    return wanted | {name: binary for name in indices if name not in wanted}


def _supported(parameters: Parameters | None, path: str) -> Parameters:
    """To skip one of these would give an answer that its caller misreads."""
    parameters = parameters or NO_PARAMETERS
    if parameters.shared_memory_region is not None or parameters.classification:
        raise InvalidRequest("this server has neither the shared memory nor the classification extension", path)
    return parameters


def _arrays(inputs: list[Input], tensors: Tensors, elements: Elements, ignores_unknown: bool) -> dict[str, Array]:
    if not inputs:
        raise InvalidRequest("send at least one tensor, to give the number of rows", "inputs")
    arrays: dict[str, Array] = {}
    for position, tensor in enumerate(inputs):
        name, datatype, path = tensor.name, tensor.datatype, below("", tensor.name)
        if name not in tensors.inputs and not ignores_unknown:
            raise UnknownFeature(f"the model has no such input tensor{nearest(name, tensors.inputs)}", path)
        if name in arrays:
            raise InvalidRequest("this tensor is given twice", path)
        if datatype not in DATATYPES:
            raise InvalidRequest(f"datatype is {shown(datatype)}; use one of {', '.join(DATATYPES)}", path)
        shape = list(map(int, tensor.shape))
        if name not in tensors.inputs:
            elements(position, shape, path)  # the next tensor's bytes lie after these
            continue
        column_shape = _column_shape(shape, tensors.inputs[name], name in tensors.listed, path)
        _supported(tensor.parameters, path)
        arrays[name] = elements(position, shape, path).reshape(column_shape)
    return arrays


def _column_shape(shape: list[int], slot: InputSlot, any_width: bool, path: str) -> tuple[int, ...]:
    """The shape that the decoder takes. Clients differ on last dimensions of 1, which say nothing."""
    is_dense = isinstance(slot.feature, DenseFeature)
    if not is_dense and slot.part is None and len(shape) == 2 and shape[1]:
        return tuple(shape)  # several ids in each row
    entry = slot.feature.shape if isinstance(slot.feature, DenseFeature) and slot.part is None else ()
    if any_width:
        entry = (shape[1] if len(shape) > 1 else 1, *entry[1:])
    if not shape or _trimmed(shape[1:]) != _trimmed(list(entry)):
        raise InvalidRequest(f"expected shape {[-1, *entry]}, where -1 is any size; found {shape}", path)
    return (shape[0], *entry)


def _trimmed(shape: list[int]) -> list[int]:
    return _trimmed(shape[:-1]) if shape[-1:] == [1] else shape


def _columns(arrays: dict[str, Array], tensors: Tensors) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    heights: dict[str, int] = {}  # the rows that each tensor speaks of
    for name, array in arrays.items():
        feature, part = tensors.inputs[name].feature.name, tensors.inputs[name].part
        column = _spelled_out(array) if array.dtype == object else array
        if part is None:
            columns[feature], heights[name] = column, len(array)
            continue
        parts = tensors.parts[feature]
        has_lengths = parts["lengths"] in arrays
        if feature in arrays or parts["values"] not in arrays or not (has_lengths or parts["offsets"] in arrays):
            raise InvalidRequest(f"send this feature as {tensors.spelling(feature)}", below("", name))
        columns.setdefault(feature, {})[part] = column
        if part == "lengths":
            heights[name] = len(array)
        elif part == "offsets" and not has_lengths and len(array):
            heights[name] = len(array) - 1
    _require_one_height(heights)
    return columns


def _decode(document: dict[str, Any], arrays: dict[str, Array], tensors: Tensors, decoder: Decoder) -> Request:
    try:
        return decoder.decode_objects(document)
    except RequestError as error:
        raise type(error)(str(error), error.path and _tensor_path(error.path, arrays, tensors)) from None


def _spelled_out(strings: Array) -> Any:
    """The decoder takes strings in lists. With no strings, a shape could still call for any number of those."""
    return strings.tolist() if strings.size else strings.astype(int)


def _require_one_height(heights: dict[str, int]) -> None:
    first = next(iter(heights), "")
    for name, rows in heights.items():
        if rows != heights[first]:
            raise InvalidRequest(f"this gives {rows} rows, but {first!r} gives {heights[first]}", below("", name))


def _tensor_path(path: str, sent: dict[str, Array], tensors: Tensors) -> str:
    """The decoder's `inputs.f.values[3]` as `f_values[3]`."""
    starts = {}
    for name, (feature, part) in tensors.inputs.items():
        if part is None or name in sent:
            starts[below("inputs", feature.name) + (f".{part}" if part else "")] = name
    start = max(filter(path.startswith, starts), key=len, default=None)
    return path if start is None else below("", starts[start]) + path.removeprefix(start)
