"""What the passes that rewrite arithmetic have in common."""

from collections.abc import Sequence

import torch
from torch import Tensor, fx

from serrate.compiler.analysis.facts import constant_of, facts
from serrate.graph.dims import pointwise
from serrate.graph.nodes import VALUE, argument, aten, call_before, packet
from serrate.graph.traits import Kind, Trait, kind_of, trait_of

_ARITHMETIC = (aten.mul.Tensor, aten.div.Tensor, aten.add.Tensor, aten.sub.Tensor, aten.rsub.Scalar)


def sizes_of(node: fx.Node) -> list[int]:
    """Its shape as `reshape` takes it, with -1 for the size that varies."""
    known = facts(node)
    return [-1 if known.axis.batched and dim == known.axis.dim else size for dim, size in enumerate(known.shape)]


def is_plain(node: fx.Node) -> bool:
    """Whether it is one tensor whose `sizes_of` hold for every batch."""
    known = facts(node)
    return bool(known.dtype) and known.axis.batched and not (known.axis.mask or known.layout) and 0 not in known.shape


def is_pointwise(node: fx.Node) -> bool:
    return is_plain(node) and trait_of(node.target) == Trait(Kind.COMPUTE, pointwise)


def unreshaped(node: fx.Node) -> fx.Node:
    """The node that holds the same entries in the same order, before any reshape."""
    while node.target is aten.reshape.default and (
        VALUE not in (source := node.all_input_nodes[0]).meta or is_plain(source)
    ):
        node = source
    return node


def reshaped(before: fx.Node, node: fx.Node, sizes: Sequence[int]) -> fx.Node:
    """With no operator if it can be helped."""
    for each in (unreshaped(node), node):
        if VALUE in each.meta and sizes_of(each) == list(sizes):
            return each
    return call_before(before, aten.reshape.default, unreshaped(node), list(sizes))


def joined(before: fx.Node, parts: list[fx.Node], dim: int) -> fx.Node:
    return parts[0] if len(parts) == 1 else call_before(before, aten.cat.default, parts, dim)


def cat_dim(node: fx.Node) -> int | None:
    """Where it concatenates tensors of its own dtype and rank, along a dimension whose size is fixed."""
    if kind_of(node) is not Kind.JOIN or packet(node) is aten.stack or not is_plain(node):
        return None
    known = facts(node)
    dim: int = argument(node, "dim") % len(known.shape)
    alike = all(facts(part).dtype == known.dtype and is_plain(part) for part in argument(node, "tensors"))
    return dim if alike and dim != known.axis.dim else None


def linear_weights(node: fx.Node) -> tuple[Tensor, Tensor] | None:
    """The (outputs, inputs) weight and the (outputs,) bias of a float32 linear layer."""
    if node.target is not aten.linear.default or not is_plain(node) or facts(node).dtype != "float32":
        return None
    weight, bias = constant_of(argument(node, "weight")), argument(node, "bias")
    if weight is None or weight.dim() != 2 or (bias is not None and facts(bias).shape != weight.shape[:1]):
        return None
    bias = weight.new_zeros(len(weight)) if bias is None else constant_of(bias)
    return None if bias is None else (weight, bias)


def scale_and_shift(node: fx.Node, source: fx.Node) -> tuple[Tensor, Tensor] | None:
    """The constants that the node multiplies `source` by and then adds, if that is all that it does."""
    if any(each is not source and constant_of(each) is None for each in node.all_input_nodes):
        return None
    one, zero = torch.ones((), dtype=torch.float64), torch.zeros((), dtype=torch.float64)
    if node.target is aten.batch_norm.default and not argument(node, "training"):
        names, trailing = ("weight", "bias", "running_mean", "running_var"), [1] * (len(facts(node).shape) - 2)
        weight, bias, mean, variance = (constant_of(argument(node, name)) for name in names)
        scale = (one if weight is None else weight) / (variance.double() + argument(node, "eps")).sqrt()
        return scale.view(-1, *trailing), ((zero if bias is None else bias) - mean * scale).view(-1, *trailing)
    if node.target not in _ARITHMETIC or node.kwargs or len(node.args) != 2 or node.args[0] is node.args[1]:
        return None
    first = node.args[0] is source
    other = torch.as_tensor(constant_of(node.args[first]), dtype=torch.float64)
    if packet(node) in (aten.mul, aten.add):
        return (other, zero) if packet(node) is aten.mul else (one, other)
    if packet(node) is aten.div:
        return (1 / other, zero) if first else None
    return (one, -other) if first == (packet(node) is aten.sub) else (-one, other)


def replace_node(node: fx.Node, by: fx.Node) -> None:
    """`by` gives the same result, so what is known of the one holds for the other."""
    by.meta = node.meta | by.meta
    node.replace_all_uses_with(by)
