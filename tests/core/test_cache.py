import errno
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from serrate.core.cache import cache as getting
from serrate.core.cache import entries as cache
from serrate.core.cache import files, folders
from serrate.core.cache.cache import Cache
from serrate.core.cache.entries import building, open_entry, write_entry
from serrate.errors import LoadError

DATA = bytes(range(1, 256)) * 100


def write(root, key="a", data=DATA, **options):
    write_entry(root, key, b'{"n": 1}', [data], **options)
    return root / "models" / key


def names(root):
    return sorted(path.name for path in (root / "models").iterdir())


def zero_a_page(path):
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # the clock may be coarse
        with path.open("r+b") as file:
            file.seek(4096)
            file.write(bytes(4096))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def python(code, *arguments):
    prelude = (
        "import os, sys; from pathlib import Path; from serrate.core.cache.entries import *; root = Path(sys.argv[1])\n"
    )
    return subprocess.run([sys.executable, "-c", prelude + code, *arguments], timeout=60).returncode


def test_an_entry_holds_its_chunks_and_notes(tmp_path):
    chunks = [DATA, b"", memoryview(os.urandom(9 << 20)).cast("f", (9, 1 << 18)), DATA]
    write_entry(tmp_path, "a", b"{}", iter(chunks))
    entry = open_entry(tmp_path, "a")
    assert (entry.document, entry.folder) == (b"{}", tmp_path / "models/a")
    assert entry.memory[:] == b"".join(chunks)
    assert entry.read_note("plan") is None
    entry.write_note("plan", b"fast")
    assert entry.read_note("plan") == b"fast"


def test_an_entry_may_have_no_data(tmp_path):
    write(tmp_path, data=b"")
    assert open_entry(tmp_path, "a").memory[:] == b"\0"


def test_writes_to_the_memory_stay_private(tmp_path):
    write(tmp_path)
    entry = open_entry(tmp_path, "a")
    entry.memory[:4] = b"mine"
    assert open_entry(tmp_path, "a").memory[:] == DATA


def test_a_file_larger_than_memory_maps(tmp_path):
    folder, size = write(tmp_path), 2 * (psutil.virtual_memory().total + psutil.swap_memory().total)
    os.truncate(folder / cache.DATA, size)
    (folder / cache.CHECKSUMS).write_bytes(cache._checksums(b'{"n": 1}', size, 0))
    memory = open_entry(tmp_path, "a", check=False).memory
    memory[-1] = 7
    assert (len(memory), memory[0], memory[-1]) == (size, 1, 7)
    shutil.rmtree(tmp_path / "models")


def test_checking_does_not_keep_the_file_resident(tmp_path):
    write_entry(tmp_path, "a", b"{}", [bytes(1 << 20)] * 96)
    code = """
peak = lambda: int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
before = peak()
assert open_entry(root, "a") and peak() - before < 48_000
"""
    assert python(code, tmp_path) == 0
    shutil.rmtree(tmp_path / "models")


