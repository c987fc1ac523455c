import random
from contextlib import suppress

import jsonschema
import msgspec
import numpy as np
import pytest

from serrate.errors import RequestError
from serrate.wire.decode import Decoder
from serrate.wire.encode import encode_error
from serrate.wire.request import Encoding, Limits
from serrate.wire.schema import example_request, request_schema
from tests.wire.spellings import Speller, encoded, meaning, packed, random_case

SEEDS = range(150)
ODDITIES = [
    *(None, True, False, 0, 1, 2, -1, 50, 2**31, 2**63, -(2**63), 2**64 - 1, 0.0, 1.0, 1.5, 7e4, 3.4e38, 1e39),
    *("", "1", "1e1", "x", [], [0], [1, 2], [[1]], [None], [True], [0] * 4, {}, {"values": [1]}, {"keys": []}),
    *({"values": [1], "weights": [2.0]}, {"values": [], "lengths": []}, {"values": [1, 1], "lengths": [0]}),
]
ODD_IN = {
    Encoding.JSON: [2**64, 10**400, {"dtype": "int64", "data": "AAAAAAAAAAA="}],
    Encoding.MSGPACK: [
        *(float("nan"), float("inf"), b"", b"\1" * 8, {1: 2}, msgspec.msgpack.Ext(1, b"x"), "float32", "uint64"),
        *(packed([1], "int64"), packed([1], "bool"), packed([1.5], "float16"), packed([[1]], "int8", shaped=True)),
        packed([2**63 - 1, 2**63 - 1, 2], "int64"),
        {"dtype": "int64", "data": b"", "shape": [2**40, 0]},
    ],
}
FIELDS = ["values", "lengths", "offsets", "weights", "dtype", "data", "shape", "rows", "outputs", "packed", "shared"]


def mutated(rng, node, oddities, names):
    """`node` with one thing in it replaced, dropped or added."""
    if not isinstance(node, dict | list) or not node or rng.random() < 0.08:
        return node + rng.choice([-1, 1]) if type(node) is int and abs(node) < 2**62 else rng.choice(oddities)
    node = node.copy()
    key = rng.choice(list(node)) if isinstance(node, dict) else rng.randrange(len(node))
    action = rng.random()
    if action < 0.08:
        del node[key]
    elif action < 0.16 and isinstance(node, dict):
        node[rng.choice(rng.choice([FIELDS, names]))] = rng.choice([node[key], rng.choice(oddities)])
    elif action < 0.16:
        node.append(node[key])
    else:
        node[key] = mutated(rng, node[key], oddities, names) if action < 0.85 else rng.choice(oddities)
    return node


def outcome(signature, decode, *arguments):
    try:
        request = decode(*arguments)
    except RequestError as error:
        return [encode_error(error, encoding) for encoding in Encoding]
    return meaning(request.rows, signature), request.rows.shared, request.outputs, request.packed


@pytest.mark.parametrize("encoding", Encoding)
def test_every_spelling_gives_the_same_rows(encoding):
    for seed in SEEDS:
        rng = random.Random(seed)
        signature, rows, shared = random_case(rng)
        decoder = Decoder(signature, Limits())
        for rare in (False, True, True, True):
            document = Speller(rng, signature, encoding, rare).request(rows, shared)
            for request in (decoder.decode(encoded(document, encoding), encoding), decoder.decode_document(document)):
                assert meaning(request.rows, signature) == rows, seed
                assert request.rows.shared == shared


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("encoding", Encoding)
def test_both_readers_agree_on_damaged_requests_and_raise_only_request_errors(encoding, native):
    refused = []
    for seed in SEEDS:
        rng = random.Random(seed)
        signature, rows, shared = random_case(rng)
        decoder = Decoder(signature, Limits(), native=native)
        for attempt in range(20):
            document = Speller(rng, signature, encoding, rare=attempt % 4 == 0).request(rows, shared)
            document = mutated(rng, document, ODDITIES + ODD_IN[encoding], list(rows[0]))
            found = outcome(signature, decoder.decode, encoded(document, encoding), encoding)
            assert found == outcome(signature, decoder.decode_document, document), (seed, document)
            refused.append(isinstance(found, list))
    assert 0.05 < sum(refused) / len(refused) < 0.95


def with_arrays(rng, node):
    """Packed arrays, and some lists, as NumPy's: some with gaps between their items, or in the other byte order."""
    if isinstance(node, dict) and isinstance(node.get("data"), bytes):
        with suppress(KeyError, TypeError, ValueError):
            return oddly_held(rng, np.frombuffer(node["data"], node["dtype"]).reshape(node.get("shape") or -1))
    if isinstance(node, list) and node and {type(item) for item in node} in ({int}, {float}) and rng.random() < 0.5:
        return oddly_held(rng, np.array(node))
    if isinstance(node, dict):
        return {key: with_arrays(rng, item) for key, item in node.items()}
    return [with_arrays(rng, item) for item in node] if isinstance(node, list) else node


def oddly_held(rng, array):
    if not array.size:
        return array
    return rng.choice([array] * 8 + [array.repeat(2, 0)[::2], array.astype(array.dtype.newbyteorder())])


def test_python_objects_and_arrays_mean_the_same_to_both_readers():
    taken = []
    for seed in SEEDS:
        rng = random.Random(seed)
        signature, rows, shared = random_case(rng)
        decoder = Decoder(signature, Limits())
        for attempt in range(10):
            document = Speller(rng, signature, Encoding.MSGPACK, rare=False).request(rows, shared)
            if attempt % 2:
                document = mutated(rng, document, ODDITIES + ODD_IN[Encoding.MSGPACK], list(rows[0]))
            document = with_arrays(rng, document)
            found = outcome(signature, decoder.decode_objects, document)
            assert found == outcome(signature, decoder.decode_document, document), (seed, document)
            taken.append(bool(decoder.native.read_objects(document)))
    assert sum(taken) > len(taken) / 5


@pytest.mark.parametrize("encoding", Encoding)
def test_damaged_bytes_give_sound_rows_or_a_request_error(encoding):
    refused = []
    for seed in SEEDS:
        rng = random.Random(seed)
        signature, rows, shared = random_case(rng)
        decoder = Decoder(signature, Limits())
        body = encoded(Speller(rng, signature, encoding, rare=seed % 2).request(rows, shared), encoding)
        for _ in range(20):
            at = rng.randrange(len(body))
            damaged = body[:at] + rng.randbytes(rng.choice([0, 1, 1, 9])) + body[at + rng.choice([1, 1, 10**6]) :]
            refused.append(isinstance(outcome(signature, decoder.decode, damaged, encoding), list))
    assert 0.5 < sum(refused) / len(refused) < 1


def test_the_schema_admits_every_spelling_and_the_example_works():
    for seed in range(40):
        rng = random.Random(seed)
        signature, rows, shared = random_case(rng)
        validator = jsonschema.Draft202012Validator(request_schema(signature, Limits()))
        document = Speller(rng, signature, Encoding.JSON, rare=True).request(rows, shared)
        if not any(feature.dtype == "int32" and feature.ids is None for feature in signature.sparse):
            validator.validate(document)  # a negative int32 spelled as an unsigned hash is outside the schema
        example = example_request(signature)
        validator.validate(example)
        assert not validator.is_valid(example | {"inputs": {}})
        assert len(Decoder(signature, Limits()).decode(encoded(example, Encoding.JSON), Encoding.JSON).rows) == 1
