import sys

import pytest


@pytest.fixture(scope="session", autouse=True)
def _scratch_cache(tmp_path_factory):
    """Keeps tests, and the servers that they start, out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("SERRATE_WORKERS", "1")  # the same on any machine
        patch.setenv("SERRATE_COMPILE", "false")  # a minute of CPU for each model; its own tests turn it on
        yield


@pytest.fixture
def gpu():
    """For a test that is marked `gpu`: the device that `cuda` means."""
    from serrate.engine.device import set_up

    return set_up("cuda", None, ())


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and "tests.gpu.stand_in" not in sys.modules:  # as with `-p tests.gpu.stand_in`
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device, and there is none")
