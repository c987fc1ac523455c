"""The one table of what operators do. An operator that it lacks is assumed to mix the rows of a batch."""

import enum
import operator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import fx

from serrate.graph import dims, jagged, operators, products, quantised
from serrate.graph.dims import Rule
from serrate.graph.nodes import argument, aten
from serrate.graph.private import is_operator


class Kind(enum.Enum):
    COMPUTE = enum.auto()
    PRODUCT = enum.auto()  # costly enough to be worth hoisting, or a stage of its own
    BAG = enum.auto()  # pools a table's rows
    FACTORY = enum.auto()  # fills a shape with one number
    # These only move values about.
    CAST = enum.auto()  # or copy
    RESHAPE = enum.auto()
    PERMUTE = enum.auto()
    EXPAND = enum.auto()
    SLICE = enum.auto()
    JOIN = enum.auto()
    GATHER = enum.auto()


MOVES = frozenset([Kind.RESHAPE, Kind.PERMUTE, Kind.EXPAND, Kind.SLICE, Kind.JOIN, Kind.GATHER])


@dataclass(frozen=True)
class Trait:
    kind: Kind
    dims: Rule | None = None
    """None where the analysis has a rule of another form for it."""


def _last(count: int) -> Rule:
    return dims.along_last(lambda _: count)


