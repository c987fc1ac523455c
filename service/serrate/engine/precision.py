"""What `--precision` applies to, and how far it may move scores."""

from torch import fx

from serrate.core.settings import Precision
from serrate.graph.nodes import WEIGHT, argument, aten, value

TOLERANCES = {Precision.TF32: 1e-2, Precision.BF16: 2e-2, Precision.FP16: 1e-2, Precision.INT8: 5e-2}
"""Relative to an output's largest score. A route that moves one further on made-up rows is not used."""
_MIN_PRODUCTS = {Precision.TF32: 32, Precision.BF16: 32, Precision.FP16: 32, Precision.INT8: 64}
"""For each number that has to be converted."""
_MAX_FP16_INPUTS = 60_000  # a sum of more numbers, each up to 1, could overflow


def is_worth_reducing(node: fx.Node, precision: Precision) -> bool:
    """Whether it is a wide linear layer. A narrow one, such as a model's last, would gain nothing for its error."""
    if precision not in _MIN_PRODUCTS or node.target is not aten.linear.default or value(node).dtype != "float32":
        return False
    weight = argument(node, "weight")
    match value(weight).shape:
        case outputs, inputs if WEIGHT in weight.meta:
            fits = precision is not Precision.FP16 or inputs <= _MAX_FP16_INPUTS
            return fits and inputs * outputs >= _MIN_PRODUCTS[precision] * (inputs + outputs)
    return False
