"""Protobuf messages into requests, and scores into messages. `wire/oip/` does all that HTTP does too."""

from functools import partial
from typing import Any

from google.protobuf.message import DecodeError

from serrate.core.rows import Array, Scores
from serrate.errors import InvalidRequest, MalformedBody, TooLarge
from serrate.server.grpc.messages import MESSAGES
from serrate.serving.model import Model
from serrate.wire.columns import Columns
from serrate.wire.oip.data import from_binary, from_contents
from serrate.wire.oip.request import (
    MOST_DIMENSIONS,
    MOST_SIZE,
    RANKING,
    Elements,
    Head,
    InferRequest,
    Input,
    Parameters,
    RequestedOutput,
    bind_tensors,
    finish,
    read_quickly,
    read_tensors,
)
from serrate.wire.oip.response import as_bytes, output_tensors
from serrate.wire.tensors import Tensors

MAX_FIELDS = 2**15
CONTENTS_OF = (
    dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents")
    | dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents")
    | {datatype: f"{datatype.lower()}_contents" for datatype in ("BOOL", "INT64", "UINT64", "FP32", "FP64", "BYTES")}
)


def target_of(body: bytes) -> tuple[str | None, str | None]:
    """The model and version of any request that names them. All have them as fields 1 and 2, so the rest is skipped."""
    try:
        target = MESSAGES["ModelReadyRequest"].FromString(body)
    except (DecodeError, UnicodeDecodeError):
        raise MalformedBody("the message is not valid protobuf") from None
    return target.name or None, target.version or None


def decode_message(model: Model, body: bytes) -> InferRequest:
    decoder = model.decoder
    read = decoder.native and partial(decoder.native.read_message, body)
    if found := read and read_quickly(read, lambda rest: _head(_parse(rest[""])), decoder.spec):
        return finish(model.tensors, decoder, *found)
    return bind_tensors(model.tensors, decoder, *read_message(model, body))


def read_message(model: Model, body: bytes) -> tuple[Head, Columns]:
    head, elements = read_head(body)
    return head, read_tensors(model.tensors, model.decoder.spec, head, elements)


def read_head(body: bytes) -> tuple[Head, Elements]:
    message = _parse(body)
    sent, raw = message.inputs, message.raw_input_contents
    if raw and len(raw) != len(sent):
        raise InvalidRequest(f"raw_input_contents has {len(raw)} entries for {len(sent)} inputs; give one for each")
    inputs = [Input(each.name, each.datatype, _shape(each), None, _parameters(each)) for each in sent]

    def elements(position: int, shape: list[int], path: str) -> Array:
        tensor, datatype = sent[position], inputs[position].datatype
        given = [field.name for field, _ in tensor.contents.ListFields()] if tensor.HasField("contents") else []
        if raw and not given:
            return from_binary(raw[position], datatype, shape, path)
        if raw:
            raise InvalidRequest("where there are raw_input_contents, no tensor may have contents", path)
        if not (field := CONTENTS_OF.get(datatype)):
            raise InvalidRequest(f"{datatype} has no typed contents; use raw_input_contents", path)
        if given not in ([], [field]):
            raise InvalidRequest(f"{datatype} goes in {field} alone; found {' and '.join(given)}", path)
        return from_contents(getattr(tensor.contents, field), datatype, shape, path)

    return _head(message, inputs), elements


def encode_message(model: Model, tensors: Tensors, scores: Scores, request: InferRequest) -> bytes:
    response = MESSAGES["ModelInferResponse"](model_name=model.name, model_version=model.version, id=request.id)
    for output, array in output_tensors(tensors, scores, request):
        response.outputs.add(**output)
        response.raw_output_contents.append(as_bytes(array))
    return bytes(response.SerializeToString())


def _head(message: Any, inputs: list[Input] | None = None) -> Head:
    outputs, given = [RequestedOutput(each.name, _parameters(each)) for each in message.outputs], message.parameters
    known = {name: _value(given[name]) for name in (*RANKING, "timeout") if name in given} if given else {}
    return Head(inputs or [], outputs, message.id, Parameters(**known))


def _parse(body: bytes) -> Any:
    try:
        if len(body) > 2 * MAX_FIELDS:
            _require_few_fields(body)
        return MESSAGES["ModelInferRequest"].FromString(body)
    except (DecodeError, UnicodeDecodeError, IndexError):
        raise MalformedBody("the message is not a valid ModelInferRequest") from None


def _shape(tensor: Any) -> list[float]:
    shape: list[float] = tensor.shape[: MOST_DIMENSIONS + 1]
    if len(shape) > MOST_DIMENSIONS or not all(0 <= size <= MOST_SIZE for size in shape):
        raise InvalidRequest(
            f"{tensor.name:.80}: a shape is at most {MOST_DIMENSIONS} sizes from 0 to {MOST_SIZE}; found {shape}"
        )
    return shape


def _parameters(tensor: Any) -> Parameters | None:
    """Only those that would change what the tensor means."""
    if not (given := tensor.parameters):
        return None
    return Parameters(
        shared_memory_region=given["shared_memory_region"].string_param if "shared_memory_region" in given else None,
        classification=given["classification"].int64_param if "classification" in given else None,
    )


def _value(parameter: Any) -> Any:
    return next((value for _, value in parameter.ListFields()), None)


def _require_few_fields(body: bytes) -> None:
    """An empty tensor is two bytes as sent, and dozens once it is parsed. So count them first."""
    at = 0
    for _ in range(MAX_FIELDS):
        if at >= len(body):
            return
        tag, at = _varint(body, at)
        if tag & 7 in (0, 2):  # a number, or a size and that many bytes
            number, at = _varint(body, at)
            at += number if tag & 7 else 0
        else:
            at += {1: 8, 5: 4}.get(tag & 7, 0)
    raise TooLarge(f"the message has {MAX_FIELDS} or more tensors and parameters")


def _varint(body: bytes, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    number = 0
    for size in range(10):
        number |= (body[at + size] & 0x7F) << 7 * size
        if body[at + size] < 0x80:
            return number, at + size + 1
    raise DecodeError
