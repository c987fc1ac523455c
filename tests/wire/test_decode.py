import json
import tracemalloc

import numpy as np
import pytest

from serrate.core.rules import UnknownFeatures
from serrate.core.signature import DenseFeature, Output, Signature, SparseFeature
from serrate.errors import IdOutOfRange, InvalidRequest, MalformedBody, MissingFeature, TooLarge, UnknownFeature
from serrate.wire.decode import Decoder
from serrate.wire.request import Encoding, Limits
from tests.wire.spellings import encoded, meaning, packed

MODEL = Signature(
    (
        SparseFeature("movie", 100, max_length=3, kjt="kjt"),
        SparseFeature("history", 1000, kjt="kjt", pooled_once=True),
        SparseFeature("tags", weighted=True, dtype="int32"),
    ),
    (DenseFeature("dense", (2,)),),
    (Output("click"), Output("buy")),
)
WIDE = Signature(tuple(SparseFeature(f"f{f}", 10) for f in range(300)))
DENSE = {"dense": [0.5, 1]}
VARIABLE = {
    "keys": ["history", "movie"],
    "values": [7, 8, 1, 2],
    "lengths": [2, 1, 1],
    "stride_per_key_per_rank": [[1], [2]],
    "inverse_indices": [[0, 0, 0], [1, 0, 1]],
}


def decode(document, signature=MODEL, encoding=Encoding.MSGPACK, **limits):
    body = document if isinstance(document, bytes) else encoded(document, encoding)
    return Decoder(signature, Limits(**limits)).decode(body, encoding)


def row(**features):
    return {"instances": [DENSE, DENSE | features]}


def columns(**features):
    return {"shared": DENSE, "inputs": features}


def history(**fields):
    return columns(history=fields)


