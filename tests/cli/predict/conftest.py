import pyarrow.parquet as pq
import pytest

from serrate.cli.predict.command import score_file
from serrate.core.settings import Settings
from serrate.serving.local import open_local
from tests.wire.arrow.ranker import write_ranker


@pytest.fixture(scope="session")
def score(tmp_path_factory):
    """Scores a file with the ranker, into one beside it. It returns the columns, where that is Parquet."""
    settings = Settings(device="cpu", batch_rows=1, backend="eager")  # so that a file has several parts
    model = open_local(write_ranker(tmp_path_factory.mktemp("ranker")), settings)

    def score(source, target="out.parquet", keep=("key",)):
        score_file(model, source, source.with_name(target), list(keep), settings)
        return pq.read_table(source.with_name(target)).to_pydict() if target.endswith("parquet") else None

    return score
