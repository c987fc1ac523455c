import dataclasses
import random
from collections import Counter

import jsonschema
import numpy as np
import pytest

from serrate.core.rules import FeatureRules, OutOfRange
from serrate.core.signature import DenseFeature, Signature, SparseFeature
from serrate.core.vocabulary import Vocabulary
from serrate.errors import IdOutOfRange, InvalidRequest, MissingFeature, TooLarge
from serrate.wire.decode import Decoder
from serrate.wire.request import Encoding, Limits
from serrate.wire.schema import example_request, request_schema
from serrate.wire.values import ValueRules
from tests.wire.spellings import Speller, encoded, meaning, packed, random_case

MODULO, TOP = FeatureRules(OutOfRange.MODULO), 2**64 - 1
WORDS = Vocabulary.of("a7é")
SPARSE = Signature((SparseFeature("f", 1000, kjt="kjt"), SparseFeature("g", 7, kjt="kjt")))
DENSE = Signature((), (DenseFeature("d", (2,), "int64", 1000), DenseFeature("x", (2,))))


def decode(document, signature, limits=None, **rules):
    request = Decoder(signature, limits or Limits(), rules).decode(
        encoded(document, Encoding.MSGPACK), Encoding.MSGPACK
    )
    return meaning(request.rows, signature), request.rule_uses


def ids_of(rows, name="f"):
    return [row[name][0] for row in rows]


def repaired(cell, feature, rules):
    """The rules, one id at a time."""
    pairs = []
    for value, weight in zip(*cell, strict=True):
        if 0 <= value < feature.ids:
            pairs.append((value, weight))
        elif rules.out_of_range is not OutOfRange.DROP:
            pairs.append(
                (value % feature.ids if rules.out_of_range is OutOfRange.MODULO else rules.fallback_id, weight)
            )
    if rules.max_length:
        pairs = pairs[: rules.max_length] if rules.keep == "first" else pairs[-rules.max_length :]
    return [value for value, _ in pairs], [weight for _, weight in pairs]


class SignedSpeller(Speller):
    def id(self, value):
        return self.rng.choice([value, str(value)]) if self.rare else value


@pytest.mark.parametrize("encoding", Encoding)
def test_policies_and_caps_hold_in_every_spelling(encoding):
    used = Counter()
    for seed in range(150):
        rng = random.Random(seed)
        signature, rows, shared = random_case(rng)
        sparse = tuple(dataclasses.replace(f, ids=rng.choice([3, 40]), min_length=0) for f in signature.sparse)
        signature, policies = dataclasses.replace(signature, sparse=sparse), list(OutOfRange)[1:]
        rules = {
            f.name: FeatureRules(rng.choice(policies), 2, max_length=cap, keep=cap and rng.choice(["first", "last"]))
            for f in sparse
            for cap in [rng.choice([None, 1, 2])]
        }
        expected = [row | {f.name: repaired(row[f.name], f, rules[f.name]) for f in sparse} for row in rows]
        decoder = Decoder(signature, Limits(), rules)
        for rare in (False, True, True):
            document = SignedSpeller(rng, signature, encoding, rare).request(rows, shared)
            request = decoder.decode_quickly(encoded(document, encoding), encoding)
            general = decoder.decode_document(document)
            assert meaning(request.rows, signature) == meaning(general.rows, signature) == expected, seed
            assert request.rule_uses == general.rule_uses
            used.update(rule for _, rule in request.rule_uses)
    assert set(used) == {"modulo", "drop", "fallback", "max_length"}


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ({"f": [TOP, 5]}, [[615], [5]]),
        ({"f": [[-1, 1005]]}, [[999, 5]]),
        ({"f": [[TOP, -1, 5]]}, [[615, 999, 5]]),
        ({"f": packed([TOP], "uint64")}, [[615]]),
        ({"f": packed([-1], "int64"), "g": packed([TOP], "uint64")}, [[999]]),
        ({"f": {"values": packed([TOP, 2**63], "uint64"), "lengths": [2]}}, [[615, 808]]),
        ({"f": [[TOP, -1, str(TOP), "-1", -1.0]]}, [[615, 999, 615, 999, 999]]),
        ({"f": {"values": [TOP, None, -1], "offsets": [0, 2], "lengths": [1, 1]}}, [[615], [999]]),
        ({"kjt": {"keys": ["g", "f"], "values": [TOP, TOP, -1], "lengths": [1, 2]}}, [[615, 999]]),
    ],
)
def test_modulo_is_of_the_number_as_sent(inputs, expected):
    assert ids_of(decode({"inputs": inputs}, SPARSE, f=MODULO, g=MODULO)[0]) == expected
    decoder = Decoder(SPARSE, Limits(), {"f": MODULO, "g": MODULO})
    native = decoder.decode_quickly(encoded({"inputs": inputs}, Encoding.MSGPACK), Encoding.MSGPACK)
    for request in (native, decoder.decode_document({"inputs": inputs})):
        assert ids_of(meaning(request.rows, SPARSE)) == expected


