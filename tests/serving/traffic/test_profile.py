import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from serrate.core.profile import add_to_file, merge, misfits, read_profile
from serrate.core.signature import DenseFeature, Signature, SparseFeature
from serrate.errors import ConfigError
from tests.cli.replay.toy import recorded, row

ONE = {"instances": [row([5, 70_000], [3], [-1, 2]), row([], [4])]}
OTHER = {"shared": {"history": list(range(40, 141))}, "instances": [{"item": 499, "price": [0, 9]}] * 30}


def test_two_profiles_merge_into_that_of_both_traffics():
    def comparable(profile):
        sparse = {name: replace(seen, pairs=0, matches=0) for name, seen in profile.sparse.items()}
        return replace(profile, first=0, last=0, seconds=0, sparse=sparse)

    merged = merge(recorded([ONE, OTHER]), recorded([OTHER, OTHER]))
    assert comparable(merged) == comparable(recorded([ONE, OTHER, OTHER, OTHER]))


@pytest.mark.parametrize(
    ("start", "seconds"), [(1000, 10), (1004, 14), (1015, 25), (90_000, 20)], ids=["beside", "overlap", "next", "later"]
)
def test_time_counts_once_however_many_workers_and_a_long_pause_not_at_all(start, seconds):
    a, b = (replace(recorded([ONE]), first=first, last=first + 10, seconds=10, requests=50) for first in (1000, start))
    assert merge(a, b).rate == merge(b, a).rate == 99 / seconds


def test_writers_that_race_lose_nothing_and_readers_never_see_half_a_file(tmp_path):
    path, profile = tmp_path / "m.profile.json", recorded([ONE])

    def write_and_read(_):
        add_to_file(path, profile)
        return read_profile(path).requests

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(write_and_read, range(24))) == 24


def test_a_write_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    add_to_file(path := tmp_path / "m.profile.json", recorded([ONE]))
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ConfigError, match="No space left"):
        add_to_file(path, recorded([OTHER]))
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda text: text[:90], "not a traffic profile"),
        (lambda text: "", "not a traffic profile"),
        (lambda text: "[" * 100_000, "not a traffic profile"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "format 2"),
        (lambda text: text.replace('"smallest": 5', '"smallest": 99999'), "in that order"),
        (lambda text: text.replace('"requests": 1', '"requests": -1'), "requests"),
    ],
)
def test_a_file_that_is_not_understood_is_explained_and_never_overwritten(tmp_path, spoil, complaint):
    add_to_file(path := tmp_path / "m.profile.json", recorded([ONE]))
    path.write_text(text := spoil(path.read_text()))
    with pytest.raises(ConfigError, match=complaint):
        add_to_file(path, recorded([ONE]))
    assert path.read_text() == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_profile_survives_an_editor(tmp_path, encoding):
    add_to_file(path := tmp_path / "m.profile.json", profile := recorded([ONE, OTHER]))
    path.write_text(json.dumps(json.loads(path.read_text()), indent=4, sort_keys=True), encoding, newline="\r\n")
    assert read_profile(path) == profile


def test_only_ids_beyond_a_table_are_misfits():
    smaller = Signature((SparseFeature("history", 70_000), SparseFeature("item", 5)), (DenseFeature("price"),))
    assert misfits(recorded([ONE]), smaller) == [
        "recorded traffic has ids 5 to 70000 for feature 'history', and this version has only 0 to 69999"
    ]
