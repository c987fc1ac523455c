import pytest

from tests.wire.arrow.ranker import write_ranker


@pytest.fixture(scope="session")
def ranker(tmp_path_factory):
    return write_ranker(tmp_path_factory.mktemp("ranker"))
