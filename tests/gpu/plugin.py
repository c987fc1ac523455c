"""What the mark `gpu` means. Such a test says `cuda`, and runs on a GPU or, with `--stand-in`, on the stand-in.

    pytest -m gpu --stand-in

The stand-in can't be unregistered, so `test_stand_in.py` runs that in a process of its own.
"""

import os
from importlib import import_module

import pytest

STAND_IN = "tests.gpu.stand_in"


def pytest_addoption(parser):
    parser.addoption("--stand-in", action="store_true", help="run the tests marked gpu on the stand-in device")


def pytest_configure(config):
    if config.getoption("stand_in"):
        import_module(STAND_IN)
        path = filter(None, [os.environ.get("PYTHONPATH"), str(config.rootpath)])
        os.environ.update(SERRATE_IMPORT=STAND_IN, PYTHONPATH=os.pathsep.join(path))  # for the commands that they run


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` imports only the files with such tests. The others take long, and need what a GPU host may lack."""
    if config.getoption("markexpr") == "gpu" and collection_path.is_relative_to(config.rootpath / "tests"):
        files = collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
        return not any(map(_names_the_mark, files)) or None
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        assert _names_the_mark(item.path), "`-m gpu` would not find this test: spell the mark out in its file"
        if not item.config.getoption("stand_in") and not import_module("torch").cuda.is_available():
            pytest.skip("needs a GPU; test_stand_in.py runs it on the stand-in")


@pytest.fixture
def gpu():
    """The device that `cuda` means."""
    return import_module("serrate.engine.device").set_up("cuda", None, ())


def _names_the_mark(path):
    return path.suffix == ".py" and "mark.gpu" in path.read_text()
