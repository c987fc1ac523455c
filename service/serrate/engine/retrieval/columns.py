"""The `Sides` of a next-item model, which takes a user and has a column of its output for each item.

Where that output is a product with a table, and then some arithmetic on each number, an item's value is its row of the
table, and the full matrix is never made. Otherwise a user's value is the whole output.
"""

import math
from collections.abc import Collection, Mapping
from itertools import pairwise, zip_longest
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, fx

from serrate.core.items.stored import Items
from serrate.core.rows import Array, Column, Ints, Rows, Scores
from serrate.engine.backends.eager import EagerBackend
from serrate.engine.device import upload
from serrate.engine.retrieval.linear import LinearScore, Term, linear_scores
from serrate.engine.retrieval.sides import ChunkValues, Scorer
from serrate.engine.subgraph import Subgraph, checks_of, constant_of
from serrate.graph.dims import pointwise
from serrate.graph.interpreter import as_array
from serrate.graph.nodes import WEIGHT, value
from serrate.graph.products import Product, product_of, tied_product
from serrate.graph.program import Program
from serrate.graph.traits import Kind, Trait, kind_of, trait_of
from serrate.graph.values import CONSTANT

_CHUNK_NUMBERS = 1 << 21


class _Head(NamedTuple):
    """How an output follows from a user's vector."""

    node: fx.Node
    product: Product
    tail: list[fx.Node]
    """The operators after it, in order. Each works on every number by itself."""

    @property
    def operands(self) -> list[fx.Node]:
        """What the tail and the bias bring in: one number, one for each column, or one for each user."""
        sources = (source for node in self.tail if not _is_reshape(node) for source in node.all_input_nodes)
        others = [source for source in sources if source is not self.node and source not in self.tail]
        return [*filter(None, [self.product.bias]), *others]

    @property
    def tied(self) -> tuple[str, int] | None:
        """The embedding table that its matrix is part of, and its first row there."""
        is_tied = self.node.target is tied_product
        return (self.product.matrix.meta[WEIGHT], cast(int, self.node.args[2])) if is_tied else None