@pytest.mark.parametrize(
    ("document", "kind", "path", "says"),
    [
        ([], InvalidRequest, None, "a request is an object"),
        ({}, InvalidRequest, None, "exactly one"),
        ({"instance": []}, InvalidRequest, "instance", "did you mean 'instances'"),
        ({"instances": [3]}, InvalidRequest, "instances[0]", "a row is an object"),
        (columns(), InvalidRequest, "rows", "number of rows"),
        (row() | {"rows": 3}, InvalidRequest, "instances", "'rows' gives 3"),
        (row() | {"rows": True}, InvalidRequest, "rows", "not true"),
        (row() | {"outputs": ["buy", "clik"]}, InvalidRequest, "outputs[1]", "did you mean 'click'"),
        (row(movie=None) | {"shared": {"movie": 1}}, InvalidRequest, "instances[1].movie", "shared.movie"),
        (row(moive=1), UnknownFeature, "instances[1].moive", "did you mean 'movie'"),
        (row(**{"a\nb": 1}), UnknownFeature, "instances[1].'a\\nb'", "'a\\nb'"),
        ({"instances": [DENSE, {}]}, MissingFeature, "instances[1].dense", "required"),
        ({"inputs": {"movie": [1]}}, MissingFeature, "inputs.dense", "required"),
        (row(dense=None), MissingFeature, "instances[1].dense", "required"),
        (row(dense=[1]), InvalidRequest, "instances[1].dense", "shape [2]"),
        (row(dense=[1, True]), InvalidRequest, "instances[1].dense[1]", "found true"),
        (row(dense=[1, 1e39]), InvalidRequest, "instances[1].dense[1]", "finite float32"),
        ({"inputs": {"dense": packed([0, 0, np.nan, 0], "float32")}}, InvalidRequest, "inputs.dense[1][0]", "nan"),
        ({"inputs": {"dense": packed([0, 0, 0], "float32")}}, InvalidRequest, "inputs.dense", "shape [3]"),
        (row(movie=100), IdOutOfRange, "instances[1].movie", "ids 0 to 99"),
        (row(history=[1, -1]), IdOutOfRange, "instances[1].history[1]", "id -1 "),
        (row(history=[2**63 + 5]), IdOutOfRange, "instances[1].history[0]", str(2**63 + 5)),
        (row(tags={"values": [2**31]}), IdOutOfRange, "instances[1].tags.values[0]", "2147483647"),
        (row() | {"shared": {"movie": [1, 100]}}, IdOutOfRange, "shared.movie[1]", "id 100"),
        (columns(movie=packed([1, 100], "int32")), IdOutOfRange, "inputs.movie[1]", "id 100"),
        (row(movie=[1] * 4), InvalidRequest, "instances[1].movie", "at most 3"),
        (row(movie=[1, True]), InvalidRequest, "instances[1].movie[1]", "found true"),
        (row(movie=[1.5]), InvalidRequest, "instances[1].movie[0]", "found 1.5"),
        (row(movie=[2.0**53]), InvalidRequest, "instances[1].movie[0]", "below 2^53"),
        (row(movie="1e1"), InvalidRequest, "instances[1].movie", "'1e1'"),
        (row(movie=str(2**64)), InvalidRequest, "instances[1].movie", "64 bits"),
        (row(movie={"values": [1], "weights": [1]}), InvalidRequest, "instances[1].movie.weights", "no weights"),
        (row(tags={"values": [1], "weights": []}), InvalidRequest, "instances[1].tags.weights", "0 weights for 1"),
        (row(tags={"values": [1], "weights": [np.inf]}), InvalidRequest, "instances[1].tags.weights[0]", "finite"),
        (columns(movie=[1], history=[1, 2]), InvalidRequest, "inputs.history", "has 2 rows"),
        (columns(movie=packed([1], "int8"), tags=packed([1, 2], "int8")), InvalidRequest, "inputs.tags", "has 2 rows"),
        (history(values=[1]), InvalidRequest, "inputs.history", "'lengths' or 'offsets'"),
        (history(values=[1, 2], lengths=[1]), InvalidRequest, "inputs.history.lengths", "there are 2"),
        (history(values=[1, 2, 3], lengths=[0]), InvalidRequest, "inputs.history.lengths", "there are 3"),
        (history(values=[1], lengths=[1, -1, 1]), InvalidRequest, "inputs.history.lengths[1]", "found -1"),
        (history(values=[], lengths=[2**62] * 4), InvalidRequest, "inputs.history.lengths[0]", "0 to 0"),
        (history(values=[1, 2], offsets=[1, 2]), InvalidRequest, "inputs.history.offsets", "start at 0"),
        (history(values=[1, 2], offsets=[0, 2, 1, 2]), InvalidRequest, "inputs.history.offsets[2]", "never fall"),
        (history(values=[1, 2], offsets=[1], lengths=[2]), InvalidRequest, "inputs.history.lengths[0]", "past the"),
        (history(values=[-1, -2], offsets=[1], lengths=[1]), IdOutOfRange, "inputs.history.values[1]", "id -2"),
        (history(dtype="int64", data=bytes(9)), InvalidRequest, "inputs.history.data", "9 bytes"),
        (history(dtype="O", data=bytes(8)), InvalidRequest, "inputs.history.dtype", "'O'"),
        (history(dtype="int8", data=bytes(8), shape=[3]), InvalidRequest, "inputs.history.shape", "8 values"),
        (
            columns(movie={"values": [1, 2], "lengths": [1]}, history={"values": [1], "lengths": [2]}),
            InvalidRequest,
            "inputs.movie.lengths",
            "there are 2",
        ),
        (columns(kjt=VARIABLE | {"keys": ["movie"] * 2}), InvalidRequest, "inputs.kjt.keys[1]", "twice"),
        (columns(kjt=VARIABLE | {"keys": ["movie", "tags"]}), UnknownFeature, "inputs.kjt.keys[1]", "no key 'tags'"),
        (columns(kjt=VARIABLE | {"values": [7, 8, 1, 500]}), IdOutOfRange, "inputs.kjt.values[3]", "'movie'"),
        (columns(kjt=VARIABLE | {"offsets": [0, 1, 2, 4]}), InvalidRequest, "inputs.kjt.offsets", "must agree"),
        (columns(kjt=VARIABLE | {"inverse_indices": None}), InvalidRequest, "inputs.kjt", "'inverse_indices'"),
        (
            columns(kjt=VARIABLE | {"inverse_indices": [[0], [2]]}),
            InvalidRequest,
            "inputs.kjt.inverse_indices[1][0]",
            "0 to 1",
        ),
        (columns(kjt=VARIABLE, movie=[1, 2, 3]), InvalidRequest, "inputs.movie", "inputs.kjt"),
        (b"\x81\x82\xa1a\x01\xa1a\x02\x01", MalformedBody, None, "as a key"),
        (b"", MalformedBody, None, "empty"),
        (encoded(row(), Encoding.MSGPACK)[:-1], MalformedBody, None, "msgpack"),
        (b"\x91" * 40 + b"\0", TooLarge, None, "32 levels"),
        pytest.param(b"\x91" * 100_000, TooLarge, None, "32 levels", id="endless nesting"),
        (
            {"shared": DENSE | {"history": [1] * 99}, "inputs": {}, "rows": 10**5, "explain": True},
            TooLarge,
            "explain",
            "fewer rows",
        ),
        (columns() | {"rows": 10**10}, TooLarge, None, "limit is 100000"),
    ],
)
def test_a_mistake_is_named_with_its_place(document, kind, path, says):
    with pytest.raises(kind) as caught:
        decode(document)
    assert caught.value.path == path
    assert says in str(caught.value)


