"""The copy of a bucket, listing by listing."""

import io
import zipfile

import pytest

from serrate.serving.storage.bucket import Object, as_files
from serrate.serving.storage.local import LocalCopy
from serrate.serving.storage.sync import Served, Sync

RULES = b'[features."*"]\nvocabulary = "words/{feature}.txt"'


def zipped():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as file:
        file.writestr("model/version", "1")
    return data.getvalue()


class Bucket(dict):
    url, folder_name, archive = "s3://bucket", "bucket", None

    def list(self):
        return as_files([Object(key, len(data), data.hex()) for key, data in self.items()])

    def read(self, wanted):
        yield memoryview(self[wanted.key])


@pytest.fixture
def bucket():
    return Bucket({"ads/1/model.pt2": zipped()})


@pytest.fixture
def step(bucket, tmp_path):
    copy = LocalCopy(tmp_path, "bucket")
    sync = Sync(bucket, copy)

    def step(times=1, serving=(), failed=()):
        for _ in range(times):
            sync.step(Served({("ads", each) for each in serving}, {("ads", each) for each in failed}))
        return {str(path.relative_to(copy.root)) for path in copy.root.rglob("*") if path.is_file()}

    return step


def test_a_version_appears_whole_once_two_listings_agree_and_its_rules_have_their_files(bucket, step):
    assert step() == set()
    assert step() == {"ads/1/model.pt2"}
    bucket |= {"ads/2/model.pt2": zipped(), "ads/2/model.toml": RULES}
    assert step(3) == {"ads/1/model.pt2"}
    bucket["ads/2/words/a.txt"] = b"a"
    assert step() == {"ads/1/model.pt2"}
    assert step() == bucket.keys()


def test_only_the_versions_that_may_serve_are_held(bucket, step):
    bucket |= {"ads/2/model.pt2": zipped(), "ads/3/model.pt2": zipped()}
    assert step(2) == {"ads/3/model.pt2"}
    assert step(2, failed="3") == {"ads/2/model.pt2", "ads/3/model.pt2"}
    bucket["ads/4/model.pt2"] = zipped()
    assert step(3, serving="4") == {"ads/4/model.pt2"}


def test_deltas_arrive_in_order_beside_their_version(bucket, step):
    step(2)
    bucket["ads/1/deltas/2.safetensors"] = b"second"
    step()
    bucket["ads/1/deltas/1.safetensors"] = b"first"
    assert step() == {"ads/1/model.pt2"}
    assert step() == bucket.keys()


def test_no_key_reaches_outside_the_copy():
    keys = ["../a.pt2", "a/../../b.pt2", "/a.pt2", "a//b.pt2", "a/.hidden.pt2", "a\n.pt2", "good.pt2"]
    assert list(as_files([Object(key, 1, "") for key in keys])) == ["good.pt2"]
