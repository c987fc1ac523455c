"""States each product with a weight as one `linear`, and folds into its weights whatever follows that can be."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from serrate.compiler.analysis.facts import constant_of, facts
from serrate.compiler.passes.editing import is_plain, linear_weights, replace_node, reshaped, scale_and_shift, sizes_of
from serrate.graph.nodes import aten, call_before, calls
from serrate.graph.program import Draft, Program
from serrate.graph.sensitivity import pinned_in

_PRODUCTS = (aten.matmul.default, aten.mm.default)
_LARGEST_SCALE = 1e6  # so that a folded weight can't overflow where the result did not
_LARGEST_BIAS = 64  # a larger one cancels large terms, which the model may have done exactly before it scaled them


@dataclass(frozen=True)
class _Layer:
    """Stands for a node whose entries, in order, are those of `linear(source.reshape(*leading, -1), weight, bias)`."""

    source: fx.Node
    leading: list[int]
    weight: Tensor  # (outputs, inputs)
    bias: Tensor  # (outputs,)
    changed: bool = True


def fold_layers(program: Program) -> Program:
    draft, layers = Draft(program), dict[fx.Node, _Layer]()
    pinned = pinned_in(draft.graph)
    for node in calls(draft.graph):
        if node in pinned or not is_plain(node) or facts(node).dtype != "float32":
            continue
        if layer := _begun(node):
            layers[node] = layer
        elif (source := _only_operand(node)) in layers and (layer := _continued(layers[source], node, source)):
            layers[node] = layer
            del layers[source]
    changed: dict[fx.Node, fx.Node] = {}
    for node, layer in (each for each in layers.items() if each[1].changed):
        given = reshaped(node, changed.get(layer.source, layer.source), [*layer.leading, layer.weight.shape[1]])
        made = linear(draft, node, given, layer.weight, layer.bias)
        whole = [*layer.leading, len(layer.weight)] == sizes_of(node)
        changed[node] = made if whole else reshaped(node, made, sizes_of(node))
        replace_node(node, changed[node])
    return draft.finish() if changed else program


def linear(draft: Draft, before: fx.Node, source: fx.Node, weight: Tensor, bias: Tensor | None) -> fx.Node:
    tensors = [weight] if bias is None or not bias.any() else [weight, bias]
    weights = [draft.add_weight(each.detach().float().clone(memory_format=torch.contiguous_format)) for each in tensors]
    return call_before(before, aten.linear.default, source, *weights)


def _begun(node: fx.Node) -> _Layer | None:
    args: Any = node.args
    leading = sizes_of(node)[:-1]
    if -1 not in leading:
        return None
    if weights := linear_weights(node):
        return _Layer(args[0], leading, *weights, changed=False)
    if node.target in _PRODUCTS and (weight := _matrix(args[1])) is not None:
        return _Layer(args[0], leading, weight.T, weight.new_zeros(weight.shape[1]))
    # torch makes one product of these columns only for a weight that requires grad, and else one for each row.
    if node.target in _PRODUCTS and (weight := _matrix(args[0])) is not None and facts(node).shape[-1] == 1:
        columns = len(facts(args[1]).shape) > 2 and -1 in leading[:-1]
        return _Layer(args[1], leading[:-1], weight, weight.new_zeros(len(weight))) if columns else None
    return None


def _matrix(operand: fx.Node) -> Tensor | None:
    tensor = constant_of(operand)
    return tensor if tensor is not None and tensor.dim() == 2 and tensor.layout is torch.strided else None


def _only_operand(node: fx.Node) -> fx.Node:
    """The one that depends on the request, if nothing else reads it. Otherwise the node itself."""
    varying = [each for each in node.all_input_nodes if constant_of(each) is None]
    return varying[0] if len(varying) == 1 and len(varying[0].users) == 1 else node


def _continued(layer: _Layer, node: fx.Node, source: fx.Node) -> _Layer | None:
    if node.target is aten.reshape.default:
        *leading, last = sizes_of(node)
        if last == len(layer.weight) and layer.source.target is aten.reshape.default:
            return replace(layer, leading=leading, changed=True)
        return layer
    if facts(node).shape != facts(source).shape or not (affine := scale_and_shift(node, source)):
        return None
    scale, shift = (_by_output(each, node, len(layer.weight)) for each in affine)
    if scale is None or shift is None or not scale.abs().max() < _LARGEST_SCALE:
        return None
    if not ((layer.bias * scale).abs() + shift.abs()).max() <= _LARGEST_BIAS:
        return None
    return replace(layer, weight=layer.weight * scale[:, None], bias=layer.bias * scale + shift, changed=True)


def _by_output(constant: Tensor, node: fx.Node, outputs: int) -> Tensor | None:
    """(outputs,), if the constant has one number for each of a layer's outputs once it is broadcast over the node."""
    lines = constant.broadcast_to(facts(node).shape).reshape(-1, outputs)
    return lines[0] if (lines == lines[0]).all() else None
