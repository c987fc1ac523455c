import json
import random
import struct
import sys
import tracemalloc
from itertools import accumulate

import jsonschema
import numpy as np
import pytest

from serrate.core.rows import Column
from serrate.core.rules import FeatureRules, OutOfRange
from serrate.core.signature import DenseFeature, Output, Signature, SparseFeature
from serrate.core.vocabulary import Vocabulary
from serrate.errors import InvalidRequest, RequestError
from serrate.wire.decode import Decoder
from serrate.wire.oip.request import decode_request
from serrate.wire.oip.response import encode_response
from serrate.wire.oip.schema import example_infer_request, infer_request_schema, infer_response_schema
from serrate.wire.request import Limits
from serrate.wire.tensors import Tensors
from tests.wire.spellings import meaning, random_case

MODEL = Signature(
    (SparseFeature("f", 100, weighted=True), SparseFeature("g", 2**40)),
    (DenseFeature("x", (2,)),),
    (Output("score"), Output("items", (2,), "int64", jagged=True)),
)
SPARSE = Signature(MODEL.sparse, (), MODEL.outputs)


def tensor(name, data, datatype="INT64", shape=None, **parameters):
    shape = list(np.shape(data)) if shape is None else shape
    return {"name": name, "datatype": datatype, "shape": shape, "data": data, "parameters": parameters}


def binary(name, raw, datatype, shape):
    return {
        "name": name,
        "datatype": datatype,
        "shape": shape,
        "parameters": {"binary_data_size": len(raw)},
        "raw": raw,
    }


def strings(*words):
    return b"".join(struct.pack("<I", len(word)) + word for word in words)


def framed(inputs, **fields):
    head = json.dumps({"inputs": [{k: v for k, v in each.items() if k != "raw"} for each in inputs], **fields}).encode()
    return b"%d" % len(head), head + b"".join(each.get("raw", b"") for each in inputs)


def read(header, body, signature=MODEL, rules=None):
    """Small requests take the native reader and large ones the general, so both must agree."""
    tensors, limits = Tensors(signature, rules or {}), Limits(max_rows=9)
    request = decode_request(tensors, Decoder(signature, limits, rules), header, body)
    try:
        general = decode_request(tensors, Decoder(signature, limits, rules, native=False), header, body)
    except RequestError as error:
        pytest.fail(f"only the general reader refuses it: {error}")
    assert meaning(request.rows, signature) == meaning(general.rows, signature)
    return request


def rows_of(*inputs, signature=SPARSE, **rules):
    return meaning(read(*framed(inputs), signature, rules).rows, signature)


def refusal(*arguments):
    with pytest.raises(RequestError) as caught:
        read(*arguments)
    return caught.value


X = tensor("x", [[1, 2], [3, 4]], "FP32")
LENGTHS = tensor("f_lengths", [1, 2])


def random_tensors(rng, signature, rows):
    def spelled(name, data, dtype):
        array, datatype = np.array(data, dtype), np.dtype(dtype).name.upper().replace("FLOAT", "FP")
        if rng.random() < 0.5:
            return binary(name, array.tobytes(), datatype, list(array.shape))
        return tensor(name, rng.choice([array, array.ravel()]).tolist(), datatype, list(array.shape))

    inputs = [spelled(f.name, [row[f.name] for row in rows], f.array_dtype) for f in signature.dense]
    for feature in signature.sparse:
        name, (bags, weights) = feature.name, zip(*[row[feature.name] for row in rows], strict=True)
        lengths, weights = list(map(len, bags)), [weight for bag in weights for weight in bag]
        if len(set(lengths)) == 1 and set(weights) == {1} and rng.random() < 0.7:
            inputs.append(spelled(name, np.squeeze(bags, 1) if lengths[0] == 1 else bags, "int64"))
            continue
        inputs.append(spelled(f"{name}_values", [i for bag in bags for i in bag], feature.dtype))
        for part in rng.choice([["lengths"], ["offsets"], ["lengths", "offsets"]]):
            counts = lengths if part == "lengths" else list(accumulate(lengths, initial=0))
            inputs.append(spelled(f"{name}_{part}", counts, rng.choice(["int64", "int32", "uint8"])))
        inputs += [spelled(f"{name}_weights", weights, "float32")] if feature.weighted else []
    rng.shuffle(inputs)
    return inputs


