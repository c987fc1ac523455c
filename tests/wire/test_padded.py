"""Limits on dense values, lists for padded features, lengths that are filled in, and free widths."""

import json
import random
from itertools import accumulate

import jsonschema
import numpy as np
import pytest

from serrate.core.items.stored import Items
from serrate.core.items.table import Header, ItemTable
from serrate.core.rules import FeatureRules, OutOfRange
from serrate.core.signature import DenseFeature, Output, Signature, Width
from serrate.core.vocabulary import Vocabulary
from serrate.errors import IdOutOfRange, InvalidRequest, MissingFeature, TooLarge
from serrate.wire.decode import Decoder
from serrate.wire.oip.request import decode_request
from serrate.wire.oip.schema import example_infer_request
from serrate.wire.request import Encoding, Limits
from serrate.wire.schema import example_request, request_schema
from serrate.wire.tensors import Tensors
from serrate.wire.words import HASHES
from tests.wire.spellings import encoded

HISTORY, LENGTH = DenseFeature("h", (4,), "int64", 50), DenseFeature("n", (), "int64")
RIGHT, COUNT = FeatureRules(pad="right"), FeatureRules(length_of="h")


def model(*dense):
    return Signature((), dense, (Output("score"),))


def free(name, least=2, most=6, step=1, symbol="w"):
    return DenseFeature(name, (4,), "int64", 50, width=Width(symbol, least, most, step))


def request(document, *dense, encoding=Encoding.JSON, **rules):
    return Decoder(model(*dense), Limits(max_ids=100), rules).decode(encoded(document, encoding), encoding)


def columns(document, *dense, **rules):
    return [array.tolist() for array in request(document, *dense, **rules).rows.dense]


def refusal(kind, document, *dense, **rules):
    with pytest.raises(kind) as caught:
        request(document, *dense, **rules)
    return str(caught.value), caught.value.path


def tensor(name, data):
    return {"name": name, "datatype": "INT64", "shape": list(np.shape(data)), "data": data}


def infer(signature, rules, *inputs):
    body = json.dumps({"inputs": inputs}).encode()
    return decode_request(Tensors(signature, rules), Decoder(signature, Limits(), rules), None, body).rows


@pytest.mark.parametrize("encoding", Encoding)
@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "bfloat16", "int64", "uint8"])
def test_limits_hold_in_every_decoder_and_name_the_place(dtype, encoding):
    x, rules = DenseFeature("x", (2,), dtype), FeatureRules(min=1, max=20)
    assert columns({"inputs": {"x": [[1, 20]]}}, x, x=rules, encoding=encoding) == [[[1, 20]]]
    for wrong in (0, 21):
        for document, path in (
            ({"inputs": {"x": [[1, 1], [1, wrong]]}}, "inputs.x[1][1]"),
            ({"instances": [{"x": [wrong, 1]}]}, "instances[0].x[0]"),
            ({"instances": [{}], "shared": {"x": [1, wrong]}}, "shared.x[1]"),
        ):
            message, place = refusal(InvalidRequest, document, x, x=rules, encoding=encoding)
            assert ("at least 1 and at most 20" in message, place) == (True, path)


def test_a_float_limit_is_rounded_as_its_values_are_and_nan_is_outside():
    x, rules = DenseFeature("x"), FeatureRules(max=0.1)
    assert columns({"inputs": {"x": [0.1, -5]}}, x, x=rules) == [[np.float32(0.1), -5]]
    for wrong in (0.1001, float("nan")):
        found = refusal(InvalidRequest, {"inputs": {"x": [wrong]}}, x, x=rules, encoding=Encoding.MSGPACK)
        assert found[1] == "inputs.x[0]"


