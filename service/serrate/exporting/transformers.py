"""Gives an export the zeros that an eager `nn.TransformerEncoder` leaves at padded positions.

In inference it drops them, if all the batch's padding is on the right. torch.export always computes them, which
matters only to a model that reads them, as a mean over all positions does.
"""

from types import MethodType
from typing import Any

from torch import Tensor, nn

RUNS_ALONE = (
    "the model reads a TransformerEncoder's output at padded positions, which torch zeroes or not by the whole batch's "
    "padding. The archive does the same, so its requests can't be batched together. To avoid that, mask those "
    "positions, or build the encoder with enable_nested_tensor=False, which also gives the scores of training"
)


def zero_the_padding(model: nn.Module) -> bool:
    """Change the encoders in `model` that drop their padding, and say whether there were any."""
    encoders = [
        module
        for module in model.modules()
        if getattr(module.forward, "__func__", None) is nn.TransformerEncoder.forward and module.use_nested_tensor
    ]
    for encoder in encoders:
        encoder.add_module("last_norm", encoder.get_submodule("norm") if encoder.norm else nn.Identity())
        encoder.norm = None  # type: ignore[assignment]
        encoder.forward = MethodType(_encode, encoder)
    return bool(encoders)


def _encode(
    encoder: Any,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Any:
    output = nn.TransformerEncoder.forward(encoder, src, mask, src_key_padding_mask, is_causal)
    if mask is None and src_key_padding_mask is not None and src.dim() == 3:
        padded = src_key_padding_mask != 0  # (rows, positions)
        all_on_the_right = (padded[:, 1:] | ~padded[:, :-1]).all()
        output = output.masked_fill((padded & all_on_the_right).unsqueeze(2), 0)
    return encoder.last_norm(output)
