import pickle
import shutil
from pathlib import Path

import pytest

import serrate
from serrate.config import Settings
from serrate.config_files.model import read_feature_config
from serrate.errors import ConfigError
from serrate.rules import FeatureRules, OutOfRange
from serrate.signature import DenseFeature, Signature, SparseFeature
from tests.server import serving

MODEL = Signature(
    (SparseFeature("item", 3, max_length=5), SparseFeature("free")),
    (DenseFeature("price", (2,), "float16"), DenseFeature("user.hour", (), "int64", 24)),
)
VOCABULARIES = {"good": "\ufeffa\r\né\r\n \r\n", "twice": "a\nb\na", "gap": "a\n\nb", "big": "a\nb\nc\nd", "empty": ""}


def rules(folder, text, encoding="utf-8", policy=OutOfRange.REJECT):
    for name, words in VOCABULARIES.items():
        (folder / name).write_bytes(words.encode())
    (folder / "m.toml").write_bytes(text.encode(encoding))
    return read_feature_config(folder / "m.pt2").rules_for(MODEL, policy)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_becomes_rules_that_can_be_pickled(tmp_path, encoding):
    text = 'format = 1\r\n[features]\r\nitem = {vocabulary = "good", fallback_id = 2}\r\nprice.default = 1\r\n'
    assert pickle.loads(pickle.dumps(rules(tmp_path, text, encoding))) == {
        "item": FeatureRules(OutOfRange.FALLBACK, 2, {"a": 0, "é": 1}),
        "price": FeatureRules(default=(1, 1)),
    }


def test_the_setting_reaches_features_that_can_follow_it_and_the_file_overrides_it(tmp_path):
    assert set(rules(tmp_path, "", policy=OutOfRange.MODULO)) == {"item", "user.hour"}
    assert set(rules(tmp_path, "", policy=OutOfRange.DROP)) == {"item"}
    assert set(rules(tmp_path, 'features.item.out_of_range = "reject"', policy=OutOfRange.MODULO)) == {"user.hour"}


def test_the_setting_may_be_given_as_a_string():
    assert Settings(out_of_range="modulo").out_of_range is OutOfRange.MODULO
    with pytest.raises(ConfigError, match="one of reject, modulo"):
        Settings(out_of_range="mod")


def test_the_file_is_optional(tmp_path):
    assert read_feature_config(tmp_path / "m.pt2").rules_for(MODEL) == {}


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("\n[features", "not valid TOML"),
        ("\nx = = 1\n", "line 2"),
        ("format = 2\nnew = 1", "format: is 2, and this serrate reads up to 1"),
        ("feature.item = {}", "feature: unknown key; did you mean 'features'"),
        ("features.item = 3", "features.item: expected a table"),
        ("features.iten = {}", "features.iten: no such feature; did you mean 'item'"),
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
        ('features.item.vocabulary = "empty"', "empty, line 1"),
        ('features.item.vocabulary = "big"', "4 words, for 3 ids"),
        ('features.item = {vocabulary = "good", out_of_range = "modulo"}', "unknown word"),
        ('features.free.out_of_range = "modulo"', "no table"),
        ('features."user.hour".out_of_range = "drop"', 'features."user.hour".out_of_range: a dense feature'),
        ('features."user.hour".default = 24', "from 0 to 23"),
        ('features.price.hash = "sha256"', "not ids"),
        ("features.price.default = nan", "found nan"),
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
