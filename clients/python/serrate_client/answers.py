"""An HTTP response into scores or an error."""

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from itertools import accumulate, pairwise
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from serrate_client.errors import BY_CODE, BY_STATUS, SerrateError, UnexpectedResponse

SECONDS = re.compile(r"[0-9]{1,9}(\.[0-9]+)?")
SHOWN_CHARACTERS = 200


class Prediction(dict[str, Any]):
    """The outputs by name. Each is an array with an entry per row or, if it is jagged, a list of an array per row."""

    def __init__(self, outputs: Mapping[str, Any], *, model: str, version: str, request_id: str) -> None:
        super().__init__(outputs)
        self.model, self.version, self.request_id = model, version, request_id


def read_answer(status: int, headers: Mapping[str, str], body: bytes, request_id: str) -> Prediction:
    """`headers` is looked up in lower case."""
    document = _parse(body)
    if status == 200:
        with suppress(AttributeError, KeyError, TypeError, ValueError):
            outputs = {name: _output(form) for name, form in document["outputs"].items()}
            for field in document.keys() & {"indices", "items"}:
                outputs[field + "_" * (field in outputs)] = _picked(document[field])
            if "model_inputs" in document:
                outputs["model_inputs" + "_" * ("model_inputs" in outputs)] = document["model_inputs"]
            return Prediction(outputs, model=document["model"], version=document["version"], request_id=request_id)
    message, code, path = (document.get(field) for field in ("error", "code", "path"))
    wait = _retry_after(headers)
    if isinstance(message, str) and isinstance(code, str):
        kind = BY_CODE.get(code) or BY_STATUS.get(status, SerrateError)
        error = kind(message, path=path if isinstance(path, str) else None, status=status, retry_after=wait)
        error.code = code
        raise error
    start = " ".join(body[: 4 * SHOWN_CHARACTERS].decode(errors="replace").split())[:SHOWN_CHARACTERS]
    message = f"HTTP {status}, with a body that is not serrate's: {start!r}"
    raise BY_STATUS.get(status, UnexpectedResponse)(message, status=status, retry_after=wait)


def _parse(body: bytes) -> dict[str, Any]:
    """Empty unless the body is an object. A fault found before the headers are read comes as JSON."""
    for parse in (msgpack.unpackb, json.loads):
        with suppress(ValueError, RecursionError):
            if isinstance(document := parse(body), dict):
                return document
    return {}


def _output(form: Mapping[str, Any]) -> NDArray[Any] | list[NDArray[Any]]:
    if "lengths" not in form:
        return _array(form)
    values, offsets = _array(form["values"]), list(accumulate(form["lengths"], initial=0))
    if offsets[-1] != len(values):
        raise ValueError("the lengths do not cover the values")
    return [values[start:end] for start, end in pairwise(offsets)]


def _picked(rows: list[Any]) -> NDArray[Any]:
    """Keys may be strings, and a row that has no one key has None."""
    if not all(isinstance(row, int) for row in rows):
        return np.array(rows, object)
    return np.array(rows, np.uint64 if max(rows, default=0) >= 2**63 else np.int64)


def _array(form: Mapping[str, Any]) -> NDArray[Any]:
    """A copy, so that the caller may write to it."""
    dtype = np.dtype(form["dtype"])
    return np.frombuffer(form["data"], dtype.newbyteorder("<")).reshape(form["shape"]).astype(dtype)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    text = headers.get("retry-after", "")
    if SECONDS.fullmatch(text):
        return float(text)
    if (then := _timestamp(text)) is None:
        return None
    # The sender's own clock is the one that its date refers to.
    return max(0.0, then - (_timestamp(headers.get("date", "")) or time.time()))


def _timestamp(text: str) -> float | None:
    with suppress(ValueError, OverflowError):
        if parts := parsedate_tz(text):
            return mktime_tz(parts)
    return None