def test_every_spelling_in_tensors_gives_the_rows_that_were_meant():
    for seed in range(150):
        rng = random.Random(seed)
        signature, rows, _ = random_case(rng)
        assert rows_of(*random_tensors(rng, signature, rows), signature=signature) == rows, seed


def test_a_damaged_request_gives_rows_or_a_request_error():
    oddities = [None, True, -1, 0, 3, 2**29, 2**64, 1.5, "", "BYTES", "BF16", "BOOL", "UINT8", "FP16", {}, [], [[]]]
    oddities += [[0], [0, 2**40], [2**40, 0], [1.0], [1] * 40, [None], ["1"], [1e300], [10**400], [[1], 2], [2**63, -1]]
    codes = set()
    for seed in range(1000):
        rng = random.Random(seed)
        signature, rows, _ = random_case(rng)
        inputs = random_tensors(rng, signature, rows)
        victim = rng.choice(inputs)
        for field in rng.sample(["name", "datatype", "shape", "data", "parameters"], rng.choice([1, 1, 2])):
            victim[field] = rng.choice([*oddities, *[rng.choice(inputs).get(field)] * 9])
        header, body = framed(inputs)
        try:
            meaning(read(header, body[: rng.choice([None, None, None, -1])], signature).rows, signature)
        except RequestError as error:
            codes.add(error.code)
    assert codes >= {"invalid_request", "malformed_body", "unknown_feature"}


@pytest.mark.parametrize(
    ("inputs", "code", "path", "said"),
    [
        ([X, tensor("f_values", [1, 2, 100]), LENGTHS], "id_out_of_range", "f_values[2]", "0 to 99"),
        ([X, tensor("f", [[1, 2], [3, -1]])], "id_out_of_range", "f[1][1]", "id -1"),
        ([X, tensor("f_values", [1, 2]), LENGTHS], "invalid_request", "f_lengths", "cover 3 values"),
        ([X, tensor("f_values", [1]), tensor("f_offsets", [0, 1])], "invalid_request", "f_offsets", "'x' gives 2"),
        ([X, tensor("f_values", []), tensor("f_offsets", [])], "invalid_request", "f_offsets", "start at 0"),
        ([X, tensor("f_values", [1, 2])], "invalid_request", "f_values", "with 'f_lengths' or 'f_offsets'"),
        ([X, LENGTHS], "invalid_request", "f_lengths", "'f_values' with"),
        ([X, tensor("f_values", [1, 2, 3]), LENGTHS, tensor("f", [1, 2])], "invalid_request", "f_values", "alone"),
        ([X, tensor("f", [1, 2]), tensor("f_weights", [1, 2])], "invalid_request", "f_weights", "alone"),
        ([X, X], "invalid_request", "x", "twice"),
        ([X, tensor("f_value", [1])], "unknown_feature", "f_value", "did you mean 'f_values'"),
        ([tensor("f", [1])], "missing_feature", "x", "required"),
        ([], "invalid_request", "inputs", "at least one"),
        ([X | {"data": [1, 2, 3]}], "invalid_request", "x", "4 elements, but data has 3"),
        ([X | {"data": [[1, 2, 3], [4]]}], "invalid_request", "x", "not nested as"),
        ([X | {"data": [1, 2, 3, [4]]}], "invalid_request", "x[3]", "a list of 1"),
        ([X | {"data": [1, 2, 3, 1e39]}], "invalid_request", "x[1][1]", "not a finite float32"),
        ([X | {"data": [1, 2, 3, 4], "shape": [4]}], "invalid_request", "x", "[-1, 2]"),
        ([X | {"datatype": "float32"}], "invalid_request", "x", "FP32"),
        ([X | {"data": None}], "invalid_request", "x", "exactly one"),
        ([X | {"parameters": {"binary_data_size": 16}}], "invalid_request", "x", "exactly one"),
        ([X | {"parameters": {"shared_memory_region": "r"}}], "invalid_request", "x", "shared memory"),
        ([X, tensor("f", [1, 1.5])], "invalid_request", "f[1]", "1.5 is not a value of datatype INT64"),
        ([X, tensor("f", [1, 257], "UINT8")], "invalid_request", "f[1]", "257"),
        ([X, tensor("f", [1, True])], "invalid_request", "f[1]", "true"),
        ([binary("x", bytes(12), "FP32", [2, 2])], "invalid_request", "x", "16 bytes"),
        ([binary("x", struct.pack("<2f", 1, np.nan), "FP32", [1, 2])], "invalid_request", "x[0][1]", "nan"),
        ([binary("x", bytes(16), "FP32", [2, 2]) | {"raw": bytes(15)}], "malformed_body", "x", "only 15 bytes"),
        ([X, binary("f", strings(b"1", b"22")[:-1], "BYTES", [2])], "invalid_request", "f[1]", "ends within"),
        ([X, binary("f", strings(b"1", b"2", b""), "BYTES", [2])], "invalid_request", "f", "4 bytes are left"),
        ([X, binary("f", strings(b"1", b"\xff"), "BYTES", [2])], "invalid_request", "f[1]", "UTF-8"),
    ],
)
def test_an_error_names_the_tensor_and_the_cause(inputs, code, path, said):
    error = refusal(*framed(inputs))
    assert (error.code, error.path) == (code, path)
    assert str(error).startswith(f"{path}: ")
    assert said in str(error)


