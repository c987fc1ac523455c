"""What holds for a model whose export leaves a width free.

The analysis takes every size but the batch's for a constant. So the graph that serves treats all that follows from a
free width as mixed, and no pass or back end builds on its shapes. What only an analysis can tell comes from copies of
the graph at a few fixed widths, and counts where all of them agree.
"""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from serrate.compiler.passes.checking import Reference
from serrate.compiler.passes.driver import Driver
from serrate.compiler.passes.proof import mixing_in
from serrate.compiler.passes.ranges import derive_ranges
from serrate.compiler.passes.writes import remove_writes
from serrate.core.bounds import overlap, ranges_of
from serrate.core.report import Mixing
from serrate.core.samples import other_widths
from serrate.core.signature import DenseFeature, IdRange, Signature, SparseFeature
from serrate.errors import LoadError
from serrate.graph.program import Program


class Findings(NamedTuple):
    mixing: Mixing | None
    signature: Signature


def at_fixed_widths(program: Program) -> list[Findings]:
    """At the example's widths, and at others where the model runs on made-up rows."""
    found = [_findings(replace(program, signature=program.signature.at_widths(lambda f: f.shape[0])))]
    for signature in other_widths(program.signature):
        with suppress(LoadError):
            found.append(_findings(replace(program, signature=signature)))
    return found


def with_common_ranges(program: Program, found: list[Findings]) -> Program:
    """These only refuse a bad id sooner, and let rules act on it: the graph keeps its guards."""
    own, others = program.signature, [each.signature for each in found]
    sparse = tuple(map(_sparse, own.sparse, zip(*(each.sparse for each in others), strict=True)))
    dense = tuple(map(_dense, own.dense, zip(*(each.dense for each in others), strict=True)))
    return replace(program, signature=replace(own, sparse=sparse, dense=dense))


def _findings(program: Program) -> Findings:
    driver = Driver(Reference(program))
    program = driver.apply(remove_writes, driver.start(program))
    return Findings(mixing_in(program), driver.apply(derive_ranges, program).signature)


def _sparse(feature: SparseFeature, fixed: tuple[SparseFeature, ...]) -> SparseFeature:
    if ids := _common(ranges_of(feature)[0], [ranges_of(each)[0] for each in fixed]):
        feature = replace(feature, min_id=ids.min, ids=ids.max + 1)
    if any(each.min_length == each.max_length == 1 for each in fixed):  # the proof rests on it
        feature = replace(feature, min_length=1, max_length=1)
    return feature


def _dense(feature: DenseFeature, fixed: tuple[DenseFeature, ...]) -> DenseFeature:
    own, period = ranges_of(feature), feature.period
    found = [[ids for each in fixed for ids in ranges_of(each)[column::period]] for column in range(period)]
    feature = feature.with_ranges([_common(ids, found[column % period]) for column, ids in enumerate(own)])
    return replace(feature, positional=bool(feature.ranges) and any(each.positional for each in fixed))


def _common(own: IdRange | None, found: list[IdRange | None]) -> IdRange | None:
    return overlap(own, found[0]) if found[0] and len(set(found)) == 1 else own
