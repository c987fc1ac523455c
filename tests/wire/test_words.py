"""Strings, gaps and unknown features: against the libraries that training uses, and one reader against the other."""

import hashlib
import math
import random
from collections import Counter

import numpy as np
import pytest
import xxhash
from sklearn.feature_extraction import FeatureHasher
from sklearn.utils import murmurhash3_32

from serrate.core.rules import FeatureRules, OutOfRange, UnknownFeatures
from serrate.core.signature import DenseFeature, IdRange, Signature, SparseFeature
from serrate.core.vocabulary import Vocabulary
from serrate.errors import InvalidRequest, MalformedBody, RequestError, UnknownFeature
from serrate.wire.decode import Decoder
from serrate.wire.request import Encoding, Limits
from tests.wire.spellings import encoded, meaning, packed

SIZE = 1009
ONE = Signature((SparseFeature("f", SIZE, kjt="kjt"),))
TEXTS = ["".join(random.Random(length).choices('ab0 "\\é€😀', k=length)) for length in range(140)]
HASHES = {
    "sha256": lambda text: int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) % SIZE,
    "murmur3": lambda text: int(FeatureHasher(SIZE, input_type="string").transform([[text]]).indices[0]),
    "murmur3_unsigned": lambda text: murmurhash3_32(text, positive=True) % SIZE,
    "xxh64": lambda text: xxhash.xxh64_intdigest(text.encode()) % SIZE,
}


def by_both(document, rules, signature=ONE, encoding=Encoding.JSON, **options):
    decoder = Decoder(signature, Limits(), rules, **options)
    return decoder.decode_quickly(encoded(document, encoding), encoding), decoder.decode_document(document)


@pytest.mark.parametrize("encoding", Encoding)
@pytest.mark.parametrize("name", HASHES)
def test_a_hash_equals_its_library(name, encoding):
    for request in by_both({"inputs": {"f": TEXTS}}, {"f": FeatureRules(hash=name)}, encoding=encoding):
        assert request.rows.values.tolist() == list(map(HASHES[name], TEXTS))


def test_hexadecimal_ids_wrap_as_the_numbers_that_they_spell():
    texts = ["0", "3e8", "68FD1E64", "0x10", "f" * 16]
    for request in by_both({"inputs": {"f": texts}}, {"f": FeatureRules(OutOfRange.MODULO, base=16)}):
        assert request.rows.values.tolist() == [int(text, 16) % SIZE for text in texts]
    for wrong in ("", "0x", "g", "-1", "1" * 17, " 1", 10):
        body = encoded({"inputs": {"f": [wrong]}}, Encoding.JSON)
        with pytest.raises(InvalidRequest):
            Decoder(ONE, Limits(), {"f": FeatureRules(base=16)}).decode(body, Encoding.JSON)


def test_a_vocabulary_of_integers_takes_all_64_bits():
    rules = {"f": FeatureRules(vocabulary=Vocabulary.of([7, 2**64 - 1, 2**53 + 1]), base=10)}
    for column in ([2**53 + 1, -1, 7], packed([2**53 + 1, 2**64 - 1, 7], "uint64")):
        for request in by_both({"inputs": {"f": column}}, rules, encoding=Encoding.MSGPACK):
            assert request.rows.values.tolist() == [2, 1, 0]


@pytest.mark.parametrize("text", [b"\xff", b"\xc3", b"\xc0\x80", b"\xed\xa0\x80", b"\xf4\x90\x80\x80"])
def test_bytes_that_are_not_utf8_get_no_score(text):
    decoder = Decoder(ONE, Limits(), {"f": FeatureRules(hash="xxh64")})
    with pytest.raises(MalformedBody):
        decoder.decode(b'{"inputs": {"f": ["%s"]}}' % text, Encoding.JSON)


def test_null_is_nan_where_that_is_the_default():
    signature, rules = Signature((), (DenseFeature("x", (2,)),)), {"x": FeatureRules(default=(math.nan, 5.0))}
    for request in by_both({"instances": [{"x": [None, None]}, {}, {"x": [1, 2]}]}, rules, signature):
        np.testing.assert_array_equal(request.rows.dense[0], [[math.nan, 5], [math.nan, 5], [1, 2]])


