"""The parts of a Signature that only the graph tells: its outputs, and the batches that it really takes."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from serrate.compiler.analysis.facts import facts
from serrate.compiler.analysis.numbers import CUSTOMARY_MINIMUM
from serrate.compiler.passes.checking import Reference
from serrate.core.collate import collate
from serrate.core.report import Note
from serrate.core.samples import fitted, sample_rows
from serrate.core.signature import Output, Shapes, Signature
from serrate.errors import LoadError
from serrate.graph.interpreter import interpret
from serrate.graph.nodes import INPUT
from serrate.graph.outputs import NotByRow
from serrate.graph.program import Draft, Program, Results, results_of, set_results
from serrate.graph.scores import agree


def select_outputs(program: Program, reference: Reference) -> Program:
    """Keep the results that have an entry per row, and describe them."""
    samples, kept, described, notes = reference.samples(program.signature), [], [], []
    for output in program.outputs:
        axis, flat = facts(program.results.tensors[output.values]).axis, output.lengths is output.offsets is None
        with suppress(NotByRow):
            (values, lengths), *_ = columns = [output.read(results, len(rows)) for rows, results in samples]
            shape = values.shape[1:]
            for other, _ in columns if program.signature.free_widths else ():
                shape = tuple(
                    size if other.shape[dim : dim + 1] == (size,) else -1 for dim, size in enumerate(shape, 1)
                )
            if not (flat and axis.kind == "id"):
                described.append(Output(output.name, shape, values.dtype.name, lengths is not None))
                kept.append(output)
                continue
        notes.append(
            Note("outputs", f"the result {output.name!r} has no entry per row, so it is left out", warning=True)
        )
    if not kept and any(facts(program.results.tensors[each.values]).axis.kind == "id" for each in program.outputs):
        raise LoadError("its results have an entry for each id, and no lengths: pool them, or return a JaggedTensor")
    if not kept:
        raise LoadError("none of its results has an entry per row: return scores, and not a loss")
    draft = Draft(program.noting(*notes))
    tensors, flags = results_of(draft.graph)
    used = {at for output in kept for at in (output.values, output.lengths, output.offsets)}
    unused = tensors[kept[0].values]  # holds the others' places, so that the reference's results still line up
    set_results(draft.graph, Results(tuple(node if at in used else unused for at, node in enumerate(tensors)), flags))
    return draft.finish(outputs=tuple(kept), signature=replace(program.signature, outputs=tuple(described)))


def final_signature(program: Program, independent: bool, proved: bool, tolerance: float) -> Signature:
    """With what each list costs, and without the export's limits that no longer hold."""
    signature = program.signature
    inputs = [node.meta[INPUT] for node in program.graph.nodes if INPUT in node.meta]
    copied = {at for spec in inputs if spec.part in ("values", "weights") for at in spec.features}
    unpooled = {each.sources[0].feature for each in program.lookups if each.reads_lists and each.pooling == "none"}
    sparse = tuple(replace(f, pooled_once=at not in copied | unpooled) for at, f in enumerate(signature.sparse))
    # serrate's own lookups take any number of ids, so a bound matters only where something else reads them.
    bounds = tuple(bound for bound in signature.shapes.id_counts if not copied.isdisjoint(bound.features))
    for bound in bounds:
        if bound.max == 0:
            raise LoadError(f"its example had no ids in {bound.argument!r}, so it takes none: use serrate.export")
    shapes = replace(signature.shapes, id_counts=bounds, rows_independent=independent)
    signature = replace(signature, sparse=sparse, shapes=shapes)
    for relax in (_without_minimum_ids, _without_minimum_rows):
        relaxed = replace(signature, shapes=relax(signature.shapes))
        if relaxed != signature and _runs_small_batches(program, relaxed, signature, proved, tolerance):
            signature = relaxed
    return signature


def _without_minimum_ids(shapes: Shapes) -> Shapes:
    bounds = [replace(b, min=0) if b.min <= CUSTOMARY_MINIMUM and b.min != b.max else b for b in shapes.id_counts]
    return replace(shapes, id_counts=tuple(bound for bound in bounds if bound.min or bound.max is not None))


def _without_minimum_rows(shapes: Shapes) -> Shapes:
    customary = shapes.min_rows <= CUSTOMARY_MINIMUM and shapes.min_rows != shapes.max_rows
    return replace(shapes, min_rows=1) if customary else shapes


def _runs_small_batches(
    program: Program, relaxed: Signature, stated: Signature, proved: bool, tolerance: float
) -> bool:
    """Whether the graph runs below the stated minimum, and gives there what it gives with padding."""
    rng, shape = np.random.default_rng(0), (relaxed.shapes.nearest(1), len(relaxed.sparse))
    ones = np.ones(shape, np.int64)
    for lengths in (ones, 0 * ones, np.eye(*shape, dtype=np.int64), 3 * ones) if proved else (ones,):
        rows = sample_rows(relaxed, rng, fitted(relaxed, rng, lengths))
        try:
            unpadded, padded = interpret(program, rows), collate([rows], stated)
            if proved and not agree(padded.split(interpret(program, padded.rows))[0], unpadded, tolerance):
                return False
        except Exception:
            return False
    return True
