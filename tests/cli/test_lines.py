import io
import json

import pytest

from serrate.cli.lines import is_row, read_lines
from serrate.errors import ConfigError, RequestError


@pytest.mark.parametrize("step", [1, 2, 3, 7, 100])
def test_lines_are_the_same_however_the_bytes_arrive(step):
    stream = io.BytesIO(b"\xef\xbb\xbf{}\r\n\r\n" + b"x" * 40 + b"\n \t\n[1]")
    lines = [line for lines in read_lines(lambda _: stream.read(step), 10) for line in lines]
    assert lines == [(1, b"{}"), (2, b""), (3, None), (4, b""), (5, b"[1]")]


@pytest.mark.parametrize("step", [1, 100])
def test_utf_16_as_powershell_writes_it_gives_the_same_lines(step):
    stream = io.BytesIO('"é"\r\n{}'.encode("utf-16"))
    lines = [line for lines in read_lines(lambda _: stream.read(step), 10) for line in lines]
    assert lines == [(1, '"é"'.encode()), (2, b"{}")]


def test_a_byte_that_is_not_utf_8_stays_in_its_line():
    assert list(read_lines(io.BytesIO(b'"\xe9"\n{}\n').read, 10)) == [[(1, b'"\xe9"'), (2, b"{}")]]


@pytest.mark.parametrize(("start", "kind"), [(b"\x1f\x8b\x08\0", "gzip"), (b"PAR1", "Parquet")])
def test_another_format_is_refused_by_name(start, kind):
    with pytest.raises(ConfigError, match=kind):
        next(read_lines(io.BytesIO(start).read, 10))


@pytest.mark.parametrize(
    ("line", "features", "row"),
    [
        ({}, ["x"], True),
        ({"rows": 2, "shared": 1}, ["rows", "shared"], True),
        ({"inputs": [1]}, ["x"], False),
        ({"instances": []}, ["x"], False),
        ({"inputs": [1, 2]}, ["inputs"], True),
        ({"inputs": {"values": [1], "weights": [2]}}, ["inputs"], True),
        ({"inputs": {"inputs": [[1, 2]]}}, ["inputs"], False),
        ({"instances": [{"inputs": 1}]}, ["inputs"], False),
        ({"instances": [4, 5]}, ["instances"], True),
        ({"instances": []}, ["instances"], True),
        ({"instances": [], "rows": 0}, ["instances"], False),
        ({"instances": [{"instances": [4]}]}, ["instances"], False),
    ],
)
def test_rows_are_told_from_requests_whatever_the_features_are_called(line, features, row):
    assert is_row(json.dumps(line).encode(), features) is row


@pytest.mark.parametrize("text", [b"{},{}", b'{"x":[1', b"[{}]", b"7", b'{"\xff":1}', b'{"x":' + b"[" * 10**5])
def test_only_one_whole_object_may_be_joined_to_other_lines(text):
    with pytest.raises(RequestError):
        is_row(text, ["x"])
