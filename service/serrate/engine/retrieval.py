"""Ranks every stored item for one user.

A graph falls into three parts. What depends on stored features alone is computed once for the catalogue, what depends
on the others once for a request, and only the rest for each pair. There, a dot product is one matrix product.
"""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from serrate.core.collate import concatenate, split
from serrate.core.host import size
from serrate.core.items import ItemTable, Join
from serrate.core.ranking import Search, best, rankable_outputs
from serrate.core.rows import Array, Column, Ints, Rows, Scores, no_scores
from serrate.core.samples import sample
from serrate.core.vocabulary import Word
from serrate.engine.backends import Backend
from serrate.engine.device import CPU, upload
from serrate.engine.subgraph import Subgraph, sources_of
from serrate.errors import NotReady, TooLarge
from serrate.graph.interpreter import as_array
from serrate.graph.lookup import Lookup, lookups_in
from serrate.graph.nodes import EFFECT, argument, aten, calls, value
from serrate.graph.program import Program
from serrate.graph.values import ROW
from serrate.wire.request import Limits

_CHUNK_NUMBERS = 1 << 21  # in the largest tensor
_CHEAP_WIDTH = 4


class Retriever:
    """One thread at a time may use it. `room` is the bytes that the catalogue's values may take."""

    def __init__(
        self, program: Program, table: ItemTable, backend: Backend, device: torch.device, limits: Limits, room: float
    ) -> None:
        signature, results = program.signature, program.results
        self._program, self._table, self._device = program, table, device
        self._join, self._anybody = Join(table, signature, signature), sample(signature, np.random.default_rng(0), 1)
        rankable = set(rankable_outputs(signature))
        self._outputs = {output.name: output for output in program.outputs if output.name in rankable}
        checks = [*results.flags, *(node for node in calls(program.graph) if node.meta.get(EFFECT))]
        item_checks, user_checks = (list(filter(side, checks)) for side in (self._is_of_items, self._is_of_user))
        pair_checks = [node for node in checks if node not in (*item_checks, *user_checks)]
        targets = {name: [results.tensors[own.values], *pair_checks] for name, own in self._outputs.items()}

        reached = sources_of([node for own in targets.values() for node in own], self._is_one_sided)
        sides = [node for node in program.graph.nodes if node in reached and self._is_one_sided(node)]
        self._dots = {node: operands for node in reached.difference(sides) if (operands := self._dot_of(node))}
        part = partial(Subgraph, program, backend=backend, device=device)
        self._stored = list(filter(self._is_of_items, sides))
        self._items = part([*self._stored, *item_checks], ())
        self._user = part([*filter(self._is_of_user, sides), *user_checks], ())
        self._pairs = {name: part(own, {*sides, *self._dots}) for name, own in targets.items()}
        self._whole = part([*results.tensors, *checks], ())
        self._values: dict[fx.Node, Tensor] | None = None
        self._limits = {name: limits.max_ids if self._is_cheap(name) else limits.max_rows for name in targets}
        self._room = room

    @property
    def is_two_tower(self) -> bool:
        return any(self._dots.keys() & pairs.given and self._is_cheap(name) for name, pairs in self._pairs.items())

    @property
    def is_ready(self) -> bool:
        return self._values is not None

    def precompute(self) -> dict[fx.Node, Tensor]:
        """The catalogue's values, unless they are there already. Raises a `RequestError`."""
        if self._values is None:
            count = len(self._table)
            if (needed := count * sum(self._room_for(node, 1).nbytes for node in self._stored)) > self._room:
                raise TooLarge(
                    f"the values of all {count} stored items need {size(needed)}, and there is room for "
                    f"{size(self._room)}: add memory, use fewer workers, or send candidates by key"
                )
            values = {node: self._room_for(node, count) for node in self._stored}
            self._compute(values, np.arange(count))
            self._values = values
        return self._values

    def readers_of(self, changed: Mapping[str, Ints]) -> Ints:
        """The items whose values depend on those rows of those tables."""
        specs = [spec for node in self._items.nodes for spec in lookups_in(node) if spec.table.name in changed]
        hit = np.zeros(len(self._table), np.bool_)
        for spec in specs if self._values else ():
            hit |= self._reads(spec, changed[spec.table.name])
        return np.flatnonzero(hit)

    def refresh(self, positions: Ints) -> None:
        """Computes those items' values again. If that fails, the next search computes them all."""
        if (values := self._values) is not None:
            self._values = None
            self._compute(values, positions)
            self._values = values

    def search(self, row: Rows, search: Search) -> tuple[Scores, list[Word]]:
        """The best items' scores, best first, and their keys. Raises a `RequestError`, or whatever the model does."""
        table, shapes = self._table, self._program.signature.shapes
        if search.stored != table.features:
            raise NotReady("the stored items have just got other features; try again")
        if len(table) > (limit := self._limits[search.rank_by]):
            flag = "--max-ids" if self._is_cheap(search.rank_by) else "--max-rows"
            raise TooLarge(
                f"there are {len(table)} stored items, and this model may rank {limit} at once: "
                f"send candidates by key, or raise {flag}"
            )
        stored, pairs, output = self.precompute(), self._pairs[search.rank_by], self._outputs[search.rank_by]
        firsts, parts = np.zeros(shapes.nearest(1), np.int64), []
        user = self._user(len(firsts), partial(self._rows, row, firsts), {})
        for span, padded in self._chunks(len(table), pairs):
            chosen, count = span if padded is None else self._index(padded), _count(span, padded)
            with torch.inference_mode():
                given = {node: self._given(node, user, stored, chosen, count) for node in pairs.given}
            results = pairs(count, partial(self._rows, row, span if padded is None else padded), given)
            result: Any = {output.values: as_array(results[self._program.results.tensors[output.values]])}
            parts.append(output.read(result, count).values[: span.stop - span.start])
        values, excluded = parts[0] if len(parts) == 1 else np.concatenate(parts), table.positions_of(search.exclude)
        top = best(values.ravel(), search.top_k + len(excluded))
        top = top[~np.isin(top, excluded)][: search.top_k] if len(excluded) else top
        others = self._all_outputs(row, top) if {*search.outputs} - {search.rank_by} else {}
        return others | {search.rank_by: Column(values[top])}, table.keys_at(top)

    def _all_outputs(self, row: Rows, positions: Ints) -> Scores:
        parts = []
        for span, padded in self._chunks(len(positions), self._whole):
            own = positions[span if padded is None else padded]
            found = self._whole(len(own), partial(self._rows, row, own), {})
            results = [as_array(found[node]) for node in self._program.results.tensors]
            scores = {output.name: output.read(results, len(own)) for output in self._program.outputs}
            parts.append(split(scores, [span.stop - span.start])[0])
        return concatenate(parts) if parts else no_scores(self._program.signature)

    def _room_for(self, node: fx.Node, count: int) -> Tensor:
        """A product reads its matrix three times as fast where each column is contiguous."""
        shape, dtype = value(node).shape[1:], getattr(torch, str(value(node).dtype))
        if not any(node is items for _, items in self._dots.values()):
            return torch.empty((count, *shape), dtype=dtype, device=self._device)
        if self._device == CPU:  # NumPy asks for huge pages, and torch does not
            return torch.from_numpy(np.empty((*shape, count), np.float32)).movedim(-1, 0)
        return torch.empty((*shape, count), dtype=dtype, device=self._device).movedim(-1, 0)

    def _compute(self, values: dict[fx.Node, Tensor], positions: Ints) -> None:
        for span, padded in self._chunks(len(positions), self._items):
            own = positions[span if padded is None else padded]
            found, index = self._items(len(own), partial(self._rows, self._anybody, own), {}), self._index(own)
            with torch.inference_mode():
                for node, tensor in values.items():
                    tensor.index_copy_(0, index, found[node])

    def _given(
        self, node: fx.Node, user: dict[fx.Node, Any], stored: dict[fx.Node, Tensor], chosen: Any, count: int
    ) -> Tensor:
        shape = count, *value(node).shape[1:]
        if node in self._dots:
            own, items = self._dots[node]
            return torch.mv(stored[items][chosen].flatten(1), user[own][0].flatten()).view(shape)
        own_rows = stored[node][chosen] if node in stored else user[node][:1].expand(shape)
        return own_rows.clone(memory_format=torch.contiguous_format)

    def _chunks(self, count: int, part: Subgraph) -> Iterator[tuple[slice, Ints | None]]:
        """Each span and, where it has fewer rows than the model takes, its positions with the last one repeated."""
        shapes = self._program.signature.shapes
        step = shapes.nearest(max(1, _CHUNK_NUMBERS // max(1, part.widest)))
        for start in range(0, count, step):
            stop = min(start + step, count)
            short = stop - start < shapes.min_rows
            yield slice(start, stop), np.arange(start, start + shapes.min_rows).clip(max=stop - 1) if short else None

    def _rows(self, row: Rows, items: slice | Ints) -> Rows:
        return self._join.for_one_row(row, np.arange(items.start, items.stop) if isinstance(items, slice) else items)

    def _index(self, positions: Ints) -> Tensor:
        return upload(torch.from_numpy(positions), self._device)

    def _reads(self, spec: Lookup, rows: Ints) -> Array:
        """(items,) which of them that lookup reads any of those rows for."""
        table, count, signature = self._table, len(self._table), self._program.signature
        hit = np.full(count, spec.pad_row is not None and spec.pad_row in rows)
        for source in spec.sources:
            name = source.name(signature)
            if name not in table.features:
                continue  # only its size is read
            if source.column is None:
                own = np.s_[table.header.sparse.index(name) :: len(table.header.sparse)]
                starts, lengths = (each[own] for each in table.spans(np.arange(count)))
                ids, owners = table.ids(starts, lengths)[0], np.arange(count).repeat(lengths)
            else:
                ids, owners = table.dense()[name].reshape(count, -1)[:, source.column], np.arange(count)
            hit[owners[np.isin(source.rows_for(ids.astype(np.int64)), rows)]] = True
        return hit

    def _is_of_items(self, node: fx.Node) -> bool:
        return frozenset() < value(node).features <= self._table.features

    def _is_of_user(self, node: fx.Node) -> bool:
        return value(node).features.isdisjoint(self._table.features)

    def _is_one_sided(self, node: fx.Node) -> bool:
        return (
            bool(value(node).dtype) and value(node).axis == ROW and (self._is_of_items(node) or self._is_of_user(node))
        )

    def _is_cheap(self, name: str) -> bool:
        return self._pairs[name].widest <= _CHEAP_WIDTH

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


def _count(span: slice, padded: Ints | None) -> int:
    return int(span.stop - span.start) if padded is None else len(padded)