@pytest.mark.parametrize(
    ("column", "rules", "expected"),
    [
        ([[TOP, 3]], MODULO, [615, 3]),
        ([[TOP, -1]], MODULO, [615, 999]),
        (packed([TOP, 3], "uint64"), MODULO, [615, 3]),
        ([[TOP, 3]], FeatureRules(OutOfRange.FALLBACK, 9), [9, 3]),
        ([["é", "new"]], FeatureRules(OutOfRange.FALLBACK, 9, WORDS), [2, 9]),
        ([["7", None]], FeatureRules(vocabulary=WORDS, default=(5, 6)), [1, 6]),
    ],
)
def test_dense_ids_follow_their_rules(column, rules, expected):
    assert decode({"inputs": {"d": column, "x": [[0, 0]]}}, DENSE, d=rules)[0][0]["d"] == expected


def test_a_rejected_id_keeps_its_path_when_ids_before_it_are_dropped_or_cut():
    rules = {"f": FeatureRules(OutOfRange.DROP), "g": FeatureRules(max_length=1, keep="last")}
    with pytest.raises(IdOutOfRange) as caught:
        decode({"inputs": {"f": [[-5, -6]], "g": [[1, 2, 9]]}}, SPARSE, **rules)
    assert caught.value.path == "inputs.g[0][2]"


@pytest.mark.parametrize(
    "document",
    [
        {"instances": [{"f": ["é", "new", "7"]}]},
        {"shared": {"f": {"values": ["é", "new", "7"]}}, "inputs": {"g": [1]}},
        {"inputs": {"f": {"values": [0, "é", "new", "7"], "offsets": [1], "lengths": [3]}}},
        {"inputs": {"kjt": {"keys": ["g", "f"], "values": [3, "é", "new", "7"], "lengths": [1, 3]}}},
    ],
)
def test_words_are_looked_up_and_an_unknown_one_follows_the_policy(document):
    rules = FeatureRules(OutOfRange.DROP, vocabulary=WORDS)
    rows, uses = decode(document, SPARSE, f=rules)
    assert (ids_of(rows), uses) == ([[2, 1]], {("f", "vocabulary"): 3, ("f", "drop"): 1})
    jsonschema.validate(document, request_schema(SPARSE, Limits(), {"f": rules}))
    with pytest.raises(IdOutOfRange, match="'new' is not in the vocabulary"):
        decode(document, SPARSE, f=FeatureRules(vocabulary=WORDS))


@pytest.mark.parametrize("rules", [FeatureRules(vocabulary=WORDS), FeatureRules(hash="sha256")])
def test_a_feature_of_words_refuses_numbers_and_its_example_works(rules):
    for column in ([1], [[1]], packed([1], "int64")):
        with pytest.raises(InvalidRequest, match="takes strings"):
            decode({"inputs": {"f": column}}, SPARSE, f=rules)
    assert len(decode(example_request(SPARSE, {"f": rules}), SPARSE, f=rules)[0]) == 1


def test_an_accent_matches_in_either_encoding_and_an_exact_match_wins():
    document = {"inputs": {"f": [["\u00e9", "e\u0301"]]}}
    for words, expected in ((["\u00e9"], [1, 1]), (["e\u0301"], [1, 1]), (["\u00e9", "e\u0301"], [1, 2])):
        assert ids_of(decode(document, SPARSE, f=FeatureRules(vocabulary=Vocabulary.of(["a", *words])))[0]) == [
            expected
        ]


