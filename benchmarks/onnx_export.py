"""Makes the ONNX files that the peers run, and counts their FLOPs.

A torch-rechub model is converted as it is, except that HSTU's tower runs once for each user. TorchRec's lookups don't
convert, so those models get lookups written for their traffic, around the same weights and dense layers. The feed's
models take a batch of users, and read each history once.
"""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import torch
from onnx_ir.passes.common import NameFixPass
from torch import Tensor, nn
from torch.export import Dim
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import embedding
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.feed_archives import Catalogue
from benchmarks.flattening import parse
from benchmarks.stored import Stored
from benchmarks.tensors import Layout
from benchmarks.workloads import ITEM_KEYS, MLPERF_LENGTHS, RETRIEVED, USER_KEYS, Shape, Workload, workloads_of

Feeds = dict[str, Tensor]


class Rewritten(nn.Module):
    """A TorchRec model that takes the arrays of `Layout`."""

    def __init__(self, model: nn.Module, shape: Shape) -> None:
        super().__init__()
        self.model, self.shape = model, shape
        bags = [layer for layer in model.modules() if isinstance(layer, nn.EmbeddingBag)]
        self.tables = nn.ParameterDict({key: bag.weight for key, bag in zip(shape.keys, bags, strict=True)})


class OneHotDlrm(Rewritten):
    def __init__(self, model: nn.Module, shape: Shape) -> None:
        super().__init__(model, shape)
        self.table = nn.Parameter(torch.cat([self.tables[key] for key in shape.keys]))
        self.starts = nn.Buffer(torch.arange(len(shape.keys)) * shape.table_rows)

    def forward(self, x: Feeds) -> Tensor:
        return _dlrm(self.model, x["dense"], embedding(x["ids"] + self.starts, self.table))


class MultiHotDlrm(Rewritten):
    def forward(self, x: Feeds) -> Tensor:
        bags = zip(self.shape.keys, x["ids"].split(MLPERF_LENGTHS, dim=1), strict=True)
        pooled = [embedding(ids, self.tables[key]).sum(1, keepdim=True) for key, ids in bags]
        return _dlrm(self.model, x["dense"], torch.cat(pooled, dim=1))


class SharedUser(Rewritten):
    def forward(self, x: Feeds) -> Tensor:
        user = [x["dense"], *(embedding(x[key], self.tables[key]).sum(1) for key in USER_KEYS)]
        item = [embedding(x["ids"][:, at], self.tables[key]) for at, key in enumerate(ITEM_KEYS)]
        return self.model.item_tower(torch.cat(item, dim=1)) @ self.model.user_tower(torch.cat(user, dim=1)).T


class Scattering(Rewritten):
    def __init__(self, model: nn.Module, shape: Shape) -> None:
        super().__init__(model, shape)
        self.table = nn.Parameter(torch.cat([self.tables[key] for key in shape.keys]))

    def forward(self, x: Feeds) -> Tensor:
        rows = x["dense"].shape[0]
        pooled = torch.zeros(rows * len(self.shape.keys), self.shape.width)
        pooled = pooled.index_put((x["slots"],), embedding(x["ids"], self.table), accumulate=True)
        return self.model.over(torch.cat([x["dense"], pooled.view(rows, -1)], dim=1))


class SharedTower(nn.Module):
    def __init__(self, model: nn.Module, _: Shape) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Feeds) -> Tensor:
        return self.model.rank(embedding(x["owner"], self.model.tower(x["item_history"])[:, -1]), x)


class UserTower(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Feeds) -> Tensor:
        return self.model.user_tower(x["history"])


