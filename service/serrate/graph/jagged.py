"""fbgemm's jagged, permute and cumsum operators in plain torch, under fbgemm's own names and parameters."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

OPERATORS: dict[str, Callable[..., Any]] = {}
Permuted = tuple[Tensor, Tensor, Tensor | None]  # lengths, values, weights


def _operator(function: Callable[..., Any]) -> Callable[..., Any]:
    OPERATORS[function.__name__] = function
    return function


@_operator
def asynchronous_complete_cumsum(t_in: Tensor) -> Tensor:
    return torch.nn.functional.pad(t_in.cumsum(-1, dtype=t_in.dtype), (1, 0))


@_operator
def asynchronous_inclusive_cumsum(t_in: Tensor) -> Tensor:
    return t_in.flatten().cumsum(0, dtype=t_in.dtype).view(t_in.shape)


@_operator
def asynchronous_exclusive_cumsum(t_in: Tensor) -> Tensor:
    complete: Tensor = asynchronous_complete_cumsum(t_in.flatten())
    return complete[:-1].view(t_in.shape)


@_operator
def offsets_range(offsets: Tensor, range_size: int) -> Tensor:
    """Each value's position in its list."""
    everyone = torch.arange(range_size, dtype=offsets.dtype, device=offsets.device)
    return everyone - offsets[torch.searchsorted(offsets.contiguous(), everyone, right=True) - 1]


