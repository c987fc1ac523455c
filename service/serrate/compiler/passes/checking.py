"""Made-up rows, with the scores that the unchanged graph gives them. They confirm a rewrite, and decide nothing."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from serrate.core.rows import Array, Ints, Rows, Scores
from serrate.core.samples import (
    Magnitudes,
    fitted,
    other_widths,
    sample_lengths,
    sample_rows,
    sharing,
    with_wild_numbers,
)
from serrate.core.signature import Signature
from serrate.engine.verifier import Check
from serrate.errors import LoadError
from serrate.graph.interpreter import interpret, results_for, scores_in
from serrate.graph.nodes import INPUT, aten, packet
from serrate.graph.program import Program
from serrate.graph.rounding import Rounded, results_with_slack, slack_in
from serrate.graph.traits import Kind, kind_of

EXAMPLE_ROWS = 5
_LONG_LISTS = 300
_WILD_ROWS = 39
_COUNTING = (aten.repeat_interleave, aten.item, aten._local_scalar_dense, aten.one_hot, aten.segment_reduce)


class Sample(NamedTuple):
    rows: Rows
    results: list[Array]


class Reference:
    """The graph as it was exported. A sample that it fails on is left out, since nobody sent those rows."""

    def __init__(self, program: Program, magnitudes: Sequence[Magnitudes] = ()) -> None:
        self._program, self._magnitudes = program, magnitudes
        self._samples: dict[tuple[Signature, frozenset[str]], list[Sample]] = {}
        self._wild: dict[tuple[Signature, frozenset[str]], tuple[Rows, Rounded] | None] = {}
        self._examples: dict[Signature, Rows] = {}

    def following(self, program: Program) -> "Reference":
        """One that takes `program` for right, on the same rows."""
        return Reference(replace(program, signature=self._program.signature), self._magnitudes)

    def example(self, signature: Signature) -> Rows:
        """For the analysis: rows that it scores, with some ids in every list. Raises `LoadError` if there are none."""
        signature = self._with_its_id_counts(signature)
        if signature not in self._examples:
            self._examples[signature] = self._first_that_runs(signature)
        rows = self._examples[signature]
        return replace(rows, requests=[1] * len(rows))

    def samples(self, signature: Signature, shared: frozenset[str] = frozenset()) -> list[Sample]:
        """Small and larger batches, with short and long lists."""
        signature = self._with_its_id_counts(signature)
        if (signature, shared) not in self._samples:
            batches = [replace(self.example(signature), requests=None), *_varied(signature)]
            if shared:
                batches = [sharing(rows, signature, shared, count) for count, rows in enumerate(batches, 1)]
            found = self._samples[signature, shared] = []
            for rows in batches:
                with suppress(Exception):
                    found.append(Sample(rows, results_for(self._program, rows)))
        return self._samples[signature, shared]

    def expected(self, program: Program) -> Iterator[Check]:
        """Each sample, with the scores that `program` should give it."""
        for rows, results in self.samples(program.signature, program.shared):
            yield Check(rows, scores_in(program, results, len(rows)))
        if wild := self._wild_sample(self._with_its_id_counts(program.signature), program.shared):
            rows, (results, slack) = wild
            yield Check(rows, scores_in(program, results, len(rows)), slack=slack_in(program, slack, len(rows)))

    def pairs(self, program: Program) -> Iterator[tuple[Scores, Scores]]:
        tame = (check for check in self.expected(program) if check.slack is None)
        return ((check.scores, interpret(program, check.rows)) for check in tame)

    def confirms(self, program: Program, tolerance: float) -> bool:
        return all(check.admits(interpret(program, check.rows), tolerance) for check in self.expected(program))

    def _wild_sample(self, signature: Signature, shared: frozenset[str]) -> tuple[Rows, Rounded] | None:
        if (signature, shared) not in self._wild:
            self._wild[signature, shared], rng = None, np.random.default_rng(2)
            rows = sample_rows(signature, rng, sample_lengths(signature, rng, _WILD_ROWS))
            if _takes_any_numbers(self._program):
                rows = with_wild_numbers(rows, signature, rng, self._magnitudes)
            rows = sharing(rows, signature, shared, _WILD_ROWS // 3) if shared else rows
            with suppress(Exception):
                self._wild[signature, shared] = rows, results_with_slack(self._program, rows)
        return self._wild[signature, shared]

    def _with_its_id_counts(self, signature: Signature) -> Signature:
        """Its rows must suit the unchanged graph, and need not be drawn again for a change that leaves them be."""
        sparse = tuple(replace(feature, pooled_once=False) for feature in signature.sparse)
        return Signature(sparse, signature.dense, shapes=self._program.signature.shapes)

    def _first_that_runs(self, signature: Signature) -> Rows:
        rng, failures = np.random.default_rng(0), []
        for lengths in _likely_lengths(signature, rng):
            for positive in (True, False):
                try:
                    results_for(self._program, rows := sample_rows(signature, rng, lengths, positive))
                except MemoryError:
                    raise
                except Exception as error:
                    failures.append(str(error).partition("\n")[0])
                else:
                    return rows
        raise LoadError(f"it fails on all the made-up rows that were tried: {failures[0]}")


def _takes_any_numbers(program: Program) -> bool:
    """False where a dense number may be a count or an offset, so that a wild one could exhaust the memory or crash."""
    inputs = (node for node in program.graph.nodes if INPUT in node.meta)
    reached = {node for node in inputs if node.meta[INPUT].part in ("dense", "columns")}
    for node in program.graph.nodes:
        if node.op != "call_function" or packet(node) is aten.sym_size or reached.isdisjoint(node.all_input_nodes):
            continue
        is_plain = getattr(node.target, "namespace", "aten") == "aten" and kind_of(node) not in (None, Kind.BAG)
        if node.users and (not is_plain or packet(node) in _COUNTING):
            return False
        reached.add(node)
    return True


def _likely_lengths(signature: Signature, rng: np.random.Generator) -> Iterator[Ints]:
    """Free lists; then lists whose lengths are tied to each other; then one id in each, or in all but one."""
    shape = signature.shapes.nearest(EXAMPLE_ROWS), len(signature.sparse)
    yield fitted(signature, rng, rng.integers(2, 5, shape))
    if signature.sparse:
        yield fitted(signature, rng, rng.integers(2, 5, (shape[0], 1)).repeat(shape[1], 1))
        yield fitted(signature, rng, np.ones(shape, np.int64))
    for free in range(shape[1]) if any(bound.min > shape[0] for bound in signature.shapes.id_counts) else ():
        others = [f if at == free else replace(f, min_length=1, max_length=1) for at, f in enumerate(signature.sparse)]
        yield fitted(replace(signature, sparse=tuple(others)), rng, np.ones(shape, np.int64))


def _varied(signature: Signature) -> Iterator[Rows]:
    rng, longest = np.random.default_rng(1), min(_LONG_LISTS, 30_000 // max(1, len(signature.sparse)))
    yield sample_rows(signature, rng, sample_lengths(signature, rng, 4), positive=False)
    yield sample_rows(signature, rng, sample_lengths(signature, rng, 3, longest))
    yield sample_rows(signature, rng, sample_lengths(signature, rng, 37, 2))
    for fixed in other_widths(signature):
        yield sample_rows(fixed, rng, sample_lengths(fixed, rng, 3))
