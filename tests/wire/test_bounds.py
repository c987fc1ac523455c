import json
import math
import random
from collections import Counter
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

from serrate.core.bounds import ranges_of
from serrate.core.profile import Dense, Profile, Sparse, misfits
from serrate.core.rules import NO_RULES, FeatureRules, OutOfRange
from serrate.core.signature import DenseFeature, IdRange, Output, Signature, SparseFeature
from serrate.core.vocabulary import Vocabulary
from serrate.errors import IdOutOfRange, InvalidRequest, RequestError
from serrate.serving.traffic.synthesis import Synthesizer
from serrate.wire.decode import Decoder
from serrate.wire.oip.request import decode_request
from serrate.wire.oip.schema import example_infer_request
from serrate.wire.request import Encoding, Limits
from serrate.wire.schema import example_request, request_schema
from serrate.wire.tensors import Tensors
from serrate.wire.words import HASHES
from tests.wire.spellings import Speller, encoded, meaning

MODULO, FALLBACK, TOP = FeatureRules(OutOfRange.MODULO), FeatureRules(OutOfRange.FALLBACK), 2**64 - 1
RANGES = [
    IdRange(*ends) for ends in [(0, 6), (0, 49), (-1, 8), (1, 10), (-10, 9), (-15, 14), (-9, -3), (-4, -1), (5, 5)]
]


def matrix(dtype, *ranges):
    feature = DenseFeature("x", (len(ranges),), dtype).with_ranges([ids and IdRange(*ids) for ids in ranges])
    return Signature((), (feature,))


def decoded(signature, row, rules=None):
    """One row of the only feature, on which all readers that take it agree."""
    document, rules = {"instances": [{"x": row}]}, rules and {"x": rules}
    body, decoder = encoded(document, Encoding.JSON), Decoder(signature, Limits(), rules)
    fast = decoder.decode_quickly(body, Encoding.JSON)
    try:
        expected = meaning(decoder.decode_document(document).rows, signature)
    except RequestError:
        assert fast is None
        raise
    assert fast is None or meaning(fast.rows, signature) == expected
    return expected[0]["x"][0] if signature.sparse else expected[0]["x"]


def random_model(rng):
    sparse = [SparseFeature(f"s{f}", ids.max + 1, min_id=ids.min) for f, ids in enumerate(rng.sample(RANGES, 2))]
    dense = []
    for d in range(2):
        shape, dtype = (
            rng.choice([(), (1,), (3,), (2, 2)]),
            rng.choice(["int64", "int8", "float32", "float16", "bfloat16"]),
        )
        choices = rng.choice([[rng.choice(RANGES)], RANGES, [*RANGES, None, None, None]])
        ranges = [rng.choice(choices) for _ in range(math.prod(shape) - 1)] + [choices[0]]
        dense.append(DenseFeature(f"d{d}", shape, dtype).with_ranges(ranges))
    return Signature(tuple(sparse), tuple(dense), (Output("score"),))


def repaired(value, ids, rules):
    """The rules for one value, by search. None where it is refused."""
    if ids is None or ids.min <= math.trunc(value) <= ids.max:
        return value
    targets = [i for i in range(ids.min, ids.max + 1) if i >= 0 or ids.max < 0]
    if rules.out_of_range is OutOfRange.MODULO:
        return next(i for i in targets if (i - math.trunc(value)) % len(targets) == 0)
    return targets[0] if rules.out_of_range is OutOfRange.FALLBACK else None


def random_rows(rng, signature, rules):
    """Rows as sent, as the model must get them, and the feature and row of each refused id."""
    sent, expected, refused = [], [], []
    for at in range(rng.choice([1, 3])):
        sent.append({}), expected.append({})
        for feature in (*signature.sparse, *signature.dense):
            own, is_sparse = rules.get(feature.name, NO_RULES), isinstance(feature, SparseFeature)
            ranges = ranges_of(feature) * (rng.randint(1, 2) if is_sparse else 1)
            values = []
            for ids in ranges:
                strays = ids is None or rng.random() < (0.06 if own is NO_RULES else 0.5)
                least, most = ids or (0, 0)
                value = rng.choice([least - 1, most + 1, rng.randint(-60, 60)] if strays else [least, most])
                values.append(
                    value + rng.choice([0, 0.25]) * (-1 if value < 0 else 1) if "float" in feature.dtype else value
                )
            after = [repaired(value, ids, own) for value, ids in zip(values, ranges, strict=True)]
            for row, numbers in ((sent[at], values), (expected[at], after)):
                ones = [1.0] * len(numbers)
                row[feature.name] = (numbers, ones) if is_sparse else np.reshape(numbers, feature.shape).tolist()
            for item in (item for item, value in enumerate(after) if value is None):
                index = [item] if is_sparse else np.unravel_index(item, feature.shape)
                refused.append(f"inputs.{feature.name}[{at}]" + "".join(f"[{i}]" for i in index))
    return sent, expected, refused


