import pandas as pd
import pyarrow as pa
import pytest

import serrate
from tests.exports import assert_close
from tests.wire.arrow.ranker import ROWS, eager


def test_a_predictor_takes_a_data_frame_or_a_table(ranker):
    with serrate.load(ranker, device="cpu") as predictor:
        for table in (pd.DataFrame(ROWS, index=[9, 3, 1, 0]), pa.Table.from_pylist(ROWS)):
            assert_close(predictor.predict(inputs=table)["click"], eager()["click"])
        with pytest.raises(serrate.RequestError, match="no feature 'key'"):
            predictor.predict(inputs=pd.DataFrame(ROWS).assign(key="k"))
