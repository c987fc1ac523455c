import json

import jsonschema
import msgpack
import numpy as np
import pytest

from serrate.core.rows import Column, with_lengths
from serrate.core.signature import IdCount, Output, Shapes, Signature, SparseFeature
from serrate.errors import InvalidRequest
from serrate.wire.decode import Decoder
from serrate.wire.encode import encode_error, encode_scores
from serrate.wire.request import Encoding, Limits, Request
from serrate.wire.schema import ERROR_SCHEMA, example_request, request_schema, response_schema

MODEL = Signature(outputs=(Output("score"), Output("items", (2,), "int64", jagged=True)))
ROWS = with_lengths(MODEL, np.zeros((2, 0), np.int64))
SCORES = {
    "score": Column(np.array([0.5, np.nan], np.float32)),
    "items": Column(np.arange(4).reshape(2, 2).T, np.array([0, 2])),
}


def test_json_has_an_entry_per_row_and_null_for_nan_even_if_packing_is_asked_for():
    answer = json.loads(encode_scores("m", "1", SCORES, Request(ROWS, None, True), Encoding.JSON))
    assert answer == {"model": "m", "version": "1", "outputs": {"score": [0.5, None], "items": [[], [[0, 2], [1, 3]]]}}
    jsonschema.validate(answer, response_schema(MODEL))


def test_picked_outputs_are_packed_row_major_with_their_shape():
    answer = msgpack.unpackb(encode_scores("m", "1", SCORES, Request(ROWS, ("items",), True), Encoding.MSGPACK))
    values = {"dtype": "int64", "shape": [2, 2], "data": np.array([0, 2, 1, 3], "<i8").tobytes()}
    assert answer["outputs"] == {"items": {"values": values, "lengths": [0, 2]}}


@pytest.mark.parametrize(("encoding", "load"), [(Encoding.JSON, json.loads), (Encoding.MSGPACK, msgpack.unpackb)])
def test_an_error_survives_text_that_is_not_unicode(encoding, load):
    answer = load(encode_error(InvalidRequest("bad \ud800", "a.\udfff"), encoding))
    assert answer == {"error": "bad \\ud800", "code": "invalid_request", "path": "a.\\udfff"}
    jsonschema.validate(answer, ERROR_SCHEMA)
    assert "path" not in load(encode_error(InvalidRequest("bad"), encoding))


@pytest.mark.parametrize("ids", [3, 13])
def test_the_example_fits_a_model_whose_rows_cannot_be_padded(ids):
    sparse = (SparseFeature("a", 1, min_length=1, max_length=2), SparseFeature("b", 2, max_length=3))
    signature = Signature(sparse, (), MODEL.outputs, Shapes(3, 3, (IdCount("kjt", (0, 1), ids, ids),), False))
    rows = Decoder(signature, Limits()).decode_document(example_request(signature)).rows
    assert (len(rows), len(rows.values)) == (3, ids)
    jsonschema.Draft202012Validator.check_schema(request_schema(signature, Limits()))
