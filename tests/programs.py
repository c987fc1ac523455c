"""Outside programs that tests run. `.ci/install` installs them."""

import os
import shutil

import pytest


def program(name):
    """Its path. Where it is missing the test skips, but fails in CI."""
    path = shutil.which(name)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not on PATH; .ci/install installs it")
    return path
