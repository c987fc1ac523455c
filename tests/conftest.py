import gc
import logging
import os
import sys
from pathlib import Path

import pytest

pytest_plugins = ["tests.gpu.plugin"]

LONGEST = [
    "gpu/test_stand_in.py",
    "wire/test_fuzz.py",
    "test_conformance.py",
    "server/processes/test_supervisor.py",
    "compiler/passes/test_zoo.py",
    "server/ray/test_cluster.py",
    "gpu/test_shared_models.py",
    "gpu/test_large_models.py",
    "cli/test_replay.py",
    "docs/test_examples.py",
    "test_install.py",
    "repository/test_swaps.py",
    "serving/test_pipelines.py",
    "wire/test_feeds.py",
    "wire/test_properties.py",
]
"""These start first, so that no worker is left to run one alone at the end."""


def pytest_configure():
    # Every server imports serrate and torch anew, and would otherwise compile them anew too.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    gc.set_threshold(20_000)  # as a server does


def pytest_collection_modifyitems(items):
    places = {Path(__file__).parent / name: place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path, len(places)))


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # or each full collection would walk all that every test file has imported
    # pytest gives a handler to each logger that does not propagate. With one, torch describes every step of an export.
    trace = logging.getLogger("torch.__trace")
    trace.handlers, trace.propagate = [], True


@pytest.fixture(scope="session", autouse=True)
def _scratch_cache(tmp_path_factory, pytestconfig):
    """Keeps tests, and the servers that they start, out of the user's cache. xdist's workers share one."""
    folder = tmp_path_factory.getbasetemp()
    cache = (folder.parent if hasattr(pytestconfig, "workerinput") else folder) / "cache"
    cache.mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(cache))
        patch.setenv("SERRATE_WORKERS", "1")  # the same on any machine
        patch.setenv("SERRATE_COMPILE", "false")  # a minute of CPU for each model; its own tests turn it on
        yield
