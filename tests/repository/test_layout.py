"""What a scan finds on a disk, and when a change counts."""

import os
from pathlib import Path

import pytest

from serrate.repository.layout import scan
from serrate.repository.settling import Settler
from serrate.repository.sources.disk import DiskSource


@pytest.fixture
def root(tmp_path):
    versions = ("ads/1", "ads/v2.1", "ads/3.tmp", "ads/.4", "feed/2026-03-01T0900", "flat", ".hidden/1")
    for name in (*(f"{version}/model.pt2" for version in versions), "lone.pt2", "notes/README"):
        put(tmp_path / name)
    return tmp_path


def put(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def look(root, *named):
    return scan(DiskSource(root), {(name, "1"): named for name in ("ads", "flat", "lone")})


@pytest.fixture
def settled(root):
    """Each call is one poll later. It gives the model `ads`."""
    settler, clock = Settler(), iter(range(1000))

    def poll(*named):
        return settler.settle(look(root, *named), next(clock), 1).get("ads")

    poll(), poll()
    return poll


def test_a_scan_finds_versions_and_lone_archives_but_no_copy_in_progress(root):
    found = {name: list(model.versions) for name, model in look(root).items()}
    assert found == {"ads": ["1", "v2.1"], "feed": ["2026-03-01T0900"], "flat": ["1"], "lone": ["1"]}


def test_a_mount_that_is_lost_amid_a_scan_does_not_seem_to_have_lost_only_some_models(root):
    settler, whole = Settler(), look(root)
    listings = [whole, whole, {"ads": whole["ads"]}, {}, {}]
    seen = [set(settler.settle(listing, now, 1)) for now, listing in enumerate(listings)]
    assert seen[2:] == [set(whole), set(whole), set()]


def test_a_lone_file_is_named_after_its_stem_or_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = ("ranker.pt2", f"{tmp_path}/model.pt2", "model.pt2", "/model.pt2")
    assert [name for path in paths for name in look(Path(path))] == ["ranker", tmp_path.name, tmp_path.name, "model"]


def test_a_change_to_a_file_beside_the_archive_is_a_change_of_the_version(root):
    before = look(root)
    for name in ("ads/1/model.toml", "lone.toml"):
        put(root / name)
    assert [name for name, model in look(root).items() if model != before[name]] == ["ads", "lone"]


@pytest.mark.parametrize("spelled", ["_words/deep/a.txt", "_words/{feature}/a.txt", "_words/deep/{feature}.txt"])
@pytest.mark.parametrize(("name", "folder"), [("ads", "ads/1"), ("flat", "flat"), ("lone", "")])
def test_each_file_that_the_rules_name_is_watched_wherever_it_lies(root, name, folder, spelled):
    seen = [look(root, spelled)[name].versions["1"].parts]
    for text in ("a", "a\nb"):
        put(root / folder / "_words/deep/a.txt", text)
        files = look(root, spelled)[name].versions["1"]
        assert files.parts not in seen
        assert [name for name, _ in files.named[spelled]] == ["_words/deep/a.txt"]
        seen.append(files.parts)


@pytest.mark.parametrize("spelled", ["\0", "lone.pt2/a", "lone.pt2/{feature}", "\0/{feature}"])
def test_a_name_that_no_file_can_have_is_left_to_the_build(root, spelled):
    assert look(root, spelled)["lone"].versions["1"].named == {spelled: ()}


def test_deltas_go_by_their_numbers_and_copies_in_progress_are_left_out(root):
    for name in ("step-1000", "step-900", ".step-1", "step-2.tmp", "step-3.part"):
        put(root / "ads/1/deltas" / name)
    assert [file.name for file in look(root)["ads"].versions["1"].deltas] == ["step-900", "step-1000"]


def test_a_folder_that_cannot_be_read_holds_up_no_other(root, monkeypatch):
    def listdir(path, real=os.listdir):  # root may read anything, so chmod would not do
        if path.name in ("feed", "v2.1"):
            raise PermissionError(13, "Permission denied", str(path))
        return real(path)

    monkeypatch.setattr(os, "listdir", listdir)
    found = look(root)
    assert found["feed"].policy.endswith("feed: Permission denied")
    assert [bool(files.error) for files in found["ads"].versions.values()] == [False, True]


@pytest.mark.parametrize("name", ["versions.toml", "Versions.toml", "versions.toml.txt", "version.toml"])
def test_a_policy_that_would_be_ignored_is_an_error(root, name):
    (root / "ads" / name).symlink_to("nowhere") if name == "versions.toml" else put(root / "ads" / name, "pin = 1")
    assert f"ads/{name}" in look(root)["ads"].policy


def test_a_version_counts_once_its_whole_folder_has_lain_still(root, settled):
    put(root / "ads/7/model.pt2")
    for size in range(3):
        put(root / "ads/7/words.txt", "a" * size)
        assert settled().arriving == {"7"}
    assert "7" in settled().versions


def test_a_profile_or_a_log_that_keeps_changing_holds_nothing_up(root, settled):
    before = settled().versions["1"].parts
    put(root / "ads/1/model.toml")
    put(root / "ads/7/model.pt2")
    for size in range(2):
        put(root / "ads/1/train.log", "a" * size)
        put(root / "ads/7/model.profile.json", "a" * size)
        versions = settled().versions
    assert ("7" in versions, len(versions["1"].parts - before)) == (True, 1)


def test_a_file_that_is_gone_for_a_moment_is_never_missed(root, settled):
    for name in ("model.toml", "deltas/1", "deltas/2"):
        put(root / "ads/1" / name)
    settled()
    before = settled().versions["1"]
    (root / "ads/1/model.toml").unlink()
    (root / "ads/1/deltas/1").unlink()
    during = settled().versions["1"]
    assert (during.rules, during.deltas) == (before.rules, before.deltas)
    after = settled().versions["1"]
    assert (after.rules, after.deltas) == (None, before.deltas[1:])


def test_deltas_that_never_pause_count_one_by_one(root, settled):
    for number in range(5):
        put(root / f"ads/1/deltas/{number}")
        assert len(settled().versions["1"].deltas) == number
