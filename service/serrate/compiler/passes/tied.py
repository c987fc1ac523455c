"""Finds a next-item model's last layer where its weight is the table of its items, so that deltas can reach both."""

import math
import sys
from typing import Any

from torch import Tensor, fx

from serrate.compiler.analysis.facts import constant_of
from serrate.compiler.passes.editing import replace_node
from serrate.compiler.passes.lookups import ids_read_by
from serrate.graph.nodes import WEIGHT, argument, aten, call_before, calls, value
from serrate.graph.products import product_of, tied_product
from serrate.graph.program import Draft, Program


def tie_products(program: Program) -> Program:
    """Only a product of which the model keeps one vector in a row, as wide as an output."""
    draft, changed = Draft(program), False
    reads = (node for node in calls(draft.graph) if ids_read_by(node) and value(node).features)
    tables = [table for table in dict.fromkeys(node.all_input_nodes[0] for node in reads) if WEIGHT in table.meta]
    widths = {value(node).shape[-1] for node in program.results.tensors if len(value(node).shape) > 1}
    for node in calls(draft.graph):
        if not (product := product_of(node)):
            continue
        (result, position, columns), matrix = _part_kept(node), constant_of(product.matrix)
        matrix, shape = (matrix.T if product.is_transposed else matrix)[columns], value(result).shape
        found = [(table, row) for table in tables if (row := _first_row(matrix, constant_of(table))) is not None]
        if found and shape and shape[-1] in widths and math.prod(shape[:-1]) == program.example_rows:
            vectors = product.vectors
            vectors = vectors if position is None else call_before(result, aten.select.int, vectors, 1, position)
            bias = product.bias and draft.add_weight(constant_of(product.bias)[columns].clone())
            replace_node(result, call_before(result, tied_product, vectors, *found[0], len(matrix), bias))
            changed = True
    return draft.finish() if changed else program


def _part_kept(node: fx.Node) -> tuple[fx.Node, Any, slice]:
    """As in `logits[:, -1, 1:]`: the node that holds that part, the position that it picks, and its columns."""
    position, columns = None, range(value(node).shape[-1])
    while len(node.users) == 1 and (user := next(iter(node.users))).target in (aten.select.int, aten.slice.Tensor):
        rank, dim = len(value(node).shape), argument(user, "dim") % len(value(node).shape)
        start, end = (argument(user, name) for name in ("start", "end"))
        if user.target is aten.select.int and (rank, dim) == (3, 1):
            position = argument(user, "index")
        elif argument(user, "step") != 1 or len(user.all_input_nodes) > 1:
            break
        elif dim == rank - 1:
            columns = columns[start:end]
        elif start or (end is not None and end < sys.maxsize):
            break
        node = user
    return node, position, slice(columns.start, columns.stop)


def _first_row(matrix: Tensor, table: Tensor) -> int | None:
    """Where it is a view of consecutive rows of the table."""
    if (matrix.dtype, matrix.stride(), matrix.shape[1]) != (table.dtype, table.stride(), table.shape[1]):
        return None
    first, rest = divmod(matrix.data_ptr() - table.data_ptr(), max(1, table.stride(0) * table.itemsize))
    return first if not rest and 0 <= first <= len(table) - len(matrix) else None