def test_every_form_of_ragged_lists_is_cut_padded_and_counted():
    for seed in range(100):
        rng = random.Random(seed)
        side, keep, cap = rng.choice(["left", "right"]), rng.choice(["first", "last"]), rng.choice([None, 3])
        feature = rng.choice([HISTORY, free("h", most=4)])
        lists = [[rng.randrange(50) for _ in range(rng.randrange(7))] for _ in range(rng.randint(1, 4))]
        kept = [row[: cap or 4] if keep == "first" else row[-(cap or 4) :] for row in lists]
        width = max(2, *map(len, kept)) if feature.width else 4
        padded = [[7] * (width - len(row)) + row if side == "left" else row + [7] * (width - len(row)) for row in kept]
        expected, signature = [padded, list(map(len, kept))], model(feature, LENGTH)
        rules = {"h": FeatureRules(pad=side, pad_id=7, keep=keep, max_length=cap), "n": COUNT}
        decoder, schema = Decoder(signature, Limits(), rules), request_schema(signature, Limits(), rules)
        values, lengths = [each for row in lists for each in row], list(map(len, lists))
        document = rng.choice(
            [
                {"instances": [{"h": row} for row in lists]},
                {"inputs": {"h": lists}},
                {"inputs": {"h": {"values": values, "lengths": lengths}}},
                {"inputs": {"h": {"values": values, "offsets": list(accumulate(lengths, initial=0))}}},
            ]
        )
        assert jsonschema.Draft202012Validator(schema).is_valid(document), seed
        for rows in (
            *(decoder.decode(encoded(document, encoding), encoding).rows for encoding in Encoding),
            decoder.decode_document({"inputs": {"h": [np.array(row, np.int32) for row in lists]}}).rows,
            infer(signature, rules, tensor("h_values", values), tensor("h_lengths", lengths)),
        ):
            assert [array.tolist() for array in rows.dense] == expected, seed


def test_a_matrix_of_any_width_and_a_shared_list_are_padded_too():
    signature, rules = model(HISTORY, LENGTH), {"h": RIGHT, "n": COUNT}
    decode = Decoder(signature, Limits(), rules).decode_document
    shared = decode({"shared": {"h": [1, 2]}, "inputs": {}, "rows": 2}).rows
    assert shared.shared == {"h", "n"}
    for rows in (
        shared,
        decode({"inputs": {"h": np.array([[1, 2], [1, 2]])}}).rows,
        infer(signature, rules, tensor("h", [[1, 2], [1, 2]])),
    ):
        assert [array.tolist() for array in rows.dense] == [[[1, 2, 0, 0]] * 2, [2, 2]]
    assert len(decode({"instances": []}).rows) == 0


def test_a_list_of_vectors_is_padded_with_whole_vectors():
    vectors, rules = DenseFeature("h", (3, 2)), FeatureRules(pad="left", pad_id=-1.0, default=(9.0,) * 6)
    found = columns({"inputs": {"h": [[[1, 2]], [[3, None], [5, 6]]]}}, vectors, h=rules)
    assert found == [[[[-1, -1], [-1, -1], [1, 2]], [[-1, -1], [3, 9], [5, 6]]]]
    assert refusal(InvalidRequest, {"inputs": {"h": [[], [[1, 2], [3]]]}}, vectors, h=rules)[1] == "inputs.h[1][1]"


def test_an_error_names_the_item_as_it_was_sent():
    rules = FeatureRules(pad="left", keep="last")
    assert refusal(IdOutOfRange, {"inputs": {"h": [[], [1, 50]]}}, HISTORY, h=rules)[1] == "inputs.h[1][1]"
    assert refusal(InvalidRequest, {"inputs": {"h": [[1, 1, 1, 1, "x"]]}}, HISTORY, h=rules)[1] == "inputs.h[0][4]"
    message, path = refusal(InvalidRequest, {"instances": [{"h": [1]}, {"h": [1] * 5}]}, HISTORY, h=RIGHT)
    assert ("at most 4" in message, "`keep`" in message, path) == (True, True, "instances[1].h")
    assert refusal(MissingFeature, {"instances": [{}]}, HISTORY, h=RIGHT)[1] == "instances[0].h"


@pytest.mark.parametrize("feature", [HISTORY, free("h", least=4)])
@pytest.mark.parametrize(
    ("rules", "sent", "ids"),
    [
        (
            {"vocabulary": Vocabulary.of("-ab"), "out_of_range": OutOfRange.FALLBACK, "fallback_id": 3},
            ["b", "?"],
            [2, 3],
        ),
        ({"hash": "sha256"}, ["a", "b"], [HASHES["sha256"](b"a") % 50, HASHES["sha256"](b"b") % 50]),
        ({"out_of_range": OutOfRange.MODULO}, [52, 2**64 - 1], [2, 15]),
        ({"default": (8,) * 4}, [None, 5], [8, 5]),
        ({"min": 10}, [10, 11], [10, 11]),
    ],
)
def test_other_rules_act_on_the_items_and_leave_the_padding_alone(feature, rules, sent, ids):
    found = request({"inputs": {"h": [sent, []]}}, feature, h=FeatureRules(pad="left", pad_id=4, **rules))
    assert found.rows.dense[0].tolist() == [[4, 4, *ids], [4] * 4]
    assert found.rule_uses["h", "pad"] == 6


