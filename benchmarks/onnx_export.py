"""Makes the ONNX file that the peers run.

A torch-rechub model is converted as it is, except that HSTU's tower runs once for each user. TorchRec's lookups don't
convert, so those models get lookups written for their traffic, around the same weights and dense layers.
"""

import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from onnx_ir.passes.common import NameFixPass
from torch import Tensor, nn
from torch.export import Dim
from torch.nn.functional import embedding

from benchmarks.flattening import parse
from benchmarks.stored import Stored
from benchmarks.tensors import Layout
from benchmarks.workloads import ITEM_KEYS, MLPERF_LENGTHS, USER_KEYS, Shape, workloads_of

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


REWRITES = {
    "dlrm": OneHotDlrm,
    "multi-hot": MultiHotDlrm,
    "two-tower": SharedUser,
    "wide": Scattering,
    "hstu": SharedTower,
}


def make(stored: Stored) -> None:
    shape, layout = stored.shape, Layout(stored.shape)
    model = torch.load(stored.eager, mmap=True, weights_only=False)
    if shape.name in REWRITES:
        model = REWRITES[shape.name](model, shape).eval()
    documents = [parse(body) for body in stored.bodies(workloads_of(shape.name)[0])[:3]]
    feeds = layout.feeds(layout.stack(documents if layout.merges(documents[0]) else documents[:1]))
    example = {name: torch.tensor(array).contiguous() for name, array in feeds.items()}
    dynamic = {name: {0: Dim.DYNAMIC} if len(array) > 1 else None for name, array in feeds.items()}
    with TemporaryDirectory(dir=stored.folder) as draft, redirect_stdout(sys.stderr):
        path = Path(draft, stored.onnx.name)
        names = {"input_names": list(feeds), "output_names": ["output"]}
        program = torch.onnx.export(model, (), kwargs={"x": example}, dynamic_shapes={"x": dynamic}, **names)
        NameFixPass()(program.model)  # `cat_1` names both a feature and one of torch's nodes
        program.save(path, external_data=True)
        for file in (path.with_suffix(".onnx.data"), path):  # the graph last, since it shows that the export is whole
            shutil.move(file, stored.folder / file.name)


def _dlrm(model: nn.Module, dense: Tensor, pooled: Tensor) -> Tensor:
    """TorchRec's interaction, with one gather from the flattened products in place of its indexing by pairs."""
    dense = model.dense_arch(dense)
    vectors = torch.cat([dense.unsqueeze(1), pooled], dim=1)
    first, second = model.inter_arch.triu_indices
    products = (vectors @ vectors.transpose(1, 2)).flatten(1).index_select(1, first * vectors.shape[1] + second)
    return model.over_arch(torch.cat([dense, products], dim=1))
