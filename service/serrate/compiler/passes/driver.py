"""Applies rules to a graph's nodes, and passes to a Program. A pass that changes the scores is undone."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import fx

from serrate.compiler.analysis.analyse import analyse
from serrate.compiler.analysis.sizes import OneIdPerRow
from serrate.compiler.passes.checking import Reference
from serrate.compiler.passes.editing import replace_node
from serrate.compiler.passes.interface import select_outputs
from serrate.core.report import Note
from serrate.errors import LoadError
from serrate.graph.nodes import calls, value
from serrate.graph.program import Draft, Program
from serrate.graph.scores import HALF_TOLERANCE, TOLERANCE, largest_difference
from serrate.graph.traits import MOVES, Kind, kind_of

_SAME_KERNELS = 1e-6

Observer = Callable[[str, Program], None]
"""Sees the Program after each step, with that step's name."""
Rule = Callable[[Draft, fx.Node], fx.Node | None]
"""Where it matches the node, it adds or finds one that gives the same result. Otherwise it changes nothing."""


def rewrite(program: Program, *rules: Rule, backwards: bool = False) -> Program:
    """Replaces each node that is read by what the first matching rule gives. Where none matches, it gives `program`.

    Going `backwards`, a rule finds a node's operands as they were analysed.
    """
    draft, changed = Draft(program), False
    for node in calls(draft.graph)[:: -1 if backwards else 1]:
        if node.users and (made := next(filter(None, (rule(draft, node) for rule in rules)), None)):
            replace_node(node, made)
            changed = True
    return draft.finish() if changed else program


class Driver:
    def __init__(self, reference: Reference, observe: Observer | None = None) -> None:
        self.reference, self._observe = reference, observe
        self.tolerance = TOLERANCE
        self.difference: float | None = None
        """How far the scores moved under a pass that declared that they would."""

    def start(self, program: Program) -> Program:
        """Analyse the unchanged graph, and find its outputs."""
        program = self._analysed(select_outputs(self._analysed(program), self.reference))
        if not self.reference.confirms(program, _SAME_KERNELS):
            raise LoadError("it scores the same rows differently each time: take the randomness or the state out of it")
        self.tolerance = HALF_TOLERANCE if _computes_in_halves(program) else TOLERANCE
        return self._seen("read", program)

    def apply(self, change: Callable[..., Program], program: Program, *options: Any, exact: bool = True) -> Program:
        """A pass that is not `exact` changes the scores, and `difference` then says by how much."""
        name = change.__name__
        try:
            changed = change(program, *options)
            if changed is program:
                return self._seen(name, program.noting(Note(name, "found nothing to do")))
            changed = self._analysed(changed)
            if not exact:  # from here on, its scores are the ones to keep
                self.difference = max(largest_difference(*pair) for pair in self.reference.pairs(changed))
                self.reference = self.reference.following(changed)
            if self.reference.confirms(changed, self.tolerance):
                sizes = f"{len(calls(program.graph))} operators became {len(calls(changed.graph))}"
                return self._seen(name, changed.noting(Note(name, sizes)))
            cause = "it gave other scores"
        except (LoadError, MemoryError):
            raise
        except Exception as error:  # it costs only speed
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]:.200}"
        return self._seen(name, program.noting(Note(name, f"the pass {name} was undone, as {cause}", warning=True)))

    def at_example_widths(self, program: Program) -> Program:
        """With the axes that its values have where no width is free. Nothing may build on their shapes."""
        fixed = replace(program, signature=program.signature.at_widths(lambda feature: feature.shape[0]))
        return replace(self._analysed(fixed), signature=program.signature)

    def _analysed(self, program: Program) -> Program:
        while True:
            try:
                return analyse(program, self.reference.example(program.signature))
            except OneIdPerRow as found:
                sparse = list(program.signature.sparse)
                sparse[found.feature] = replace(sparse[found.feature], min_length=1, max_length=1)
                program = replace(program, signature=replace(program.signature, sparse=tuple(sparse)))

    def _seen(self, name: str, program: Program) -> Program:
        if self._observe:
            self._observe(name, program)
        return program


def _computes_in_halves(program: Program) -> bool:
    """Half-precision tables alone round the same way in any batch; arithmetic in half precision does not."""
    idle = (*MOVES, Kind.CAST, Kind.BAG)
    return any(value(n).dtype in ("float16", "bfloat16") and kind_of(n) not in idle for n in calls(program.graph))
