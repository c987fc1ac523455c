"""For each class of operator, which dimension of its result each dimension of an operand becomes.

A rule labels dimensions as `einsum` does. Entries that lie at different places along a label never meet. None labels a
dimension that the operator works along, as a softmax does.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from torch import fx

from serrate.graph.nodes import argument, nodes_in, value

Labels: TypeAlias = Sequence[Hashable]
END = 2**63 - 1  # how export writes a slice with no end


@dataclass(frozen=True)
class Dims:
    operands: Sequence[tuple[Any, Labels]]
    """Arguments that are not listed must be constant."""
    result: Labels
    """Of every result, unless there are `results`."""
    results: Sequence[Labels] = ()
    broadcasts: bool = True
    indexed: dict[int, fx.Node] = field(default_factory=dict)
    """Dimensions of the first operand, each with the index that picks from it."""
    picked: Labels | None = None
    """Where the operator writes into its first operand, the labels of the entries that it picks."""


Rule: TypeAlias = Callable[[fx.Node, int], Dims | None]
"""Gets a node and the rank of its (first) result."""


def rank(operand: Any) -> int:
    return len(value(operand).shape) if isinstance(operand, fx.Node) else 0


def _right(operand: Any, labels: Labels) -> tuple[Any, Labels]:
    """Aligned as broadcasting aligns it. The operator works along any dimensions that are left over."""
    return operand, [*[None] * rank(operand), *labels][len(labels) :]


def _except(count: int, dims: Iterable[int]) -> list[int | None]:
    worked = {dim % max(count, 1) for dim in dims}
    return [None if dim in worked else dim for dim in range(count)]


def _listed(dims: int | Sequence[int] | None, count: int) -> Sequence[int]:
    return [dims] if isinstance(dims, int) else dims or range(count)


def _tensors(arguments: Any) -> list[fx.Node]:
    return [node for node in nodes_in(arguments) if value(node).dtype]


def pointwise(node: fx.Node, count: int) -> Dims:
    return Dims([_right(operand, range(count)) for operand in _tensors((node.args, node.kwargs))], range(count))


def cast(node: fx.Node, count: int) -> Dims:
    return Dims([(node.args[0], range(count))], range(count))


def along(name: str, operands: int = 1) -> Rule:
    """Works along the dimensions in that argument, and keeps them. Where it names none, that is all of them."""

    def rule(node: fx.Node, count: int) -> Dims:
        dims = argument(node, name)
        labels = _except(count, [-1] if dims is None and name == "dim" else _listed(dims, count))
        given = [each for each in _tensors(node.args[:operands]) if rank(each) == count]
        return Dims([(operand, labels) for operand in given], labels, broadcasts=False)

    return rule


def slices(node: fx.Node, count: int) -> Dims | None:
    """`x[:, None]` begins with a slice that takes everything."""
    whole = not argument(node, "start") and argument(node, "end") in (None, END) and argument(node, "step") == 1
    return cast(node, count) if whole else along("dim")(node, count)


def along_last(dims: Callable[[fx.Node], int]) -> Rule:
    def rule(node: fx.Node, _: int) -> Dims:
        labels = _except(rank(node.args[0]), range(-dims(node), 0))
        return Dims([(node.args[0], labels)], labels)

    return rule


def reduces(operands: int = 1, dim: int | None = None) -> Rule:
    """Along `dim`, or else along the dimensions in the argument of that name."""

    def rule(node: fx.Node, count: int) -> Dims:
        given = node.args[:operands]
        labels = _except(before := max(map(rank, given)), _listed(dim or argument(node, "dim"), before))
        kept = labels if count == before else [label for label in labels if label is not None]
        return Dims([_right(operand, labels) for operand in given], kept)

    return rule


def leading(*names: str) -> Rule:
    """Treats each entry along the first dimension by itself."""

    def rule(node: fx.Node, count: int) -> Dims:
        given = _tensors([argument(node, name) for name in names] or node.args[0])
        return Dims([(operand, _except(rank(operand), range(1, rank(operand)))) for operand in given], [0])

    return rule


def appends(name: str) -> Rule:
    """Gives a vector, or a number, for each entry of that argument."""

    def rule(node: fx.Node, _: int) -> Dims | None:
        operand = argument(node, name)
        sized_by_its_values = argument(node, "num_classes") == -1
        return None if sized_by_its_values else Dims([(operand, range(rank(operand)))], range(rank(operand)))

    return rule


def permutes(order: Callable[[fx.Node, list[int]], Sequence[int]]) -> Rule:
    return lambda node, count: Dims([(node.args[0], range(count))], order(node, list(range(count))))


def swapped(dims: list[int], first: int, second: int) -> list[int]:
    if len(dims) > 1:
        dims[first], dims[second] = dims[second], dims[first]
    return dims


def transposed(node: fx.Node, dims: list[int]) -> list[int]:
    return swapped(dims, *list[Any](node.args[1:]))


def moved(node: fx.Node, dims: list[int]) -> list[int]:
    sources, targets = ([dims[dim] for dim in _listed(given, 0)] for given in list[Any](node.args[1:3]))
    rest = iter(dim for dim in dims if dim not in sources)
    return [sources[targets.index(dim)] if dim in targets else next(rest) for dim in dims]


def stacks(node: fx.Node, count: int) -> Dims:
    labels = _except(count, [argument(node, "dim")])
    own = [label for label in labels if label is not None]
    return Dims([(operand, own) for operand in argument(node, "tensors")], labels, broadcasts=False)


def pads(node: fx.Node, count: int) -> Dims:
    labels = _except(count, [-1 - at // 2 for at, amount in enumerate(argument(node, "pad")) if amount != 0])
    return Dims([(node.args[0], labels)], labels)


def unfolds(node: fx.Node, count: int) -> Dims:
    labels = _except(count - 1, [argument(node, "dimension")])
    return Dims([(node.args[0], labels)], labels)


def diagonal(node: fx.Node, count: int) -> Dims:
    labels = _except(count + 1, [argument(node, "dim1"), argument(node, "dim2")])
    return Dims([(node.args[0], labels)], [label for label in labels if label is not None])


def replaces_one(node: fx.Node, count: int) -> Dims:
    labels = _except(count, [argument(node, "dim")])
    own = [label for label in labels if label is not None]
    return Dims([(node.args[0], labels), _right(node.args[1], own)], labels)


def replaces_diagonal(node: fx.Node, count: int) -> Dims:
    labels = _except(count, [argument(node, "dim1"), argument(node, "dim2")])
    own = [label for label in labels if label is not None]
    return Dims([(node.args[0], labels), (node.args[1], [*own, None])], labels, broadcasts=False)


def by_channel(node: fx.Node, count: int) -> Dims | None:
    """Has weights along the second dimension. With batch statistics, it mixes all the others."""
    if argument(node, "training"):
        return None
    labels = _except(count, [1] if count > 1 else [])
    return Dims([(node.args[0], labels)], labels, results=[labels])


def convolves(node: fx.Node, count: int) -> Dims | None:
    return leading()(node, count) if rank(node.args[1]) == count else None


def searches(node: fx.Node, count: int) -> Dims:
    sequence, values = argument(node, "sorted_sequence"), argument(node, "self")
    if rank(sequence) == 1:
        return Dims([(values, range(count))], range(count))
    return Dims([(sequence, _except(count, [-1])), (values, range(count))], range(count), broadcasts=False)


def _product(left: Any, right: Any, count: int) -> tuple[list[tuple[Any, Labels]], Labels]:
    own = ["m"] * (rank(left) > 1), ["n"] * (rank(right) > 1)
    batch = list(range(count - len(own[0]) - len(own[1])))
    operands = [_right(left, [*batch, *own[0], None]), _right(right, [*batch, None, *own[1]])]
    return operands, [*batch, *own[0], *own[1]]


def multiplies(node: fx.Node, count: int) -> Dims:
    """The last two arguments are the factors, and one before them is added."""
    *added, left, right = _tensors(node.args)
    operands, result = _product(left, right, count)
    return Dims([*operands, *(_right(each, result) for each in added)], result)


def linear(operands: int) -> Rule:
    def rule(node: fx.Node, count: int) -> Dims:
        labels = _except(rank(node.args[0]), [-1])  # a vector of weights leaves no last dimension
        return Dims([_right(operand, labels) for operand in node.args[:operands]], labels[:count])

    return rule


def distances(node: fx.Node, count: int) -> Dims:
    batch = range(count - 2)
    return Dims([_right(node.args[0], [*batch, "m", None]), _right(node.args[1], [*batch, "n", None])], [*batch, *"mn"])


def outer(node: fx.Node, _: int) -> Dims:
    return Dims([(node.args[0], "m"), (node.args[1], "n")], "mn")


def tensordot(node: fx.Node, _: int) -> Dims:
    operands = [
        (operand, [label if label is None else (side, label) for label in _except(rank(operand), argument(node, name))])
        for side, (operand, name) in enumerate(zip(node.args, ("dims_self", "dims_other"), strict=False))
    ]
    return Dims(operands, [label for _, labels in operands for label in labels if label])


def einsum(node: fx.Node, count: int) -> Dims:
    def labels(term: str, rank: int) -> list[Hashable]:
        before, _, after = term.partition("...")
        return [*before, *range(len(before) + len(after) - rank, 0), *after]

    given, arrow, result = argument(node, "equation").replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))
    terms = zip(given.split(","), argument(node, "tensors"), strict=True)
    return Dims([(operand, labels(term, rank(operand))) for term, operand in terms], labels(result, count))


def attends(node: fx.Node, count: int) -> Dims:
    batch, queries = range(count - 2), None if argument(node, "is_causal") else "queries"
    query, *memory = node.args[:3]
    result = [*batch, queries, None]
    operands = [_right(query, result), _right(argument(node, "attn_mask"), result)]
    return Dims([*operands, *(_right(each, [*batch, None, None]) for each in memory)], result, results=[result])


def recurs(node: fx.Node, _: int) -> Dims:
    sequences, states = [0, None, None] if argument(node, "batch_first") else [None, 0, None], [None, 0, None]
    operands = [(node.args[0], sequences), *((state, states) for state in nodes_in(argument(node, "hx")))]
    return Dims(operands, sequences, results=[sequences, states, states], broadcasts=False)


def gathers(node: fx.Node, count: int) -> Dims:
    dim, index = argument(node, "dim") % max(count, 1), argument(node, "index") or argument(node, "indices")
    operands = [(node.args[0], _except(count, [dim])), (index, range(count))]
    return Dims(operands, range(count), broadcasts=False, indexed={dim: index})


def takes_along(node: fx.Node, count: int) -> Dims | None:
    return None if argument(node, "dim") is None else replace(gathers(node, count), broadcasts=True)


def scatters(node: fx.Node, count: int) -> Dims:
    dim, index = argument(node, "dim") % max(count, 1), argument(node, "index")
    labels = _except(count, [dim])
    operands = [(node.args[0], labels), (index, range(count)), _right(argument(node, "src"), range(count))]
    return Dims(operands, labels, broadcasts=False, indexed={dim: index}, picked=range(count))


def selects(node: fx.Node, count: int) -> Dims:
    dim, index = argument(node, "dim") % max(count, 1), argument(node, "index")
    return Dims([(node.args[0], _except(count, [dim])), _right(index, [dim])], range(count), indexed={dim: index})


def updates(node: fx.Node, count: int) -> Dims:
    """`index_add` and its like."""
    read = selects(node, count)
    operands = [*read.operands, _right(argument(node, "source"), read.result)]
    return Dims(operands, read.operands[0][1], indexed=read.indexed, picked=read.result)


def indexes(node: fx.Node, _: int) -> Dims | None:
    """`x[i, :, j]`. A mask counts as an index of one dimension, and must be constant."""
    source, indices = node.args[0], argument(node, "indices")
    indexed: dict[int, fx.Node] = {}
    operands, depth, dim = [], 0, 0
    for index in indices:
        is_mask = index is not None and value(index).dtype in ("bool", "uint8")
        taken = rank(index) if is_mask else 1
        if index is not None:
            if not taken:
                return None
            indexed |= dict.fromkeys(range(dim, dim + taken), index)
            depth = max(depth, 1 if is_mask else rank(index))
            operands += [] if is_mask else [(index, range(-rank(index), 0))]
        dim += taken
    labels = _except(rank(source), indexed)
    kept = [label for label in labels if label is not None]
    at = min(indexed) if max(indexed) - min(indexed) < len(indexed) else 0
    return Dims([(source, labels), *operands], [*kept[:at], *range(-depth, 0), *kept[at:]], indexed=indexed)


def puts(node: fx.Node, count: int) -> Dims | None:
    (*skipped, last), values = argument(node, "indices"), argument(node, "values")
    if last and value(last).dtype == "bool" and not any(skipped) and not rank(values):  # `x[mask] = 0`
        masked = range(len(skipped), len(skipped) + rank(last))
        return Dims([(node.args[0], range(count)), (last, masked), (values, [])], range(count), broadcasts=False)
    if not (read := indexes(node, count)):
        return None
    operands = [*read.operands, _right(values, read.result)]
    return Dims(operands, read.operands[0][1], indexed=read.indexed, picked=read.result)
