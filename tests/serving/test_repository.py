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


def test_a_folder_that_cannot_be_read_holds_up_no_other(repository, monkeypatch):
    def iterdir(path, real=Path.iterdir):  # root may read anything, so chmod would not do
        if path.name in ("feed", "v2.1"):
            raise PermissionError(13, "Permission denied", str(path))
        return real(path)

    monkeypatch.setattr(Path, "iterdir", iterdir)
    found = scan(repository)
    assert found["feed"].error.endswith("feed: Permission denied")
    assert list(found["ads"].versions) == ["1", "v2.1"]