class SharedHistory(nn.Module):
    """The feed's ranker, from `history` (users, length) and `item` (users, candidates). It stores the items."""

    def __init__(self, catalogue: Catalogue) -> None:
        super().__init__()
        self.model = catalogue.models["ranker"]
        self.brands, self.prices = nn.Buffer(catalogue.brands), nn.Buffer(catalogue.prices.unsqueeze(1))

    def forward(self, x: Feeds) -> Tensor:
        model, history, item = self.model, x["history"], x["item"]
        seen, candidates = model.items(history), model.items(item)
        affinity = candidates @ (seen.mT / 32**0.5) + torch.where(history == 0, -1e9, 0).unsqueeze(1)
        brands = model.brands(self.brands.index_select(0, item.flatten()).view_as(item))
        features = torch.cat([affinity.softmax(2) @ seen, candidates, brands, embedding(item, self.prices)], dim=2)
        return torch.sigmoid(model.mlp(features.flatten(0, 1))).view_as(item)


REWRITES = {
    "dlrm": OneHotDlrm,
    "multi-hot": MultiHotDlrm,
    "two-tower": SharedUser,
    "wide": Scattering,
    "hstu": SharedTower,
}


def make(stored: Stored) -> None:
    model = torch.load(stored.eager, mmap=True, weights_only=False)
    flops = (_convert_feed if stored.shape.library == "feed" else _convert)(stored, model)
    stored.flops_file.write_text(json.dumps(flops))


def _convert(stored: Stored, model: nn.Module) -> dict[str, int]:
    """Return each workload's FLOPs."""
    shape, layout, workloads = stored.shape, Layout(stored.shape), workloads_of(stored.shape.name)
    if shape.name in REWRITES:
        model = REWRITES[shape.name](model, shape).eval()

    def feeds(workload: Workload, requests: int) -> Feeds:
        documents = [parse(body) for body in stored.bodies(workload)[:requests]]
        arrays = layout.feeds(layout.stack(documents if layout.merges(documents[0]) else documents[:1]))
        return {name: torch.tensor(array).contiguous() for name, array in arrays.items()}

    _export(model, feeds(workloads[0], 3), stored.onnx)
    return {workload.name: _flops(model, feeds(workload, 1)) for workload in workloads}


def _convert_feed(stored: Stored, models: nn.ModuleDict) -> dict[str, int]:
    shape, catalogue, users = stored.shape, Catalogue(stored.shape, models), 3
    np.save(stored.item_vectors, catalogue.vectors.numpy())
    tower, ranker = UserTower(models["retrieval"]).eval(), SharedHistory(catalogue).eval()
    user = {"history": torch.ones(users, shape.history_length, dtype=torch.int64)}
    candidates = user | {"item": torch.ones(users, RETRIEVED, dtype=torch.int64)}
    _export(tower, user, stored.user_tower_onnx)
    _export(ranker, candidates, stored.onnx)
    retrieving = _flops(tower, user) // users + 2 * shape.table_rows * shape.width
    ranking = _flops(ranker, candidates) // users
    flops = {"retrieval": retrieving, "ranker": ranking, "feed": retrieving + ranking}
    return {workload.name: flops[workload.served] for workload in workloads_of(shape.name)}


def _export(model: nn.Module, example: Feeds, path: Path) -> None:
    dynamic = {name: {0: Dim.DYNAMIC} if len(tensor) > 1 else None for name, tensor in example.items()}
    names = {"input_names": list(example), "output_names": ["output"]}
    with redirect_stdout(sys.stderr):
        program = torch.onnx.export(model, (), kwargs={"x": example}, dynamic_shapes={"x": dynamic}, **names)
    NameFixPass()(program.model)  # `cat_1` names both a feature and one of torch's nodes
    program.save(path, external_data=True)


def _flops(model: nn.Module, feeds: Feeds) -> int:
    """The counter does not see into fused attention, so that is switched off."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(feeds)
    return counter.get_total_flops()


def _dlrm(model: nn.Module, dense: Tensor, pooled: Tensor) -> Tensor:
    """TorchRec's interaction, with one gather from the flattened products in place of its indexing by pairs."""
    dense = model.dense_arch(dense)
    vectors = torch.cat([dense.unsqueeze(1), pooled], dim=1)
    first, second = model.inter_arch.triu_indices
    products = (vectors @ vectors.transpose(1, 2)).flatten(1).index_select(1, first * vectors.shape[1] + second)
    return model.over_arch(torch.cat([dense, products], dim=1))
