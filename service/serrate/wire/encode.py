"""Scores and errors into bytes."""

from itertools import accumulate, pairwise
from typing import Any

import msgspec

from serrate.core.ranking import take_scores
from serrate.core.rows import Array, Column, Rows, Scores
from serrate.core.signature import Signature
from serrate.errors import RequestError
from serrate.wire.request import Encoding, Request

_WRITERS = {Encoding.JSON: msgspec.json.Encoder().encode, Encoding.MSGPACK: msgspec.msgpack.Encoder().encode}


def encode_scores(model: str, version: str, scores: Scores, request: Request, encoding: Encoding) -> bytes:
    """In JSON, NaN and infinity become null, and outputs are never packed."""
    scores, which = as_asked(scores, request)
    if request.packed and encoding is Encoding.MSGPACK:
        outputs: dict[str, Any] = {name: packed_column(column) for name, column in scores.items()}
    else:
        outputs = plain_outputs(scores)
    return encode({"model": model, "version": version, "outputs": outputs, **which}, encoding)


def encode_each(model: str, version: str, scores: Scores, counts: list[int], encoding: Encoding) -> list[bytes]:
    """`encode_scores`, for joined requests that have no options and that many rows each."""
    write, outputs, bodies, start = _WRITERS[encoding], plain_outputs(scores).items(), [], 0
    own: dict[str, list[Any]] = {}
    document = {"model": model, "version": version, "outputs": own}
    for end in accumulate(counts):
        for name, entries in outputs:
            own[name] = entries[start:end]
        bodies.append(write(document))
        start = end
    return bodies


def as_asked(scores: Scores, request: Request) -> tuple[Scores, dict[str, Any]]:
    """The rows and the outputs that it asked for, and the answer's other fields: which rows, and their inputs."""
    chosen, which = request.ranking.pick(scores) if request.ranking else (None, {})
    if signature := request.explain:
        which = dict[str, Any](which, model_inputs=model_inputs(request.rows_scored(signature, chosen), signature))
    scores = scores if request.outputs is None else {name: scores[name] for name in request.outputs}
    return scores if chosen is None else take_scores(scores, chosen), which


def model_inputs(rows: Rows, signature: Signature) -> dict[str, list[Any]]:
    """Each feature as the model gets it, with an entry for each row."""
    inputs = {}
    for feature, bags in zip(signature.sparse, rows.index.T, strict=True):
        at, lengths = rows.positions(bags), rows.lengths[bags]
        inputs[feature.name] = lists = _entries(Column(rows.values[at], lengths))
        if feature.weighted and rows.weights is not None:
            pairs = zip(lists, _entries(Column(rows.weights[at], lengths)), strict=True)
            inputs[feature.name] = [{"values": values, "weights": weights} for values, weights in pairs]
    return inputs | {feature.name: array.tolist() for feature, array in zip(signature.dense, rows.dense, strict=True)}


def encode_error(error: RequestError, encoding: Encoding) -> bytes:
    document = {"error": encodable(str(error)), "code": error.code}
    if error.path is not None:
        document["path"] = encodable(error.path)
    return encode(document, encoding)


def plain_outputs(scores: Scores) -> dict[str, list[Any]]:
    """Each output as a list with an entry per row."""
    return {name: _entries(column) for name, column in scores.items()}


def _entries(column: Column) -> list[Any]:
    entries: list[Any] = column.values.tolist()
    if column.lengths is None:
        return entries
    return [entries[start:end] for start, end in pairwise(accumulate(column.lengths.tolist(), initial=0))]


def packed_column(column: Column) -> dict[str, Any]:
    values = packed_array(column.values)
    return values if column.lengths is None else {"values": values, "lengths": column.lengths.tolist()}


def packed_array(array: Array) -> dict[str, Any]:
    return {"dtype": array.dtype.name, "shape": array.shape, "data": array.tobytes()}


def encode(document: object, encoding: Encoding) -> bytes:
    return _WRITERS[encoding](document)


def encodable(text: str) -> str:
    """UTF-8 has no lone surrogates, so those are spelled out."""
    return text.encode(errors="backslashreplace").decode()