def test_the_hash_starts_like_the_published_digests():
    digests, rules = [0xE3B0C44298FC1C14, 0xBA7816BF8F01CFEA], FeatureRules(hash="sha256")
    document = {"inputs": {"f": [["", "abc"]]}}
    assert ids_of(decode(document, SPARSE, f=rules)[0]) == [[digest % 1000 for digest in digests]]
    assert ids_of(decode(document, Signature((SparseFeature("f"),)), f=rules)[0]) == [[d - 2**64 for d in digests]]


@pytest.mark.parametrize(
    ("document", "expected", "filled"),
    [
        ({"instances": [{}, {"x": [1, None]}, {"x": None}, {"x": [3, 4]}]}, [[7, 8], [1, 8], [7, 8], [3, 4]], 5),
        ({"inputs": {"x": [None, [1, 2]]}}, [[7, 8], [1, 2]], 2),
        ({"inputs": {"x": None}, "rows": 2}, [[7, 8]] * 2, 4),
        ({"instances": [{}, {}]}, [[7, 8]] * 2, 4),
        ({"shared": {"x": None}, "instances": [{}, {}]}, [[7, 8]] * 2, 2),
    ],
)
def test_a_default_fills_every_kind_of_gap(document, expected, filled):
    signature, rules = Signature((), DENSE.dense[1:]), FeatureRules(default=(7.0, 8.0))
    rows, uses = decode(document, signature, x=rules)
    assert ([row["x"] for row in rows], uses) == (expected, {("x", "default"): filled})
    jsonschema.validate(document, request_schema(signature, Limits(), {"x": rules}))
    with pytest.raises((MissingFeature, InvalidRequest)):
        decode(document, signature)


def test_a_default_hides_no_nan_and_a_tiny_request_cannot_ask_for_gigabytes_of_it():
    signature, rules = Signature((), (DenseFeature("x", (4096,)),)), FeatureRules(default=(0.0,) * 4096)
    with pytest.raises(InvalidRequest) as caught:
        decode({"inputs": {"x": [None, [None, np.nan] * 2048]}}, signature, x=rules)
    assert caught.value.path == "inputs.x[1][1]"
    with pytest.raises(TooLarge):
        decode({"inputs": {}, "rows": 100_000}, signature, x=rules)


@pytest.mark.parametrize("values", [[1005, -1, 5], ["1005", -1.0, 5]])
def test_python_converts_each_value_once_however_many_rows_overlap_in_it(values, monkeypatch):
    calls, convert = [], ValueRules.convert
    monkeypatch.setattr(ValueRules, "convert", lambda *given: calls.append(1) or convert(*given))
    form = {"values": values, "offsets": [0] * 3000, "lengths": [3] * 3000}
    request = Decoder(SPARSE, Limits(), {"f": MODULO}).decode_document({"inputs": {"f": form}})
    assert (request.rows.values.tolist(), request.rule_uses) == ([5, 999, 5] * 3000, {("f", "modulo"): 6000})
    assert len(calls) <= 3
    rejected = Decoder(SPARSE, Limits(), native=False).faults_in({"inputs": {"f": form}})
    assert [(fault.row, fault.item) for fault in rejected.values()] == [(row, 0) for row in range(3000)]


def test_rows_may_not_overlap_in_a_long_word_without_end():
    def form(rows):
        return {"inputs": {"f": {"values": ["x" * 10_000], "offsets": [0] * rows, "lengths": [1] * rows}}}

    assert len(decode(form(100), SPARSE, f=FeatureRules(hash="sha256"))[0]) == 100
    with pytest.raises(TooLarge, match="put what they share"):
        decode(form(110), SPARSE, f=FeatureRules(hash="sha256"))


@pytest.mark.parametrize("native", [True, False])
def test_a_masked_number_is_missing_and_an_array_of_objects_is_a_column_of_cells(native):
    signature = Signature(SPARSE.sparse, (DenseFeature("x"),))
    decoder = Decoder(signature, Limits(), {"x": FeatureRules(default=(7.0,))}, native)
    lists, words = np.array([[1, 2], None], object), np.array(["1", "2"], np.dtypes.StringDType())
    for x in (np.ma.array([1.0, 2.0], mask=[1, 0]), [None, 2]):
        rows = meaning(decoder.decode_objects({"inputs": {"f": lists, "g": words, "x": x}}).rows, signature)
        assert (ids_of(rows), ids_of(rows, "g"), [row["x"] for row in rows]) == ([[1, 2], []], [[1], [2]], [7, 2])
