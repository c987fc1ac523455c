import gzip
import random
import zlib

import pytest

from serrate.errors import MalformedBody, TooLarge, UnsupportedMediaType
from serrate.wire.media import decompress, request_encoding, response_encoding
from serrate.wire.request import Encoding

JSON, MSGPACK = Encoding


@pytest.mark.parametrize(
    ("content_type", "body", "expected"),
    [
        (b"Application/JSON; charset=utf-8", b"\x81", JSON),
        (b"application/vnd.msgpack", b"{", MSGPACK),
        (None, b"\x81", MSGPACK),
        (None, b"", JSON),
        (b"text/plain", b"\xef\xbb\xbf{", JSON),
        (b"application/x-www-form-urlencoded", b" {", JSON),
    ],
)
def test_the_content_type_or_else_the_first_byte_tells_the_encoding(content_type, body, expected):
    assert request_encoding(content_type, body) is expected


def test_other_types_and_codings_are_refused_by_name():
    with pytest.raises(UnsupportedMediaType, match="text/csv"):
        request_encoding(b"text/csv", b"{}")
    with pytest.raises(UnsupportedMediaType, match="'br'"):
        decompress(b"", b"br", 10)


@pytest.mark.parametrize(
    ("accept", "default", "expected"),
    [
        (None, MSGPACK, MSGPACK),
        (b"text/html, */*", JSON, JSON),
        (b"application/x-msgpack", JSON, MSGPACK),
        (b"application/json, application/msgpack", MSGPACK, MSGPACK),
        (b"application/json, application/msgpack; q=0.5", MSGPACK, JSON),
        (b"application/msgpack;q=0", JSON, JSON),
        (b"application/msgpack;q=high", JSON, MSGPACK),
    ],
)
def test_the_answer_changes_encoding_only_where_accept_prefers_the_other(accept, default, expected):
    assert response_encoding(accept, default) is expected


def test_gzip_members_are_joined_up_to_the_limit():
    parts = [random.Random(0).randbytes(50_000), b"", b" " * 500_000, b"end"]
    body, size = b"".join(map(gzip.compress, parts)), sum(map(len, parts))
    assert decompress(body, b"GZIP", size) == b"".join(parts)
    with pytest.raises(TooLarge):
        decompress(body, b"gzip", size - 1)


@pytest.mark.parametrize(
    "body", [b"", b"{}{}", gzip.compress(b"{}", mtime=0)[:-1], gzip.compress(b"{}", mtime=0) + b"??"]
)
def test_broken_gzip_is_malformed(body):
    with pytest.raises(MalformedBody):
        decompress(body, b"gzip", 100)


def test_deflate_has_the_same_limit_and_checks():
    body = zlib.compress(b" " * 1000)
    assert decompress(body, b"deflate", 1000) == b" " * 1000
    with pytest.raises(TooLarge):
        decompress(body, b"deflate", 999)
    with pytest.raises(MalformedBody, match="deflate"):
        decompress(body[:-1], b"deflate", 1000)
