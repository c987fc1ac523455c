"""A brief run of `fuzz.py`, and proof that it finds faults."""

import re
import shutil

import pytest

from tests.wire import fuzz

pytestmark = pytest.mark.slow
SEEDS = 60


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return fuzz.build(fuzz.NATIVE, tmp_path_factory.mktemp("sanitized"))


def test_the_reader_is_sound_and_agrees_with_the_python_one(library):
    done = fuzz.run(library, 0, SEEDS)
    assert done.returncode == 0, done.stdout[-200:] + done.stderr
    taken, left = map(int, re.findall(r"(\d+) bodies taken so far, and (\d+) left", done.stdout)[-1])
    assert min(taken, left) > 10 * SEEDS


def test_a_read_of_one_byte_too_many_is_found(library, tmp_path):
    folder = shutil.copytree(library.parent, tmp_path / "objects", ignore=shutil.ignore_patterns("reader.o"))
    cursors = shutil.copytree(fuzz.NATIVE, tmp_path / "native") / "cursors.h"
    cursors.write_text(cursors.read_text().replace("at_ < end_ ? *at_", "at_ <= end_ ? *at_"))
    done = fuzz.run(fuzz.build(cursors.parent, folder), 0, SEEDS)
    assert done.returncode != 0
    assert "AddressSanitizer" in done.stderr
    assert "Bytes::peek" in done.stderr