@pytest.mark.parametrize(
    ("feature", "good", "bad", "kind"),
    [
        (DenseFeature("x", dtype="float16"), 65504, 65520, InvalidRequest),
        (DenseFeature("x", dtype="bfloat16"), 2.0**127, 3.4e38, InvalidRequest),
        (DenseFeature("x", dtype="int8"), -128, 128, InvalidRequest),
        (DenseFeature("x", dtype="int64"), 2**62 + 1, 0.5, InvalidRequest),
        (DenseFeature("x", dtype="bool"), True, 2, InvalidRequest),
        (DenseFeature("x", dtype="int32", ids=5), 4, 2**32 + 1, IdOutOfRange),
    ],
)
def test_a_dense_value_must_fit_its_dtype_and_table(feature, good, bad, kind):
    signature = Signature(dense=(feature,))
    assert decode({"inputs": {"x": [good]}}, signature).rows.dense[0].tolist() == [good]
    with pytest.raises(kind) as caught:
        decode({"inputs": {"x": [good, bad]}}, signature)
    assert caught.value.path == "inputs.x[1]"


def test_a_feature_with_a_least_length_can_be_left_out_only_of_no_rows():
    signature = Signature((SparseFeature("x", min_length=1),))
    assert len(decode({"instances": []}, signature).rows) == 0
    with pytest.raises(InvalidRequest, match="at least 1") as caught:
        decode({"instances": [{"x": 1}, {}]}, signature)
    assert caught.value.path == "instances[1].x"


@pytest.mark.parametrize("document", [{"instances": []}, {"inputs": {"movie": []}}, columns() | {"rows": 0}])
def test_zero_rows_are_a_request(document):
    assert meaning(decode(document).rows, MODEL) == []


def test_shared_features_and_variable_batches_are_not_expanded():
    rows = decode({"shared": DENSE | {"history": [7, 8]}, "inputs": {"movie": [2, 1, 2]}}).rows
    variable = decode(columns(kjt=VARIABLE)).rows
    assert meaning(rows, MODEL) == meaning(variable, MODEL)
    assert (sorted(rows.values), sorted(variable.values)) == ([1, 2, 2, 7, 8], [1, 2, 7, 8])


def test_holes_and_the_padding_of_an_empty_kjt_are_not_read():
    holes = {"values": ["?", 5, None], "weights": [np.nan, 2, "?"], "offsets": [1, 3], "lengths": [1]}
    rows = decode(columns(tags=holes, kjt={"keys": ["movie"], "values": [-1, -1], "lengths": [0]})).rows
    assert meaning(rows, MODEL) == [DENSE | {"movie": ([], []), "history": ([], []), "tags": ([5], [2.0])}]


def test_ids_count_as_often_as_they_are_looked_up():
    assert len(decode({"shared": DENSE | {"history": [1] * 3}, "instances": [{}] * 5}, max_ids=10).rows) == 5
    with pytest.raises(TooLarge, match="15 ids"):
        decode({"shared": DENSE | {"movie": [1] * 3}, "instances": [{}] * 5}, max_ids=10)


@pytest.mark.parametrize(
    ("signature", "document", "encoding"),
    [
        (MODEL, history(values=[0] * 10_000, offsets=[0] * 5000, lengths=[10_000] * 5000), Encoding.MSGPACK),
        (WIDE, {"instances": [{}] * 200_000}, Encoding.JSON),
        (WIDE, {"instances": [{}] * 200_000}, Encoding.MSGPACK),
        (WIDE, {"inputs": {}, "rows": 50_000}, Encoding.JSON),
        (
            Signature(dense=(DenseFeature("x", (1000,)),)),
            {"shared": {"x": [0] * 1000}, "inputs": {}, "rows": 50_000},
            Encoding.JSON,
        ),
    ],
)
def test_a_small_body_is_refused_before_it_grows_into_huge_work(signature, document, encoding):
    decoder, body = Decoder(signature, Limits(max_ids=2_000_000)), encoded(document, encoding)
    tracemalloc.start()
    try:
        with pytest.raises(TooLarge):
            decoder.decode(body, encoding)
        assert tracemalloc.get_traced_memory()[1] < 8_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("padding", [0, 2**17])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    ("document", "path"),
    [
        (lambda x: row(dense=[1, x]), "instances[1].dense[1]"),
        (lambda x: {"outputs": ["NaN,]", '"['], "shared": {"dense": [x, x]}}, "shared.dense[0]"),
        (lambda x: columns(tags=[[1, 2], 3, None, {"values": [1], "weights": [x]}]), "inputs.tags[3].weights[0]"),
        (lambda x: row() | {"rows": x}, "rows"),
    ],
)
def test_nan_and_infinity_in_json_are_named_with_their_place(document, path, value, padding):
    with pytest.raises(MalformedBody) as caught:
        decode(json.dumps(document(value)).encode() + b" " * padding, encoding=Encoding.JSON)
    assert caught.value.path == path
    assert f"{path} is {json.dumps(value)}," in str(caught.value)


