"""The sizes of request that an archive takes."""

import numpy as np
import pytest
import torch
from torch import nn

import serrate
from serrate.core.chunks import Budget
from serrate.core.collate import collate, concatenate
from serrate.core.settings import Settings
from serrate.errors import TooLarge
from serrate.exporting import ExportError
from serrate.wire.decode import Decoder
from serrate.wire.request import Limits
from tests.exports import Model, assert_close, load, loaded

TAGS = torch.tensor([1, 2, 3]), torch.tensor([0, 2, 3])


def branching(large):
    def forward(m, tags_values, tags_offsets):
        return m.tags(tags_values, tags_offsets) + bool(large(tags_values.shape[0], tags_offsets.shape[0] - 1))

    return Model(forward, tags=nn.EmbeddingBag(5, 1, include_last_offset=True))


def rows_of(served, **inputs):
    return Decoder(served.signature, Limits()).decode_document({"inputs": inputs}).rows


@pytest.mark.parametrize(
    ("large", "most", "what"),
    [(lambda ids, _: ids > 2_100_000, 2100, "ids in 'tags'"), (lambda _, rows: rows > 110_000, 110_000, "rows")],
)
def test_a_branch_that_is_too_large_to_try_becomes_a_limit(large, most, what, tmp_path):
    served = load(serrate.export(branching(large), TAGS, tmp_path / "model.pt2"), backend="eager")
    budget, row = Budget(served.signature, Settings()), rows_of(served, tags=[[1] * (1 if what == "rows" else 1000)])
    assert budget.cut(row.take(np.zeros(most, np.int64)))
    with pytest.raises(TooLarge, match=f"{what}, and this model takes at most"):
        budget.cut(row.take(np.zeros(most + 1, np.int64)))


def test_so_does_one_in_code_that_has_no_file(tmp_path):
    model = Model(eval("lambda m, x: x + 1 if x.shape[0] > 5_000_000 else x * 2"))
    served = load(serrate.export(model, torch.ones(2), tmp_path / "model.pt2"), backend="eager")
    assert [limit.max for limit in served.signature.shapes.request_limits] == [5_000_000]


def test_one_that_no_limit_describes_is_refused(tmp_path):
    with pytest.raises(ExportError, match="too large to check"):
        serrate.export(branching(lambda ids, rows: ids + rows > 3_000_000), TAGS, tmp_path / "model.pt2")


def test_an_export_that_is_fixed_at_one_row_runs_row_by_row(tmp_path):
    model, x = Model(lambda m, x: x / x.flatten().cumsum(0).max()), torch.rand(3, 2)
    served = loaded(tmp_path, model, {"x": x[:1]}, dynamic=False, backend="eager")
    assert not served.signature.shapes.rows_independent
    chunks = Budget(served.signature, Settings()).cut(rows_of(served, x=x.tolist()))
    scores = concatenate([collate([chunk.take()], served.signature).score_one(served.engine) for chunk in chunks])
    assert_close(scores["output"].values, torch.cat([model(row) for row in x.split(1)]))
