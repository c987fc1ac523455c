"""Scores and errors into bytes."""

from itertools import accumulate, pairwise
from typing import Any

import msgspec

from serrate.core.rows import Array, Column, Scores
from serrate.errors import RequestError
from serrate.wire.request import Encoding, Request


def encode_scores(model: str, version: str, scores: Scores, request: Request, encoding: Encoding) -> bytes:
    """In JSON, NaN and infinity become null, and outputs are never packed."""
    scores, which = as_asked(scores, request)
    if request.packed and encoding is Encoding.MSGPACK:
        outputs: dict[str, Any] = {name: packed_column(column) for name, column in scores.items()}
    else:
        outputs = plain_outputs(scores)
    return encode({"model": model, "version": version, "outputs": outputs, **which}, encoding)


def as_asked(scores: Scores, request: Request) -> tuple[Scores, dict[str, list[Any]]]:
    """The rows and the outputs that it asked for and, with `top_k`, the field that says which rows those are."""
    scores, which = request.ranking.apply(scores) if request.ranking else (scores, {})
    return scores if request.outputs is None else {name: scores[name] for name in request.outputs}, which


def encode_error(error: RequestError, encoding: Encoding) -> bytes:
    document = {"error": encodable(str(error)), "code": error.code}
    if error.path is not None:
        document["path"] = encodable(error.path)
    return encode(document, encoding)


def plain_outputs(scores: Scores) -> dict[str, list[Any]]:
    """Each output as a list with an entry per row."""
    outputs = {}
    for name, (values, lengths) in scores.items():
        entries = values.tolist()
        if lengths is not None:
            entries = [entries[start:end] for start, end in pairwise(accumulate(lengths.tolist(), initial=0))]
        outputs[name] = entries
    return outputs


def packed_column(column: Column) -> dict[str, Any]:
    values = packed_array(column.values)
    return values if column.lengths is None else {"values": values, "lengths": column.lengths.tolist()}


def packed_array(array: Array) -> dict[str, Any]:
    return {"dtype": array.dtype.name, "shape": array.shape, "data": array.tobytes()}


def encode(document: object, encoding: Encoding) -> bytes:
    return msgspec.json.encode(document) if encoding is Encoding.JSON else msgspec.msgpack.encode(document)


def encodable(text: str) -> str:
    """UTF-8 has no lone surrogates, so those are spelled out."""
    return text.encode(errors="backslashreplace").decode()
