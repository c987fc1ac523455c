"""Scores rows again on the graph as it was exported, and says whether an answer agrees."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from serrate.core.chunks import Budget
from serrate.core.collate import Batch, collate, runs_alone, split
from serrate.core.rows import Column, Ints, Rows, Scores
from serrate.core.settings import Settings
from serrate.engine.document import Prepared
from serrate.engine.exported import ExportedGraph
from serrate.graph.interpreter import interpret, scores_in
from serrate.graph.program import Program
from serrate.graph.rounding import least_slack, results_with_slack
from serrate.graph.scores import TOLERANCE, agree, largest_difference, within
from serrate.graph.tables.overlay import Overlay


class Disagreement(NamedTuple):
    outputs: list[str]
    largest_difference: float


class Auditor:
    """For one thread at a time. It changes nothing that batches use, so it may run beside them."""

    def __init__(self, prepared: Prepared, open_exported: Callable[[], Program], settings: Settings) -> None:
        self._prepared, self._open_exported, self._settings = prepared, open_exported, settings

    @cached_property
    def _graph(self) -> ExportedGraph:
        document, matrices = self._prepared.document, list(self._prepared.matrices.values())
        assert document.exported
        return ExportedGraph(self._open_exported(), document.places, matrices, document.exported.shrunk)

    def can_follow(self, overlays: Sequence[Overlay]) -> bool:
        return not overlays or self._graph.can_follow(overlays)

    def check(
        self, rows: Rows, answer: Scores, overlays: Sequence[Overlay], columns: Ints | None = None
    ) -> Disagreement | None:
        """With `columns`, the answer has a row for each of those in its one row. Raises whatever the graph does."""
        program = self._graph.under(overlays)
        batch = self._batch_for(program, rows)
        found = split(answer, batch.counts)[0] if columns is None else answer
        return _compare(program, batch, found, self._prepared.document.tolerance, columns)

    def _batch_for(self, program: Program, rows: Rows) -> Batch:
        """As many of the rows as the export takes, padded to its minimum. The passes may have lifted both limits."""
        served = self._prepared.document.signature
        signature = replace(served, shapes=replace(program.signature.shapes, rows_independent=True))
        if runs_alone(served) or runs_alone(signature):
            return Batch(rows, [len(rows)], [None])
        return collate([Budget(signature, self._settings).cut(rows)[0].take()], signature)


def _compare(
    program: Program, batch: Batch, found: Scores, tolerance: float, columns: Ints | None
) -> Disagreement | None:
    """`found` is for the batch's rows without its padding, and may lack some outputs."""

    def as_found(scores: Scores) -> Scores:
        (own,) = batch.split(scores)
        return {name: own[name] if columns is None else Column(own[name].values[0, columns]) for name in found}

    expected = as_found(interpret(program, batch.rows))
    if tolerance > TOLERANCE:  # the slack is that of float32
        outputs = [name for name in expected if not agree({name: expected[name]}, found, tolerance)]
    elif within(expected, found, least_slack(expected)):
        return None
    else:
        both = (scores_in(program, each, len(batch.rows)) for each in results_with_slack(program, batch.rows))
        expected, slack = map(as_found, both)
        outputs = [name for name in expected if not within({name: expected[name]}, found, {name: slack[name].values})]
    return Disagreement(outputs, largest_difference(expected, found)) if outputs else None
