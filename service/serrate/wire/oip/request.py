"""An inference request into `Columns`, and so into checked `Rows`."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from serrate.core.items.stored import Kept
from serrate.core.rows import Array
from serrate.core.signature import DenseFeature
from serrate.errors import InvalidRequest, MalformedBody, RequestError, UnknownFeature
from serrate.wire.bind import Bound
from serrate.wire.columns import Columns
from serrate.wire.decode import Decoder
from serrate.wire.document import require_user_alone
from serrate.wire.forms import read_array, read_flat_column
from serrate.wire.oip.data import DATATYPES, from_binary, from_json
from serrate.wire.parse import parse, parse_request
from serrate.wire.request import Encoding, Request
from serrate.wire.spec import InputSpec
from serrate.wire.tensors import InputSlot, Tensors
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
    items: Any = None
    filter: Any = None
    exclude: Any = None
    timeout: Any = None


class Input(Struct):
    name: str
    datatype: str
    shape: Annotated[list[Size], Meta(max_length=MOST_DIMENSIONS)]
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


NO_PARAMETERS = Parameters()
RANKING = ("top_k", "rank_by", "items", "filter", "exclude")
"""The parameters that mean what the same fields do in serrate's own requests."""

Elements = Callable[[int, list[int], str], Array]
"""Reads an input's elements, flat, given its position, its shape and its path. It is called for each input in turn."""


@dataclass(slots=True)
class InferRequest(Request):
    id: str | None = None
    wanted: dict[str, bool] = field(default_factory=dict)  # each output tensor, and whether it goes as binary


def decode_request(tensors: Tensors, decoder: Decoder, header_length: bytes | None, body: bytes) -> InferRequest:
    """`header_length` is Inference-Header-Content-Length. Raises only `RequestError`."""
    if native := decoder.native:
        read = partial(native.read_tensors, body, _json_size(header_length, body))
        with suppress(msgspec.ValidationError):
            if found := read_quickly(read, lambda rest: msgspec.convert(rest | {"inputs": []}, Head), decoder.spec):
                return finish(tensors, decoder, *found)
    return bind_tensors(tensors, decoder, *read_request(tensors, decoder.spec, header_length, body))


def read_quickly(
    read: Callable[[bool], tuple[Bound, dict[str, Any]] | None],
    head_of: Callable[[dict[str, Any]], Head],
    spec: InputSpec,
) -> tuple[Head, Bound] | None:
    """The extension reads no parameter. So a request is read as rows first, and then as a retrieval's user."""
    for retrieves in (False, True)[: 1 + spec.may_retrieve]:
        if found := read(retrieves):
            bound, head = found[0], head_of(found[1])
            if _retrieves(head) == retrieves and (not retrieves or len(bound.rows) == 1):
                return head, bound
    return None


def read_request(tensors: Tensors, spec: InputSpec, header_length: bytes | None, body: bytes) -> tuple[Head, Columns]:
    head, elements = read_head(spec, header_length, body)
    return head, read_tensors(tensors, spec, head, elements)


def read_head(spec: InputSpec, header_length: bytes | None, body: bytes) -> tuple[Head, Elements]:
    size = _json_size(header_length, body)
    head, binary = _parse(body[:size], spec), memoryview(body)[size:]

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

    return head, elements


def read_tensors(tensors: Tensors, spec: InputSpec, head: Head, elements: Elements) -> Columns:
    """What HTTP and gRPC share, as do the next two."""
    inputs = head.inputs
    spec.admit_values(sum(math.prod(map(int, tensor.shape)) for tensor in inputs if tensor.name in tensors.inputs))
    columns = Columns(spec)
    with paths_in_messages():
        arrays = _arrays(inputs, tensors, elements, spec.ignores_unknown)
        columns.container, columns.had_unknown = "", len(arrays) < len(inputs)
        if _retrieves(head):
            require_user_alone(spec, {tensors.inputs[name].feature.name: below("", name) for name in arrays})
            columns.retrieves = True
            columns.count_rows(1, "items")
        for name, array in arrays.items():
            feature, part = tensors.inputs[name]
            if part is None:
                read_array(columns, feature, array, below("", name))
                continue
            parts = tensors.parts[feature.name]
            form = {field: arrays[tensor] for field, tensor in parts.items() if tensor in arrays}
            if feature.name in arrays or "values" not in form or not form.keys() & {"lengths", "offsets"}:
                raise InvalidRequest(f"send this feature as {tensors.spelling(feature.name)}", below("", name))
            if part == "values":
                read_flat_column(columns, feature, form, below("", name), partial(_part_path, parts))
        if not columns.counted_in:
            raise InvalidRequest("send at least one of the model's tensors, to give the number of rows", "inputs")
    return columns


def bind_tensors(tensors: Tensors, decoder: Decoder, head: Head, columns: Columns) -> InferRequest:
    with paths_in_messages():
        bound = decoder.binder.bind(columns)
    return finish(tensors, decoder, head, bound)


