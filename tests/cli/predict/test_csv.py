import csv
import gzip
import os
import re
import threading

import pyarrow.parquet as pq
import pytest

from serrate.errors import SerrateError
from tests.cli.predict.keyed import KEYED, as_csv, assert_scored
from tests.cli.predict.toy import toy_model, try_to_score

HEADER = "key,user,country,tags,price,size"
SAVED = {
    "plain": as_csv().encode(),
    "semicolons": as_csv(delimiter=";").encode("utf-8-sig"),
    "decimal commas": re.sub(r"(;\d)\.(\d)", r"\1,\g<2>00", as_csv(delimiter=";")).encode(),
    "tabs and CR": as_csv(delimiter="\t", lineterminator="\r").encode(),
    "UTF-16": as_csv(delimiter="\t").encode("utf-16"),
    "all quoted": as_csv(quoting=csv.QUOTE_ALL).encode() + b"\r\n\r\n",
    "spaces": as_csv().replace("côte", " côte ").encode() + b"  \r\n",
    "space after commas": as_csv(delimiter="|").replace("|", ", ").replace("[", '"[').replace("]", ']"').encode(),
    "sep=": b"sep=;\r\n" + as_csv(delimiter=";").encode(),
    "an index": as_csv([{"": at} | row for at, row in enumerate(KEYED)]).encode(),
    "typed": as_csv().replace("user,", " user ,").replace(",7,", ", 7.0 ,").replace(',,"[0.5', ',#N/A,"[0.5').encode(),
    "a title": b'Price\n"Shop; week 3, or 4\n,,,,,\n' + as_csv().encode(),
    "a code page where nothing is read": b"\xc9t\xe9\n"
    + as_csv([{"": "@"} | row for row in KEYED]).encode().replace(b"@", b"\xe9"),
    "capitals": as_csv().replace(HEADER, HEADER.title()).encode(),
    "empty rows": as_csv().replace("\r\n", "\r\n,,,,,\r\n\r\n").encode(),
    "a last comma": as_csv().replace('"\r\n', '",\r\n').encode(),
    "lines in a cell": as_csv().replace("[1, 2]", "[\n 1,\n 2\n]").encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_csv_as_spreadsheets_save_it_gives_the_same_scores(score, tmp_path, form):
    for name, data in {"in.csv": SAVED[form], "in.CSV.gz": gzip.compress(SAVED[form]), "in.txt": SAVED[form]}.items():
        (tmp_path / name).write_bytes(data)
        assert_scored(score(tmp_path / name))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (as_csv().replace("côte", "Москва").encode("cp1251"), "line 4: .* save the file as UTF-8"),
        (as_csv().encode("cp1252"), "line 4: this is not UTF-8"),
        (as_csv(KEYED[:2]).encode("utf-16-le"), "UTF-16 with no byte-order mark"),
        (
            as_csv(delimiter=";").replace("1.5", "1,500").replace(".0;", ";").encode(),
            "row 1: price: the mark in '1,500'",
        ),
        (as_csv().replace(str(2**53 + 1), "9.0072E+15").encode(), r"row 1: user: .* found '9.0072E\+15'"),
        (as_csv().replace("tags", "tagz").encode(), "column 'tagz'.*'tags'"),
        (as_csv().replace("price", "tags").encode(), "two columns named 'tags'"),
        (as_csv().replace("price", "TAGS").replace("tags", "Tags").encode(), "two columns named 'tags'"),
        (as_csv().encode() + b"1,2\n", "line 6: expected 6 cells, found 2"),
        (b"key,user,price\na,1,2\nb,1,2,\n", "line 3: expected 3 cells, found 4"),
        (b'user,key\n1,a\n2,"b\n3,c\n', "line 3: a quote opens a cell"),
        (b'user,key\n1,"Weird Al" Yankovic\n', "line 2: a quote opens a cell"),
        (b'Title\nuser\tkey\n1\t"a\n2\tb\n\n3\t12"\n', "line 3: a quote here closes on line 6"),
        (b'user,key\n1,"[Live] a\n2,b\n3,12"\n', "line 2: a quote here closes on line 4"),
        (b'user,key\n1,"a\n \n2,b\n3,12"\n', "line 2: a quote here closes on line 5"),
        (b"1,a\nuser,key\n2,b\n", "line 2: the header has rows above it"),
        (b"", "no header"),
    ],
)
def test_csv_that_is_ambiguous_gets_a_message_that_names_the_cause(score, tmp_path, data, cause):
    (tmp_path / "in.csv").write_bytes(data)
    with pytest.raises(SerrateError, match=cause):
        score(tmp_path / "in.csv")


def test_a_cell_keeps_its_line_breaks_and_quotes(score, tmp_path):
    keys = ['a\r\n"b", c', '12" single', "d\ne", "f"]
    (tmp_path / "in.csv").write_bytes(
        as_csv([row | {"key": key} for row, key in zip(KEYED, keys, strict=True)]).encode()
    )
    assert score(tmp_path / "in.csv")["key"] == keys


def test_in_one_column_a_blank_line_is_no_row_and_empty_quotes_are_a_missing_value(tmp_path):
    (tmp_path / "in.tsv").write_text('x\n1,5\n\n""\n2\n')
    assert try_to_score(toy_model()[0], tmp_path / "in.tsv", tmp_path / "out.parquet").startswith("1 of 3 rows")
    assert pq.read_table(tmp_path / "out.parquet")["score"].to_pylist() == [1.5, None, 2]


def test_a_named_pipe_is_read(score, tmp_path):
    os.mkfifo(source := tmp_path / "in.csv")
    threading.Thread(target=source.write_bytes, args=[SAVED["UTF-16"]], daemon=True).start()
    assert_scored(score(source))


@pytest.mark.parametrize("written", ["x\n", "x\n1\n25\n3\n"])
def test_an_input_that_is_written_to_meanwhile_gives_no_output(tmp_path, monkeypatch, written):
    (source := tmp_path / "in.csv").write_text("x\n1\n2")
    model, engine = toy_model()
    run = engine.run
    monkeypatch.setattr(engine, "run", lambda staged: source.write_text(written) and run(staged))
    assert "changed while it was read" in try_to_score(model, source, tmp_path / "out.parquet")
    assert list(tmp_path.iterdir()) == [source]
