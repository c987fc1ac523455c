import pickle
import shutil
from pathlib import Path

import pytest

import serrate
from serrate.core.bounds import ranges_of
from serrate.core.rules import FeatureRules, OutOfRange
from serrate.core.settings import Batching, Settings
from serrate.core.signature import DenseFeature, IdRange, Signature, SparseFeature, Width
from serrate.errors import ConfigError
from tests.configs import read_model_config
from tests.servers import serving

MODEL = Signature(
    (SparseFeature("item", 3, max_length=5), SparseFeature("free")),
    (DenseFeature("price", (2,), "float16"), DenseFeature("user.hour", (), "int64", 24)),
)


def dense(name, dtype, *ranges, shape=None):
    return DenseFeature(name, shape or (len(ranges),), dtype).with_ranges([ids and IdRange(*ids) for ids in ranges])


RANGED = Signature(
    (SparseFeature("padded", 9, min_id=-1), SparseFeature("from_one", 11, min_id=1), SparseFeature("free")),
    (
        dense("fields", "int64", (0, 29), (-5, 24), (-15, 14)),
        dense("tables", "int64", (0, 4), (0, 49)),
        dense("mixed", "float32", (0, 4), None, (0, 49), None, shape=(2, 2)),
        DenseFeature("plain", (2,)),
    ),
)
VOCABULARIES = {"good": "\ufeffa\r\né\r\n \r\n", "twice": "a\nb\na", "gap": "a\n\nb", "big": "a\nb\nc\nd", "empty": ""}
VOCABULARIES |= {"joined": "\ufeffa\n\ufeffb", "zeros": "a\nb\n\0\0\0", "quoted": '"a"\n"b"', "spaced": "a \nb"}
VOCABULARIES |= {"all spaced": "a \nb \n", "a cell": 'a\n"b, c"', "tokens": '"\n","\n1,2'}
VOCABULARIES |= {"indexed": ",word\n0,a\n1,b", "numbered": "a;1\nb;2\nc;3", "empty column": "a,\nb,"}


def applied(folder, text, model=RANGED, encoding="utf-8", policy=OutOfRange.REJECT):
    for name, words in VOCABULARIES.items():
        (folder / name).write_bytes(words.encode())
    (folder / "m.toml").write_bytes(text.encode(encoding))
    return read_model_config(folder / "m.pt2").apply(model, policy)


