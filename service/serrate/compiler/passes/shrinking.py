"""Holds the tables in a smaller format, for `--table-dtype`."""

from dataclasses import replace

from serrate.graph.lookup import Lookup, group_of, lookup, set_group
from serrate.graph.nodes import calls
from serrate.graph.program import Draft, Program
from serrate.graph.tables.formats import Format
from serrate.graph.tables.table import Table


def shrink_tables(program: Program, format: Format) -> Program:
    """A table stays as it is where it would be no smaller, or where some read of it needs it exact."""
    exact = {*program.graph_weights, *(each.table.name for each in program.lookups if not _takes(each, format))}

    def smaller(table: Table) -> Table:
        shrunk = replace(table, format=format)
        return shrunk if shrunk.bytes < table.bytes and table.name not in exact else table

    if all(smaller(table) == table for table in program.tables):
        return program
    draft = Draft(program)
    for node in (node for node in calls(draft.graph) if node.target is lookup):
        lookups = tuple(replace(each, table=smaller(each.table)) for each in group_of(node).lookups)
        set_group(node, replace(group_of(node), lookups=lookups))
    return draft.finish()


def _takes(spec: Lookup, format: Format) -> bool:
    """Quantised rows have no maximum, and float16 would have to hold the weights too, which may be beyond its range."""
    if spec.table.format != "exact" or (format == "int4" and spec.table.width % 2):
        return False
    return not spec.weighted if format == "fp16" else spec.pooling != "max"
