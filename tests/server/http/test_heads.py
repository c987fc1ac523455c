"""Whatever the extension takes as one whole request, httptools reads in the same way."""

import random
from collections import Counter

import httptools
import pytest

from serrate.core import extension
from serrate.server.http.groups import _COMMON, _UNUSUAL, _head_of, _headers_in
from tests.wire.fuzz import damaged

LINES = [
    b"Host: a",
    b"Content-Type: application/json",
    b"ACCEPT: */*",
    b"accept: application/msgpack",
    b"X-Request-Id: 7",
    b"x-route-key: u 1",
    b"X-Timeout-Ms: 50",
    b"Connection: Keep-Alive",
    b"Authorization: Bearer k",
    b"traceparent: 00-1-2-01",
]
ODD_LINES = [
    b"Connection: close",
    b"Proxy-Connection: close",
    b"Transfer-Encoding: chunked",
    b"Content-Length: 2",
    b"Content-Length : 0",
    b"Expect: 100-continue",
    b"Upgrade: h2c",
    b"Content-Encoding: gzip",
    b" folded",
    b"x: a\nContent-Length: 0",
    b"x-request-id:  7 ",
]


class Heard:
    def __init__(self, message):
        self.headers, self.body, self.ends = {}, b"", []
        self._parser = httptools.HttpRequestParser(self)
        self._parser.feed_data(message)

    def on_header(self, name, value):
        self.headers[name.lower()] = value

    def on_body(self, body):
        self.body += body

    def on_message_complete(self):
        self.ends.append(self._parser.should_keep_alive())


def message(rng):
    body = rng.choice([b"{}", b"", b'{"a":\r\n\r\n1}', b"POST /predict HTTP/1.1\r\ncontent-length: 0\r\n\r\n"])
    lines = [*rng.choices(LINES, k=rng.randrange(4)), *rng.choices(ODD_LINES, k=rng.random() < 0.3)]
    lines.insert(rng.randint(0, len(lines)), b"Content-Length: %d" % (len(body) + rng.choice([0] * 8 + [1, -1])))
    whole = b"\r\n".join([b"POST %b HTTP/1.1" % rng.choice([b"/predict", b"/models/a/predict?b"]), *lines, b"", body])
    return damaged(rng, whole) if rng.random() < 0.5 else whole


@pytest.mark.skipif(bool(extension.MISSING), reason="it needs the extension")
def test_a_request_that_may_join_a_group_is_one_whole_request_to_httptools_too():
    own = b"x-request-id", b"x-route-key"
    rng, split, taken = random.Random(0), extension.native.Splitter((*_COMMON, *_UNUSUAL), own, 200).split, Counter()
    for sent in (message(rng) for _ in range(30_000)):
        head = (parts := split(sent)) and _head_of(parts[0])
        taken[bool(head)] += 1
        if head:
            heard = Heard(sent)
            assert (heard.ends, heard.body, *map(heard.headers.get, own)) == ([True], *parts[1:]), sent
            assert head.headers == {name: value for name, value in heard.headers.items() if name in _COMMON}, sent
            assert _headers_in(sent.partition(b"\r\n\r\n")[0]) == heard.headers, sent
            assert heard.headers.keys().isdisjoint(_UNUSUAL), sent
    assert min(taken.values()) > 5000, taken