def test_a_body_that_is_framed_wrongly_is_malformed():
    header, body = framed([binary("x", b"\x01" * 8, "FP32", [1, 2])])
    for wrong in (None, b"0", b"-1", b"ten", b"9" * 5000, b"%d" % (len(body) + 1), b"%d" % (int(header) + 1)):
        assert "Inference-Header-Content-Length" in str(refusal(wrong, body))
    assert "belong to no tensor" in str(refusal(header, body + b"\0"))
    assert "inputs[0].data[3] is NaN" in str(refusal(*framed([X | {"data": [1, 2, 3, np.nan]}])))


def test_a_size_may_be_written_as_a_whole_float():
    assert len(read(*framed([X | {"shape": [2.0, 2.0]}])).rows) == 2
    assert "shape[0]" in str(refusal(*framed([X | {"shape": [2.5, 2]}])))


def test_the_limits_hold():
    assert refusal(*framed([tensor("x", [[1, 2]] * 10, "FP32")])).code == "too_large"
    assert refusal(None, b'{"inputs": [{"data": ' + b"[" * 10**5).code == "too_large"


def test_an_id_is_never_rounded_and_keeps_its_sign_for_a_modulo():
    assert rows_of(tensor("g", [2**24 + 1], "FP32"))[0]["g"][0] == [2**24 + 1]
    modulo = FeatureRules(OutOfRange.MODULO)
    assert rows_of(tensor("f", [2**64 - 1], "UINT64"), f=modulo)[0]["f"][0] == [15]
    assert rows_of(tensor("f", [-1]), f=modulo)[0]["f"][0] == [99]


def test_bfloat16_is_widened_and_a_last_dimension_of_one_is_ignored():
    halves = binary("x", struct.pack("<2H", 0x3FC0, 0xC020), "BF16", [1, 2, 1])
    (row,) = rows_of(halves, tensor("f_values", [[4], [5]]), tensor("f_lengths", [[2]]), signature=MODEL)
    assert (row["x"], row["f"][0]) == ([1.5, -2.5], [4, 5])


def test_a_feature_of_words_is_a_bytes_tensor():
    rules = FeatureRules(vocabulary=Vocabulary.of(["a", "é", ""]))
    assert Tensors(SPARSE, {"f": rules}).listed_inputs()[0] == {"name": "f_values", "datatype": "BYTES", "shape": [-1]}
    for values in (
        tensor("f_values", ["é", "", "a"], "BYTES"),
        binary("f_values", strings("é".encode(), b"", b"a"), "BYTES", [3]),
    ):
        assert [row["f"][0] for row in rows_of(values, LENGTHS, f=rules)] == [[1], [2, 0]]
    assert rows_of(tensor("f", [["é", "a"]], "BYTES"), f=rules)[0]["f"][0] == [1, 0]
    assert rows_of(tensor("f_values", [], "BYTES"), tensor("f_lengths", [0]), f=rules)[0]["f"][0] == []
    assert str(refusal(*framed([tensor("f", ["a", "b"], "BYTES")]), SPARSE, {"f": rules})).startswith(
        "f[1]: 'b' is not"
    )