def rules(folder, text, encoding="utf-8", policy=OutOfRange.REJECT):
    return applied(folder, text, MODEL, encoding, policy)[1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_becomes_rules_that_can_be_pickled(tmp_path, encoding):
    text = 'format = 1 # é\r\n[features]\r\nitem = {vocabulary = "good", fallback_id = 2}\r\nprice.default = 1\r\n'
    assert pickle.loads(pickle.dumps(rules(tmp_path, text, encoding))) == {
        "item": FeatureRules(OutOfRange.FALLBACK, 2, {"a": 0, "é": 1}),
        "price": FeatureRules(default=(1, 1)),
    }


def test_quotes_and_commas_that_no_csv_would_have_are_words(tmp_path):
    assert rules(tmp_path, 'features.item.vocabulary = "tokens"')["item"].vocabulary == {'"': 0, '","': 1, "1,2": 2}


def test_a_space_after_every_word_of_a_vocabulary_is_part_of_none(tmp_path):
    assert rules(tmp_path, 'features.item.vocabulary = "all spaced"')["item"].vocabulary == {"a": 0, "b": 1}


def test_the_setting_reaches_features_that_can_follow_it_and_the_file_overrides_it(tmp_path):
    assert set(rules(tmp_path, "", policy=OutOfRange.MODULO)) == {"item", "user.hour"}
    assert set(rules(tmp_path, "", policy=OutOfRange.DROP)) == {"item"}
    assert set(rules(tmp_path, 'features.item.out_of_range = "reject"', policy=OutOfRange.MODULO)) == {"user.hour"}


def test_the_setting_may_be_given_as_a_string():
    assert Settings(out_of_range="modulo").out_of_range is OutOfRange.MODULO
    with pytest.raises(ConfigError, match="one of reject, modulo"):
        Settings(out_of_range="mod")


def test_the_file_is_optional(tmp_path):
    assert read_model_config(tmp_path / "m.pt2").apply(MODEL) == (MODEL, {})


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("\n[features", "not valid TOML"),
        ("\nx = = 1\n", "line 2"),
        ("format = 2\nnew = 1", "format: is 2, and this serrate reads up to 1"),
        ("feature.item = {}", "feature: unknown key; did you mean 'features'"),
        ('batching = "no"', 'batching: expected one of "auto", "never", "always"'),
        ("features.item = 3", "features.item: expected a table"),
        ("features.iten = {}", "features.iten: no such feature; did you mean 'item'"),
        ('[features.item]\nbatching = "never"', "features.item.batching: this key is for the whole file"),
        ("features.item.max_len = 1", "features.item.max_len: unknown key; did you mean 'max_length'"),
        ('features.item.max_length = "1"', "features.item.max_length: expected `int`, got `str`"),
        ('features.item.out_of_range = "mod"', 'expected one of "reject", "modulo"'),
        ("features.item.max_length = 2", "which end"),
        ('features.item = {max_length = 6, keep = "last"}', "at most 5"),
        ("features.item.fallback_id = 3", "fallback_id: 3 is outside"),
        ('features.item = {fallback_id = 1, out_of_range = "drop"}', "no effect"),
        ("features.item.default = 1", "only a dense feature"),
        ('features.item.vocabulary = "none"', "vocabulary: can't read"),
        ('features.item.vocabulary = "twice"', "line 3: 'a' is also on line 1"),
        ('features.item.vocabulary = "gap"', "gap, line 2"),
        ('features.item.vocabulary = "joined"', "joined, line 2: it has a byte-order mark"),
        ('features.item.vocabulary = "zeros"', "zeros, line 3: it has a NUL"),
        ('features.item.vocabulary = "quoted"', "every line is in quotes"),
        ('features.item.vocabulary = "a cell"', "is in quotes, as in a CSV; write it without"),
        ('features.item.vocabulary = "indexed"', "has a second column, as in '0,a'"),
        ('features.item.vocabulary = "numbered"', "has a second column"),
        ('features.item.vocabulary = "empty column"', "has a second column"),
        ('features.item.vocabulary = "spaced"', "spaced, line 1: expected one word"),
        ("features.item.ids\xa0= 3", "the line is 'features.item.ids\\xa0= 3'"),
        ('features.item.vocabulary = "empty"', "empty, line 1"),
        ('features.item.vocabulary = "big"', "4 words, for 3 ids"),
        ('features.item = {vocabulary = "good", out_of_range = "modulo"}', "unknown word"),
        ('features.free.out_of_range = "modulo"', "no table"),
        ('features."user.hour".out_of_range = "drop"', 'features."user.hour".out_of_range: a dense feature'),
        ('features."user.hour".default = 24', "from 0 to 23"),
        ('features.price.hash = "sha256"', "not ids"),
        ("features.price.default = inf", "found inf"),
        ("features.price.default = 1e5", "expected float16"),
        ("features.price.default = [1, 2, 3]", "shape [2]"),
    ],
)
def test_a_mistake_names_the_file_and_the_key_or_line(tmp_path, text, says):
    with pytest.raises(ConfigError) as caught:
        rules(tmp_path, text)
    assert str(caught.value).startswith(str(tmp_path / "m.toml"))
    assert says in str(caught.value)
    assert "\n" not in str(caught.value)


def test_batching_is_auto_unless_the_file_says_otherwise(tmp_path):
    assert read_model_config(tmp_path / "m.pt2").batching is Batching.AUTO
    (tmp_path / "m.toml").write_text('batching = "never"')
    assert read_model_config(tmp_path / "m.pt2").batching is Batching.NEVER