def test_unknown_features_are_ignored_only_if_asked():
    document = {"shared": {"new": {"values": ["é"]}}, "instances": [{"newer": [1.5, None, True], "f": 3}]}
    for request in by_both(document, {}, unknown_features=UnknownFeatures.IGNORE):
        assert (request.rows.values.tolist(), request.had_unknown) == ([3], True)
    with pytest.raises(UnknownFeature):
        by_both(document, {})
    kjt = {"inputs": {"kjt": {"keys": ["new", "f"], "values": [9, 3], "lengths": [1, 1]}}, "rows": 1}
    for request in by_both(kjt, {}, unknown_features=UnknownFeatures.IGNORE):
        assert (request.rows.values.tolist(), request.had_unknown) == ([3], True)


def random_rules(rng):
    """With a way to draw a value for them."""
    policy = rng.choice([OutOfRange.REJECT, OutOfRange.FALLBACK, OutOfRange.FALLBACK])
    numbers = [0, 1, 5, 60, 2**40, 2**63, 2**64 - 1]
    return rng.choice(
        [
            (FeatureRules(hash=rng.choice(list(HASHES))), TEXTS[:9]),
            (FeatureRules(policy, vocabulary=Vocabulary.of(TEXTS[:8])), TEXTS[:9]),
            (FeatureRules(policy, vocabulary=Vocabulary.of(numbers[1:]), base=10), numbers),
            (FeatureRules(policy, vocabulary=Vocabulary.of(numbers[1:]), base=16), list(map(hex, numbers))),
            (FeatureRules(rng.choice([policy, OutOfRange.MODULO]), base=16), list(map(hex, numbers))),
            (FeatureRules(OutOfRange.MODULO), numbers),
        ]
    )


def random_request(rng):
    sparse = [SparseFeature(f"s{at}", rng.choice([8, 50]), min_id=rng.choice([0, 0, -3])) for at in range(2)]
    columns = rng.choice([(IdRange(0, 49),) * 2, (IdRange(0, 5), IdRange(2, 70)), (None, IdRange(0, 9))])
    ids = DenseFeature("ids", (2,), rng.choice(["int64", "int32"])).with_ranges(columns)
    signature = Signature(tuple(sparse), (ids, DenseFeature("x", (2,), rng.choice(["float32", "float64"]))))
    drawn = {name: random_rules(rng) for name in ("s0", "s1", "ids")}
    rules = {name: own for name, (own, _) in drawn.items()}
    rules["ids"] = FeatureRules(**vars(rules["ids"]) | {"default": (3, 4)})
    rules["x"] = FeatureRules(default=(rng.choice([math.nan, 1.0]), 2.0), max=rng.choice([None, None, 9]))
    if rng.random() < 0.3 and not rules["s0"].hash:
        rules["s0"] = FeatureRules(**vars(rules["s0"]) | {"out_of_range": OutOfRange.DROP})
    values = {name: own for name, (_, own) in drawn.items()} | {"x": [0.5, 3, math.nan, *[1.0] * 9], "new": [1, "a"]}

    def cell(name):
        size = rng.randrange(3) if name[0] == "s" else 2
        items = [None if name[0] != "s" and rng.random() < 0.2 else rng.choice(values[name]) for _ in range(size)]
        return None if rng.random() < 0.2 else items

    names, count = rng.sample(list(values), rng.randint(2, 5)), rng.randint(1, 3)
    document = {"shared": {names[0]: cell(names[0])}}
    if rng.random() < 0.5:
        document["instances"] = [{name: cell(name) for name in names[1:] if rng.random() < 0.8} for _ in range(count)]
    else:
        document["inputs"] = {name: [cell(name) for _ in range(count)] for name in names[1:]}
    return signature, rules, document


def test_both_readers_agree_on_every_rule():
    fast = Counter()
    for seed in range(1500):
        signature, rules, document = random_request(random.Random(seed))
        decoder = Decoder(signature, Limits(), rules, unknown_features=UnknownFeatures.IGNORE)
        found = decoder.decode_quickly(encoded(document, Encoding.MSGPACK), Encoding.MSGPACK)
        try:
            expected = decoder.decode_document(document)
        except RequestError:
            assert found is None, seed
            continue
        fast[found is not None] += 1
        if found:
            np.testing.assert_equal(meaning(found.rows, signature), meaning(expected.rows, signature), str(seed))
            assert (found.rule_uses, found.had_unknown) == (expected.rule_uses, expected.had_unknown), seed
    assert (fast[True] > 500, fast[False]) == (True, 0)