def test_a_feature_or_output_keeps_its_name_and_a_made_up_one_gives_way():
    outputs = (Output("o", jagged=True), Output("o_lengths"))
    signature = Signature((SparseFeature("f", 9),), (DenseFeature("f_values"),), outputs)
    tensors = Tensors(signature, {})
    assert [entry["name"] for entry in tensors.listed_inputs()] == ["f_values_", "f_lengths", "f_values"]
    assert list(tensors.outputs) == ["o_values", "o_lengths_", "o_lengths"]
    dense, lengths = tensor("f_values", [7]), tensor("f_lengths", [1])
    assert rows_of(dense, lengths, tensor("f_values_", [3]), signature=signature) == [{"f": ([3], [1]), "f_values": 7}]
    assert "'f_values_' with" in str(refusal(*framed([dense, lengths]), signature))
    assert refusal(*framed([dense, lengths, tensor("f_values_", [9])]), signature).path == "f_values_[0]"


def answer(**fields):
    scores = {
        "score": Column(np.array([0.5, np.nan, np.inf, -np.inf], np.float32)),
        "items": Column(np.arange(4).reshape(2, 2).T, np.array([0, 2, 0, 0])),
    }
    return encode_response(Tensors(MODEL, {}), "m", "1", scores, read(*framed([X], **fields)))


def test_json_outputs_are_flat_and_spell_out_what_is_not_finite():
    body, json_size = answer(id="é")
    assert json_size is None
    jsonschema.validate(json.loads(body), infer_response_schema(Tensors(MODEL, {})))
    assert json.loads(body) == {
        "model_name": "m",
        "model_version": "1",
        "id": "é",
        "outputs": [
            {"name": "score", "datatype": "FP32", "shape": [4], "data": [0.5, "NaN", "Infinity", "-Infinity"]},
            {"name": "items_values", "datatype": "INT64", "shape": [2, 2], "data": [0, 2, 1, 3]},
            {"name": "items_lengths", "datatype": "INT64", "shape": [4], "data": [0, 2, 0, 0]},
        ],
    }


def test_outputs_come_in_the_order_and_the_form_asked_for():
    outputs = [{"name": "items_lengths", "parameters": {"binary_data": False}}, {"name": "items_values"}]
    body, json_size = answer(outputs=outputs, parameters={"binary_data_output": True})
    lengths, values = json.loads(body[:json_size])["outputs"]
    assert (lengths["data"], values["parameters"]) == ([0, 2, 0, 0], {"binary_data_size": 32})
    assert body[json_size:] == struct.pack("<4q", 0, 2, 1, 3)


@pytest.mark.parametrize(
    ("outputs", "said"),
    [
        ([{"name": "items"}], "did you mean 'items_values'"),
        ([{"name": "score"}] * 2, "twice"),
        ([{"name": "score", "parameters": {"classification": 3}}], "classification"),
    ],
)
def test_an_output_that_cannot_be_given_is_refused(outputs, said):
    assert said in str(refusal(*framed([X], outputs=outputs)))


def test_the_example_fits_the_schema_and_works():
    for seed in range(20):
        signature, _, _ = random_case(random.Random(seed))
        tensors = Tensors(signature, {})
        example = example_infer_request(tensors, signature, {})
        jsonschema.Draft202012Validator(infer_request_schema(tensors)).validate(example)
        assert len(read(None, json.dumps(example).encode(), signature).rows) == 1


def test_binary_ids_reach_rows_with_no_python_object_for_each():
    count = 200_000
    ids = np.arange(2**30, 2**30 + count)  # too large for Python's shared small integers
    lengths = tensor("g_lengths", [count])
    header, body = framed([binary("g_values", ids.tobytes(), "INT64", [count]), lengths])
    tracemalloc.start()
    try:
        rows = decode_request(Tensors(SPARSE, {}), Decoder(SPARSE, Limits()), header, body).rows
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(rows.values, ids)
    assert peak < count * (8 + sys.getsizeof(2**30))  # what a list of them would take alone


def test_a_field_whose_name_is_no_unicode_is_the_senders_fault():
    signature = Signature(dense=(DenseFeature("x"),))
    with pytest.raises(InvalidRequest, match="surrogate"):
        decode_request(Tensors(signature, {}), Decoder(signature, Limits()), None, rb'{"inputs": [], "\udc00": 1}')
