"""Makes quantised tables traceable. Those of fbgemm, which TorchRec's collections hold, then need no fbgemm."""

import sys
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from serrate.errors import LoadError
from serrate.exporting import ExportError
from serrate.graph.tables.fbgemm import PRUNED, UNPOOLED, SparseType, format_of, repacked, result_dtype

_INFERENCE = "fbgemm_gpu.split_table_batched_embeddings_ops_inference"


def repack_tables(model: nn.Module) -> None:
    """`model` can only be traced after this."""
    if _INFERENCE not in sys.modules:
        return
    fbgemms = sys.modules[_INFERENCE].IntNBitTableBatchedEmbeddingBagsCodegen
    made: dict[nn.Module, _Tables] = {}

    def replacement(batched: Any, place: str) -> "_Tables":
        if batched not in made:
            try:
                _require_plain(batched, fbgemms)
                made[batched] = _Tables(batched)
            except LoadError as error:
                raise ExportError(f"serrate can't serve {place or 'the model'}: {error}") from error
        return made[batched]

    modules: dict[str, Any] = dict(model.named_modules())
    for name, module in modules.items():
        if _is_collection(module):
            module._emb_modules = [replacement(each, name) for each in module._emb_modules]
            module.tbes = nn.ModuleList(module._emb_modules)
            # These are views of the old tables, which the archive would hold too.
            (module.embedding_bags if hasattr(module, "embedding_bags") else module.embeddings).clear()
        for own, child in list(module.named_children()):
            if isinstance(child, fbgemms):
                setattr(module, own, replacement(child, f"{name}.{own}".removeprefix(".")))


def require_float_results(model: nn.Module) -> None:
    """Before the model runs, since fbgemm's kernel for other results crashes on some processors."""
    for name, module in model.named_modules():
        if _is_collection(module) and not (dtype := module.output_dtype()).is_floating_point:
            raise ExportError(
                f"serrate can't serve {name or 'the model'}: its quantised tables give {dtype} vectors: "
                "quantise them with a float `output_dtype`"
            )


def result_dtypes(model: nn.Module) -> set[torch.dtype]:
    """Of the vectors that its quantised collections give. fbgemm may round the last bit of one another way."""
    collections: list[Any] = list(filter(_is_collection, model.modules()))
    return {collection.output_dtype() for collection in collections}


def _is_collection(module: nn.Module) -> bool:
    """One of `torchrec.quant`, which is not imported because fbgemm's tables are used without TorchRec too."""
    return hasattr(module, "_emb_modules") and hasattr(module, "register_tbes")


class _Tables(nn.Module):
    """Stands for one of fbgemm's table-batched modules, with each table as a buffer by itself."""

    def __init__(self, batched: Any) -> None:
        super().__init__()
        specs, order = batched.embedding_specs, batched.feature_table_map
        names, widths = [name for name, *_ in specs], [width for _, _, width, _, _ in specs]
        if len(set(filter(None, names))) < len(names):
            names = list(map(str, range(len(names))))
        kinds = [SparseType(kind.as_int()) for _, _, _, kind, _ in specs]
        self.tables = nn.ModuleDict({name: nn.Module() for name in names})
        for at, (rows, _) in enumerate(batched.split_embedding_weights(split_scale_shifts=False)):
            self.tables[names[at]].register_buffer("weight", repacked(rows, kinds[at], widths[at]))
        self._names, self._formats = [names[at] for at in order], [format_of(kinds[at]) for at in order]
        self._pooling_mode, self._output_dtype = int(batched.pooling_mode), batched.output_dtype
        self._width = widths[0] if self._pooling_mode == UNPOOLED else batched.total_D
        result_dtype(SparseType(self._output_dtype))  # so that it is refused here, and not in the midst of tracing

    def forward(self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None) -> Tensor:
        tables = [self.tables[name].weight for name in self._names]
        settings = self._pooling_mode, self._output_dtype, self._width
        result: Tensor = torch.ops.serrate.quantised_lookup(
            tables, self._formats, indices, offsets, per_sample_weights, *settings
        )
        return result


def _require_plain(batched: Any, fbgemms: Any) -> None:
    remappings = batched.index_remappings_array, batched.index_remapping_hash_table
    if batched.index_remapping_hash_table_cpu is not None or any(each.numel() for each in remappings):
        raise LoadError(PRUNED)
    if type(batched).forward is not fbgemms.forward:
        raise LoadError(
            f"its rows are looked up by a {type(batched).__name__}, and not in a table that can be exported"
        )
    if batched.weights_dev.numel() or batched.weights_uvm.numel() or not batched.weight_initialized:
        raise LoadError("its quantised tables are not in the host's memory: quantise the trained model on the CPU")


def _lookup_shape(
    tables: list[Tensor],
    _formats: list[str],
    indices: Tensor,
    offsets: Tensor,
    _weights: Tensor | None,
    pooling_mode: int,
    output_dtype: int,
    width: int,
) -> Tensor:
    count = indices.shape[0] if pooling_mode == UNPOOLED else (offsets.shape[0] - 1) // len(tables)
    return indices.new_empty((count, width), dtype=result_dtype(SparseType(output_dtype)))


def _4bit_bag_shape(weight: Tensor, indices: Tensor, offsets: Tensor | None = None, *options: Any) -> Tensor:
    """torch states this for its 8-bit bag alone, and can't trace an operator without it."""
    include_last_offset = options[5] if len(options) > 5 else False
    bags = indices.shape[0] if offsets is None else offsets.shape[0] - include_last_offset
    return weight.new_empty((bags, (weight.shape[1] - 4) * 2), dtype=torch.float32)


# It has no kernel: the loader puts real lookups in its place. Its parameters are named as fbgemm's are.
torch.library.define(
    "serrate::quantised_lookup",
    "(Tensor[] tables, str[] formats, Tensor indices, Tensor offsets, Tensor? indice_weights, int pooling_mode, "
    "int output_dtype, int width) -> Tensor",
)
torch.library.register_fake("serrate::quantised_lookup", _lookup_shape)
with suppress(RuntimeError):  # another package has stated it
    torch.library.impl("quantized::embedding_bag_4bit_rowwise_offsets", "Meta", _4bit_bag_shape)
