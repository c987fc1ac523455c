import copy
import random
import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    JaggedTensor,
    KeyedJaggedTensor,
    PoolingType,
)
from torchrec.models.deepfm import SimpleDeepFMNN
from torchrec.models.dlrm import DLRM, DLRM_DCN
from torchrec.modules.feature_processor_ import PositionWeightedModule, PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.regroup import KTRegroupAsDict

import serrate

pytestmark = pytest.mark.slow

KEYS, IDS, LONGEST = ["seen", "item", "place"], 40, 4


def weight_of(value):
    return 0.5 + value / IDS


def kjt(lists, weighted=False):
    values = torch.tensor([value for key in KEYS for bag in lists[key] for value in bag], dtype=torch.int64)
    lengths = torch.tensor([len(bag) for key in KEYS for bag in lists[key]], dtype=torch.int32)
    return KeyedJaggedTensor(KEYS, values, weight_of(values) if weighted else None, lengths)


def draw(rows, longest=LONGEST):
    rng = random.Random(rows)
    return {key: [rng.choices(range(IDS), k=rng.randint(0, longest)) for _ in range(rows)] for key in KEYS}


def bags(weighted=False, pooling=PoolingType.SUM, data_type=DataType.FP32):
    shape = {"num_embeddings": IDS, "embedding_dim": 8, "data_type": data_type}
    tables = [
        EmbeddingBagConfig(name="products", feature_names=["item", "seen"], pooling=pooling, **shape),
        EmbeddingBagConfig(name="places", feature_names=["place"], **shape),
    ]
    return EmbeddingBagCollection(tables, is_weighted=weighted)


