"""The exports, data and conformance check that lie beside the repository, in `../shared`."""

import json
import os
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


def shared(*parts):
    """A path there. Where it is missing the test skips, but fails in CI."""
    path = SHARED.joinpath(*parts)
    if not path.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"../shared/{'/'.join(parts)} is missing")
    return path


def shared_export(name):
    """An archive, and its `cases.json`: the true features, and rows with the eager model's scores."""
    return shared("exports", name, "model.pt2"), json.loads(shared("exports", name, "cases.json").read_text())