@pytest.mark.parametrize(
    ("name", "ids", "expected"),
    [
        ("padded", "9", [(0, 8)]),
        ("from_one", "5", [(1, 4)]),
        ("free", "100", [(0, 99)]),
        ("fields", "[5, 10, 15]", [(0, 4), (0, 9), (0, 14)]),
        ("fields", "[5, false, 15]", [(0, 4), (-5, 24), (0, 14)]),
        ("tables", "10", [(0, 4), (0, 9)]),
        ("mixed", "3", [(0, 2), None, (0, 2), None]),
        ("mixed", "[[false, 7], [10, false]]", [(0, 4), (0, 6), (0, 9), None]),
        ("plain", "4", [(0, 3), (0, 3)]),
    ],
)
def test_ids_narrows_one_feature_and_leaves_the_others(tmp_path, name, ids, expected):
    signature, found = applied(tmp_path, f"features.{name}.ids = {ids}")
    (changed,) = {*signature.sparse, *signature.dense} - {*RANGED.sparse, *RANGED.dense}
    assert (changed.name, list(ranges_of(changed)), list(found)) == (name, expected, [name])


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("padded.ids = 10", "padded.ids: 10 would widen"),
        ("tables.ids = 51", "tables.ids: 51 would widen"),
        ("tables.ids = [6, 50]", "6 would widen the range of column 0, 0 to 4"),
        ("from_one.ids = 1", "leaves nothing"),
        ("free.ids = 0", "from 1 up"),
        ("free.ids = [3]", "expected one number"),
        ("tables.ids = [3]", "shape [2]"),
        ("tables.ids = [3, [3]]", "found [3]"),
        ("tables.ids = [3, true]", "or false"),
        ("tables.ids = [3, 2.5]", "found 2.5"),
        ("from_one.fallback_id = 0", "0 is outside the feature's ids, 1 to 10"),
        ("tables.fallback_id = 50", "50 is outside"),
        ("mixed.fallback_id = 5", "5 is outside the ids of column 0, 0 to 4"),
        ("fields = {ids = [5, 10, 15], fallback_id = 5}", "column 0, 0 to 4"),
        ("fields = {ids = [5, 10, 15], default = -1}", "from 0 to 4 in column 0"),
        ("tables.default = 50", "from 0 to 4 in column 0"),
        ('free = {ids = 3, vocabulary = "big"}', "4 words, for 3 ids"),
        ('mixed.hash = "sha256"', "float32"),
    ],
)
def test_a_rule_must_fit_the_ranges(tmp_path, text, says):
    with pytest.raises(ConfigError) as caught:
        applied(tmp_path, f"features.{text}")
    assert says in str(caught.value)


@pytest.mark.parametrize(
    "text",
    [
        "padded.fallback_id = -1",
        "fields.default = -1",
        "mixed.default = -1.0",
        "mixed.default = [[4.5, 1e9], [-0.5, 0]]",
        "tables.default = 7",
        "tables.fallback_id = 7",
        'free = {ids = 3, out_of_range = "modulo"}',
    ],
)
def test_a_rule_that_some_request_can_use_loads(tmp_path, text):
    assert len(applied(tmp_path, f"features.{text}")[1]) == 1


def test_the_setting_reaches_the_id_columns_of_floats(tmp_path):
    found = applied(tmp_path, "", policy=OutOfRange.FALLBACK)[1]
    assert set(found) == {"padded", "from_one", "fields", "tables", "mixed"}


def test_a_server_applies_counts_and_describes_the_rules_beside_its_model(tmp_path):
    shutil.copy(Path(serrate.__file__).parent / "demo/model.pt2", tmp_path / "m.pt2")
    (tmp_path / "items").write_text("hat\nsock\n")
    (tmp_path / "m.toml").write_text(
        '[features]\nitem.vocabulary = "items"\nhistory = {max_length = 2, keep = "last"}\nprice.default = 30'
    )
    with serving(tmp_path / "m.pt2", "--out-of-range", "modulo") as server:
        raw = server.predict({"instances": [{"item": "sock", "history": [4, 2**64 - 1, -1]}]})
        assert raw == server.predict({"instances": [{"item": "sock", "history": [615, 999], "price": 30}]})
        assert raw != server.predict({"instances": [{"item": "sock", "history": [4, 615], "price": 30}]})
        assert server.client.post("/predict", json={"instances": [{"item": "?", "history": -1}]}).status_code == 422
        counts = {"modulo": 2, "max_length": 1, "default": 1, "vocabulary": 3}
        assert {rule: server.metric("serrate_feature_rules_total", rule=rule) for rule in counts} == counts
        described = server.client.get("/models/m").json()
        assert described["features"]["item"]["rules"] == {"vocabulary_size": 2}
        server.predict(described["example"])


