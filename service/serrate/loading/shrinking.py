"""Smaller copies of the fused tables, for `--table-dtype`."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from serrate.config import TableDtype
from serrate.engine.matrices import MAX, Int8Matrix, Matrix, as_float16, as_int8
from serrate.engine.program import Program
from serrate.engine.tables import Table, store

_FORMS = {  # the class, what writes it, its dtype, and the columns that a row gains
    TableDtype.INT8: (Int8Matrix, as_int8, torch.uint8, 8),
    TableDtype.FP16: (Matrix, as_float16, torch.float16, 0),
}


def shrink(program: Program, kind: TableDtype, identity: str, cache_dir: Path) -> Program:
    """A matrix stays as it is where the copy would be no smaller, or could not pool it."""
    form, write, dtype, extra = _FORMS[kind]
    # int8 has no maximum, and float16 would have to hold the weights too, which may be beyond its range.
    exact = {p.matrix for p in program.pools if (p.mode == MAX if kind is TableDtype.INT8 else p.weighted)}
    tables = {}
    for number, matrix in enumerate(dict.fromkeys(pool.matrix for pool in program.pools)):
        table = Table(str(number), len(matrix.data), matrix.width + extra, dtype, number, partial(write, matrix.data))
        if matrix not in exact and table.bytes < matrix.data.nbytes:
            tables[matrix] = table
    places = store(list(tables.values()), f"{identity} {kind}", cache_dir)
    smaller = {old: form(places[table.name].table, old.width, old.dtype) for old, table in tables.items()}
    return replace(program, pools=tuple(replace(p, matrix=smaller.get(p.matrix, p.matrix)) for p in program.pools))
