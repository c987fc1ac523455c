"""The eager torch-rechub models, unchanged. Each takes a dict of tensors, and returns each row's scores."""

import torch
from torch import Tensor, nn
from torch_rechub.basic.features import DenseFeature, SequenceFeature, SparseFeature
from torch_rechub.basic.initializers import RandomUniform
from torch_rechub.basic.layers import MLP, EmbeddingLayer
from torch_rechub.models.generative.hstu import HSTUModel
from torch_rechub.models.multi_task import MMOE
from torch_rechub.models.ranking import BST, DIN, AutoInt, DCNv2, DeepFM

from benchmarks.flattening import columns
from benchmarks.workloads import ITEM_KEYS, Document, Shape

LAYERS = {"dims": [256, 128]}


class HstuRanker(nn.Module):
    """torch-rechub's HSTU encodes the history, and an MLP scores its last state with the user and the candidate."""

    def __init__(self, shape: Shape, features: list[SparseFeature]) -> None:
        super().__init__()
        width, self.features = shape.width, features
        sizes = {"d_model": width, "n_heads": 2, "n_layers": 2, "dqk": width // 2, "dv": width // 2}
        self.tower = HSTUModel(shape.table_rows, max_seq_len=shape.history_length, tie_embeddings=False, **sizes)
        self.tower.output_projection = nn.Linear(width, width)  # a state, in place of a logit for every item
        nn.init.uniform_(self.tower.token_embedding.weight, -0.5, 0.5)
        self.embedding = EmbeddingLayer(features)
        self.mlp = MLP((len(features) + 1) * width, **LAYERS)

    def forward(self, x: dict[str, Tensor]) -> Tensor:
        return self.rank(self.tower(x["item_history"])[:, -1], x)

    def rank(self, state: Tensor, x: dict[str, Tensor]) -> Tensor:
        embedded = self.embedding(x, self.features, squeeze_dim=True)
        return torch.sigmoid(self.mlp(torch.cat([state, embedded], dim=1)).squeeze(1))


def build(shape: Shape) -> nn.Module:
    """Its weights are as wide-ranging as trained ones, so that a wrong lookup shows in the score."""
    torch.manual_seed(0)
    model = _construct(shape)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d):
            layer.running_mean.uniform_(-0.1, 0.1)
            layer.running_var.uniform_(0.1, 0.5)
    return model.eval()


def arguments(shape: Shape, document: Document) -> tuple[dict[str, Tensor]]:
    return ({name: torch.from_numpy(column) for name, column in columns(shape, document).items()},)


def _construct(shape: Shape) -> nn.Module:
    limit = 0.15 if shape.name == "deepfm" else 0.5  # or its sum over all pairs of fields saturates the sigmoid
    table = {"vocab_size": shape.table_rows, "embed_dim": shape.width, "initializer": RandomUniform(-limit, limit)}
    sparse = [SparseFeature(key, **table) for key in shape.keys]
    dense = [DenseFeature(name) for name in shape.numbers]
    user = [feature for feature in sparse if feature.name not in ITEM_KEYS]
    item = [feature for feature in sparse if feature.name in ITEM_KEYS]
    histories = [
        SequenceFeature(name, pooling="concat", shared_with=name.removesuffix("_history"), **table)
        for name in shape.histories
    ]
    match shape.name:
        case "deepfm":
            return DeepFM(dense + sparse, sparse, LAYERS)
        case "dcnv2":
            return DCNv2(dense + sparse, 3, LAYERS, use_low_rank_mixture=False)  # the mixture fails on a lone row
        case "autoint":
            return AutoInt(sparse, dense, mlp_params=LAYERS)
        case "mmoe":
            return MMOE(dense + sparse, ["classification"] * 2, 4, {"dims": [128, 64]}, [{"dims": [32]}] * 2)
        case "din":
            return DIN(user, histories, item, LAYERS, {"dims": [36]})
        case "bst":
            return BST(user, histories, item, LAYERS, max_seq_len=shape.history_length + 1)
    return HstuRanker(shape, sparse)
