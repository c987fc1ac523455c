"""Plain operators for a `FusedEmbeddingBagCollection`, whose own kernel holds its optimizer and needs fbgemm."""

from types import MethodType
from typing import Any

import torch
from torch import nn
from torchrec import KeyedJaggedTensor, KeyedTensor
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

from serrate.exporting.ir import that_run


def unfuse(model: nn.Module) -> None:
    for collection in that_run(FusedEmbeddingBagCollection, model).values():
        collection.forward = MethodType(_look_up, collection)


def _look_up(collection: Any, features: KeyedJaggedTensor) -> KeyedTensor:
    """In the kernel's order of tables, which is by pooling and type."""
    lists, pooled = features.to_dict(), []
    for table in (table for tables in collection._key_to_tables.values() for table in tables):
        for bags in (lists[name] for name in table.feature_names):
            pooled.append(
                nn.functional.embedding_bag(
                    bags.values(),
                    collection.embedding_bags[table.name].weight,
                    bags.offsets(),
                    mode=table.pooling.value.lower(),
                    per_sample_weights=bags.weights() if collection.is_weighted() else None,
                    include_last_offset=True,
                )
            )
    return KeyedTensor(collection._embedding_names, collection._length_per_key, torch.cat(pooled, dim=1))
