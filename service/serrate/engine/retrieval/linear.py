"""Finds the outputs that are linear in an item's values, perhaps with a sigmoid at the end.

Such a score is one dot product. The user's vector takes in every temperature and weight, and an item's bias is one
more column.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import fx

from serrate.graph.nodes import aten, value
from serrate.graph.traits import Kind, kind_of
from serrate.graph.values import ROW

_MOST_TERMS = 16


class Term(NamedTuple):
    """A number, times and over some of the user's values, times one of the item's and summed over its columns."""

    place: int | None = None
    """Among the item's values. None where the term is the same for all items."""
    times: tuple[fx.Node, ...] = ()
    over: tuple[fx.Node, ...] = ()
    number: float = 1.0


class LinearScore(NamedTuple):
    terms: tuple[Term, ...]
    has_sigmoid: bool = False


def linear_scores(given: Mapping[fx.Node, Iterable[Term]], nodes: Iterable[fx.Node]) -> dict[fx.Node, LinearScore]:
    """The `given`, and those of `nodes` that are linear in them. `nodes` are in the graph's order."""
    found = {node: LinearScore(tuple(terms)) for node, terms in given.items()}
    for node in nodes:
        if value(node).dtype == "float32" and (score := _score_of(node, found)) and len(score.terms) <= _MOST_TERMS:
            found[node] = score
    return found


def _score_of(node: fx.Node, known: Mapping[fx.Node, LinearScore]) -> LinearScore | None:
    def terms_of(operand: Any) -> tuple[Term, ...]:
        if isinstance(operand, int | float):
            return (Term(number=operand),)
        score = known.get(operand) if isinstance(operand, fx.Node) else None
        return score.terms if score and not score.has_sigmoid else ()

    if kind_of(node) is Kind.RESHAPE or (node.target is aten.select.int and value(node).axis == ROW):
        return known.get(node.all_input_nodes[0])
    if node.kwargs or not node.args or not all(operands := list(map(terms_of, node.args))):
        return None
    match operands:
        case [a] if node.target is aten.sigmoid.default:
            return LinearScore(a, has_sigmoid=True)
        case [a] if node.target is aten.neg.default:
            return LinearScore(_negated(a))
        case [a, b] if node.target is aten.add.Tensor:
            return LinearScore(a + b)
        case [a, b] if node.target is aten.sub.Tensor:
            return LinearScore(a + _negated(b))
        case [a, [Term(None) as factor]] | [[Term(None) as factor], a] if node.target is aten.mul.Tensor:
            return LinearScore(_scaled(a, factor))
        case [a, [Term(None, times, over, number)]] if node.target is aten.div.Tensor and number:
            return LinearScore(_scaled(a, Term(None, over, times, 1 / number)))
    return None


def _negated(terms: Iterable[Term]) -> tuple[Term, ...]:
    return _scaled(terms, Term(number=-1))


def _scaled(terms: Iterable[Term], by: Term) -> tuple[Term, ...]:
    return tuple(Term(t.place, t.times + by.times, t.over + by.over, t.number * by.number) for t in terms)
