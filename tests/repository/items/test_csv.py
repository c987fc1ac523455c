"""Stored items in CSV and TSV."""

import gzip
import unicodedata

import pandas as pd
import pyarrow as pa
import pytest
import xxhash

import serrate
from serrate.core.settings import Settings
from serrate.datafiles.csv_attributes import typed_attribute
from serrate.serving.opening import open_here
from tests.exports import assert_close
from tests.repository.items.shop import ITEMS, USER, eager

FRAME = pd.DataFrame(ITEMS)


@pytest.fixture
def shop_with(archive, tmp_path):
    def shop_with(data, name="items.csv", rules=""):
        (tmp_path / "model.pt2").hardlink_to(archive)
        (tmp_path / "model.toml").write_text(f'{rules}\n[items]\nkey = "item"\nfile = "{name}"\n')
        (tmp_path / name).write_bytes(data)
        return tmp_path / "model.pt2"

    return shop_with


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("items.csv", b"Our shop\n\n" + FRAME.rename(columns=str.title).to_csv(sep=";").encode() + b";;;\n"),
        ("items.txt", FRAME.to_csv(sep="\t", index=False).encode("utf-16")),
        ("items.tsv.gz", gzip.compress(FRAME.to_csv(sep="\t", index=False).encode())),
    ],
    ids=["title", "utf-16", "gzip"],
)
def test_they_give_the_eager_scores(shop_with, name, data):
    predictor = serrate.load(shop_with(data, name), device="cpu")
    assert_close(predictor.predict(shared=USER, inputs={"item": FRAME["item"].tolist()})["head"], eager()["head"])


def test_words_stay_words_and_are_found_as_a_requests_are(shop_with):
    words = ["007", "NA", "1e5", "côte"]
    data = FRAME[:4].assign(item=words).to_csv(index=False).encode()
    predictor = serrate.load(shop_with(data, rules='features.item.hash = "xxh64"'), device="cpu")
    hashed = [
        item | {"item": xxhash.xxh64_intdigest(word.encode()) % 50} for item, word in zip(ITEMS, words, strict=False)
    ]
    assert_close(predictor.predict(shared=USER, inputs={"item": words})["head"], eager(hashed)["head"])
    found = predictor.predict(shared=USER, inputs={"item": [unicodedata.normalize("NFD", "côte")]})
    assert_close(found["head"], eager(hashed[3:])["head"])


def test_the_prediction_log_gets_their_values_and_not_their_text(shop_with):
    items = open_here(shop_with(FRAME.to_csv(index=False).encode()), Settings(device="cpu")).info.items
    assert items.files[0].as_in_the_file.to_pylist() == ITEMS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('item,tags\n1,[1]\n2,"1,2"\n', "row 2, tags: '1,2' may be one number or a list"),
        ("item,tags\n1,[1]\n2,x\n", "row 2, tags: .*'x'"),
        ("item,tags\n1,[1]\n1,[2]\n", "row 2: item 1 is also in row 1"),
        ("item,tags,tags\n1,1,2\n", "two columns named 'tags'"),
        ('item,tags\n1,"[1]\n2,[2]\n', "line 2: a quote opens"),
        ("item,tags\n", "has no rows"),
    ],
)
def test_a_bad_file_names_the_row_and_the_cause(shop_with, text, cause):
    with pytest.raises(serrate.ConfigError, match=cause):
        serrate.load(shop_with(text.encode()), device="cpu")


@pytest.mark.parametrize(
    ("cells", "delimiter", "values"),
    [
        (["4.5", "NA", "NaN"], ",", [4.5, None, None]),
        (["true", "#N/A"], ",", [True, None]),
        (["EU", "NA"], ",", ["EU", "NA"]),
        (["NA"], ",", ["NA"]),
        (["1.200", "5"], ",", [1.2, 5]),
        (["1.200", "5"], ";", ["1.200", "5"]),
        (["1,200", "2,5"], ";", [1.2, 2.5]),
    ],
    ids=str,
)
def test_an_attribute_has_missing_numbers_as_a_feature_does_and_is_never_a_guess(cells, delimiter, values):
    assert typed_attribute(pa.chunked_array([cells]), delimiter).to_pylist() == values
