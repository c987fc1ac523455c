import pytest

from tests.engine.retrieval.market import NextItem, Towers


@pytest.fixture(scope="session")
def archives(tmp_path_factory):
    return {kind: kind().export(tmp_path_factory.mktemp("market") / "model.pt2") for kind in (Towers, NextItem)}
