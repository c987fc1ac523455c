"""Responses as bytes."""

import json
import pickle
import re
from pathlib import Path

import msgpack
import numpy as np
import pytest

import serrate_client
from serrate_client import NotReady, Overloaded, SerrateError, UnexpectedResponse
from serrate_client.answers import read_answer

API = (Path(__file__).resolve().parents[2] / "docs/reference/api.md").read_text()


def error_of(status, body, headers=None):
    with pytest.raises(SerrateError) as caught:
        read_answer(status, headers or {}, body, "id")
    return caught.value


def answer(**outputs):
    return msgpack.packb({"model": "m", "version": "1", "outputs": outputs, "a_later_field": 1})


def packed(array):
    return {"dtype": array.dtype.name, "shape": array.shape, "data": array.tobytes()}


@pytest.mark.parametrize("encode", [msgpack.packb, lambda document: json.dumps(document).encode()])
def test_each_code_of_the_api_has_a_class_of_its_name(encode):
    codes = re.findall(r"^\| (\d{3}) \| `(\w+)`", API, re.MULTILINE)
    assert len(codes) >= 17
    for status, code in codes:
        error = error_of(int(status), encode({"error": "why", "code": code, "path": "inputs.x"}))
        assert type(error) is getattr(serrate_client, code.title().replace("_", ""))
        assert (error.code, error.status, str(error)) == (code, int(status), "why (at inputs.x)")


@pytest.mark.parametrize(("status", "kind"), [(422, SerrateError), (429, Overloaded)])
def test_an_unknown_code_is_kept_and_survives_pickling(status, kind):
    error = pickle.loads(pickle.dumps(error_of(status, b'{"error": "why", "code": "later", "path": "p"}')))
    assert (type(error), error.code, error.status, str(error)) == (kind, "later", status, "why (at p)")


@pytest.mark.parametrize(("status", "kind"), [(200, UnexpectedResponse), (502, UnexpectedResponse), (503, NotReady)])
@pytest.mark.parametrize("body", [b"", b"7", b"\xff\x00", b'{"error": {"code": 1}}', b"[" * 9999, b"<h1>\x1b\n" * 999])
def test_a_page_that_is_not_serrates_is_quoted_briefly(status, kind, body):
    error = error_of(status, body)
    assert (type(error), error.status) == (kind, status)
    assert str(error).isprintable()
    assert len(str(error)) < 400


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *(("2", 2), ("0.5", 0.5), ("-1", None), ("nan", None), ("soon", None)),
        *(("Sun, 06 Nov 1994 08:49:40 GMT", 3), ("Sun, 06 Nov 1994 08:00:00 GMT", 0)),
    ],
)
def test_retry_after_is_seconds_or_a_date(text, seconds):
    assert error_of(429, b"", {"retry-after": text, "date": "Sun, 06 Nov 1994 08:49:37 GMT"}).retry_after == seconds


@pytest.mark.parametrize("dtype", ["float16", "float32", "int64", "bool"])
def test_outputs_keep_their_dtype_and_shape(dtype):
    array = np.arange(6).reshape(3, 2).astype(dtype)
    found = read_answer(200, {}, answer(a=packed(array), b={"values": packed(array), "lengths": [1, 0, 2]}), "id")
    for part, expected in zip([found["a"], *found["b"]], [array, array[:1], array[:0], array[1:]], strict=True):
        np.testing.assert_array_equal(part, expected, strict=True)
        assert part.flags.writeable


def test_an_answer_that_does_not_add_up_is_no_score():
    whole = answer(a=packed(np.ones(3)))
    for body in (whole[:-30], answer(a={"values": packed(np.ones(3)), "lengths": [1, 1]}), answer(a=[1.0])):
        assert type(error_of(200, body)) is UnexpectedResponse


@pytest.mark.parametrize(
    ("items", "dtype"), [([7, -1], np.int64), ([7, 2**63], np.uint64), (["a", None], object), ([7, None], object)]
)
def test_items_come_beside_indices_and_may_be_null(items, dtype):
    body = msgpack.packb({"model": "m", "version": "1", "outputs": {}, "indices": [1, 0], "items": items})
    found = read_answer(200, {}, body, "id")
    assert (found["indices"].tolist(), found["items"].tolist(), found["items"].dtype) == ([1, 0], items, dtype)