def test_a_default_row_is_as_long_as_its_items_that_are_no_padding():
    for default, length in (((0, 0, 0, 0), 0), ((9, 0, 0, 0), 1)):
        rules = FeatureRules(pad="right", default=default)
        found = columns({"instances": [{}, {"h": [1, 2]}]}, HISTORY, LENGTH, h=rules, n=COUNT)
        assert found == [[list(default), [1, 2, 0, 0]], [length, 2]]


def test_a_length_that_is_sent_must_fit_its_list_unless_the_caller_has_padded():
    rules = {"h": FeatureRules(pad="right", keep="last"), "n": COUNT}
    lists = [[1, 2], [1, 2], [1, 2, 0, 0], [1] * 6, [1] * 6]
    assert columns({"inputs": {"h": lists, "n": [2, None, 2, 6, 4]}}, HISTORY, LENGTH, **rules)[1] == [2, 2, 2, 4, 4]
    for row, length in (([1, 2], 1), ([1, 2], 3), ([1] * 4, 5), ([1] * 4, -1), ([1] * 6, 3)):
        document = {"instances": [{"h": [1]}, {"h": row, "n": length}]}
        assert refusal(InvalidRequest, document, HISTORY, LENGTH, **rules)[1] == "instances[1].n"
    rows = request({"shared": {"n": 4}, "inputs": {"h": [[1] * 4, [1] * 6]}}, HISTORY, LENGTH, **rules).rows
    assert (rows.dense[1].tolist(), rows.shared) == ([4, 4], set())


def test_a_length_that_is_filled_in_keeps_to_its_own_limits():
    rules = {"h": RIGHT, "n": FeatureRules(length_of="h", min=1)}
    assert refusal(InvalidRequest, {"inputs": {"h": [[1], []]}}, HISTORY, LENGTH, **rules)[1] == "inputs.h[1]"


def test_padding_and_free_widths_count_towards_the_limit():
    wide = DenseFeature("h", (2**19,), "int64")
    assert "padding" in refusal(TooLarge, {"inputs": {"h": [[]] * 3}}, wide, h=RIGHT)[0]
    assert "102 ids" in refusal(TooLarge, {"inputs": {"h": [[1] * 6] * 17}}, free("h"))[0]


def test_a_free_width_takes_any_within_its_bounds_and_pads_none_without_a_rule():
    for width in range(2, 7):
        assert columns({"inputs": {"h": [[1] * width] * 2}}, free("h")) == [[[1] * width] * 2]
    for lists, says in (([[1]], "at least 2"), ([[1] * 7], "at most 6"), ([[1, 2], [1, 2, 3]], "inputs.h[1] has 3")):
        message, path = refusal(InvalidRequest, {"inputs": {"h": lists}}, free("h"))
        assert (says in message, path) == (True, "inputs.h[0]")
    assert refusal(IdOutOfRange, {"inputs": {"h": [[1, 1, 1, 1, 50]]}}, free("h"))[1] == "inputs.h[0][4]"
    assert "steps of 2" in refusal(InvalidRequest, {"inputs": {"h": [[1] * 3]}}, free("h", step=2))[0]
    assert columns({"inputs": {"h": [[1] * 3]}}, free("h", step=2), h=RIGHT) == [[[1, 1, 1, 0]]]


def test_widths_that_share_a_symbol_agree_and_others_need_not():
    features = free("a"), free("b", least=3, most=7), free("c", symbol="other")
    document = {"shared": {"a": [1, 2]}, "inputs": {"b": [[1, 2, 3, 4]], "c": [[1] * 5]}}
    message, path = refusal(InvalidRequest, document, *features)
    assert ("needs 3 items" in message, path) == (True, "shared.a")
    assert columns(document, *features, a=RIGHT) == [[[1, 2, 0]], [[1, 2, 3, 4]], [[1] * 5]]