def test_a_loaded_model_goes_by_the_narrowed_range(tmp_path):
    shutil.copy(Path(serrate.__file__).parent / "demo/model.pt2", tmp_path / "m.pt2")
    (tmp_path / "m.toml").write_text("features.item.ids = 10")
    with serrate.load(tmp_path / "m.pt2", out_of_range="modulo", cache_dir=tmp_path) as model:
        (scores,) = model.predict(inputs={"item": [13, 3, 4]}, shared={"price": 30, "history": [1, 2]}).values()
    assert scores[0] == pytest.approx(scores[1], rel=1e-6) != scores[2]


SEQUENCE = Signature(
    (SparseFeature("item", 9),),
    (
        DenseFeature("h", (4,), "int64", 50),
        DenseFeature("free", (2,), "int64", 50, width=Width("w", 2)),
        DenseFeature("tied", (2,), width=Width("w", 2)),
        DenseFeature("n", (), "int64", 5, min_id=1),
        DenseFeature("x"),
    ),
)


def test_limits_padding_lengths_and_merlins_longer_name_become_rules(tmp_path):
    text = """[features]
    h = {pad = "left", pad_id = 49, keep = "last"}
    free = {pad = "right", max_length = 100, keep = "first"}
    n = {length_of = "h", min = 1}
    x = {min = -0.5, max = 3}
    item_.out_of_range = "drop"
    """
    assert applied(tmp_path, text, SEQUENCE) == (
        SEQUENCE,
        {
            "h": FeatureRules(pad="left", pad_id=49, keep="last"),
            "free": FeatureRules(pad="right", max_length=100, keep="first"),
            "n": FeatureRules(length_of="h", min=1),
            "x": FeatureRules(min=-0.5, max=3),
            "item": FeatureRules(OutOfRange.DROP),
        },
    )


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("x = {min = 2, max = 1}", "x.min: 2 is above max"),
        ("x.max = nan", "x.max: expected float32"),
        ("x = {min = 1, default = 0}", "x.default: 0 is outside min"),
        ("n.max = 2.5", "n.max: expected int64"),
        ("n.min = 5", "n.min: 5 leaves nothing"),
        ("item.min = 1", "item.min: only a dense feature"),
        ('h = {hash = "sha256", max = 3}', "h.max: has no effect"),
        ('item.pad = "left"', "item.pad: only a dense feature"),
        ('x.pad = "left"', "x.pad: the feature has shape []"),
        ("h.pad = true", 'h.pad: expected one of "left", "right"'),
        ("h.pad_id = 1", "h.pad_id: has no effect"),
        ('h = {pad = "left", pad_id = 50}', "h.pad_id: 50 is outside"),
        ('h = {pad = "left", pad_id = 0.0}', "h.pad_id: expected int64"),
        ('h.keep = "last"', "h.keep: has no effect"),
        ('h = {max_length = 2, keep = "last"}', "only with a `pad` rule"),
        ('h = {pad = "left", max_length = 5, keep = "last"}', "at most 4"),
        ('free = {pad = "left", keep = "last"}', "free.keep: has no effect without max_length"),
        ('n.length_of = "hh"', "did you mean 'h'"),
        ('n.length_of = "n"', "itself"),
        ('n.length_of = "h"', "give it pad"),
        ('n.length_of = "item"', "is sparse"),
        ('h.length_of = "free"', "one number in each row"),
        ('n = {length_of = "h", default = 1}', "n.default: has no effect"),
        ('h.out_of_range = "drop"', "give it `pad`"),
        ('h.aligned_with = "free"', "on a feature with `pad`"),
        ('h = {pad = "left", aligned_with = "x"}', "must be another feature with `pad`"),
        ('h = {pad = "left", out_of_range = "drop", ids = [5, 6, 7, 8]}', "differs from place to place"),
        ('free = {pad = "left", out_of_range = "drop"}\ntied.pad = "left"', "'tied' may run parallel"),
        ('free = {pad = "left", out_of_range = "drop", aligned_with = "h"}\nh.pad = "left"', "drops none itself"),
        ("item.ids = 3\nitem_.ids = 4", "the same feature"),
    ],
)
def test_a_list_rule_that_makes_no_sense_says_why(tmp_path, text, says):
    with pytest.raises(ConfigError) as caught:
        applied(tmp_path, f"[features]\n{text}", SEQUENCE)
    assert says in str(caught.value)


