"""Products of a request's vectors with a matrix of weights, however the model wrote them."""

import re
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, fx

from serrate.graph.nodes import argument, aten, value
from serrate.graph.values import CONSTANT


class ChangingTable(Protocol):
    """What stands for a table that deltas may change."""

    def product(self, vectors: Tensor, first: int, count: int, bias: Tensor | None) -> Tensor: ...


def tied_product(vectors: Tensor, table: Tensor | ChangingTable, first: int, count: int, bias: Tensor | None) -> Tensor:
    """A linear layer whose weight is some rows of an embedding table. No pass or back end makes a copy of those."""
    if isinstance(table, Tensor):
        return torch.nn.functional.linear(vectors, table[first : first + count], bias)
    return table.product(vectors, first, count, bias)


def rectified_layer(node: fx.Node) -> fx.Node | None:
    """Of a ReLU, the linear layer that it alone reads."""
    layer = node.all_input_nodes[0] if node.target is aten.relu.default else None
    return (
        layer if layer and layer.target in (aten.linear.default, aten.addmm.default) and len(layer.users) == 1 else None
    )


class Product(NamedTuple):
    vectors: fx.Node
    matrix: fx.Node
    is_transposed: bool
    """Whether the matrix is (width, outputs), and not (outputs, width)."""
    bias: fx.Node | None = None


def product_of(node: fx.Node) -> Product | None:
    """Of an analysed node, where no request changes the matrix or the bias."""
    args: Any = node.args
    if node.target in (aten.linear.default, tied_product):
        found = Product(args[0], args[1], False, argument(node, "bias"))
    elif node.target in (aten.matmul.default, aten.mm.default):
        found = Product(args[0], args[1], True)
    elif node.target is aten.addmm.default and not node.kwargs and len(args) == 3:
        found = Product(args[1], args[2], True, args[0])
    elif node.target is aten.einsum.default and re.fullmatch(
        r"(\w)(?!\1)(\w),(?!\1|\2)(\w)\2->\1\3", args[0].replace(" ", "")
    ):
        found = Product(args[1][0], args[1][1], False)
    else:
        return None
    if value(found.matrix).axis != CONSTANT or len(value(found.matrix).shape) != 2 or not value(found.vectors).features:
        return None
    is_plain = not found.bias or (
        value(found.bias).axis == CONSTANT and value(found.bias).shape == value(node).shape[-1:]
    )
    return found if is_plain else None
