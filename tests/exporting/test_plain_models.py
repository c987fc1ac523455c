import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import serrate
from serrate.exporting import ExportError
from serrate.exporting.twin import twin_of
from tests import exports

BAGS = [[4, 9, 9], [], [29]]


class Bag(nn.Module):
    def __init__(self, last_offset=False):
        super().__init__()
        self.table = nn.EmbeddingBag(30, 4, mode="mean", include_last_offset=last_offset)

    def forward(self, tags_values, tags_offsets):
        return self.table(tags_values, tags_offsets).tanh()


@pytest.mark.parametrize(
    ("last_offset", "values", "offsets"), [(False, [1], [0]), (False, [], [0, 0]), (True, [], [0, 0])]
)
def test_an_embedding_bag_takes_offsets_with_or_without_a_last_entry(last_offset, values, offsets, serve, tmp_path):
    model, example = Bag(last_offset), (torch.tensor(values, dtype=torch.int64), torch.tensor(offsets))
    served = serve(serrate.export(model, example, tmp_path / "model.pt2"))
    expected = model(torch.tensor([4, 9, 9, 29]), torch.tensor([0, 3, 3, 4][: 3 + last_offset]))
    np.testing.assert_allclose(served.predict(3, {"tags": BAGS})["output"].values, expected.detach(), atol=1e-6)
    assert served.report.path == "fused"


class FromDict(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.tags = nn.Embedding(7, 4), nn.EmbeddingBag(30, 4, mode="sum")

    def forward(self, batch, *, boost, scale=1.0):
        starts = batch["tags_lengths"].cumsum(0) - batch["tags_lengths"]
        tags = self.tags(batch["tags_values"], starts.int())
        return {"match": (self.users(batch["user"]) * tags).sum(dim=1) * scale + boost, "tags": tags}


def test_dicts_keywords_constants_and_int32_ids_are_followed(serve, tmp_path):
    def inputs(users, values, lengths):
        tags = {"tags_values": torch.tensor(values, dtype=torch.int32), "tags_lengths": torch.tensor(lengths)}
        return {"batch": tags | {"user": torch.tensor(users)}, "boost": torch.rand(len(users)), "scale": 2.0}

    model, request = FromDict(), inputs([6, 0, 2], [4, 9, 9, 29], [3, 0, 1])
    served = serve(serrate.export(model, inputs([1], [2], [1]), tmp_path / "model.pt2"))
    found = served.predict(3, {"tags": BAGS, "user": request["batch"]["user"], "boost": request["boost"]})
    for name, expected in model(**request).items():
        np.testing.assert_allclose(found[name].values, expected.detach(), atol=1e-5)


class Formula(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula

    def forward(self, x):
        return self.formula(x)


def test_a_model_whose_rows_see_each_other_is_exported(serve, tmp_path):
    served = serve(serrate.export(Formula(lambda x: x.softmax(dim=0)), (torch.ones(1),), tmp_path / "model.pt2"))
    x = torch.randn(5)
    np.testing.assert_allclose(served.predict(5, {"x": x})["output"].values, x.softmax(dim=0), atol=1e-6)


@pytest.mark.parametrize(
    ("formula", "complaint"),
    [
        (lambda x: x + 1 if x.shape[0] == 1 else x * 2, "on one row.*'output' of the export differs"),
        (lambda x: x + torch.compiler.is_exporting(), "on the example.*'output' of the export differs"),
        (lambda x: {"loss": x.mean(), "score": x * 2}, r"has 2 outputs, but only \['score'\] can be served"),
        (lambda x: x if x.sum() > 0 else -x, "can't trace"),
        (lambda x: x.view(len(x), 2) * 2, "can't trace"),
    ],
)
def test_a_wrong_export_fails_loudly_and_leaves_the_old_file(formula, complaint, tmp_path):
    path = tmp_path / "model.pt2"
    path.write_text("the version in service")
    with pytest.raises(ExportError, match=complaint):
        serrate.export(Formula(formula), (torch.full((2, 2), 3.0),), path)
    assert path.read_text() == "the version in service"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("model", "example", "complaint"),
    [
        (Bag(), (torch.tensor([1]),), r"does not fit forward\(tags_values, tags_offsets\)"),
        (nn.EmbeddingBag(5, 2), (torch.tensor([1, 2, 3]), torch.tensor([0])), "'input' has 3, 'offsets' has 1"),
        (nn.Linear(2, 1), (torch.ones(0, 2),), "no rows"),
        (nn.Linear(2, 1), (np.ones((1, 2)),), "'input' in the example is a ndarray"),
        (nn.Linear(2, 1, device="meta"), (torch.ones(1, 2),), "weight is on the meta device"),
        (nn.Embedding(5, 2), (torch.tensor([5]),), "the model itself fails on the example"),
    ],
)
def test_a_mistake_is_named(model, example, complaint, tmp_path):
    with pytest.raises(ExportError, match=complaint):
        serrate.export(model, example, tmp_path / "model.pt2")


def test_the_archive_holds_no_source_path_and_no_example_data(tmp_path):
    private_id = 0x0123456789ABCDEF
    path = serrate.export(Formula(lambda x: x % 10), (torch.tensor([private_id]),), tmp_path / "new" / "model.pt2")
    with zipfile.ZipFile(path) as archive:
        content = b"".join(name.encode() + archive.read(name) for name in archive.namelist())
    for secret in (b".py", bytes(Path(__file__).parent), bytes(tmp_path), private_id.to_bytes(8, "little")):
        assert secret not in content


def test_big_tables_are_not_copied():
    model = nn.Embedding(20_000, 16)
    assert twin_of(model).weight.data_ptr() == model.weight.data_ptr()


def test_serrate_imports_torch_only_to_export_and_needs_no_torchrec(tmp_path):
    script = """
import sys, serrate
assert "torch" not in sys.modules
import serrate.exporting.export, torch
serrate.export(torch.nn.Embedding(5, 2), torch.tensor([1]), sys.argv[1])
assert "torchrec" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.pt2"], check=True)
    assert zipfile.is_zipfile(tmp_path / "model.pt2")


def test_merlins_names_give_a_feature_with_no_underscore(tmp_path):
    bag = torch.nn.EmbeddingBag(9, 2, include_last_offset=True)
    model = exports.Model(lambda m, batch: m.bag(batch["item__values"], batch["item__offsets"]), bag=bag)
    batch = {"item__values": torch.tensor([1, 2, 3, 4]), "item__offsets": torch.tensor([0, 1, 3, 4])}
    serrate.export(model, (batch,), tmp_path / "m.pt2")
    with serrate.load(tmp_path / "m.pt2") as served:
        exports.assert_close(served.predict(inputs={"item": [[1], [2, 3], [4]]})["output"], model(batch))
        with pytest.raises(serrate.RequestError, match="no feature 'item_'; did you mean 'item'"):
            served.predict(inputs={"item_": [[1]]})
