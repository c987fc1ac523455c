"""A body that is past a limit is refused before anything of its size is built."""

import json
import random
import tracemalloc

import pytest

from serrate.core.rules import FeatureRules
from serrate.core.signature import DenseFeature, Output, Signature, SparseFeature
from serrate.errors import CutShort, InvalidRequest, MalformedBody, TooLarge, UnknownFeature
from serrate.wire import parse, spec
from serrate.wire.decode import Decoder
from serrate.wire.oip.request import decode_request
from serrate.wire.request import Encoding, Limits
from serrate.wire.tensors import Tensors
from tests.wire.spellings import Speller, encoded, meaning, random_case

JSON, MSGPACK = Encoding
MODEL = Signature(
    (SparseFeature("f", 10, weighted=True, kjt="kjt"),),
    (DenseFeature("x", (1,)), DenseFeature("padded", (2,), "int64")),
    (Output("a"),),
)
RULES = {"padded": FeatureRules(pad="left", keep="last")}
LIMITS, MANY = Limits(max_rows=100, max_ids=1000), 500_000
ZEROS, LISTS, BYTES = [0] * MANY, [[]] * MANY, {"dtype": "int8", "data": bytes(MANY)}
KEYS = dict.fromkeys(map(str, range(MANY // 10)))


@pytest.fixture(autouse=True)
def _little_to_spare(monkeypatch):
    monkeypatch.setattr(spec, "HARMLESS_CELLS", 100)
    monkeypatch.setattr(parse, "HARMLESS_CELLS", 100)


def refusal(decode, *arguments):
    """It may take less memory than a pointer for each of the `MANY`."""
    tracemalloc.start()
    try:
        with pytest.raises((TooLarge, InvalidRequest, MalformedBody, UnknownFeature)) as caught:
            decode(*arguments)
        assert tracemalloc.get_traced_memory()[1] < 6 * MANY
    finally:
        tracemalloc.stop()
    return caught.value


def column(value, name="f"):
    return {"inputs": {name: value}}


def kjt(**fields):
    return column({"keys": ["f"], "values": [1], "lengths": [1]} | fields, "kjt")


@pytest.mark.parametrize(("encoding", "native"), [(JSON, True), (MSGPACK, True), (JSON, False)])
@pytest.mark.parametrize(
    ("document", "says"),
    [
        ({"instances": [{}] * MANY}, "rows or more"),
        (column(LISTS), "rows or more"),
        (column(ZEROS, "x"), "rows or more"),
        (column({"values": [], "lengths": ZEROS}), "values"),
        (column({"values": [], "offsets": ZEROS}), "values"),
        (column({"values": ZEROS, "lengths": [MANY]}), "ids or more"),
        (kjt(lengths=ZEROS), "values"),
        (kjt(inverse_indices=[ZEROS]), "values"),
        ({"instances": [{"f": ZEROS}]}, "ids or more"),
        ({"shared": {"f": ZEROS}}, "ids or more"),
        ({"instances": [{"f": LISTS}]}, "ids or more"),
        ({"instances": [{"unknown": LISTS}]}, "lists and objects"),
        ({"outputs": LISTS}, "lists and objects"),
        (LISTS, "lists and objects"),
        ({"input": LISTS}, "lists and objects"),
        (column(LISTS, "g"), "lists and objects"),
    ],
)
def test_a_count_past_its_limit_ends_the_reading(document, says, encoding, native):
    """Python's own parser is not told what it counts, so it can only say that there is too much."""
    error = refusal(Decoder(MODEL, LIMITS, RULES, native).decode, encoded(document, encoding), encoding)
    assert (type(error), (says if native else "the body has over") in str(error)) == (TooLarge, True), error


@pytest.mark.parametrize("document", [{"instances": [KEYS]}, column(KEYS), {"shared": KEYS}])
def test_a_flood_of_keys_is_refused_unread(document):
    assert type(refusal(Decoder(MODEL, LIMITS, RULES).decode, encoded(document, JSON), JSON)) is TooLarge


@pytest.mark.parametrize(
    "document",
    [
        *(column(BYTES, name) for name in ("f", "x", "padded")),
        *(column(BYTES | {"shape": [1, MANY]}, name) for name in ("f", "padded")),
        *({"instances": [{name: BYTES}]} for name in ("f", "padded")),
        *(column({"values": [], field: BYTES}, name) for field in ("lengths", "offsets") for name in ("f", "padded")),
        *(kjt(**{field: BYTES}) for field in ("values", "lengths", "inverse_indices")),
        *(kjt(**{field: [BYTES]}) for field in ("stride_per_key_per_rank", "inverse_indices")),
        column({"values": BYTES, "lengths": [1], "offsets": [0]}),
        {"shared": {"f": {"values": BYTES, "weights": BYTES}}, "instances": [{}]},
    ],
)
@pytest.mark.parametrize("native", [True, False])
def test_a_packed_array_is_measured_before_it_is_widened(document, native):
    assert type(refusal(Decoder(MODEL, LIMITS, RULES, native).decode, encoded(document, MSGPACK), MSGPACK)) is TooLarge


@pytest.mark.parametrize(
    ("tensor", "binary"),
    [
        ({"name": "f", "shape": [MANY], "data": ZEROS}, b""),
        ({"name": "f", "shape": [1], "data": LISTS}, b""),
        ({"name": "f", "shape": ZEROS}, b""),
        *(
            ({"name": name, "shape": shape, "parameters": {"binary_data_size": MANY}}, bytes(MANY))
            for name, shape in [("f", [MANY]), ("f", [1, MANY]), ("f_lengths", [MANY]), ("padded", [1, MANY])]
        ),
    ],
    ids=range(7),
)
def test_open_inference_has_the_same_limits(tensor, binary):
    head = json.dumps({"inputs": [tensor | {"datatype": "INT8"}]}).encode()
    arguments = Tensors(MODEL, RULES), Decoder(MODEL, LIMITS, RULES), b"%d" % len(head), head + binary
    assert type(refusal(decode_request, *arguments)) is TooLarge


@pytest.mark.parametrize("encoding", Encoding)
def test_a_large_body_that_is_cut_short_is_malformed(encoding):
    body = encoded({"instances": [{"f": ["1" * 1000] * 100}]}, encoding)
    for end in (-1, -4, -500):
        assert type(refusal(Decoder(MODEL, LIMITS).decode, body[:end], encoding)) is CutShort


@pytest.mark.parametrize("encoding", Encoding)
def test_every_spelling_passes_at_the_limit_on_rows(encoding):
    for seed in range(100):
        rng = random.Random(seed)
        signature, rows, shared = random_case(rng)
        body = encoded(Speller(rng, signature, encoding, rare=True).request(rows, shared), encoding)
        decoder = Decoder(signature, Limits(max_rows=len(rows)), native=False)
        assert meaning(decoder.decode(body, encoding).rows, signature) == rows, seed


def test_the_extension_counts_lists_where_single_values_belong():
    body = b'{"inputs": {"f": [[[%b[]]]]}}' % (b"[]," * 2**20)
    with pytest.raises(TooLarge, match="where single values belong"):
        Decoder(MODEL, Limits(), RULES).decode(body, JSON)