def open_inference(signature, rules, decoder, rows):
    inputs = []
    for feature in signature.sparse:
        lists = [row[feature.name][0] for row in rows]
        for part, data in (("values", [i for ids in lists for i in ids]), ("lengths", list(map(len, lists)))):
            inputs.append({"name": f"{feature.name}_{part}", "datatype": "INT64", "shape": [len(data)], "data": data})
    for f in signature.dense:
        datatype, data = "FP32" if "float" in f.dtype else "INT64", [row[f.name] for row in rows]
        inputs.append({"name": f.name, "datatype": datatype, "shape": [len(rows), *f.shape], "data": data})
    return decode_request(Tensors(signature, rules), decoder, None, json.dumps({"inputs": inputs}).encode())


@pytest.mark.parametrize("encoding", Encoding)
def test_every_reader_holds_every_column_to_its_range(encoding):
    outcomes = Counter()
    for seed in range(400):
        rng = random.Random(seed)
        signature = random_model(rng)
        rules = {name: rng.choice([MODULO, FALLBACK]) for name in ("s0", "s1", "d0", "d1") if rng.random() < 0.5}
        sent, expected, refused = random_rows(rng, signature, rules)
        decoder = Decoder(signature, Limits(), rules)
        body = encoded(Speller(rng, signature, encoding, rare=False).request(sent, frozenset()), encoding)
        native = decoder.decode_quickly(body, encoding)
        columns = {name: [row[name][0] if name[0] == "s" else row[name] for row in sent] for name in sent[0]}
        validator = jsonschema.Draft202012Validator(request_schema(signature, Limits(), rules))
        assert validator.is_valid({"inputs": columns}) == (not refused), seed
        if refused:
            assert native is None, seed
            with pytest.raises(IdOutOfRange):
                open_inference(signature, rules, decoder, sent)
            with pytest.raises(IdOutOfRange) as caught:
                decoder.decode_document({"inputs": columns})
            assert caught.value.path in refused, seed
            outcomes["refused"] += 1
            continue
        general = decoder.decode_document({"inputs": columns})
        for request in (native, general, open_inference(signature, rules, decoder, sent)):
            assert meaning(request.rows, signature) == expected, seed
            assert request.rule_uses == general.rule_uses, seed
        outcomes.update(repaired=bool(general.rule_uses))
    assert min(outcomes[key] for key in ("refused", "repaired")) > 50


def test_examples_and_made_up_requests_are_in_range():
    seen = Profile(1, 0, 0, 0, 1, 1, 1, [], {"s0": Sparse(-3, 7, lengths={2: 1})}, {"d0": Dense(-3, 7)})
    for seed in range(60):
        signature = random_model(random.Random(seed))
        decoder, tensors = Decoder(signature, Limits()), Tensors(signature, {})
        example = example_request(signature)
        jsonschema.Draft202012Validator(request_schema(signature, Limits())).validate(example)
        decoder.decode_document(example)
        decode_request(tensors, decoder, None, json.dumps(example_infer_request(tensors, signature, {})).encode())
        for profile in (None, seen):
            rows = meaning(Synthesizer(signature, Limits(), profile, seed, rows=20).request(), signature)
            instances = [{name: cell[0] if name[0] == "s" else cell for name, cell in row.items()} for row in rows]
            decoder.decode_document({"instances": instances})


def test_the_example_prefers_1():
    example = example_request(matrix("float32", (0, 6), (0, 0), (3, 9), None))
    assert example == {"instances": [{"x": [1, 0, 3, 0.5]}]}


@pytest.mark.parametrize(
    ("signature", "row", "rules", "expected"),
    [
        (matrix("int64", (0, 6), (0, 49)), [52, 52], MODULO, [3, 2]),
        (matrix("int64", (0, 6), (-50, 49), (1, 10), None), [TOP] * 4, MODULO, [1, 15, 5, -1]),
        (matrix("int64", (0, 6), (-50, 49), (1, 10), None), [-1] * 4, MODULO, [6, -1, 9, -1]),
        (matrix("int64", (-50, 49), (-50, 49)), [TOP, "-1"], MODULO, [15, -1]),
        (matrix("int64", (0, 6), (0, 49)), [None, TOP], replace(MODULO, default=(2, 2)), [2, 15]),
        (matrix("int64", (0, 2**63 - 1), (-(2**63), 9)), [-1, TOP], MODULO, [2**63 - 2, 5]),
        (matrix("int64", (-1, 8), (1, 10), None), [99, 99, 99], FALLBACK, [0, 1, 99]),
        (matrix("float32", (0, 6), (0, 6), None), [52.5, 6.5, 52.5], MODULO, [3, 6.5, 52.5]),
        (matrix("float32", (0, 6), (0, 6)), [-0.5, -1.5], MODULO, [-0.5, 6]),
        (matrix("bfloat16", (1, 6)), [0.999], None, [1]),
        (matrix("bool", (0, 6)), [True], None, [True]),
        (Signature((SparseFeature("x", 50, min_id=-50),)), [TOP, 50], MODULO, [15, 0]),
        (Signature((SparseFeature("x", 50, min_id=-50),)), [TOP, -1, -51], MODULO, [15, -1, 49]),
        (Signature((SparseFeature("x", 11, min_id=1),)), [TOP, 0, 23], MODULO, [5, 10, 3]),
    ],
)
def test_each_column_is_repaired_by_its_own_range(signature, row, rules, expected):
    assert decoded(signature, row, rules) == expected