def finish(
    tensors: Tensors,
    decoder: Decoder,
    head: Head,
    bound: Bound,
    options: Mapping[str, Any] | None = None,
    among: Kept | None = None,
) -> InferRequest:
    """A pipeline's stage has its own `options`."""
    try:
        request = decoder.finish(InferRequest, bound, options or (options_in(head) if head.parameters else None), among)
        request.id, request.wanted = head.id, _wanted(head, tensors, request)
        request.timeout = timeout_in(head)
    except RequestError as error:
        raise _with_its_path(error) from None
    if request.rows.search and head.outputs:  # it computes only the outputs that are asked for
        slots = filter(None, map(tensors.outputs.get, request.wanted))
        request.outputs = tuple(dict.fromkeys(slot.output for slot in slots))
        request.rows.search = request.rows.search._replace(outputs=request.outputs)
    return request


def options_in(head: Head) -> dict[str, Any]:
    """A parameter is only a number, a string or a truth value, so a list or an object may come as its JSON."""
    options = {name: value for name in RANKING if (value := getattr(head.parameters, name, None)) is not None}
    for name, text in options.items():
        if isinstance(text, str) and (name in ("filter", "exclude") or text.lstrip().startswith("{")):
            try:
                options[name] = parse(text.encode(errors="replace"), Encoding.JSON, MOST_DIMENSIONS)
            except RequestError as error:
                raise InvalidRequest(f"as a string, this parameter must be JSON: {error}", name) from None
    return options


def timeout_in(head: Head) -> float:
    """In seconds. Triton's parameter is in microseconds, and 0 sets no limit."""
    if (timeout := (head.parameters or NO_PARAMETERS).timeout) is None:
        return math.inf
    if type(timeout) not in (int, float) or not timeout >= 0:
        raise InvalidRequest(f"'timeout' must be a number of microseconds, not {shown(timeout)}", "timeout")
    return timeout / 1e6 if 0 < timeout < 2**64 else math.inf


def _retrieves(head: Head) -> bool:
    if (items := (head.parameters or NO_PARAMETERS).items) not in (None, "all"):
        raise InvalidRequest(f"'items' must be \"all\", not {shown(items)}", "items")
    return items is not None


@contextmanager
def paths_in_messages() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise _with_its_path(error) from None


def _with_its_path(error: RequestError) -> RequestError:
    """The protocol's clients show only the message."""
    return type(error)(str(error) if error.path is None else f"{error.path}: {error}", error.path)


def _part_path(parts: dict[str, str], part: str) -> str:
    return below("", parts.get(part, part))


def _json_size(header: bytes | None, body: bytes) -> int:
    if header is None:
        return len(body)
    if not (HEADER_LENGTH.fullmatch(header.strip()) and 0 < int(header) <= len(body)):
        raise MalformedBody(
            f"Inference-Header-Content-Length is {shown(header.decode('latin-1'))}; "
            f"it must be the size of the JSON that starts the body, which has {len(body)} bytes"
        )
    return int(header)


def _parse(text: bytes, spec: InputSpec) -> Head:
    try:
        return msgspec.convert(parse_request(text, Encoding.JSON, spec), Head)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"the body is not an inference request: {error}") from None
    except UnicodeEncodeError:
        raise InvalidRequest("the body has a name with half of a surrogate pair, which is no Unicode text") from None
    except MalformedBody as error:
        if b'"binary_data_size"' not in text or error.path:
            raise
        hint = "with binary tensors, Inference-Header-Content-Length must give the size of the JSON"
        raise type(error)(f"{error}; {hint}") from None


def _wanted(head: Head, tensors: Tensors, request: Request) -> dict[str, bool]:
    binary, indices, wanted = (head.parameters or NO_PARAMETERS).binary_data_output, list[str](), {}
    if ranking := request.ranking:
        indices = [tensors.indices] * (not ranking.retrieves) + [tensors.items] * bool(
            ranking.retrieves or ranking.keys
        )
    offered = tensors.outputs if request.outputs is None else request.outputs
    for output in head.outputs or ():
        name, path = output.name, below("", output.name)
        if name not in offered and name not in indices:
            raise InvalidRequest(f"the model has no such output tensor{nearest(name, offered)}", path)
        if name in wanted:
            raise InvalidRequest("this output is asked for twice", path)
        own = _supported(output.parameters, path).binary_data
        wanted[name] = binary if own is None else own
    wanted = wanted or dict.fromkeys(offered, binary)
    return wanted | {name: binary for name in indices if name not in wanted}


def _supported(parameters: Parameters | None, path: str) -> Parameters:
    """To skip one of these would give an answer that its caller misreads."""
    parameters = parameters or NO_PARAMETERS
    if parameters.shared_memory_region is not None or parameters.classification:
        raise InvalidRequest("this server has neither the shared memory nor the classification extension", path)
    return parameters


def _arrays(inputs: list[Input], tensors: Tensors, elements: Elements, ignores_unknown: bool) -> dict[str, Array]:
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
