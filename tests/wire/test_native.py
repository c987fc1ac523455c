"""The C++ reader against the Python one. `test_properties.py` and `test_fuzz.py` have more, on damaged requests."""

import json
import random
import struct

import numpy as np
import pytest

from serrate.core import extension
from serrate.core.signature import DenseFeature, Output, Signature, SparseFeature
from serrate.errors import MalformedBody
from serrate.wire.decode import Decoder
from serrate.wire.request import Encoding, Limits
from tests.wire.spellings import Speller, encoded, escaped, meaning, packed, random_case
from tests.wire.test_properties import outcome

NUMBERS = Signature((SparseFeature("id"),), (DenseFeature("x", (), "float64"),), (Output("a"),))


def reader_for(signature):
    return Decoder(signature, Limits())


def row_of(id_text="1", x_text="1", tail=""):
    """Near the end of a body, digits are read in another way than before a long `tail`."""
    return f'{{"instances":[{{"id":{id_text},"x":{x_text}}}]}}{tail}'.encode()


def test_this_install_has_the_extension():
    assert extension.MISSING is None


@pytest.mark.parametrize("encoding", Encoding)
def test_it_takes_every_spelling(encoding):
    for seed in range(300):
        rng = random.Random(seed)
        signature, rows, shared = random_case(rng)
        document = Speller(rng, signature, encoding, rare=seed % 3).request(rows, shared)
        body = escaped(rng, document) if encoding is Encoding.JSON and seed % 2 else encoded(document, encoding)
        request = reader_for(signature).decode_quickly(body, encoding)
        assert request is not None, seed
        assert (meaning(request.rows, signature), request.rows.shared) == (rows, shared), seed


def test_it_reads_every_escape_in_names_and_outputs_after_a_byte_order_mark():
    name = '"\\/\b\f\n\r\t\0\x7f\x80\u07ff\u0800\uffff\U00010000\U0010ffff'
    reader = reader_for(Signature((SparseFeature(name),), (), (Output(name),)))
    document = {"instances": [{name: 4}], "outputs": [name]}
    bodies = [escaped(random.Random(seed), document) for seed in range(30)]
    for body in [*bodies, json.dumps(document).replace("/", "\\/").encode("utf-8-sig")]:
        request = reader.decode_quickly(body, Encoding.JSON)
        assert (request.rows.values.tolist(), request.outputs) == ([4], (name,))


def test_it_reads_every_finite_float16():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)]
    body = encoded({"inputs": {"id": None, "x": packed(halves, "float16")}}, Encoding.MSGPACK)
    assert (
        reader_for(NUMBERS).decode_quickly(body, Encoding.MSGPACK).rows.dense[0].tobytes()
        == halves.astype(float).tobytes()
    )


@pytest.mark.parametrize("encoding", Encoding)
def test_damaged_bytes_get_the_same_answer_with_and_without_it(encoding):
    accepted = 0
    for seed in range(150):
        rng = random.Random(seed)
        signature, rows, shared = random_case(rng)
        decoders = [Decoder(signature, Limits(), native=native) for native in (True, False)]
        body = encoded(Speller(rng, signature, encoding, rare=False).request(rows, shared), encoding)
        for _ in range(40):
            at, source = rng.randrange(len(body)), rng.randrange(len(body))
            patch = rng.choice([b"", rng.randbytes(1), bytes([rng.choice(b'0123456789-+.eE ,:"[]{}\\\t\0')])])
            patch = body[source : source + rng.randint(1, 30)] if rng.random() < 0.2 else patch
            damaged = body[:at] + patch + body[at + rng.choice([0, 1, 1, 1, 10**6]) :]
            found, expected = (outcome(signature, decoder.decode, damaged, encoding) for decoder in decoders)
            assert found == expected, (seed, damaged)
            accepted += not isinstance(found, list)
    assert accepted > 200


@pytest.mark.parametrize("tail", ["", " " * 8])
def test_every_json_number_keeps_all_its_bits(tail):
    rng, reader = random.Random(0), reader_for(NUMBERS)

    def digits(most):
        return "".join(rng.choices("0123456789", k=rng.randint(1, most)))

    for _ in range(5000):
        whole = rng.choice([int(digits(19)), 2**64 - 1, -(2**63), -int(digits(18))])
        text = rng.choice(["", "-"]) + str(int(digits(rng.choice([1, 9, 18]))))
        text += rng.choice(["", f".{digits(9)}", f".{digits(25)}"]) + rng.choice(["", "", "e-7", "E+21", "e0"])
        rows = reader.decode_quickly(row_of(whole, text, tail), Encoding.JSON).rows
        assert int(rows.values.view(np.uint64)[0]) == whole % 2**64
        assert rows.dense[0].tobytes() == struct.pack("d", json.loads(text)), text


@pytest.mark.parametrize("tail", ["", " " * 8])
@pytest.mark.parametrize("text", ["01", "-", "+1", "1.", ".5", "1e", "1e+", "- 1", "1 2", "0x1", "NaN", "1.2.3", "1:"])
def test_what_is_no_json_number_is_malformed(text, tail):
    for body in (row_of(id_text=text, tail=tail), row_of(x_text=text, tail=tail)):
        with pytest.raises(MalformedBody):
            Decoder(NUMBERS, Limits()).decode(body, Encoding.JSON)


@pytest.mark.parametrize("text", [str(2**64), str(-(2**63) - 1), "1" * 40, "1.5", "1e16", '"1.0"', '"+1"', "true"])
def test_what_is_no_id_is_left_to_python(text):
    assert reader_for(NUMBERS).decode_quickly(row_of(id_text=text), Encoding.JSON) is None


def test_a_large_body_is_read_whole():
    ids = np.arange(100_000) * 7919
    body = encoded({"inputs": {"id": ids.tolist(), "x": (ids / 8).tolist()}}, Encoding.JSON)
    rows = reader_for(NUMBERS).decode_quickly(body, Encoding.JSON).rows
    np.testing.assert_array_equal(rows.values[rows.index[:, 0]], ids)
    np.testing.assert_array_equal(rows.dense[0], ids / 8)
