import pytest

from serrate.engine.retrieval.linear_scan import LinearScan
from tests.engine.retrieval.market import NextItem, Towers


@pytest.fixture(scope="session")
def archives(tmp_path_factory):
    return {kind: kind().export(tmp_path_factory.mktemp("market") / "model.pt2") for kind in (Towers, NextItem)}


@pytest.fixture
def linear_scans(monkeypatch):
    """What each of the extension's scans has found."""
    found, best = [], LinearScan.best
    monkeypatch.setattr(LinearScan, "best", lambda *given: found.append(best(*given)) or found[-1])
    return found