@pytest.mark.parametrize("feature", [HISTORY, free("h")])
def test_the_examples_and_the_metadata_follow_the_rules(feature):
    signature = model(feature, LENGTH, DenseFeature("x"))
    rules = {"h": FeatureRules(pad="left", min=3), "n": COUNT, "x": FeatureRules(max=-2.5)}
    example, tensors = example_request(signature, rules), Tensors(signature, rules)
    schema = jsonschema.Draft202012Validator(request_schema(signature, Limits(), rules))
    assert example == {"instances": [{"h": [3] * 4, "x": -2.5}]}
    assert schema.is_valid(example)
    assert not any(schema.is_valid({"instances": [row]}) for row in ({"h": [3] * 7}, {"h": [2]}, {"x": 0}))
    assert {each["name"]: each["shape"] for each in tensors.listed_inputs()} == {"h": [-1, -1], "x": [-1]}
    assert infer(signature, rules, *example_infer_request(tensors, signature, rules)["inputs"]).dense[1] == [4]


@pytest.mark.parametrize("native", [True, False])
def test_unknown_items_leave_a_list_and_those_aligned_with_it_before_the_cut(native):
    words, times = Vocabulary.of("-abcde"), DenseFeature("t", (4,))
    rules = {"h": FeatureRules(OutOfRange.DROP, vocabulary=words, pad="left", keep="last"), "n": COUNT}
    rules["t"] = FeatureRules(pad="left", keep="last", aligned_with="h")
    decoder = Decoder(model(HISTORY, times, LENGTH), Limits(), rules, native)
    inputs = {"h": [list("ab?cd?e"), ["?"], list("a?b")], "t": [list(range(1, 8)), [1], [1, 2, 3]]}
    found = decoder.decode_objects({"inputs": inputs})
    ids, seconds, lengths = (array.tolist() for array in found.rows.dense)
    assert (ids, lengths) == ([[2, 3, 4, 5], [0] * 4, [0, 0, 1, 2]], [4, 0, 2])
    assert (seconds, found.rule_uses["h", "drop"]) == ([[2, 4, 5, 7], [0] * 4, [0, 0, 1, 3]], 4)
    with pytest.raises(InvalidRequest, match="aligned with 'h', which has 2 items") as caught:
        decoder.decode_objects({"instances": [{"h": ["a", "?"], "t": [1]}]})
    assert caught.value.path == "instances[0].t"


@pytest.mark.parametrize(
    ("document", "path", "says"),
    [
        ({"instances": [{"h": [1, 2, 3], "t": [1, 2]}]}, "instances[0].t", "has 3 items here, not 2"),
        ({"shared": {"h": [1]}, "inputs": {"t": [[1]]}}, "inputs.t[0]", "both in 'shared'"),
        ({"instances": [{"h": [0, 1, 99, 2], "t": [0, 1, 2, 3], "n": 3}]}, "instances[0].n", "without padding"),
    ],
)
def test_lists_that_may_be_out_of_step_get_no_score(document, path, says):
    rules = {
        "h": FeatureRules(OutOfRange.DROP, pad="left"),
        "t": FeatureRules(pad="left", aligned_with="h"),
        "n": COUNT,
    }
    message, place = refusal(InvalidRequest, document, HISTORY, DenseFeature("t", (4,)), LENGTH, **rules)
    assert (says in message, place) == (True, path)


@pytest.mark.parametrize("name", ["h", "t"])
def test_a_row_gives_both_of_two_stored_lists_that_are_aligned_or_neither(name):
    signature = model(DenseFeature("key", (), "int64"), HISTORY, DenseFeature("t", (4,)))
    rules, item = {"h": RIGHT, "t": FeatureRules(pad="right", aligned_with="h")}, {"key": 1, "h": [1], "t": [2]}
    stored = Decoder(signature, Limits(), rules).decode_objects({"instances": [item]}).rows
    table = ItemTable(ItemTable.laid_out(Header("key", [], list(item), 1), [stored], Vocabulary.of([1]), (), b""))
    decoder = Decoder(signature, Limits(), rules, items=Items((table,)))
    assert decoder.decode_objects({"instances": [{"key": 1}, item]}).rows.dense[2].tolist() == [[2, 0, 0, 0]] * 2
    for document in ({"instances": [{"key": 1, name: [3]}]}, {"shared": {name: [3]}, "inputs": {"key": [1]}}):
        with pytest.raises(InvalidRequest, match="aligned with 'h', so give both"):
            decoder.decode_objects(document)
