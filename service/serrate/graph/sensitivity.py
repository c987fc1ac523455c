"""Which values may not move by even a rounding, and which must keep their digits however small they are."""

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
    embedding pad constant_pad_nd tril triu copy fill slice_scatter select_scatter repeat_interleave"""
)
_PLAIN_ARITHMETIC = _names("add sub rsub mul sum mean")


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
        if (node in pinned or _is_step(node) or _centres_a_flat_row(node)) and kind_of(node) is not Kind.FACTORY:
            pinned.add(node)
            if operator_of(node) not in _SHAPE_ONLY:
                pinned.update(filter(_holds_floats, node.all_input_nodes))
    return pinned


def needs_all_digits(node: fx.Node) -> bool:
    """False where a layer's bias drowns a tiny error in it, before any logarithm, division or output can see that."""
    seen, waiting = set[fx.Node](), list(node.users)
    while waiting:
        if (user := waiting.pop()) in seen or (packet(user) is aten.linear and argument(user, "bias")):
            continue
        is_linear = operator_of(user) in _PLAIN_ARITHMETIC or kind_of(user) is Kind.PRODUCT
        if user.op == "output" or (rounds(user) and not is_linear):
            return True
        seen.add(user)
        waiting += user.users if operator_of(user) not in _SHAPE_ONLY else ()
    return False


def _is_step(node: fx.Node) -> bool:
    if operator_of(node) in _NO_STEPS | _SHAPE_ONLY or not any(map(_holds_floats, node.all_input_nodes)):
        return False
    if any(isinstance(each, float) and math.isinf(each) for each in node.args):  # it looks for a mask
        return False
    dtype = value(node).dtype
    is_whole = bool(dtype) and not _holds_floats(node) and (node.target is not operator.getitem or bool(node.users))
    return is_whole or jumps(node)


def _centres_a_flat_row(node: fx.Node) -> bool:
    """A layer's outputs are never flat, so Dice and layer norms after a layer are left free."""
    if packet(node) is not aten.mean or not _holds_floats(source := node.all_input_nodes[0]):
        return False
    readers, waiting = set[fx.Node](), list(node.users)
    while waiting:
        readers.add(reader := waiting.pop())
        waiting += reader.users if kind_of(reader) in (Kind.RESHAPE, Kind.EXPAND) else ()
    if not any(packet(reader) is aten.sub and source in reader.all_input_nodes for reader in readers):
        return False
    along_last = list(argument(node, "dim") or ()) in ([-1], [len(value(source).shape) - 1])
    return not (along_last and _is_a_layers(source, 4))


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
