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
        ([20, 0, 10], [9, 9, 9], [[-1, 0, 0], [0, 0, 10]]),
        ([0, 0, 3], [29, 29, 26], []),  # the 3 only steps past special rows
        ([0, 1, 10], [29, 28, 19], []),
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


@pytest.mark.parametrize("rule", ["ids = 30", 'out_of_range = "modulo"', 'out_of_range = "fallback"'])
def test_an_ids_rule_opens_the_table_and_no_policy_changes_an_id_that_the_table_has(tmp_path, rule):
    (model, path), row = fields_at([0, 5, 15], tmp_path), [[7, 12, 3]]
    path.with_suffix(".toml").write_text(f"[features.fields]\n{rule}\n")
    with serrate.load(path, device="cpu") as predictor:
        assert_close(predictor.predict(inputs={"fields": row})["output"], model(torch.tensor(row)))


def test_a_shift_between_two_features_makes_no_fields(tmp_path):
    def forward(m, user, item):
        return m.table(torch.stack([user, item + 3], 1)).sum((1, 2))

    model, ids = (
        Model(forward, table=nn.Embedding(30, 4)),
        {"user": torch.tensor([0, 21]), "item": torch.tensor([5, 9])},
    )
    with serrate.load(save(tmp_path / "m.pt2", model, ids), device="cpu") as predictor:
        assert_close(predictor.predict(inputs={k: v.tolist() for k, v in ids.items()})["output"], model(**ids))
