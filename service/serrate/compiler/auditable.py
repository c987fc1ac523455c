"""Whether the unchanged graph can vouch for a model's answers, and so is worth keeping for audits."""

from torch import fx

from serrate.compiler.passes.pipeline import Optimised
from serrate.core.report import Report
from serrate.engine.exported import is_read_by_ids, readers_of
from serrate.graph.nodes import WEIGHT, aten, calls, value
from serrate.graph.private import is_operator
from serrate.graph.products import tied_product

_WITHOUT_EFFECTS = ("aten", "prims", "quantized", "fbgemm")


def is_auditable(optimised: Optimised, report: Report) -> bool:
    """Not where a second run could do harm, or could rightly give other scores."""
    exported, served = optimised.exported, optimised.programs[0]
    if optimised.mixing and served.signature.shapes.rows_independent:  # a score may depend on the rest of its batch
        return False
    graphs = [exported.graph, *(each for each in exported.weights.values() if isinstance(each, fx.Graph))]
    operators = {node.target for graph in graphs for node in calls(graph) if is_operator(node.target)}
    if any(getattr(each, "namespace", "") not in _WITHOUT_EFFECTS for each in operators):
        return False
    shrunk, takes_deltas = shrunk_tables(optimised), {table.name for table in report.tables if not table.frozen}
    # What was computed from a table at load saw its exact rows, and the cache has only the smaller ones.
    readers = [node for name in shrunk for node in readers_of(optimised.functional.graph, name)]
    if not all(node.target is aten.sym_size.int or value(node).features for node in readers):
        return False
    products = optimised.functional.graph.find_nodes(op="call_function", target=tied_product)
    tied = {node.all_input_nodes[1].meta[WEIGHT] for node in products}  # audits pause while deltas change one of these
    return all(is_read_by_ids(exported, name) for name in shrunk | (takes_deltas - tied))


def shrunk_tables(optimised: Optimised) -> frozenset[str]:
    """Those that are held in a smaller format than the archive's."""
    served = optimised.programs[0]
    return frozenset(each.name for each in served.tables if served.weights[each.name].dtype != each.kind.held_dtype)
