"""A copy of a model that the exporter is free to change."""

import copy
from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor, nn

from serrate.exporting import ExportError
from serrate.exporting.causes import failing_as

SHARED_FROM_BYTES = 1 << 20


def twin_of(model: nn.Module, share: bool = True) -> nn.Module:
    """On the CPU and in evaluation mode. With `share`, big tensors that are on the CPU already are not copied."""
    if not isinstance(model, nn.Module):
        raise ExportError(f"the model is a {type(model).__name__}; give a torch.nn.Module")
    if isinstance(model, torch.jit.ScriptModule):
        raise ExportError("the model is TorchScript, which torch.export can't trace; give the module it was made from")
    for name, module in model.named_modules():
        if fault := _module_fault(module):
            raise ExportError(f"{name or 'the model'} {fault}")
    for name, tensor in _tensors(model):
        if fault := _tensor_fault(tensor):
            raise ExportError(f"{name} {fault}")
    with failing_as("the exporter works on a copy, and copy.deepcopy fails on the model"):
        copies: dict[int, object] = {id(tensor): _twin_tensor(tensor, share) for _, tensor in _tensors(model)}
        return copy.deepcopy(model, copies).eval()


def shared_tensors(twin: nn.Module) -> list[Tensor]:
    return [tensor for _, tensor in _tensors(twin) if tensor.nbytes >= SHARED_FROM_BYTES]


def _tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from chain(model.named_parameters(), model.named_buffers())
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, Tensor):
                yield f"{prefix}.{name}".removeprefix("."), value


def _twin_tensor(tensor: Tensor, share: bool) -> Tensor:
    twin = tensor.detach().to("cpu", copy=not share or tensor.nbytes < SHARED_FROM_BYTES)
    return nn.Parameter(twin, requires_grad=False) if isinstance(tensor, nn.Parameter) else twin


def _module_fault(module: nn.Module) -> str | None:
    kind, home = type(module).__name__, type(module).__module__
    if home.startswith("torchrec.distributed"):
        return (
            f"is a {kind}; load its checkpoint into the unsharded model and export that "
            "(docs/guides/exporting.md has the steps)"
        )
    if home == "torchrec.modules.fused_embedding_modules" and any(p.is_cuda for p in module.parameters()):
        return (
            f"is a {kind} on a GPU, whose kernel can't move to the CPU; load its state_dict into an "
            f"{kind.removeprefix('Fused')} of the same tables, and export that"
        )
    if home.startswith("torch.ao.") and any(isinstance(each, torch.ScriptObject) for each in vars(module).values()):
        return (
            "is quantised by torch.ao, which packs weights into TorchScript objects that an archive can only pickle; "
            "export the float model, and shrink its tables with `serrate serve --table-dtype`"
        )
    return None


def _tensor_fault(tensor: Tensor) -> str | None:
    if nn.parameter.is_lazy(tensor):
        return "belongs to a lazy module that has never run, so it has no values; load the trained weights first"
    if tensor.is_meta:
        return "is on the meta device, so it has no values; load the trained weights first"
    if tensor.is_quantized:
        return f"is a quantised tensor ({tensor.dtype}), which torch.export can't trace; keep its dequantize() instead"
    if tensor.layout != torch.strided:
        return (
            f"is a sparse tensor ({tensor.layout}), which an archive can't hold; compute what the model derives from "
            "it once and keep that in its place, or make it dense with to_dense()"
        )
    return None