class Scorer(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.sparse, self.drop, self.head = sparse, nn.Dropout(), nn.Linear(27, 2)

    def pool(self, features):
        return self.sparse(features).values()

    def forward(self, dense_features, sparse_features):
        return self.head(self.drop(torch.cat([dense_features, self.pool(sparse_features)], dim=1)))


class Regrouped(Scorer):
    def __init__(self):
        super().__init__(bags())
        self.regroup = KTRegroupAsDict([["place", "seen"], ["item"]], ["user", "candidate"])

    def pool(self, features):
        groups = self.regroup([self.sparse(features)])
        return torch.cat([groups["user"], groups["candidate"].tanh()], dim=1)


class CalledTwice(Scorer):
    def pool(self, features):
        mirrored = KeyedJaggedTensor(KEYS, IDS - 1 - features.values(), lengths=features.lengths())
        return self.sparse(features).values() * self.sparse(features=mirrored).values()


class WithSpares(Scorer):
    """One collection under two names, and one that `forward` never calls."""

    def __init__(self):
        super().__init__(bags())
        self.alias, self.unused = self.sparse, bags()

    def pool(self, features):
        return self.alias(features).values()


class TwoTowers(Scorer):
    """Each collection reads only some of the keys, and the model reads one of them itself."""

    def __init__(self):
        super().__init__(EmbeddingBagCollection([EmbeddingBagConfig(IDS, 16, "seen")]))
        self.candidate = EmbeddingBagCollection([EmbeddingBagConfig(IDS, 8, "item")])
        self.norm = nn.BatchNorm1d(8)

    def pool(self, features):
        user = self.sparse(features)["seen"] / (1 + features["place"].lengths()[:, None])
        return torch.cat([user, self.norm(self.candidate(features)["item"])], dim=1)


class Sequences(Scorer):
    def __init__(self):
        super().__init__(EmbeddingCollection([EmbeddingConfig(IDS, 8, "everything", feature_names=KEYS)]))

    def pool(self, features):
        lists = self.sparse(features)
        return torch.cat([lists[key].to_padded_dense(LONGEST).tanh().sum(dim=1) for key in KEYS], dim=1)


def position_weighted(processors):
    return Scorer(FeatureProcessedEmbeddingBagCollection(bags(weighted=True), processors))


MODELS = {
    "mean pooling": lambda: Scorer(bags(pooling=PoolingType.MEAN)),
    "weighted": lambda: Scorer(bags(weighted=True)),
    "half tables": lambda: Scorer(bags(data_type=DataType.FP16)),
    "position weights": lambda: position_weighted(PositionWeightedModuleCollection(dict.fromkeys(KEYS, LONGEST))),
    "position weights by key": lambda: position_weighted({key: PositionWeightedModule(LONGEST) for key in KEYS}),
    "regrouped": Regrouped,
    "called twice": lambda: CalledTwice(bags()),
    "spare collections": WithSpares,
    "two towers": TwoTowers,
    "sequences": Sequences,
    "DLRM": lambda: DLRM(bags(), 3, [16, 8], [16, 1]),
    "DLRM-DCN": lambda: DLRM_DCN(bags(), 3, [16, 8], [16, 1], dcn_num_layers=2, dcn_low_rank_dim=4),
    "DeepFM": lambda: SimpleDeepFMNN(3, bags(), hidden_layer_size=16, deep_fm_dimension=4),
}


def trained(name):
    """No parameter keeps its initial value, so an export that initialised one afresh would show."""
    model = MODELS[name]()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    return model


def assert_scores_as_eager(served, model, weighted=False, tolerance=1e-5):
    for rows, longest in [(1, 0), (4, 0), (1, LONGEST), (2, 1), (77, LONGEST)]:
        lists, dense = draw(rows, longest), torch.randn(rows, 3)
        expected = model.eval()(dense, kjt(lists, weighted)).detach()
        found = served.predict(rows, lists | {"dense_features": dense}, weight_of if weighted else None)
        np.testing.assert_allclose(found["output"].values, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_served_with_its_eager_scores(name, serve, tmp_path):
    model, weighted = trained(name), name == "weighted"
    served = serve(serrate.export(model, (torch.randn(3, 3), kjt(draw(3), weighted)), tmp_path / "model.pt2"))
    assert_scores_as_eager(served, model, weighted, tolerance=5e-3 if name == "half tables" else 1e-5)
    assert served.signature.shapes.max_rows is None
    # Ids that the model computes, and lookups that are not pooled, have no fused form.
    assert served.report.path == "fused" or name in ("called twice", "sequences")


def lengths_of(*lengths):
    return torch.tensor(lengths, dtype=torch.int32)


EXAMPLES = {
    "one row": lambda: (torch.zeros(1, 3), kjt({"seen": [[]], "item": [[3]], "place": [[]]})),
    "no ids": lambda: (torch.zeros(2, 3), kjt(draw(2, longest=0))),
    "padded and empty": lambda: (
        torch.zeros(1, 3),
        KeyedJaggedTensor(KEYS, torch.tensor([0, 0]), lengths=lengths_of(0, 0, 0)),
    ),
    "offsets": lambda: (torch.ones(1, 3), KeyedJaggedTensor(KEYS, torch.arange(4), offsets=lengths_of(0, 2, 3, 4))),
    "variable batch": lambda: (
        torch.ones(3, 3),
        KeyedJaggedTensor(
            KEYS,
            torch.arange(8),
            lengths=lengths_of(3, 1, 1, 1, 0, 2),
            stride_per_key_per_rank=[[1], [3], [2]],
            inverse_indices=(KEYS, torch.tensor([[0, 0, 0], [0, 1, 2], [1, 0, 1]])),
        ),
    ),
    "by name": lambda: {"sparse_features": kjt(draw(2)), "dense_features": torch.ones(2, 3)},
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_any_example_gives_a_free_batch_size_and_id_count(name, serve, tmp_path):
    model = trained("mean pooling")
    assert_scores_as_eager(serve(serrate.export(model, EXAMPLES[name](), tmp_path / "model.pt2")), model)


def test_a_lone_collection_gives_an_output_for_each_key(serve, tmp_path):
    model, lists = bags(), draw(5)
    found = serve(serrate.export(model, kjt(draw(1)), tmp_path / "model.pt2")).predict(5, lists)
    for key, expected in model(kjt(lists)).to_dict().items():
        np.testing.assert_allclose(found[key].values, expected.detach(), atol=1e-6)


class PerId(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(IDS, 2)

    def forward(self, seen):
        return JaggedTensor(values=self.table(seen.values()).sum(dim=1), lengths=seen.lengths())


def test_a_jagged_tensor_goes_in_and_comes_out(serve, tmp_path):
    model, example = PerId(), JaggedTensor(values=torch.tensor([1]), lengths=lengths_of(1))
    served = serve(serrate.export(model, (example,), tmp_path / "model.pt2"))
    values, lengths = served.predict(3, {"seen": [[5, 6], [], [39]]})["output"]
    expected = model(JaggedTensor(values=torch.tensor([5, 6, 39]), lengths=lengths_of(2, 0, 1)))
    np.testing.assert_allclose(values, expected.values().detach(), atol=1e-6)
    assert lengths.tolist() == [2, 0, 1]


def test_the_archive_has_the_ir_form_and_the_model_is_as_it_was(tmp_path):
    model, example = trained("regrouped"), (torch.ones(2, 3), kjt(draw(2)))
    before = copy.deepcopy(model)
    with zipfile.ZipFile(serrate.export(model, example, tmp_path / "model.pt2")) as archive:
        assert b"torchrec.ir_emb_lookup" in archive.read("model/models/model.json")
    for module, earlier in zip(model.modules(), before.modules(), strict=True):
        assert module.training
        assert vars(module).keys() == vars(earlier).keys()
    assert dict(model.named_buffers()).keys() == dict(before.named_buffers()).keys()
    assert all(parameter.requires_grad for parameter in model.parameters())
    torch.testing.assert_close(model.eval()(*example), before.eval()(*example), rtol=0, atol=0)
