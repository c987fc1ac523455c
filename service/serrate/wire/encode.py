"""Scores and errors into bytes."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import msgspec
import numpy as np

from serrate.core.ranking import take_scores
from serrate.core.rows import Array, Column, Rows, Scores, offsets_of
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


def encode_each(
    model: str, version: str, scores: Scores, request: Request, members: Sequence[int], encoding: Encoding
) -> list[bytes]:
    """`encode_scores` for each of those of the requests that were joined. `scores` are theirs, end to end."""
    counts, sent, which = request.rows.counts_of(members), request.rows.requests or [0], dict[str, list[Any]]()
    asked = scores if request.outputs is None else {name: scores[name] for name in request.outputs}
    if ranking := request.ranking:
        chosen, which = ranking.pick_each(scores, counts, offsets_of(np.array(sent))[list(members)])
        asked, counts = take_scores(asked, chosen), [min(count, ranking.top_k) for count in counts]
    outputs: dict[str, Any] = {}
    answer: dict[str, Any] = {"model": model, "version": version, "outputs": outputs}
    fields = [(outputs, *field) for field in plain_outputs(asked).items()] + [
        (answer, *field) for field in which.items()
    ]
    write, bodies = _WRITERS[encoding], []
    for start, end in pairwise(accumulate(counts, initial=0)):
        for owner, name, entries in fields:
            owner[name] = entries[start:end]
        bodies.append(write(answer))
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
