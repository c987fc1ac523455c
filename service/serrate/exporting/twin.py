"""A copy of a model that the exporter is free to change."""

import copy
from itertools import chain

from torch import Tensor, nn

from serrate.exporting import ExportError

SHARED_FROM_BYTES = 1 << 20


def twin_of(model: nn.Module) -> nn.Module:
    """On the CPU and in evaluation mode. Big tensors that are on the CPU already are shared, not copied."""
    for name, module in model.named_modules():
        if type(module).__module__.startswith("torchrec.distributed"):
            raise ExportError(
                f"{name or 'the model'} is a {type(module).__name__}; load its checkpoint into the unsharded model "
                "and export that (docs/exporting.md has the steps)"
            )
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if tensor.is_meta:
            raise ExportError(f"{name} is on the meta device, so it has no values; load the trained weights first")
    attributes = (value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor))
    tensors = chain(model.parameters(), model.buffers(), attributes)
    return copy.deepcopy(model, {id(tensor): _twin_tensor(tensor) for tensor in tensors}).eval()


def _twin_tensor(tensor: Tensor) -> Tensor:
    twin = tensor.detach().to("cpu", copy=tensor.nbytes < SHARED_FROM_BYTES)
    return nn.Parameter(twin, requires_grad=False) if isinstance(tensor, nn.Parameter) else twin
