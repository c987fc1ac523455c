"""The `Sides` of a model that scores one user with one item in a row.

Its graph falls into three parts. What depends on stored features alone is computed once for the catalogue, what depends
on the others once for a request, and only the rest for each pair. There, a dot product is one matrix product.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from serrate.core.collate import concatenate, split
from serrate.core.items.join import Join
from serrate.core.items.stored import Items
from serrate.core.items.table import ItemTable
from serrate.core.ranking import rankable_outputs
from serrate.core.rows import Array, Ints, Rows, Scores, no_scores
from serrate.core.samples import sample
from serrate.engine.backends.eager import EagerBackend
from serrate.engine.device import CPU, upload
from serrate.engine.retrieval.linear import LinearScore, Term, linear_scores
from serrate.engine.retrieval.sides import ChunkValues, Scorer
from serrate.engine.subgraph import Subgraph, checks_of, constant_of, sources_of
from serrate.graph.interpreter import as_array
from serrate.graph.lookup import Lookup, lookups_in
from serrate.graph.nodes import argument, aten, value
from serrate.graph.program import Program
from serrate.graph.values import CONSTANT, ROW

_CHUNK_NUMBERS = 1 << 21  # in the largest tensor
_CHEAP_WIDTH = 4


class Towers:
    def __init__(self, program: Program, features: frozenset[str], backend: EagerBackend, device: torch.device) -> None:
        """`features` are the stored ones."""
        signature = program.signature
        self.program, self._features, self.device = program, features, device
        self._anybody, self.outputs = sample(signature, np.random.default_rng(0), 1), tuple(rankable_outputs(signature))
        self._specs = {output.name: output for output in program.outputs}
        ranked = (each for each in signature.outputs if each.name in self.outputs and self._is_single(each.name))
        self.shapes: Mapping[str, tuple[int, ...]] = {each.name: each.shape for each in ranked}
        checks = checks_of(program)
        item_checks, user_checks = (list(filter(side, checks)) for side in (self._is_of_items, self._is_of_user))
        self._pair_checks = [node for node in checks if node not in (*item_checks, *user_checks)]

        reached = sources_of([*self._results_of(self.outputs), *self._pair_checks], self._is_one_sided)
        self._sides = [node for node in program.graph.nodes if node in reached and self._is_one_sided(node)]
        self._dots = {node: operands for node in reached.difference(self._sides) if (operands := self._dot_of(node))}
        self.of_items, of_user = (list(filter(side, self._sides)) for side in (self._is_of_items, self._is_of_user))
        self.of_user = of_user
        """These two are the nodes at which each side ends."""
        self._part = partial(Subgraph, program, backend=backend, device=device)
        self._item_targets = [*self.of_items, *item_checks]
        self._items, self._user = self._part(self._item_targets, ()), self._part([*of_user, *user_checks], ())
        self._pairs, self._whole = cache(self._pairs_part), cache(partial(self._whole_part, of_user))
        self._lookups = [spec for node in self._items.nodes for spec in lookups_in(node)]
        self.tables = frozenset(spec.table.name for spec in self._lookups)
        self.item_bytes = sum(_row_of(node, 1, CPU).nbytes for node in self.of_items)
        self.linear: Mapping[str, LinearScore] = {} if self._pair_checks else self._linear_scores()

    def is_product(self, names: Collection[str]) -> bool:
        return self._pairs(frozenset(names)).widest <= _CHEAP_WIDTH

    def most_pairs(self, names: Collection[str]) -> int:
        return self._step(self._pairs(frozenset(names)))

    def item_values(self, items: Items, positions: Ints, host: EagerBackend | None = None) -> list[Tensor]:
        part = self._items if host is None else Subgraph(self.program, self._item_targets, (), host, CPU)
        join, device = Join(items, self.program.signature), self.device if host is None else CPU
        with torch.inference_mode():
            values = [_row_of(node, len(positions), device) for node in self.of_items]
            for span, chosen in self._chunks(len(positions), part):
                found = part(len(chosen), partial(join.for_one_row, self._anybody, positions[chosen]), {})
                for node, tensor in zip(self.of_items, values, strict=True):
                    tensor[span] = found[node][: span.stop - span.start]
        return values

    def as_held(self, items: Items) -> None:
        return None

    def readers_of(self, items: Items, table: int, changed: Mapping[str, Ints]) -> Array:
        hit = np.zeros(items.tables[table].header.count, np.bool_)
        for spec in (spec for spec in self._lookups if spec.table.name in changed):
            hit |= self._reads(items.files[table], spec, changed[spec.table.name])
        return hit

    @property
    def user_tower(self) -> Subgraph:
        return self._user

    def scorer(self, items: Items, users: Rows, values: Any, chosen: Ints, names: tuple[str, ...]) -> Scorer:
        part, index, count = self._pairs(frozenset(names)), self._index(chosen), len(chosen)
        own = {node: tensor[index] for node, tensor in values.items() if node in self._sides}
        places, least = {node: at for at, node in enumerate(self.of_items)}, self.program.signature.shapes.min_rows

        def given(node: fx.Node, chunk: ChunkValues, size: int) -> Tensor:
            """(items x users, ...) item after item, and then copies of the first, up to the model's least rows."""
            shape = value(node).shape[1:]
            if node in self._dots:
                user, item = self._dots[node]
                pairs = (chunk(places[item]).flatten(1) @ own[user].flatten(1).T).view(-1, *shape)
            else:
                side = chunk(places[node])[:, None] if node in places else own[node][None]
                pairs = side.expand(size, count, *shape).clone(memory_format=torch.contiguous_format).flatten(0, 1)
            return pairs if len(pairs) >= least else torch.cat([pairs, pairs[:1].expand(least - len(pairs), *shape)])

        def score(chunk: ChunkValues, positions: Any, size: int) -> list[Tensor]:
            def rows() -> Rows:
                pairs = np.pad(np.arange(count * size), (0, max(0, least - count * size)))
                return Join(items, self.program.signature).for_pairs(
                    users, chosen[pairs % count], positions()[pairs // count]
                )

            found = part(max(count * size, least), rows, {node: given(node, chunk, size) for node in part.given})
            return [self._column(name, found)[: count * size].reshape(size, count) for name in names]

        return score

    def scores(
        self, items: Items, users: Rows, values: Any, chosen: Ints, positions: Ints, names: tuple[str, ...]
    ) -> Scores:
        part, join, parts = self._whole(frozenset(names)), Join(items, self.program.signature), []
        for span, pairs in self._chunks(len(positions), part):
            index = self._index(chosen[pairs])
            rows = partial(join.for_pairs, users, chosen[pairs], positions[pairs])
            found = part(len(pairs), rows, {node: values[node][index] for node in part.given})
            results: Any = [as_array(found[node]) if node in found else None for node in self.program.results.tensors]
            scores = {name: self._specs[name].read(results, len(pairs)) for name in names}
            parts.append(split(scores, [span.stop - span.start])[0])
        return concatenate(parts) if parts else {name: no_scores(self.program.signature)[name] for name in names}

    def _results_of(self, names: Collection[str]) -> list[fx.Node]:
        places = ((spec.values, spec.lengths, spec.offsets) for spec in map(self._specs.__getitem__, names))
        return [self.program.results.tensors[at] for own in places for at in own if at is not None]

    def _is_single(self, name: str) -> bool:
        return value(self._results_of([name])[0]).dtype == "float32"

    def _linear_scores(self) -> dict[str, LinearScore]:
        results = {name: self._results_of([name])[0] for name in self.shapes if not self._specs[name].columns}
        reached = sources_of(results.values(), lambda node: node in self._sides or node in self._dots)
        given, others = dict[fx.Node, list[Term]](), list[fx.Node]()
        for node in filter(reached.__contains__, self.program.graph.nodes):
            known = value(node)
            if known.dtype != "float32" or math.prod(known.shape[known.axis == ROW :]) != 1:
                continue
            if node in self._dots:
                given[node] = [Term(self.of_items.index(self._dots[node][1]), self._dots[node][:1])]
            elif node in self._sides:
                given[node] = [Term(self.of_items.index(node)) if node in self.of_items else Term(None, (node,))]
            elif all(value(source).axis == CONSTANT for source in sources_of([node], lambda _: False)):
                given[node] = [Term(number=constant_of(self.program, node).item())]
            else:
                others.append(node)
        found = linear_scores(given, others)
        return {name: found[node] for name, node in results.items() if node in found}

    def _pairs_part(self, names: frozenset[str]) -> Subgraph:
        return self._part([*self._results_of(names), *self._pair_checks], {*self._sides, *self._dots})

    def _whole_part(self, of_user: list[fx.Node], names: frozenset[str]) -> Subgraph:
        return self._part([*self._results_of(names), *self._pair_checks], of_user)

    def _column(self, name: str, found: dict[fx.Node, Tensor]) -> Tensor:
        spec = self._specs[name]
        result = found[self.program.results.tensors[spec.values]]
        return (result[:, slice(*spec.columns)] if spec.columns else result).reshape(-1)

    def _step(self, part: Subgraph) -> int:
        return self.program.signature.shapes.nearest(max(1, _CHUNK_NUMBERS // max(1, part.widest)))

    def _chunks(self, count: int, part: Subgraph) -> Iterator[tuple[slice, Ints]]:
        """Each span, and its places. Where those are fewer than the model takes, the last one is repeated."""
        step, least = self._step(part), self.program.signature.shapes.min_rows
        for start in range(0, count, step):
            stop = min(start + step, count)
            yield slice(start, stop), np.arange(start, max(stop, start + least)).clip(max=stop - 1)

    def _index(self, places: Ints) -> Tensor:
        return upload(torch.from_numpy(places), self.device)

    def _reads(self, table: ItemTable, spec: Lookup, rows: Ints) -> Array:
        """(items,) which of them that lookup reads any of those rows for."""
        header, signature, count = table.header, self.program.signature, table.header.count
        hit = np.full(count, spec.pad_row is not None and spec.pad_row in rows)
        for source in spec.sources if count else ():
            name = source.name(signature)
            if name not in self._features:
                continue  # only its size is read
            if source.column is None:
                starts, lengths = (each[:, header.sparse.index(name)] for each in table.spans(np.arange(count)))
                ids, owners = table.ids_in(starts, lengths)[0], np.arange(count).repeat(lengths)
            else:
                column = table.records(slice(count))[str(header.dense.index(name))]
                ids, owners = column.reshape(count, -1)[:, source.column], np.arange(count)
            hit[owners[np.isin(source.rows_for(ids.astype(np.int64)), rows)]] = True
        return hit

    def _is_of_items(self, node: fx.Node) -> bool:
        return frozenset() < value(node).features <= self._features

    def _is_of_user(self, node: fx.Node) -> bool:
        return value(node).features.isdisjoint(self._features)

    def _is_one_sided(self, node: fx.Node) -> bool:
        return (
            bool(value(node).dtype) and value(node).axis == ROW and (self._is_of_items(node) or self._is_of_user(node))
        )

    def _dot_of(self, node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
        """The user's vector and the item's, where the node sums their product."""
        if node.target is not aten.sum.dim_IntList or value(node).axis != ROW or argument(node, "dtype"):
            return None
        product = node.all_input_nodes[0]
        operands = sorted(product.all_input_nodes, key=self._is_of_items)
        if product.target is not aten.mul.Tensor or len(operands) != 2 or math.prod(value(node).shape[1:]) != 1:
            return None
        alike = all((value(each).shape, value(each).dtype) == (value(product).shape, "float32") for each in operands)
        return (operands[0], operands[1]) if alike and all(map(self._is_one_sided, operands)) else None


def _row_of(node: fx.Node, count: int, device: torch.device) -> Tensor:
    """Room for that many rows of its result."""
    return torch.empty((count, *value(node).shape[1:]), dtype=getattr(torch, str(value(node).dtype)), device=device)