@_operator
def lengths_range(t_in: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """The result is flat: `shape` only tells fbgemm its size."""
    return _ranges(torch.zeros_like(t_in).flatten(), t_in.flatten()).to(t_in.dtype)


@_operator
def segment_sum_csr(batch_size: int, csr_seg: Tensor, values: Tensor) -> Tensor:
    bounds = csr_seg.long() * batch_size
    segments = torch.repeat_interleave(bounds.diff())
    terms = values.flatten()[_ranges(bounds[:-1], bounds.diff())]
    return values.new_zeros(len(bounds) - 1).index_add_(0, segments, terms)


@_operator
def jagged_to_padded_dense(
    values: Tensor, offsets: Sequence[Tensor], max_lengths: Sequence[int], padding_value: float = 0.0
) -> Tensor:
    slots, filled = _slots(offsets, max_lengths)
    # fbgemm casts the padding from a double, so one beyond the dtype's range is infinite, and no error.
    padding = values.new_full((1, *values.shape[1:]), padding_value, dtype=torch.float64).to(values.dtype)
    picked = torch.cat([values, padding]).index_select(0, torch.where(filled, slots, len(values)).flatten())
    return picked.view(*slots.shape, *values.shape[1:])


@_operator
def jagged_2d_to_dense(values: Tensor, offsets: Tensor, max_sequence_length: int) -> Tensor:
    dense: Tensor = jagged_to_padded_dense(values, [offsets], [max_sequence_length])
    return dense


@_operator
def jagged_1d_to_dense(values: Tensor, offsets: Tensor, max_sequence_length: int, padding_value: int) -> Tensor:
    dense: Tensor = jagged_to_padded_dense(values, [offsets], [max_sequence_length], padding_value)
    return dense


@_operator
def dense_to_jagged_forward(dense: Tensor, x_offsets: Sequence[Tensor], total_L: int | None = None) -> Tensor:
    depth = len(x_offsets) + 1
    slots, filled = _slots(x_offsets, dense.shape[1:depth])
    values = dense.new_zeros((int(x_offsets[-1][-1]) if total_L is None else total_L, *dense.shape[depth:]))
    places = filled.flatten().nonzero()[:, 0]
    return values.index_copy_(0, slots.flatten()[places], dense.flatten(0, depth - 1).index_select(0, places))


@_operator
def dense_to_jagged(
    dense: Tensor, x_offsets: Sequence[Tensor], total_L: int | None = None
) -> tuple[Tensor, Sequence[Tensor]]:
    return dense_to_jagged_forward(dense, x_offsets, total_L), x_offsets


@_operator
def jagged_dense_elementwise_add(x_values: Tensor, x_offsets: Sequence[Tensor], y: Tensor) -> Tensor:
    dense: Tensor = jagged_to_padded_dense(x_values, x_offsets, y.shape[1 : len(x_offsets) + 1])
    return dense + y


@_operator
def jagged_dense_elementwise_add_jagged_output(
    x_values: Tensor, x_offsets: Sequence[Tensor], y: Tensor
) -> tuple[Tensor, Sequence[Tensor]]:
    return x_values + dense_to_jagged_forward(y, x_offsets, len(x_values)), x_offsets


@_operator
def jagged_dense_elementwise_mul(
    x_values: Tensor, x_offsets: Sequence[Tensor], y: Tensor
) -> tuple[Tensor, Sequence[Tensor]]:
    return x_values * dense_to_jagged_forward(y, x_offsets, len(x_values)), x_offsets


@_operator
def permute_1D_sparse_data(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    permuted_lengths_sum: int | None = None,
) -> Permuted:
    chosen, lengths = permute.long(), lengths.flatten()
    positions = _ranges((lengths.cumsum(0) - lengths)[chosen], lengths[chosen])
    return lengths[chosen], values[positions], None if weights is None else weights[positions]


@_operator
def permute_2D_sparse_data(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    permuted_lengths_sum: int | None = None,
) -> Permuted:
    _, values, weights = permute_1D_sparse_data(permute, lengths.sum(1), values, weights)
    return lengths[permute.long()], values, weights


@_operator
def permute_2D_sparse_data_input1D(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    stride: int,
    weights: Tensor | None = None,
    permuted_lengths_sum: int | None = None,
) -> Permuted:
    lengths, values, weights = permute_2D_sparse_data(permute, lengths.view(-1, stride), values, weights)
    return lengths.view(-1), values, weights


@_operator
def permute_pooled_embs(
    pooled_embs: Tensor,
    offset_dim_list: Tensor,
    permute_list: Tensor,
    inv_offset_dim_list: Tensor,
    inv_permute_list: Tensor,
) -> Tensor:
    return pooled_embs[:, _ranges(offset_dim_list[:-1][permute_list], offset_dim_list.diff()[permute_list])]


@_operator
def permute_multi_embedding(
    pooled_embs: Sequence[Tensor], permutes: Tensor, in_shapes: Tensor, out_shapes: Tensor, out_lengths: Sequence[int]
) -> list[Tensor]:
    groups = [pooled_embs[0].new_empty((len(pooled_embs[0]), width)) for width in out_lengths]
    for source, target, start, to, width, _ in permutes.tolist():
        groups[target][:, to : to + width] = pooled_embs[source][:, start : start + width]
    return groups


@_operator
def regroup_keyed_tensor(
    pooled_embs: Sequence[Tensor],
    keys: Sequence[Sequence[str]],
    lengths: Sequence[Sequence[int]],
    groups: Sequence[Sequence[str]],
) -> list[Tensor]:
    places = places_of_keys(keys, lengths)
    columns = {key: pooled_embs[at].narrow(1, start, width) for key, (at, start, width) in places.items()}
    return [torch.cat([columns[key] for key in group] or [pooled_embs[0][:, :0]], 1) for group in groups]


OPERATORS["permute_pooled_embs_auto_grad"] = permute_pooled_embs
OPERATORS["permute_sparse_data"] = permute_2D_sparse_data
OPERATORS["jagged_to_padded_dense_forward"] = jagged_to_padded_dense


def places_of_keys(keys: Sequence[Sequence[str]], widths: Sequence[Sequence[int]]) -> dict[str, tuple[int, int, int]]:
    """Each key's tensor, first column and width. Of keys with one name, fbgemm regroups the first."""
    places: dict[str, tuple[int, int, int]] = {}
    for at, (names, own) in enumerate(zip(keys, widths, strict=True)):
        for key, width, end in zip(names, own, accumulate(own), strict=True):
            places.setdefault(key, (at, end - width, width))
    return places


def _ranges(starts: Tensor, lengths: Tensor) -> Tensor:
    """`arange(start, start + length)` for each pair, end to end."""
    shifts = torch.repeat_interleave(starts - (lengths.cumsum(0) - lengths), lengths.long())
    return torch.arange(len(shifts), device=shifts.device) + shifts


def _slots(offsets: Sequence[Tensor], widths: Sequence[int]) -> tuple[Tensor, Tensor]:
    """For each place of the padded form (rows, *widths): which value belongs there, and whether any does."""
    slots = torch.arange(len(offsets[0]) - 1, device=offsets[0].device)
    filled = torch.ones_like(slots, dtype=torch.bool)
    for level, width in zip(offsets, widths, strict=True):
        lists = slots * filled
        slots = level[lists].long().unsqueeze(-1) + torch.arange(width, device=slots.device)
        filled = filled.unsqueeze(-1) & (slots < level[lists + filled].unsqueeze(-1))
    return slots, filled