@pytest.mark.parametrize(
    ("signature", "row", "rules", "says"),
    [
        (
            matrix("int64", (0, 49), (0, 6)),
            [7, 7],
            None,
            "id 7 is outside column 1 of feature 'x', which has ids 0 to 6",
        ),
        (matrix("int32", (1, 10), (1, 10)), [1, 0], None, "id 0 is outside feature 'x', which has ids 1 to 10"),
        (matrix("int8", None, (0, 999)), [0, 300], None, "0 to 127"),
        (matrix("float32", None, (0, 6)), [9, 6.9999999999], None, "id 7.0"),
        (matrix("bfloat16", None, (0, 255)), [9, 255.7], None, "id 256.0"),
        (matrix("float16", None, (0, 99_999)), [9, -1], MODULO, "id inf"),
        (matrix("bool", (0, 1), (0, 0)), [True, True], None, "0 to 0"),
        (matrix("int64", (0, 49), (0, 6)), [99, 99], FeatureRules(OutOfRange.FALLBACK, 7), "id 99"),
        (matrix("int64", (0, 49), (0, 6)), [None, None], FeatureRules(default=(7, 7)), "id 7"),
        (matrix("int64", (0, 49), (0, 0)), ["b", "b"], FeatureRules(vocabulary=Vocabulary.of("ab")), "id 1"),
        (Signature((SparseFeature("x", 9, min_id=-1),)), [-1, -2], None, "-1 to 8"),
    ],
)
def test_a_refusal_names_the_place_and_the_range(signature, row, rules, says):
    with pytest.raises(IdOutOfRange, match=says) as caught:
        decoded(signature, row, rules)
    assert caught.value.path == "instances[0].x[1]"


def test_a_plain_column_beside_ids_must_still_fit_the_dtype():
    with pytest.raises(InvalidRequest, match="300 does not fit in int8"):
        decoded(matrix("int8", (0, 6), None), [300, 300], MODULO)


def test_a_hash_lands_in_its_own_column_even_after_a_gap():
    signature, rules = matrix("int32", (0, 6), (-50, 49), (1, 10), None), FeatureRules(hash="sha256", default=(6,) * 4)
    digest = HASHES["sha256"](b"abc")
    assert decoded(signature, ["abc"] * 4, rules) == [digest % 7, 24, 4, digest % 2**31]
    assert decoded(signature, [None, "abc", None, "abc"], rules) == [6, 24, 6, digest % 2**31]


def test_an_unknown_word_is_not_taken_for_a_valid_negative_id():
    rules = FeatureRules(OutOfRange.FALLBACK, 2, Vocabulary.of("abc"))
    assert decoded(Signature((SparseFeature("x", 9, min_id=-1),)), ["b", "?"], rules) == [1, 2]
    assert decoded(Signature((SparseFeature("x"),)), ["b", "?"], rules) == [1, 2]
    assert decoded(matrix("int8", (-1, 8), None, (1, 9)), ["?", "?", "a"], rules) == [2, 2, 2]
    assert decoded(matrix("uint8", None, None), ["?", "b"], rules) == [2, 1]


def test_the_example_has_a_word_that_is_in_range():
    signature, rules = matrix("int64", (0, 6), (1, 9)), {"x": FeatureRules(vocabulary=Vocabulary.of("ab"))}
    assert example_request(signature, rules) == {"instances": [{"x": ["b", "b"]}]}


def test_recorded_traffic_misfits_only_outside_all_ranges():
    profile = Profile(1, 0, 0, 0, 1, 1, 1, [], {}, {"x": Dense(-1, 9.5)})
    assert not misfits(profile, matrix("float32", (-1, 3), (0, 9)))
    assert not misfits(profile, matrix("float32", (0, 3), None))
    assert len(misfits(profile, matrix("float32", (0, 3), (0, 9)))) == 1
