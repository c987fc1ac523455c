import numpy as np
import pyarrow as pa
import pytest

from serrate.core.rules import FeatureRules
from serrate.core.signature import DenseFeature, Shapes, Signature, SparseFeature
from serrate.core.vocabulary import Vocabulary
from serrate.datafiles.csv_cells import CellReader
from serrate.wire.decode import Decoder
from serrate.wire.request import Limits

SIGNATURE = Signature(
    (SparseFeature("ids"), SparseFeature("tags"), SparseFeature("cities")),
    (DenseFeature("price"), DenseFeature("user", (), "int64"), DenseFeature("brand", (), "int64")),
    (),
    Shapes(),
)
HASHED = FeatureRules(hash="xxh64")
CITIES = FeatureRules(vocabulary=Vocabulary.of(["Paris, TX", "[PAD]", "[]"]))
DECODER = Decoder(SIGNATURE, Limits(), {"tags": HASHED, "brand": HASHED, "cities": CITIES})


def read(delimiter=",", **columns):
    """The first column's values, with a message for each cell that has none."""
    cells = next(iter(CellReader(DECODER, list(columns), delimiter).read(pa.table(columns)).values()))
    values = list(cells.at(np.arange(len(cells.values))))
    return [cells.failures[at].message if at in cells.failures else value for at, value in enumerate(values)]


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        *[("tags", text, ["a", "b"]) for text in ('["a","b"]', ' [ "a", "b" ]', '[\n"a",\n"b"\n]', "['a', 'b']")],
        ("tags", "[ ]", []),
        ("tags", '{"values": ["a"], "weights": [2]}', {"values": ["a"], "weights": [2]}),
        ("tags", "New York", "New York"),
        ("tags", "007", "007"),
        ("tags", " ", None),
        ("brand", "Barnes, Noble", "Barnes, Noble"),
        ("brand", "[unknown]", "[unknown]"),
        ("cities", " Paris, TX", "Paris, TX"),
        ("cities", "[PAD]", "[PAD]"),
        ("ids", str(2**64 - 1), 2**64 - 1),
        ("ids", "1.2E+01", 12),
        ("user", "1,234,567", 1234567),
        ("price", "\N{MINUS SIGN}1,5", -1.5),
        ("price", "1.234", 1.234),
        ("price", "0,125", 0.125),
        ("price", "1\xa0234,5", 1234.5),
        ("price", "1'234.5", 1234.5),
        ("price", "0x10", "0x10"),
        ("price", "1,2,3", "1,2,3"),
    ],
)
def test_a_cell_with_one_reading_gets_it(name, text, value):
    assert read(**{name: [text]}) == [value]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        *[
            ("tags", text, "one word or a list")
            for text in ("[a, b]", "['a' 'b']", "{a}", "('a')", "a|b", "a,b", '["a"')
        ],
        ("tags", " b", "' b' has space around it"),
        ("brand", '="007"', "what an export made"),
        ("brand", "1.23457E+15", "what an export made"),
        ("cities", "[]", "both a list and a word"),
        ("cities", "Rome,Oslo", "one word or a list"),
        ("tags", "red\nblue", "one word or a list"),
        ("ids", "1,234", "one number or a list"),
        ("ids", "1 234", "one number or a list"),
        ("ids", "[1 2]", "a list in JSON"),
        ("ids", '{"values": [1], "values": [2]}', "repeated"),
        ("user", "1.23457E+11", "every digit"),
        ("user", "9007199254740992.0", "every digit"),
        ("price", "1,234", "decimals or thousands"),
    ],
)
def test_a_cell_with_two_readings_gets_none(name, text, cause):
    assert cause in read(**{name: [text]})[0]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_column_shows_which_mark_sets_off_its_decimals(delimiter):
    assert read(delimiter, price=["1,234", "1.234", "2,5"]) == [1.234, 1234, 2.5]
    assert read(delimiter, price=["1,234", "1.234", "2.5"]) == [1234, 1.234, 2.5]
    assert read(delimiter, user=["1.234", "1.234.567"]) == [1234, 1234567]
    assert "may set off decimals" in read(delimiter, price=["[1,5]", "2,5"])[0]
    assert read(delimiter, price=["1,234"], user=["7,0"]) == [1.234]
    assert "decimals or thousands" in read(delimiter, price=["1.234", "2,5", "2.5"])[0]
    assert "decimals or thousands" in read(delimiter, user=["1.000"], price=["2,5"])[0]


def test_a_point_is_not_taken_for_granted_beside_semicolons():
    assert "decimals or thousands" in read(";", price=["1.234"])[0]
