"""Small TorchRec models, exported in each way that users do, and compared with their eager selves."""

import copy
import random
import warnings
from dataclasses import dataclass

import pytest
import torch
from torch.export import Dim, ShapesCollection
from torch.utils import _pytree as pytree

from serrate.core.collate import row_capacity
from tests.exports import assert_close, flat, load, offsets, score

with warnings.catch_warnings(action="ignore"):
    torchrec = pytest.importorskip("torchrec")

IDS = 20


def bags(*tables, weighted=False, **settings):
    """A collection with a table for each string, whose letters are its features."""
    configs = [
        torchrec.EmbeddingBagConfig(IDS, 4, f"t{at}", feature_names=list(features), **settings)
        for at, features in enumerate(tables)
    ]
    return torchrec.EmbeddingBagCollection(configs, is_weighted=weighted)


def position_weighted(together):
    """Each feature has weights of its own length: in one module for all, or in a module each."""
    from torchrec.modules.feature_processor_ import PositionWeightedModule, PositionWeightedModuleCollection
    from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

    longest = {"b": 4, "a": 3, "c": 5}
    apart = {key: PositionWeightedModule(length) for key, length in longest.items()}
    processors = PositionWeightedModuleCollection(longest) if together else apart
    collection = FeatureProcessedEmbeddingBagCollection(bags("ca", "b", weighted=True), processors)
    for weights in collection.parameters():
        torch.nn.init.normal_(weights)
    return collection


@dataclass
class Case:
    """A model of `(x, kjt)`, and the form of its KJT."""

    model: torch.nn.Module
    keys: str = "abc"
    weighted: bool = False
    parts: tuple = ("lengths",)
    one_id: str = ""
    ids: range = range(IDS)
    variable: bool = False

    def body(self, rows, seed, longest=3):
        rng = random.Random(seed)

        def ids(key):
            return [rng.choice(self.ids) for _ in range(1 if key in self.one_id else rng.randint(0, longest))]

        lists = {key: [ids(key) for _ in range(rows)] for key in self.keys}
        weights = {key: [[rng.random() for _ in row] for row in lists[key]] for key in self.keys}
        return [[rng.random() for _ in range(3)] for _ in range(rows)], lists, weights

    def arguments(self, x, lists, weights):
        lists, weights = ([row for key in self.keys for row in each[key]] for each in (lists, weights))
        parts = {"lengths": offsets(lists).diff(), "offsets": offsets(lists)}
        parts = {name: parts[name] for name in self.parts}
        if self.variable:
            parts["stride_per_key_per_rank"] = [[len(x)] for _ in self.keys]
            parts["inverse_indices"] = (list(self.keys), torch.arange(len(x)).repeat(len(self.keys), 1))
        scales = flat(weights, torch.float32) if self.weighted else None
        return torch.tensor(x), torchrec.KeyedJaggedTensor(list(self.keys), flat(lists), scales, **parts)

    def save(self, path, *, rows=5, dynamic=True, strict=False, prepare=None):
        """`prepare` turns modules of a copy into placeholders, and returns their names."""
        example, model, shapes = self.arguments(*self.body(rows, 0)), copy.deepcopy(self.model), ShapesCollection()
        for leaf in filter(torch.is_tensor, pytree.tree_leaves(example)):
            shapes[leaf] = dict.fromkeys(range(leaf.dim()), Dim.AUTO)
        with warnings.catch_warnings(action="ignore"):
            kept = prepare(model) if prepare else ()
            program = torch.export.export(
                model,
                example,
                dynamic_shapes=shapes if dynamic else None,
                strict=strict,
                preserve_module_call_signature=kept,
            )
            program.example_inputs = None
            torch.export.save(program, path)
        return path

    def check(self, path):
        """Load the archive, and compare it with the eager model on lone rows, empty rows and a mixed batch."""
        served = load(path, device="cpu")
        most = row_capacity(served.signature) or 9
        for seed, (rows, longest) in enumerate([(1, 3), (1, 0), (2, 1), (most, 2)], 1):
            x, lists, weights = self.body(min(rows, most), seed, longest)
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                expected = _columns(self.model(*self.arguments(x, lists, weights)))
            sparse = {
                key: [{"values": i, "weights": w} for i, w in zip(lists[key], weights[key], strict=True)]
                if self.weighted
                else lists[key]
                for key in self.keys
            }
            (found,) = score(served, {"inputs": {"x": x, **sparse}})
            for column, wanted in zip(found.values(), expected, strict=True):
                for row, wanted_row in zip(column, wanted, strict=True):
                    assert_close(torch.tensor(row).flatten(), wanted_row.flatten(), 1e-4)
        return served


def _columns(result):
    if isinstance(result, torchrec.KeyedJaggedTensor | torchrec.KeyedTensor):
        result = result.to_dict()
    if isinstance(result, dict | list | tuple):
        return [c for part in (result.values() if isinstance(result, dict) else result) for c in _columns(part)]
    return [result.to_dense() if isinstance(result, torchrec.JaggedTensor) else result]