DAMAGE = {
    "removed": lambda path: path.unlink(),
    "emptied": lambda path: os.truncate(path, 0),
    "cut": lambda path: os.truncate(path, path.stat().st_size - 1),
    "grown": lambda path: os.truncate(path, path.stat().st_size + 1),
    "reversed": lambda path: path.write_bytes(path.read_bytes()[::-1]),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", [cache.DATA, cache.DOCUMENT, cache.CHECKSUMS])
def test_a_damaged_entry_is_logged_once_and_removed(tmp_path, caplog, name, damage):
    DAMAGE[damage](write(tmp_path) / name)
    assert open_entry(tmp_path, "a") is None
    assert open_entry(tmp_path, "a") is None
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert names(tmp_path) == []


def get(cache_, key="a"):
    return cache_.get(key, lambda folder: write(folder, key))


def test_an_entry_is_checked_in_full_and_built_again_if_it_is_damaged(tmp_path):
    first = get(Cache(tmp_path))
    zero_a_page(first.folder / cache.DATA)
    second = get(Cache(tmp_path))
    assert (second.memory[:], second.ref != first.ref) == (DATA, True)


def test_a_private_temporary_folder_stands_in_for_a_cache_that_cannot_be_written(tmp_path, monkeypatch):
    (unwritable := tmp_path / "file").touch()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(getting, "_SHARED_MEMORY", str(unwritable))
    entry = get(Cache(unwritable))
    assert (entry.memory[:], entry.folder.parents[2]) == (DATA, tmp_path)
    entry.folder.parents[1].chmod(0o777)  # anybody could have put code there
    with pytest.raises(LoadError, match="set --cache-dir"):
        get(Cache(unwritable))


def test_an_error_that_is_not_damage_removes_nothing(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.EMFILE, "too many open files")

    write(tmp_path)
    monkeypatch.setattr(files, "map_file", fail)
    assert open_entry(tmp_path, "a") is None
    assert names(tmp_path) == ["a"]


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_note_is_missing(tmp_path, damage):
    folder = write(tmp_path)
    open_entry(tmp_path, "a").write_note("plan", b"fast")
    assert open_entry(tmp_path, "a").read_note("plan") == b"fast"
    DAMAGE[damage](folder / "plan.note")
    assert open_entry(tmp_path, "a").read_note("plan") is None


def test_an_open_entry_outlives_its_folder_and_leaves_the_next_no_notes(tmp_path):
    write(tmp_path)
    old = open_entry(tmp_path, "a")
    write(tmp_path, data=b"new")
    old.write_note("plan", b"old")
    new = open_entry(tmp_path, "a")
    assert (new.memory[:], new.read_note("plan")) == (b"new", None)
    shutil.rmtree(new.folder)
    old.write_note("plan", b"ignored")
    assert (old.memory[:], names(tmp_path)) == (DATA, [])


def test_a_failed_write_changes_nothing(tmp_path):
    def chunks():
        yield bytes(3 << 20)
        raise RuntimeError

    write(tmp_path)
    with pytest.raises(RuntimeError):
        write_entry(tmp_path, "a", b"{}", chunks())
    assert names(tmp_path) == ["a"]
    assert open_entry(tmp_path, "a").memory[:] == DATA


def test_a_broken_link_in_a_folders_place_is_replaced(tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/a").symlink_to("nowhere")
    assert open_entry(tmp_path, "a") is None
    write(tmp_path)
    assert open_entry(tmp_path, "a").memory[:] == DATA


def test_a_cache_that_cannot_be_written_raises(tmp_path):
    (root := tmp_path / "file").touch()
    assert open_entry(root, "a") is None
    with pytest.raises(NotADirectoryError):
        write(root)
    with pytest.raises(NotADirectoryError), building(root, "a"):
        pass


def test_leftovers_of_killed_writers_go_and_a_live_writer_stays(tmp_path):
    def chunks():
        yield b"one"
        write(tmp_path, "b")
        yield b"two"

    code = "with building(root, 'x'): write_entry(root, 'x', b'', map(os._exit, [9]))"
    assert python(code, tmp_path) == 9
    assert len(names(tmp_path)) == 2
    write_entry(tmp_path, "a", b"{}", chunks())
    assert names(tmp_path) == ["a", "b"]
    assert open_entry(tmp_path, "a").memory[:] == b"onetwo"


@pytest.mark.parametrize(("limit", "value"), [("MAX_UNUSED_FOLDERS", 2), ("MAX_UNUSED_BYTES", 2.5 * len(DATA))])
def test_the_least_recently_opened_are_evicted(tmp_path, monkeypatch, limit, value):
    for age, key in enumerate("abcd"):
        os.utime(write(tmp_path, key), (age, age))
    open_entry(tmp_path, "a")
    monkeypatch.setattr(folders, limit, value)
    write(tmp_path, "e")
    assert names(tmp_path) == ["a", "d", "e"]


def test_a_full_disk_evicts_all_but_what_is_in_use(tmp_path, monkeypatch):
    for key in ("building", "unused", "viewed"):
        write(tmp_path, key)
    view = memoryview(open_entry(tmp_path, "viewed").memory)[:4]
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**9))
    with building(tmp_path, "building"):
        write(tmp_path, "new", size=10**9)
    assert names(tmp_path) == ["building", "new", "viewed"]
    del view
    write(tmp_path, "new", size=10**9)
    assert names(tmp_path) == ["new"]


def test_of_several_workers_one_prepares_in_its_child(tmp_path):
    built, together = [], threading.Barrier(4)

    def work(_):
        together.wait()
        with building(tmp_path, "a"):
            if not open_entry(tmp_path, "a"):
                built.append(python("write_entry(root, 'a', b'{}', [b'data'])", tmp_path))
            return open_entry(tmp_path, "a").memory[:]

    with building(tmp_path, "other"), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [b"data"] * 4
    assert (built, names(tmp_path)) == ([0], ["a"])


def test_racing_writers_and_readers_see_no_damage(tmp_path, caplog, monkeypatch):
    def work(number):
        for turn in range(25):
            key, text = "ab"[turn % 2], b"%d %d" % (number, turn)
            write_entry(tmp_path, key, text, [text])
            if entry := open_entry(tmp_path, key):
                assert entry.memory[:] == entry.document

    monkeypatch.setattr(folders, "MAX_UNUSED_FOLDERS", 1)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert not caplog.records
    assert set(names(tmp_path)) <= {"a", "b"}


@pytest.mark.parametrize("key", ["", "..", "a/b", ".hidden"])
def test_a_key_is_a_plain_name(tmp_path, key):
    with pytest.raises(ValueError, match="name"):
        open_entry(tmp_path, key)