def test_a_low_limit_on_depth_holds_for_valid_requests_too():
    with pytest.raises(TooLarge):
        decode(row(), max_depth=3)
    assert len(decode(row(), max_depth=4).rows) == 2


def test_options_are_read_and_a_byte_order_mark_is_skipped():
    body = b"\xef\xbb\xbf" + encoded(row() | {"outputs": ["buy", "buy"], "packed": True}, Encoding.JSON)
    request = decode(body, encoding=Encoding.JSON)
    assert (request.outputs, request.packed) == (("buy",), True)


@pytest.mark.parametrize("name", ['a"b', "a\\b", "a\nb", "", "values", "class"])
def test_a_feature_can_have_any_name(name):
    rows = decode({"instances": [{name: 4}]}, Signature((SparseFeature(name),)), Encoding.JSON).rows
    assert rows.values.tolist() == [4]


@pytest.mark.parametrize("encoding", Encoding)
@pytest.mark.parametrize(
    ("document", "path"),
    [
        (row(movie=1, MOVIE=2), "instances[1].movie"),
        (columns(movie=[1], MOVIE=[2]), "inputs.movie"),
        (columns(movie=None, MOVIE=[2]), "inputs.movie"),
        (history(values=[1], lengths=[1], LENGTHS=[1]), "inputs.history.lengths"),
        (
            columns(kjt=VARIABLE | {"keys": ["movie", "history"]}, KJT={"keys": [], "values": [], "lengths": []}),
            "inputs.kjt",
        ),
        (row() | {"INSTANCES": [DENSE]}, "instances"),
        (row() | {"top_k": 1, "TOP_K": None}, "top_k"),
        (row(ignored=1, IGNORED=1), "instances[1].ignored"),
        (row(ignored=[{"a1": 1, "A1": 2}]), "instances[1].ignored[0].a1"),
    ],
)
def test_a_repeated_key_is_refused_by_name(document, path, encoding):
    key = path.rpartition(".")[2]
    body = encoded(document, encoding).replace(key.upper().encode(), key.encode())
    with pytest.raises(InvalidRequest, match=f"the key '{key}' is repeated") as caught:
        Decoder(MODEL, Limits(), unknown_features=UnknownFeatures.IGNORE).decode(body, encoding)
    assert caught.value.path == path


def test_a_document_may_hold_numpy_arrays_which_are_copied():
    dense = np.asfortranarray(np.array([[1, 2], [3, 4]], np.float32))
    inputs = {"dense": dense, "movie": np.array([[1, 2], [3, 4]]), "tags": [np.int32(5), np.array([6, 7])]}
    rows = Decoder(MODEL, Limits()).decode_document({"inputs": inputs, "shared": {"history": np.array([9])}}).rows
    dense[:] = 0
    assert meaning(rows, MODEL) == [
        {"dense": [1, 2], "movie": ([1, 2], [1, 1]), "history": ([9], [1]), "tags": ([5], [1])},
        {"dense": [3, 4], "movie": ([3, 4], [1, 1]), "history": ([9], [1]), "tags": ([6, 7], [1, 1])},
    ]


@pytest.mark.parametrize("dtypes", [("int32", "int32"), ("uint64", "uint64"), ("int32", "int64"), ("float32", "uint8")])
def test_packed_ids_may_have_any_numeric_dtype(dtypes):
    rows = decode(columns(movie=packed([1, 2], dtypes[0]), history=packed([3, 4], dtypes[1], shaped=True))).rows
    assert [(found["movie"][0], found["history"][0]) for found in meaning(rows, MODEL)] == [([1], [3]), ([2], [4])]
