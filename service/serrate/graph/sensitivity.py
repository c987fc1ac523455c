"""Which values may not move by even a rounding."""

import math
import operator

from torch import fx

from serrate.graph.nodes import VALUE, argument, aten, calls, operator_of, packet, value
from serrate.graph.traits import MOVES, Kind, kind_of


def _names(text: str) -> frozenset[str]:
    return frozenset(f"aten.{name}" for name in text.split())


_JUMPS = _names("floor ceil round trunc fix frac sign sgn remainder fmod floor_divide heaviside hardshrink threshold")
_SHAPE_ONLY = _names("zeros_like ones_like full_like empty_like sym_size")
_NO_STEPS = _names("isnan isinf isfinite isneginf isposinf")
_SELECTIONS = _SHAPE_ONLY | _names(
    """where masked_fill relu abs neg clamp clamp_min clamp_max hardtanh maximum minimum amax amin eq ne lt le gt ge
    embedding pad constant_pad_nd tril triu copy fill slice_scatter select_scatter repeat_interleave
    floor ceil round sign"""
)
_SCALINGS = _names("mul div where masked_fill")


def rounds(node: fx.Node) -> bool:
    """False for an operator that only moves or picks numbers, so that every back end gives the same bits."""
    if node.op != "call_function" or kind_of(node) in (*MOVES, Kind.CAST, Kind.FACTORY):
        return False
    return operator_of(node).startswith("aten.") and operator_of(node) not in _SELECTIONS


def jumps(node: fx.Node) -> bool:
    """Whether it gives floats that jump where its operand crosses a threshold."""
    return operator_of(node).removesuffix("_") in _JUMPS or bool(argument(node, "rounding_mode"))


def pinned_in(graph: fx.Graph) -> set[fx.Node]:
    """The steps of an analysed graph, and all the floats that reach one. They are computed as torch computes them.

    A step is a comparison, a cast to an integer, a floor, a bucket or an index. One bit can move it by a whole unit.
    The mean that a norm subtracts counts too: if the row is flat, its last bit is all that the norm sees.
    """
    pinned = set[fx.Node]()
    for node in reversed(calls(graph)):
        if packet(node) is aten.sub and len(pair := node.all_input_nodes) == 2:
            pinned.update(mean for row, mean in (pair, pair[::-1]) if _centres_a_flat_row(row, mean))
        if (node in pinned or _is_step(node)) and kind_of(node) is not Kind.FACTORY:
            pinned.add(node)
            if operator_of(node) not in _SHAPE_ONLY:
                pinned.update(filter(_holds_floats, node.all_input_nodes))
    return pinned


def _is_step(node: fx.Node) -> bool:
    if operator_of(node) in _NO_STEPS | _SHAPE_ONLY or not any(map(_holds_floats, node.all_input_nodes)):
        return False
    if any(isinstance(each, float) and math.isinf(each) for each in node.args):  # it looks for a mask
        return False
    dtype = value(node).dtype
    is_whole = bool(dtype) and not _holds_floats(node) and (node.target is not operator.getitem or bool(node.users))
    return is_whole or jumps(node)


def _centres_a_flat_row(row: fx.Node, mean: fx.Node) -> bool:
    """However the mean is spelled. A layer's outputs are never flat, so Dice and norms after a layer are left free."""
    for total in _scaled_from(mean) if _holds_floats(row) else ():
        if packet(total) in (aten.sum, aten.mean, aten.nanmean) and row in _scaled_from(total.all_input_nodes[0]):
            along_last = list(argument(total, "dim") or ()) in ([-1], [len(value(row).shape) - 1])
            return not (along_last and _is_a_layers(row, 4))
    return False


def _scaled_from(node: fx.Node, depth: int = 5) -> list[fx.Node]:
    """Itself, and those that it follows from by masks, factors and changes of shape."""
    follows = depth and (operator_of(node) in _SCALINGS or kind_of(node) in (Kind.RESHAPE, Kind.EXPAND, Kind.CAST))
    return [node, *(each for source in node.all_input_nodes if follows for each in _scaled_from(source, depth - 1))]


def _is_a_layers(node: fx.Node, depth: int) -> bool:
    if kind_of(node) is Kind.PRODUCT:
        return True
    keeps = packet(node) in (aten.add, aten.batch_norm, aten.relu, aten.gelu) or kind_of(node) is Kind.RESHAPE
    return bool(keeps and depth) and any(_is_a_layers(each, depth - 1) for each in node.all_input_nodes)


def _holds_floats(node: fx.Node) -> bool:
    """An operator with several results counts if it reads floats."""
    if VALUE not in node.meta:
        return False
    if dtype := value(node).dtype:
        return "float" in dtype or "complex" in dtype
    has_parts = any(user.target is operator.getitem for user in node.users)
    return has_parts and any(map(_holds_floats, node.all_input_nodes))