class OutputColumns:
    """An item's values are its column's number, its row of each head's matrix, and its entry of each bias."""

    def __init__(self, program: Program, outputs: tuple[str, ...], backend: EagerBackend, device: torch.device) -> None:
        self.outputs, self._program, self._backend, self.device = outputs, program, backend, device
        self._specs = {output.name: output for output in program.outputs if output.name in outputs}
        self._results = {name: program.results.tensors[spec.values] for name, spec in self._specs.items()}
        singles = (name for name, node in self._results.items() if value(node).dtype == "float32")
        self.shapes: Mapping[str, tuple[int, ...]] = dict.fromkeys(singles, ())
        found = {name: None if self._specs[name].columns else _head_of(node) for name, node in self._results.items()}
        self._heads = heads = {name: head for name, head in found.items() if head}
        self._matrices = [self._matrix_of(head) for head in heads.values()]
        operands = [node for head in heads.values() for node in (head.product.vectors, *head.operands)]
        constants = {node: constant_of(program, node) for node in operands if value(node).axis == CONSTANT}
        self._numbers = {
            node: upload(number.reshape(number.shape and (1, 1)), device)
            for node, number in constants.items()
            if number.numel() == 1
        }
        by_column = [node for node in constants if node not in self._numbers]
        self._places = {node: place for place, node in enumerate(by_column, 1 + len(heads))}
        self._matrices += [constants[node].reshape(-1, 1) for node in by_column]
        whole = [node for name, node in self._results.items() if name not in heads]
        self._user = Subgraph(
            program, [*(n for n in operands if n not in constants), *whole, *checks_of(program)], (), backend, device
        )
        self.tables = frozenset(head.tied[0] for head in heads.values() if head.tied)
        self.item_bytes = 8 + sum(matrix[0].nbytes for matrix in self._matrices)
        linear = {name: self._linear_score(place, head) for place, (name, head) in enumerate(heads.items(), 1)}
        self.linear: Mapping[str, LinearScore] = {name: score for name, score in linear.items() if score}

    def is_product(self, names: Collection[str]) -> bool:
        return True

    def most_pairs(self, names: Collection[str]) -> int:
        return _CHUNK_NUMBERS

    def item_values(self, items: Items, positions: Ints, host: EagerBackend | None = None) -> list[Tensor]:
        values = [ids := torch.from_numpy(items.ids_at(positions).clip(0))]
        for tied, matrix in zip_longest((head.tied for head in self._heads.values()), self._matrices):
            table = tied and (host or self._backend).table(self._program, tied[0])
            values.append(table.take(ids + tied[1]) if table and tied else matrix[ids])
        return values if host else [upload(tensor, self.device) for tensor in values]

    def as_held(self, items: Items) -> list[Tensor] | None:
        ids = cast(Ints, items.tables[0].ids)
        if ids[0] < 0 or (np.diff(ids) != 1).any():
            return None
        return [torch.arange(ids[0], ids[-1] + 1), *(matrix[ids[0] : ids[-1] + 1] for matrix in self._matrices)]

    def readers_of(self, items: Items, table: int, changed: Mapping[str, Ints]) -> Array:
        ids, tied = cast(Ints, items.tables[table].ids), (head.tied for head in self._heads.values() if head.tied)
        columns = [changed[name] - first for name, first in tied if name in changed]
        return np.isin(ids, np.concatenate([np.empty(0, np.int64), *columns]))

    @property
    def user_tower(self) -> Subgraph:
        return self._user

    def scorer(self, items: Items, users: Rows, values: Any, chosen: Ints, names: tuple[str, ...]) -> Scorer:
        index, places = upload(torch.from_numpy(chosen), self.device), {n: at for at, n in enumerate(self._heads, 1)}

        def of_users(node: fx.Node) -> Tensor:
            return cast(Tensor, values[node]).reshape(len(users), -1)[index].T

        def operand(node: fx.Node, chunk: ChunkValues) -> Tensor:
            if node in self._places:
                return chunk(self._places[node])
            return self._numbers[node] if node in self._numbers else of_users(node)

        def one(name: str, chunk: ChunkValues) -> Tensor:
            if not (head := self._heads.get(name)):
                first = (self._specs[name].columns or (0,))[0]
                return cast(Tensor, values[self._results[name]])[index, chunk(0)[:, None] + first]
            found = {node: operand(node, chunk) for node in head.operands}
            found[head.node] = scores = chunk(places[name]) @ of_users(head.product.vectors)
            if head.product.bias:
                scores += found[head.product.bias]
            for node in head.tail:
                if not _is_reshape(node):
                    args, kwargs = fx.map_arg((node.args, node.kwargs), found.__getitem__)
                    scores = cast(Any, node.target)(*args, **kwargs)
                found[node] = scores
            return scores

        return lambda chunk, *_: [one(name, chunk) for name in names]

    def scores(
        self, items: Items, users: Rows, values: Any, chosen: Ints, positions: Ints, names: tuple[str, ...]
    ) -> Scores:
        """Each user's pairs lie together."""
        outputs, edges = self._program.signature.outputs, np.flatnonzero(np.diff(chosen, prepend=-1, append=-1))
        found = {output.name: np.empty(len(chosen), output.dtype) for output in outputs if output.name in names}
        for first, end in pairwise(edges.tolist()):
            scorer, own = self.scorer(items, users, values, chosen[first : first + 1], names), positions[first:end]
            columns = scorer(self.item_values(items, own).__getitem__, own.copy, len(own))
            for name, scores in zip(names, columns, strict=True):
                found[name][first:end] = as_array(scores[:, 0])
        return {name: Column(array) for name, array in found.items()}

    def _linear_score(self, place: int, head: _Head) -> LinearScore | None:
        def term_of(node: fx.Node) -> Term:
            if node in self._numbers:
                return Term(number=self._numbers[node].item())
            return Term(self._places[node]) if node in self._places else Term(None, (node,))

        if any(value(node).dtype != "float32" for node in (head.node, *head.operands)):
            return None
        given = {node: [term_of(node)] for node in head.operands}
        given[head.node] = [Term(place, (head.product.vectors,)), *map(term_of, filter(None, [head.product.bias]))]
        return linear_scores(given, head.tail).get([head.node, *head.tail][-1])

    def _matrix_of(self, head: _Head) -> Tensor:
        """(columns, width) as it was exported."""
        matrix, first = constant_of(self._program, head.product.matrix), head.tied[1] if head.tied else 0
        return (matrix.T if head.product.is_transposed else matrix)[first : first + value(head.node).shape[-1]]


def _head_of(result: fx.Node) -> _Head | None:
    tail, node, (rows, columns) = list[fx.Node](), result, value(result).shape

    def is_wide(each: fx.Node) -> bool:
        known = value(each)
        return known.axis != CONSTANT and known.shape[-1:] == (columns,) and math.prod(known.shape) == rows * columns

    def is_narrow(each: fx.Node) -> bool:
        known = value(each)
        if known.axis == CONSTANT:
            return bool(known.dtype) and math.prod(known.shape) == (known.shape or (1,))[-1]
        return known.shape == (rows, *[1] * (len(value(node).shape) - 1)) and value(node).shape[0] == rows

    while not (product := product_of(node)):
        sources = node.all_input_nodes[:1] if _is_reshape(node) else node.all_input_nodes
        wide = list(filter(is_wide, sources))
        is_pointwise = node.op == "call_function" and trait_of(node.target) == Trait(Kind.COMPUTE, pointwise)
        if (
            len(wide) != 1
            or not (_is_reshape(node) or is_pointwise)
            or not all(s in wide or is_narrow(s) for s in sources)
        ):
            return None
        tail, node = [node, *tail], wide[0]
    return _Head(node, product, tail)


def _is_reshape(node: fx.Node) -> bool:
    return kind_of(node) is Kind.RESHAPE
