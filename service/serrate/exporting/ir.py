"""Gives TorchRec's modules the form of its IR, whose own package is in no wheel."""

import copy
import json
from contextlib import ExitStack
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor, KeyedTensor
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.modules.regroup import KTRegroupAsDict

from serrate.exporting.example import Example, run
from serrate.exporting.torch_private import has_global_hooks

_INCIDENTAL = ("training", "_device", "_embedding_bag_configs", "_is_full_backward_hook")


def encapsulate(model: nn.Module, example: Example) -> tuple[str, ...]:
    """Turn the embedding bag collections in `model` into described placeholders, and return their names.

    `model` can only be traced after this. The IR gives a module one name and one call signature, so a collection
    with several of either stays as it is, as does one that its config does not describe wholly. The loader
    fuses those too.
    """
    _define_placeholder()
    for regroup in that_run(KTRegroupAsDict, model).values():
        regroup.forward = MethodType(_regroup, regroup)
    collections = {name: each for name, each in that_run(EmbeddingBagCollection, model).items() if _is_stock(each)}
    calls: list[nn.Module] = []
    with ExitStack() as hooks:
        for collection in collections.values():
            hooks.enter_context(collection.register_forward_pre_hook(lambda module, _: calls.append(module)))
        run(model, example.call(example.features))
    places = [module for _, module in model.named_modules(remove_duplicate=False)]
    names = tuple(name for name, each in collections.items() if name and calls.count(each) == places.count(each) == 1)
    for name in names:
        collections[name].forward = MethodType(_look_up, collections[name])
        collections[name].register_buffer("ir_metadata", _describe(collections[name]), persistent=False)
    return names


def that_run(kind: Any, model: nn.Module) -> dict[str, nn.Module]:
    """The modules whose `forward` is that of `kind`, by name."""
    modules = model.named_modules()
    return {name: module for name, module in modules if getattr(module.forward, "__func__", None) is kind.forward}


def _is_stock(collection: Any) -> bool:
    """Whether it is what TorchRec builds from its config, which is all that the IR keeps of it."""
    tables = [copy.copy(table) for table in collection.embedding_bag_configs()]
    stock = EmbeddingBagCollection(tables, collection.is_weighted(), torch.device("meta"))
    return not has_global_hooks() and _make_up(collection) == _make_up(stock)


def _make_up(part: Any) -> Any:
    """A module as plain data: its class, settings, hooks and children, and its tensors' shapes and types."""
    if isinstance(part, nn.Module):
        return type(part), {name: _make_up(value) for name, value in vars(part).items() if name not in _INCIDENTAL}
    if isinstance(part, dict):
        return [(key, _make_up(value)) for key, value in part.items()]
    return (type(part), part.shape, part.dtype) if isinstance(part, Tensor) else part


def _define_placeholder() -> None:
    if hasattr(torch.ops.torchrec, "ir_emb_lookup"):
        return

    @torch.library.custom_op("torchrec::ir_emb_lookup", mutates_args=())
    def placeholder(tensors: list[Tensor | None], batch_size: int, dims: list[int]) -> list[Tensor]:
        raise RuntimeError("torchrec::ir_emb_lookup stands for a lookup and can't run; load the archive with serrate")

    @placeholder.register_fake
    def _(tensors: list[Tensor | None], batch_size: int, dims: list[int]) -> list[Tensor]:
        return [torch.empty(batch_size, dim) for dim in dims]


def _look_up(collection: Any, features: KeyedJaggedTensor) -> KeyedTensor:
    tables = collection.embedding_bag_configs()
    keys = [name for names in get_embedding_names_by_table(tables) for name in names]
    widths = [table.embedding_dim for table in tables for _ in table.feature_names]
    tensors = [features.values(), features.weights_or_none(), features.lengths_or_none(), features.offsets_or_none()]
    pooled = torch.ops.torchrec.ir_emb_lookup(tensors, features.stride(), widths)
    return KeyedTensor(keys=keys, length_per_key=widths, values=torch.cat(pooled, dim=1))


def _regroup(regroup: Any, keyed_tensors: list[KeyedTensor]) -> dict[str, Tensor]:
    """The same result from plain slices. TorchRec's own way builds fbgemm's tables on its first call."""
    pooled = {key: tensor for keyed in keyed_tensors for key, tensor in keyed.to_dict().items()}
    groups = [torch.cat([pooled[key] for key in group], dim=1) for group in regroup._groups]
    return dict(zip(regroup._keys, regroup.embedding_cast(groups), strict=True))


def _describe(collection: Any) -> Tensor:
    tables = [
        {
            "name": table.name,
            "num_embeddings": int(table.num_embeddings),
            "embedding_dim": int(table.embedding_dim),
            "data_type": table.data_type.value,
            "feature_names": list(table.feature_names),
            "weight_init_max": table.weight_init_max,
            "weight_init_min": table.weight_init_min,
            "need_pos": table.need_pos,
            "pooling": table.pooling.value,
        }
        for table in collection.embedding_bag_configs()
    ]
    description = {
        "typename": "torchrec.modules.embedding_modules.EmbeddingBagCollection",
        "metadata_dict": {"tables": tables, "is_weighted": collection.is_weighted(), "device": "cpu"},
    }
    return torch.frombuffer(bytearray(json.dumps(description).encode()), dtype=torch.uint8).clone()
