from pathlib import Path

import pytest

from serrate.serving.repository import scan


@pytest.fixture
def repository(tmp_path):
    versions = ("ads/1", "ads/v2.1", "ads/3.tmp", "ads/.4", "feed/2026-03-01T0900", "flat", ".hidden/1")
    for name in (*(f"{version}/model.pt2" for version in versions), "lone.pt2", "notes/README"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


def test_a_scan_finds_versions_and_lone_archives_but_no_copy_in_progress(repository):
    found = {name: list(folder.versions) for name, folder in scan(repository).items()}
    assert found == {"ads": ["1", "v2.1"], "feed": ["2026-03-01T0900"], "flat": ["1"], "lone": ["1"]}


def test_a_change_to_a_file_beside_the_archive_is_a_change_of_the_version(repository):
    before = scan(repository)
    for name in ("ads/1/model.toml", "lone.toml"):
        (repository / name).touch()
    assert [name for name, folder in scan(repository).items() if folder != before[name]] == ["ads", "lone"]


@pytest.mark.parametrize("config", ["ads/1/model.toml", "flat/model.toml", "lone.toml"])
def test_each_file_that_the_rules_name_is_watched_wherever_it_lies(repository, config):
    def stamps():
        return [found.stamp for folder in scan(repository).values() for found in folder.versions.values()]

    words = (repository / config).parent / "_words/deep/a.txt"
    (repository / config).write_text('[features.a]\nvocabulary = "_words/deep/a.txt"')
    seen = [stamps()]
    words.parent.mkdir(parents=True)
    for text in ("a", "a\nb"):
        words.write_text(text)
        assert stamps() not in seen
        seen.append(stamps())


@pytest.mark.parametrize(
    "text", ["[features", '[features.a]\nvocabulary = "\\u0000"', "features.a.vocabulary = 'lone.pt2/a'"]
)
def test_a_mistake_in_the_rules_is_left_to_the_load(repository, text):
    (repository / "lone.toml").write_text(text)
    assert list(scan(repository)["lone"].versions) == ["1"]


def test_other_files_in_a_versions_folder_are_watched_but_are_not_the_model(repository):
    before = scan(repository)["ads"].versions["1"]
    (repository / "ads/1/README").touch()
    after = scan(repository)["ads"].versions["1"]
    assert after != before
    assert after.stamp == before.stamp


def test_a_folder_that_cannot_be_read_holds_up_no_other(repository, monkeypatch):
    def iterdir(path, real=Path.iterdir):  # root may read anything, so chmod would not do
        if path.name in ("feed", "v2.1"):
            raise PermissionError(13, "Permission denied", str(path))
        return real(path)

    monkeypatch.setattr(Path, "iterdir", iterdir)
    found = scan(repository)
    assert found["feed"].error.endswith("feed: Permission denied")
    assert list(found["ads"].versions) == ["1", "v2.1"]
