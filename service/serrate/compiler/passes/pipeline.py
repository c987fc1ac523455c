"""The passes, in order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from serrate.compiler.passes.checking import Reference
from serrate.compiler.passes.columns import join_columns
from serrate.compiler.passes.dots import spell_dots
from serrate.compiler.passes.driver import Driver, Observer
from serrate.compiler.passes.grouping import group_lookups, separate_lookups
from serrate.compiler.passes.guards import guard_indices
from serrate.compiler.passes.hoisting import hoist, sets_worth_sharing
from serrate.compiler.passes.interface import final_signature
from serrate.compiler.passes.layers import fold_layers
from serrate.compiler.passes.lists import split_lists
from serrate.compiler.passes.lookups import find_lookups
from serrate.compiler.passes.proof import mixing_in
from serrate.compiler.passes.pruning import prune_positions
from serrate.compiler.passes.ranges import derive_ranges
from serrate.compiler.passes.shrinking import shrink_tables
from serrate.compiler.passes.simplify import simplify
from serrate.compiler.passes.splitting import split_layers, split_positions
from serrate.compiler.passes.state import freeze_state
from serrate.compiler.passes.terms import collect_terms
from serrate.compiler.passes.tied import tie_products
from serrate.compiler.passes.uniform import fold_uniform
from serrate.compiler.passes.widths import at_fixed_widths, with_common_ranges
from serrate.compiler.passes.writes import remove_writes
from serrate.core.report import Mixing
from serrate.core.samples import Magnitudes
from serrate.core.settings import Batching
from serrate.core.signature import Signature
from serrate.graph.program import Program
from serrate.graph.tables.formats import Format


@dataclass(frozen=True)
class Optimised:
    programs: tuple[Program, ...]
    """The first takes any batch. The others hoist shared work."""
    exported: Program
    """The unchanged graph, analysed."""
    functional: Program
    """The same with no writes in place, which would hide what each value depends on."""
    mixing: Mixing | None
    driver: Driver
    for_retrieval: Program | None = None
    """With each lookup apart, so that its values depend on no more features than they must."""


def optimise(
    program: Program,
    batching: Batching,
    format: Format,
    observe: Observer | None = None,
    items: bool = False,
    magnitudes: Sequence[Magnitudes] = (),
) -> Optimised:
    program = guard_indices(freeze_state(program))  # these two can't be undone
    fixed = at_fixed_widths(program) if program.signature.free_widths else []
    driver = Driver(Reference(program, magnitudes), observe)
    program = exported = driver.start(program)
    program = functional = driver.apply(tie_products, driver.apply(remove_writes, program))
    mixing = next((each.mixing for each in fixed if each.mixing), None) if fixed else mixing_in(program)
    program = driver.apply(derive_ranges, program)
    program = with_common_ranges(program, fixed) if fixed else program
    program = driver.apply(simplify, program)
    program = driver.apply(split_lists, program)
    program = driver.apply(find_lookups, program)
    if format != "exact":
        program = driver.apply(shrink_tables, program, format, exact=False)

    independent = batching is Batching.ALWAYS or (batching is Batching.AUTO and not mixing)
    signature = final_signature(program, independent, not mixing, driver.tolerance)
    for rewrite in (fold_uniform, fold_layers, collect_terms, prune_positions, split_layers, simplify):
        program = driver.apply(rewrite, program)
    programs = [_finished(driver, program)]
    shapes, for_retrieval = signature.shapes, None
    if not mixing and shapes.min_rows != shapes.max_rows:
        if items and not (shapes.id_counts or signature.free_widths):
            for_retrieval = replace(
                driver.apply(spell_dots, driver.apply(separate_lookups, program)), signature=signature
            )
        hoisted = list(_hoisted(driver, program, signature))
        programs += [_finished(driver, each) for each in hoisted if each.shared]
        programs[0] = programs[0].noting(*(each.notes[-1] for each in hoisted if not each.shared))
    finished = tuple(replace(each, signature=signature) for each in programs)
    return Optimised(finished, exported, functional, mixing, driver, for_retrieval)


def _hoisted(driver: Driver, program: Program, signature: Signature) -> Iterator[Program]:
    """One for each set of features that is worth sharing. Where that failed, it shares none."""
    free = bool(signature.free_widths)
    separate = driver.apply(separate_lookups, program)
    separate = driver.at_example_widths(separate) if free else separate
    # The first rows of a batch's requests may have too few ids for an export that needs some.
    counted = {signature.sparse[at].name for bound in signature.shapes.id_counts if bound.min for at in bound.features}
    for shared in filter(counted.isdisjoint, sets_worth_sharing(separate)):
        own = separate
        if not free:
            if (split := driver.apply(split_positions, program, shared)).graph is not program.graph:
                own = driver.apply(separate_lookups, split)
            own = driver.apply(split_layers, own, shared)
        yield driver.apply(hoist, own, shared)


def _finished(driver: Driver, program: Program) -> Program:
    return driver.apply(group_lookups, driver.apply(join_columns, program))