_ELEMENTWISE = """
    where.self where.Scalar where.ScalarSelf where.ScalarOther max.other min.other masked_fill copy fill zero
    zeros_like ones_like full_like empty_like __and__ __or__ __xor__ __lshift__ __rshift__ rsub floor_divide
    true_divide divide multiply subtract negative absolute clip square fix isclose isreal isfinite isneginf isposinf
    nan_to_num lerp not_equal greater greater_equal less less_equal arctan arctan2 float_power heaviside
    relu6 leaky_relu gelu elu selu celu silu mish softplus hardtanh hardswish hardsigmoid hardshrink softshrink
    threshold log_sigmoid special_expit special_logit special_erf special_log1p special_expm1 logit
    special_erfc special_erfinv special_exp2 special_ndtr special_xlogy arcsin arccos arcsinh arccosh arctanh
    complex polar real imag conj _conj resolve_conj broadcast_tensors
    mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits
"""
_REDUCTIONS = """
    sum nansum mean nanmean prod any all amax amin aminmax max min argmax argmin median nanmedian mode kthvalue std var
    std_mean var_mean norm linalg_norm linalg_vector_norm frobenius_norm logsumexp count_nonzero
    linalg_matrix_norm quantile.scalar nanquantile.scalar
"""
_SCANS = """
    softmax _softmax _safe_softmax log_softmax _log_softmax special_softmax cumsum cumprod cummax cummin logcumsumexp
    sort argsort topk glu fft_rfft fft_irfft fft_fft fft_ifft fft_rfft2 fft_irfft2 fft_fft2 fft_ifft2
    special_log_softmax
"""
_ATEN: list[tuple[str, Kind, Rule | None]] = [
    ("to _to_copy type_as clone contiguous alias detach lift_fresh_copy", Kind.CAST, dims.cast),
    ("view reshape _unsafe_view view_as reshape_as flatten unflatten ravel squeeze unsqueeze", Kind.RESHAPE, None),
    ("permute", Kind.PERMUTE, dims.permutes(lambda node, order: [order[dim] for dim in argument(node, "dims")])),
    ("transpose swapaxes swapdims", Kind.PERMUTE, dims.permutes(dims.transposed)),
    ("t mT", Kind.PERMUTE, dims.permutes(lambda _, order: dims.swapped(order, -1, -2))),
    ("numpy_T", Kind.PERMUTE, dims.permutes(lambda _, order: order[::-1])),
    ("movedim moveaxis", Kind.PERMUTE, dims.permutes(dims.moved)),
    ("expand broadcast_to repeat tile", Kind.EXPAND, None),
    ("expand_as", Kind.EXPAND, dims.pointwise),
    ("slice", Kind.SLICE, dims.slices),
    ("narrow split split_with_sizes unsafe_split tensor_split chunk unsafe_chunk", Kind.SLICE, dims.along("dim")),
    ("select unbind", Kind.SLICE, dims.reduces()),
    ("cat concat concatenate", Kind.JOIN, dims.along("dim")),
    ("stack", Kind.JOIN, dims.stacks),
    ("flip roll", Kind.GATHER, dims.along("dims")),
    ("unfold", Kind.GATHER, dims.unfolds),
    ("diagonal", Kind.GATHER, dims.diagonal),
    ("index_select", Kind.GATHER, dims.selects),
    ("index _unsafe_index", Kind.GATHER, dims.indexes),
    ("gather", Kind.GATHER, dims.gathers),
    ("take_along_dim", Kind.GATHER, dims.takes_along),
    ("zeros ones full empty new_zeros new_ones new_full new_empty", Kind.FACTORY, None),
    (_ELEMENTWISE, Kind.COMPUTE, dims.pointwise),
    (_REDUCTIONS, Kind.COMPUTE, dims.reduces()),
    ("cosine_similarity linalg_vecdot", Kind.COMPUTE, dims.reduces(operands=2)),
    ("pairwise_distance", Kind.COMPUTE, dims.reduces(operands=2, dim=-1)),
    ("view_as_complex", Kind.COMPUTE, dims.reduces(dim=-1)),
    (_SCANS, Kind.COMPUTE, dims.along("dim")),
    ("diff", Kind.COMPUTE, dims.along("dim", operands=5)),
    ("slice_scatter", Kind.COMPUTE, dims.along("dim", operands=2)),
    ("select_scatter", Kind.COMPUTE, dims.replaces_one),
    ("diagonal_scatter", Kind.COMPUTE, dims.replaces_diagonal),
    ("pad constant_pad_nd", Kind.COMPUTE, dims.pads),
    ("tril triu max_pool2d avg_pool2d adaptive_avg_pool2d adaptive_max_pool2d", Kind.COMPUTE, _last(2)),
    ("max_pool1d avg_pool1d adaptive_avg_pool1d adaptive_max_pool1d", Kind.COMPUTE, _last(1)),
    ("max_pool1d_with_indices", Kind.COMPUTE, _last(1)),
    ("max_pool2d_with_indices", Kind.COMPUTE, _last(2)),
    (
        "layer_norm native_layer_norm rms_norm",
        Kind.COMPUTE,
        dims.along_last(lambda node: len(argument(node, "normalized_shape"))),
    ),
    ("group_norm native_group_norm instance_norm hstack column_stack", Kind.COMPUTE, dims.leading()),
    ("upsample_nearest1d upsample_linear1d upsample_nearest2d upsample_bilinear2d", Kind.COMPUTE, dims.leading()),
    ("batch_norm _native_batch_norm_legit_no_training prelu", Kind.COMPUTE, dims.by_channel),
    ("embedding", Kind.COMPUTE, dims.appends("indices")),
    ("take", Kind.COMPUTE, dims.appends("index")),
    ("one_hot bucketize view_as_real", Kind.COMPUTE, dims.appends("self")),
    ("isin", Kind.COMPUTE, dims.appends("elements")),
    ("searchsorted", Kind.COMPUTE, dims.searches),
    ("scatter scatter_add scatter_reduce", Kind.COMPUTE, dims.scatters),
    ("index_add index_copy index_fill index_reduce", Kind.COMPUTE, dims.updates),
    ("index_put _unsafe_index_put", Kind.COMPUTE, dims.puts),
    ("repeat_interleave segment_reduce arange item _local_scalar_dense scalar_tensor", Kind.COMPUTE, None),
    ("where.default nonzero_numpy", Kind.COMPUTE, None),
    ("outer", Kind.COMPUTE, dims.outer),
    ("matmul mm bmm mv dot addmm addmv baddbmm", Kind.PRODUCT, dims.multiplies),
    ("linear", Kind.PRODUCT, dims.linear(1)),
    ("bilinear", Kind.PRODUCT, dims.linear(2)),
    ("einsum", Kind.PRODUCT, dims.einsum),
    ("tensordot", Kind.PRODUCT, dims.tensordot),
    ("cdist", Kind.PRODUCT, dims.distances),
    ("conv1d conv2d conv3d convolution conv_transpose1d conv_transpose2d", Kind.PRODUCT, dims.convolves),
    ("scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu", Kind.PRODUCT, dims.attends),
    ("_native_multi_head_attention", Kind.PRODUCT, dims.leading("query", "key", "value")),
    ("_transformer_encoder_layer_fwd", Kind.PRODUCT, dims.leading()),
    ("gru.input lstm.input rnn_tanh.input rnn_relu.input", Kind.PRODUCT, dims.recurs),
    ("gru_cell lstm_cell rnn_tanh_cell rnn_relu_cell", Kind.PRODUCT, dims.leading("input", "hx")),
    ("embedding_bag _embedding_bag _embedding_bag_forward_only", Kind.BAG, None),
]
_TRAITS: dict[Any, Trait] = {
    **{f"aten.{name}": Trait(kind, rule) for names, kind, rule in _ATEN for name in names.split()},
    "quantized.embedding_bag_byte_rowwise_offsets": Trait(Kind.BAG),
    "quantized.embedding_bag_4bit_rowwise_offsets": Trait(Kind.BAG),
    **dict.fromkeys((*jagged.OPERATORS.values(), *operators.FUNCTIONS.values()), Trait(Kind.COMPUTE)),
    operators.guard: Trait(Kind.COMPUTE, dims.cast),
    products.tied_product: Trait(Kind.PRODUCT, dims.linear(1)),
    quantised.quantised_bag: Trait(Kind.BAG),
    quantised.dequantise: Trait(Kind.COMPUTE, _last(1)),
    operator.getitem: Trait(Kind.SLICE),
    jagged.permute_pooled_embs: Trait(Kind.GATHER, dims.leading()),
    jagged.permute_multi_embedding: Trait(Kind.COMPUTE, dims.leading()),
    jagged.regroup_keyed_tensor: Trait(Kind.COMPUTE, dims.leading()),
}
_REINTERPRETS = aten.view.dtype  # its packet is a reshape, and it is not


@cache
def trait_of(target: Any) -> Trait | None:
    if not is_operator(target):
        return _TRAITS.get(target)
    if target is _REINTERPRETS:
        return None
    found = _TRAITS.get(str(target))
    if not found and torch.Tag.pointwise in target.tags and target.overloadpacket is not aten.clone:
        return Trait(Kind.COMPUTE, dims.pointwise)
    return found or _TRAITS.get(str(target.overloadpacket))


def kind_of(node: fx.Node) -> Kind | None:
    trait = trait_of(node.target) if node.op == "call_function" else None
    return trait.kind if trait else None
