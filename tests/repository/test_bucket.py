"""A bucket as a source, against a small S3 on loopback that can hold odd keys and cut its answers short."""

import hashlib
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

from serrate.repository.layout import scan
from serrate.repository.sources import Changed, SourceError, downloads
from serrate.repository.sources.bucket import BucketSource

DATA = os.urandom(10_000)


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        store, url = self.server, urlsplit(self.path)
        key, query = unquote(url.path).removeprefix("/bucket").lstrip("/"), dict(parse_qsl(url.query))
        if "list-type" in query:
            store.listed.append(query.get("prefix", ""))
            return self._send(200, self._listing(query))
        if (data := store.objects.get(key)) is None or self.headers.get("if-match", etag(data)) != etag(data):
            return self._send(404 if data is None else 412, b"")
        headers = {"etag": etag(data), "last-modified": "Wed, 01 Jan 2020 00:00:00 GMT"}
        if self.command == "HEAD":
            return self._send(200, data, headers)
        start, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["range"]).groups())
        if start >= store.down_from:
            return self._send(403, b"")
        store.ranges.append(start)
        headers["content-range"] = f"bytes {start}-{last}/{len(data)}"
        return self._send(206, data[start : last + 1], headers, store.most_bytes)

    def _listing(self, query):
        prefix, files, folders = query.get("prefix", ""), [], {}
        for key, data in sorted(self.server.objects.items()):
            if not key.startswith(prefix) or key <= query.get("start-after", ""):
                continue
            if "delimiter" in query and "/" in key[len(prefix) :]:
                folders[
                    f"<CommonPrefixes><Prefix>{key[: key.index('/', len(prefix)) + 1]}</Prefix></CommonPrefixes>"
                ] = 1
                continue
            facts = (
                f"<Size>{len(data)}</Size><ETag>{etag(data)}</ETag><LastModified>2020-01-01T00:00:00Z</LastModified>"
            )
            files.append(f"<Contents><Key>{key}</Key>{facts}</Contents>")
        return "".join(["<ListBucketResult>", *files, *folders, "</ListBucketResult>"]).encode()

    def _send(self, status, body, headers=None, most=None):
        self.send_response(status)
        for name, value in {"content-length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body[:most])

    def log_message(self, *_):
        pass


def etag(data):
    return hashlib.sha256(data).hexdigest()[:16]


@pytest.fixture
def store(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.objects, server.listed, server.ranges = {"models/ads/1/model.pt2": DATA}, [], []
        server.most_bytes, server.down_from = None, len(DATA)
        keys = {"ENDPOINT": f"http://127.0.0.1:{server.server_port}", "ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b"}
        for name, value in (keys | {"REGION": "us-east-1"}).items():
            monkeypatch.setenv(f"AWS_{name}", value)
        monkeypatch.setattr(downloads, "RANGE_BYTES", 1000)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def source(store, tmp_path):
    return BucketSource("s3://bucket/models", tmp_path)


def archive_in(source):
    return scan(source, {})["ads"].versions["1"].archive


@pytest.mark.parametrize("folder", ["", "ads/", "ads/1/", "ads/1/deltas/", "other/"])
@pytest.mark.parametrize("odd", ["/model.pt2", "./model.pt2", "../model.pt2"])
def test_a_key_that_no_file_could_have_hides_nothing(store, source, folder, odd):
    store.objects |= {f"models/{key}": b"x" for key in (folder + odd, "ads/1/deltas/7", "feed/2/model.pt2")}
    found = scan(source, {})
    assert {name: list(model.versions) for name, model in found.items()} == {"ads": ["1"], "feed": ["2"]}
    assert [file.key for file in found["ads"].versions["1"].deltas] == ["ads/1/deltas/7"]


def test_keys_that_cannot_be_gone_round_are_a_problem_of_their_model_alone(store, source):
    store.objects |= {f"models/feed/{key}": b"x" for key in ("/model.pt2", "2//model.pt2", "2/model.pt2")}
    found = scan(source, {})
    assert "feed/2//model.pt2" in found["feed"].policy
    assert list(found["ads"].versions) == ["1"]


def test_markers_of_folders_are_no_files(store, source):
    store.objects |= dict.fromkeys(["models/", "models/ads/", "models/ads/1/deltas/", "models/ads/2/"], b"")
    assert {version: files.deltas for version, files in scan(source, {})["ads"].versions.items()} == {"1": ()}


def test_a_url_of_one_archive_finds_its_own_files_and_lists_nothing_beside_it(store, tmp_path):
    store.objects |= {f"models/ads/1/{key}": b"x" for key in ("model.toml", "ids.txt", "deltas/1", "other.pt2")}
    source = BucketSource("s3://bucket/models/ads/1/model.pt2", tmp_path)
    (model,) = scan(source, {("1", "1"): ["ids.txt", "../secret.txt"]}).values()
    files = model.versions["1"]
    assert {file.key for file in (*files.parts, *files.deltas)} == {"model.pt2", "model.toml", "ids.txt", "deltas/1"}
    assert store.listed == ["models/ads/1/deltas/"]


def test_a_download_is_in_ranges_and_goes_on_however_often_it_is_cut(store, source):
    store.most_bytes = 200
    assert source.fetch(archive_in(source)).read() == DATA
    assert sorted(store.ranges) == list(range(0, len(DATA), 200))


def test_a_download_that_failed_is_resumed_by_the_next_process(store, source, tmp_path):
    store.down_from = 7000
    with pytest.raises(SourceError, match=r"can't download s3://bucket/models/ads/1/model\.pt2"):
        source.fetch(archive_in(source))
    store.down_from, store.ranges, again = len(DATA), [], BucketSource("s3://bucket/models", tmp_path)
    assert again.fetch(archive_in(again)).read() == again.fetch(archive_in(again)).read() == DATA
    assert set(store.ranges) == {7000, 8000, 9000}


def test_no_bytes_of_a_later_upload_are_taken(store, source):
    listed = archive_in(source)
    store.objects["models/ads/1/model.pt2"] = DATA[::-1]
    with pytest.raises(Changed):
        source.fetch(listed)


def test_copies_that_are_no_longer_wanted_are_removed(store, source, monkeypatch):
    store.objects["models/ads/2/model.pt2"] = b"newer"
    old, new = (files.archive for files in scan(source, {})["ads"].versions.values())
    paths = [source.fetch(file).path for file in (old, new)]
    monkeypatch.setattr(downloads, "KEEP_SECONDS", -1)
    source.keep_only([new], [])
    assert [path.exists() for path in paths] == [False, True]
