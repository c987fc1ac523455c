"""Models whose first trace is not the model: each is exported rightly, or refused with the line at fault."""

import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType

import serrate
from serrate.exporting import ExportError, ExportWarning
from tests.exports import Model, flat

pytestmark = pytest.mark.slow

IDS = 9000
BAGS = [[0, 5, 0], [], [IDS - 1, 77, 77], [0]]


def kjt(bags):
    return KeyedJaggedTensor(["seen"], flat(bags), lengths=torch.tensor([len(bag) for bag in bags]))


class Shifted(nn.EmbeddingBag):
    def forward(self, input, offsets, per_sample_weights):
        return super().forward(input.where(input != 77, 78), offsets)


def replace_bag(collection):
    collection.embedding_bags["seen"] = Shifted(IDS, 4, include_last_offset=True)


def replace_forward(collection):
    bag = collection.embedding_bags["seen"]
    bag.forward = (lambda self, input, offsets, **_: nn.EmbeddingBag.forward(self, input // 2, offsets)).__get__(bag)


CHANGES = {
    "padding_idx": lambda c: setattr(c.embedding_bags["seen"], "padding_idx", 77),
    "max_norm": lambda c: setattr(c.embedding_bags["seen"], "max_norm", 1.0),
    "mode": lambda c: setattr(c.embedding_bags["seen"], "mode", "max"),
    "a hook on a bag": lambda c: c.embedding_bags["seen"].register_forward_hook(lambda _, __, out: out.clamp(max=9)),
    "a parametrization": lambda c: nn.utils.parametrize.register_parametrization(
        c.embedding_bags["seen"], "weight", nn.Hardtanh(-9, 9)
    ),
    "a replaced bag": replace_bag,
    "a replaced forward": replace_forward,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_collection_that_its_config_does_not_describe_is_traced(name, serve, tmp_path):
    bags = EmbeddingBagCollection([EmbeddingBagConfig(IDS, 4, "seen", pooling=PoolingType.MEAN)])
    bags.embedding_bags["seen"].weight.data[77] = 50  # the one row on which most of the changes show
    CHANGES[name](bags)
    model = Model(lambda m, features: m.bags(features).values(), bags=bags)
    path = serrate.export(model, kjt([[3, 4]]), tmp_path / "model.pt2")
    with zipfile.ZipFile(path) as archive:
        assert b"ir_emb_lookup" not in archive.read("model/models/model.json")
    found = serve(path).predict(len(BAGS), {"seen": BAGS})["output"].values
    np.testing.assert_allclose(found, model(kjt(BAGS)).detach(), atol=1e-5)


def test_a_big_table_with_max_norm_is_not_rescaled_in_the_authors_model(tmp_path):
    model = nn.Embedding(20_000, 16, max_norm=1.0)
    before = model.weight.clone()
    serrate.export(model, torch.tensor([1, 2]), tmp_path / "model.pt2")
    assert torch.equal(model.weight, before)


@pytest.mark.parametrize(
    "is_odd",
    [
        lambda ids: ids[:, 0] * ids[:, 1] == 0,
        lambda ids: (ids + 1).amax(1) // IDS,
        lambda ids: (ids[:, -1] - ids[:, -2]) == 0,
        lambda ids: (ids == 4321).any(1),
    ],
    ids=["id 0", "the last id", "a repeated id", "an id that the graph names"],
)
def test_a_difference_on_rare_ids_is_found(is_odd, tmp_path):
    def forward(m, ids):
        return m.table(ids).sum((1, 2)) + is_odd(ids) * int(torch.compiler.is_exporting())

    with pytest.raises(ExportError, match=r"on rows padded .* differs"):
        serrate.export(Model(forward, table=nn.Embedding(IDS, 2)), torch.tensor([[3, 4, 5]]), tmp_path / "model.pt2")


def encoding(forward):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(4))
    nn.init.normal_(encoder.norm.bias)
    return Model(forward, table=nn.Embedding(20, 4), encoder=encoder)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("pad", [0, 7, 19])
def test_an_encoder_whose_padding_is_read_keeps_its_eager_zeros(pad, serve, tmp_path):
    model = encoding(lambda m, seen: m.encoder(m.table(seen), src_key_padding_mask=seen == pad).mean(1))
    with pytest.warns(ExportWarning, match="enable_nested_tensor=False"):
        served = serve(serrate.export(model, torch.tensor([[1, 2, 3, 4]]), tmp_path / "model.pt2"))
    for rows in ([[5, 6, pad, pad], [1, 2, 3, 4]], [[5, 6, pad, pad], [pad, 2, 3, 4]]):
        with torch.no_grad():
            expected = model(seen := torch.tensor(rows))
        np.testing.assert_allclose(served.predict(2, {"seen": seen})["output"].values, expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_whose_padding_is_masked_is_batched(serve, tmp_path):
    def forward(m, seen):
        return (m.encoder(m.table(seen), src_key_padding_mask=seen == 0) * (seen != 0).unsqueeze(2)).sum(1)

    served = serve(serrate.export(encoding(forward), torch.tensor([[1, 2, 3, 4]]), tmp_path / "model.pt2"))
    assert served.signature.shapes.rows_independent


def branching(is_taken, otherwise=lambda pooled: pooled * 2):
    def forward(m, tags_values, tags_offsets):
        pooled = m.table(tags_values, tags_offsets)
        if is_taken(tags_offsets.shape[0] - 1, tags_values.shape[0]):
            return otherwise(pooled)
        return pooled

    return Model(forward, table=nn.EmbeddingBag(30, 2, include_last_offset=True))


TAGS = (torch.tensor([1, 2, 3]), torch.tensor([0, 3]))


@pytest.mark.parametrize(
    ("is_taken", "where"),
    [
        (lambda rows, ids: rows > 2000, "2001 rows"),
        (lambda rows, ids: rows < 4, "3 rows"),
        (lambda rows, ids: rows == 64, "64 rows"),
        (lambda rows, ids: rows % 128 == 0, "128 rows"),
        (lambda rows, ids: rows * rows > 10**6, "1001 rows"),
        (lambda rows, ids: ids >= 50_000, "50000 ids in 'tags'"),
        (lambda rows, ids: ids > 500 * rows, "3501 ids in 'tags'"),
    ],
)
def test_a_branch_on_a_size_is_refused_with_its_line(is_taken, where, tmp_path):
    with pytest.raises(
        ExportError, match=rf"{where}.*test_faithful_archives.py:\d+ \(`if is_taken.* branches on a size"
    ):
        serrate.export(branching(is_taken), TAGS, tmp_path / "model.pt2")


def test_a_branch_on_the_rows_of_a_kjt_is_refused(tmp_path):
    def forward(m, features):
        return m.bags(features).values() * (2 if features.stride() > 700 else 1)

    bags = EmbeddingBagCollection([EmbeddingBagConfig(9, 4, "both", feature_names=["a", "b", "c"])])
    example = KeyedJaggedTensor(["a", "b", "c"], torch.arange(3), lengths=torch.ones(3, dtype=torch.int32))
    with pytest.raises(ExportError, match=r"on 701 rows.*branches on a size"):
        serrate.export(Model(forward, bags=bags), example, tmp_path / "model.pt2")


def test_a_branch_that_changes_no_score_is_exported(serve, tmp_path):
    model = branching(lambda rows, ids: rows > 400, lambda pooled: torch.cat(pooled.split(100)))
    found = serve(serrate.export(model, TAGS, tmp_path / "model.pt2")).predict(1, {"tags": [[1, 2, 3]]})
    np.testing.assert_allclose(found["output"].values, model(*TAGS).detach(), atol=1e-6)


def test_a_branch_in_a_model_that_runs_alone_is_its_limit(serve, tmp_path):
    model = Model(lambda m, x: x.softmax(0) if x.shape[0] <= 400 else x)
    shapes = serve(serrate.export(model, torch.ones(2), tmp_path / "model.pt2")).signature.shapes
    assert (shapes.max_rows, shapes.rows_independent) == (400, False)