@pytest.mark.parametrize(
    ("beside", "policy"),
    [
        ("", "reject"),
        ("{aligned_with = false}", "drop"),
        ('{pad = "left"}', "reject"),
        ('{pad = "left", aligned_with = "free"}', "drop"),
        ('{pad = "left", aligned_with = false}', "drop"),
    ],
)
def test_the_setting_drops_from_a_padded_list_unless_another_may_run_parallel(tmp_path, beside, policy):
    text = f'[features]\nfree.pad = "left"\ntied = {beside or "{}"}'
    assert applied(tmp_path, text, SEQUENCE, policy=OutOfRange.DROP)[1]["free"].out_of_range == policy


@pytest.mark.parametrize(("rule", "free"), [("ids = 5", True), ("ids = [5, 6]", False), ("default = [1, 2]", False)])
def test_a_rule_for_each_place_holds_a_free_width_to_the_examples(tmp_path, rule, free):
    signature, _ = applied(tmp_path, f"features.free.{rule}", SEQUENCE)
    assert signature.free_widths == ((1, 2) if free else ())


@pytest.mark.slow
def test_the_files_table_dtype_wins_over_the_setting(tmp_path):
    archive, request = tmp_path / "m.pt2", {"instances": [{"item": 3, "price": 30, "history": [1, 2]}]}
    shutil.copy(Path(serrate.__file__).parent / "demo/model.pt2", archive)

    def score(text, setting):
        (tmp_path / "m.toml").write_text(text)
        (scores,) = serrate.load(archive, table_dtype=setting).predict(**request).values()
        return scores.item()

    exact, int8 = (pytest.approx(score('batching = "auto"', setting), abs=1e-6) for setting in ("exact", "int8"))
    assert exact != score('table_dtype = "int8"', "exact") == int8
    assert exact == score('table_dtype = "exact"', "int8") != int8
    (tmp_path / "m.toml").write_text('table_dtype = "fp16"')
    with pytest.raises(ConfigError, match=r"m\.toml: table_dtype: shards"):
        read_model_config(archive).over(Settings(shards=2))


def patterned(tmp_path, text):
    (tmp_path / "model.toml").write_text(text)
    signature = Signature(tuple(SparseFeature(name, 3) for name in ("C1", "C2", "D1")), (DenseFeature("I1"),))
    return read_model_config(tmp_path / "model.pt2").apply(signature)[1]


def test_a_pattern_gives_each_match_its_own_vocabulary_and_a_name_wins_over_it(tmp_path):
    (tmp_path / "C1.txt").write_text("ff\n0A\n")
    text = '[features]\n"C*" = {vocabulary = "{feature}.txt", base = 16}\nC2.hash = "xxh64"\n"I?".default = nan'
    rules = patterned(tmp_path, text)
    assert (dict(rules["C1"].vocabulary), rules["C2"].hash, str(rules["I1"].default[0])) == (
        {255: 0, 10: 1},
        "xxh64",
        "nan",
    )
    assert "D1" not in rules


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('"E*".base = 16', "matches no feature"),
        ('"C*".base = 16\n"?1".base = 16', "'C1' also matches 'C\\*'"),
        ('"*".base = 16', "for 'I1': the feature holds float32"),
        ('"C*".vocabulary = "{feature}.txt"', "for 'C1': can't read .*C1.txt"),
    ],
)
def test_a_pattern_that_does_not_fit_names_the_feature(tmp_path, text, cause):
    with pytest.raises(ConfigError, match=cause):
        patterned(tmp_path, f"[features]\n{text}")
