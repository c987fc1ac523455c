"""Fields that share a table by their offsets each take only their own ids."""

import pytest
import torch
from torch import nn

import serrate
from tests.exports import Model, assert_close, save


def fields_at(starts, folder):
    def forward(m, fields):
        return m.table(fields + fields.new_tensor(starts)).sum((1, 2))

    model = Model(forward, table=nn.Embedding(30, 4))
    return model, save(folder / "m.pt2", model, {"fields": torch.zeros(4, 3, dtype=torch.int64)})


@pytest.mark.parametrize(
    ("starts", "valid", "refused"),
    [
        ([0, 5, 15], [4, 9, 14], [[5, 0, 0], [0, 10, 0], [0, -1, 0], [0, 0, 15]]),
        ([20, 0, 0], [9, 19, 19], [[-1, 0, 0], [0, 0, 20]]),
        ([0, 1, 10], [9, 8, 19], [[10, 0, 0], [0, 9, 0]]),  # the 1 only steps past a padding row
        ([0, 1, 2], [29, -1, 27], []),
        ([1, 6, 16], [-1, -1, 13], [[5, 0, 0], [0, -2, 0]]),  # each field may have a row for -1
    ],
)
def test_an_id_past_its_field_is_refused(tmp_path, starts, valid, refused):
    model, path = fields_at(starts, tmp_path)
    with serrate.load(path, device="cpu") as predictor:
        assert_close(predictor.predict(inputs={"fields": [valid]})["output"], model(torch.tensor([valid])))
        for row in refused:
            with pytest.raises(serrate.RequestError) as caught:
                predictor.predict(inputs={"fields": [row]})
            assert caught.value.code == "id_out_of_range"


def test_a_policy_keeps_to_the_field_and_an_ids_rule_opens_the_table(tmp_path):
    (model, path), row = fields_at([0, 5, 15], tmp_path), [[7, 12, 3]]
    with serrate.load(path, device="cpu", out_of_range="modulo") as predictor:
        assert_close(predictor.predict(inputs={"fields": row})["output"], model(torch.tensor([[2, 2, 3]])))
    path.with_suffix(".toml").write_text("[features.fields]\nids = 30\n")
    with serrate.load(path, device="cpu") as predictor:
        assert_close(predictor.predict(inputs={"fields": row})["output"], model(torch.tensor(row)))
