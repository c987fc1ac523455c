"""A body that is past a limit is refused before anything of its size is built."""

import json
import random
import tracemalloc

import msgpack
import pytest

from serrate.core.rules import FeatureRules
from serrate.core.signature import DenseFeature, Output, Signature, SparseFeature
from serrate.errors import InvalidRequest, MalformedBody, TooLarge, UnknownFeature
from serrate.wire import skim, survey
from serrate.wire.decode import Decoder
from serrate.wire.oip.request import decode_request
from serrate.wire.oip.tensors import Tensors
from serrate.wire.request import Encoding, Limits
from tests.wire.spellings import Speller, encoded, escaped, meaning, random_case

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
    monkeypatch.setattr(survey, "SPARE", 100)
    monkeypatch.setattr(skim, "HARMLESS_BYTES", 0)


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


@pytest.mark.parametrize("encoding", Encoding)
@pytest.mark.parametrize(
    ("document", "kind", "says"),
    [
        ({"instances": [{}] * MANY}, TooLarge, "rows or more"),
        (column(LISTS), TooLarge, "rows or more"),
        (column(ZEROS, "x"), TooLarge, "rows or more"),
        (column({"values": [], "lengths": ZEROS}), TooLarge, "rows or more"),
        (column({"values": [], "offsets": ZEROS}), TooLarge, "limit is"),
        (column({"values": ZEROS, "lengths": [MANY]}), TooLarge, "ids or more"),
        (kjt(lengths=ZEROS), TooLarge, "limit is"),
        (kjt(inverse_indices=[ZEROS]), TooLarge, "limit is"),
        ({"instances": [{"f": ZEROS}]}, TooLarge, "ids or more"),
        ({"shared": {"f": ZEROS}}, TooLarge, "ids or more"),
        ({"instances": [{"f": LISTS}]}, TooLarge, "lists, objects and keys"),
        ({"instances": [{"unknown": LISTS}]}, TooLarge, "lists, objects and keys"),
        ({"instances": [{"f": [[]] * 10, "x": "1" * 1000}] * 100}, TooLarge, "lists, objects and keys"),
        ({"instances": [KEYS]}, TooLarge, "lists, objects and keys"),
        ({"outputs": LISTS}, TooLarge, "lists, objects and keys"),
        (LISTS, TooLarge, "lists, objects and keys"),
        (column(KEYS), TooLarge, "keys outside its rows"),
        ({"input": LISTS}, InvalidRequest, "did you mean 'inputs'"),
        (column(LISTS, "g"), UnknownFeature, "no feature 'g'"),
        ({"shared": KEYS}, UnknownFeature, "no feature '0'"),
    ],
)
def test_a_count_past_its_limit_ends_the_reading(document, kind, says, encoding):
    error = refusal(Decoder(MODEL, LIMITS, RULES).decode, encoded(document, encoding), encoding)
    assert (type(error), says in str(error)) == (kind, True), error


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
def test_a_packed_array_is_measured_before_it_is_widened(document):
    assert type(refusal(Decoder(MODEL, LIMITS, RULES).decode, encoded(document, MSGPACK), MSGPACK)) is TooLarge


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
        assert type(refusal(Decoder(MODEL, LIMITS).decode, body[:end], encoding)) is MalformedBody


@pytest.mark.parametrize("encoding", Encoding)
@pytest.mark.parametrize("harmless_bytes", [0, 2**20])
def test_every_spelling_passes_at_the_limit_on_rows(encoding, harmless_bytes, monkeypatch):
    monkeypatch.setattr(skim, "HARMLESS_BYTES", harmless_bytes)
    monkeypatch.setattr(survey, "SMALL_BODY", 0)
    for seed in range(100):
        rng = random.Random(seed)
        signature, rows, shared = random_case(rng)
        body = encoded(Speller(rng, signature, encoding, rare=True).request(rows, shared), encoding)
        decoder = Decoder(signature, Limits(max_rows=len(rows)), native=False)
        assert meaning(decoder.decode(body, encoding).rows, signature) == rows, seed


def random_tree(rng, depth):
    """A value, its nodes and its scalars."""
    if not depth:
        return rng.choice([None, True, -200, 7, 2**20, 2**40, 0.5, "".join(rng.choices('\\"[]{},:é', k=40))]), 0, 1
    values, nodes, scalars = zip(
        *(random_tree(rng, rng.randrange(depth)) for _ in range(rng.randint(1, 20))), strict=True
    )
    if rng.random() < 0.5:
        return list(values), 1 + sum(nodes), sum(scalars)
    return {f'"{at}\\': value for at, value in enumerate(values)}, 1 + len(values) + sum(nodes), sum(scalars)


def keys_in(tree):
    if isinstance(tree, dict):
        return len(tree) + keys_in(list(tree.values()))
    return sum(map(keys_in, tree)) if isinstance(tree, list) else 0


def test_cursors_count_exactly_wherever_their_steps_end(monkeypatch):
    for seed in range(60):
        rng = random.Random(seed)
        monkeypatch.setattr(skim, "STEP", rng.randint(50, 200))
        tree, nodes, scalars = random_tree(rng, 3)
        document = {"first": tree, "second": 1}
        for cursor in (skim.JsonCursor(escaped(rng, document)), skim.MsgpackCursor(msgpack.packb(document))):
            assert cursor.at_object()
            found = {key: list(cursor.counts()) for key in cursor.keys()}  # noqa: SIM118
            assert list(found) == list(document)
            assert found["first"][-1] == (len(tree) * isinstance(tree, list), nodes, keys_in(tree), scalars), seed
