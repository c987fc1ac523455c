"""Refuses the weights of a run that diverged."""

import torch
from torch import Tensor
from torch.export import ExportedProgram

from serrate.compiler.vetting import is_finite
from serrate.exporting import ExportError


def require_finite(program: ExportedProgram) -> None:
    """A constant of one number may be anything, since that is how a model spells NaN or infinity."""
    constants = {name: each for name, each in program.constants.items() if torch.is_tensor(each) and each.numel() > 1}
    for name, weight in (program.state_dict | constants).items():
        trained, weight = name in program.graph_signature.parameters, weight.detach()
        if not weight.is_floating_point() or weight.is_meta or weight.is_sparse or is_finite(weight):
            continue
        if (nans := int(weight.isnan().sum())) or not _is_mask(weight, trained):
            found = f"{nans} NaN" if nans else f"{int(weight.isinf().sum())} infinite"
            raise ExportError(
                f"the weight {name!r} has {found} among its {weight.numel()} values: "
                "export a checkpoint from before the training diverged"
            )


def _is_mask(weight: Tensor, trained: bool) -> bool:
    """Zeros and infinities. A buffer may also be a mask with biases in it, or the edges of some buckets."""
    finite = weight[weight.isfinite()]
    if trained:
        return bool(len(finite) and not finite.any())
    ascending = weight.dim() == 1 and bool((weight[1:] > weight[:-1]).all())
    return ascending or not weight.isposinf().any() or (not finite.any() and (len(finite) > 0 or weight.numel() == 1))
