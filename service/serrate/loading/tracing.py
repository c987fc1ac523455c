"""Follows each id through a graph, to see which tables it reaches unchanged.

The graph runs on sample rows. Beside each tensor of ids runs a shadow that holds, in place of every id, a tag saying
where it came from. Operators that only move values move the shadow too, and any other ends it.
"""

import operator
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from serrate.engine import jagged
from serrate.engine.device import CPU
from serrate.engine.feeds import lay_out
from serrate.engine.private import writes_in_place
from serrate.engine.program import function_on
from serrate.loading import ir
from serrate.loading.guards import GUARDS, checked_ids
from serrate.loading.nodes import BAGS, CASTS, CONSTANT, DTYPE, FEED, SIZES, argument, aten, packet
from serrate.rows import Ints, Rows, offsets_of, ranges

# A tag is one of these plus a position, far above any number that padding would put in a shadow.
_IDS, _WEIGHTS, _DENSE, _CONSTANTS = (kind << 40 for kind in (1, 2, 3, 4))
_HASHED = 1 << 44  # added to an id's tag by `% n`, times the number of that operator

_RESHAPES = "view reshape _unsafe_view flatten unflatten squeeze unsqueeze expand permute transpose t contiguous clone"
_SELECTIONS = "alias slice narrow select split split_with_sizes tensor_split chunk unbind index index_select gather"
_MOVES: dict[Any, tuple[int, ...]] = {  # which arguments each operator moves
    **{getattr(aten, name): (0,) for name in f"{_RESHAPES} {_SELECTIONS} cat concat stack flip repeat pad".split()},
    **dict.fromkeys((aten.constant_pad_nd, operator.getitem, ir.key_values, jagged.jagged_to_padded_dense), (0,)),
    **dict.fromkeys((jagged.jagged_1d_to_dense, jagged.jagged_2d_to_dense), (0,)),
    **dict.fromkeys((jagged.permute_1D_sparse_data, jagged.permute_2D_sparse_data), (2, 3)),
    jagged.permute_2D_sparse_data_input1D: (2, 4),
}


@dataclass(frozen=True)
class Bags:
    """An `embedding_bag` pools exactly this feature's lists, a bag per row."""

    feature: int
    weighted: bool = False
    position_weights: fx.Node | None = None  # a constant; without it, the weights are the request's
    hash: fx.Node | None = None  # the `% n` that its ids pass first


@dataclass
class Trace:
    sparse: dict[fx.Node, set[int]] = field(default_factory=lambda: defaultdict(set))
    """For each guard, the features whose ids reached it."""
    dense: dict[fx.Node, set[tuple[int, int]]] = field(default_factory=lambda: defaultdict(set))
    """The same for dense features, with the position in a row's flattened value."""
    mixed: set[fx.Node] = field(default_factory=set)
    """Nodes that hold other numbers beside a request's ids."""
    bags: dict[fx.Node, Bags] = field(default_factory=dict)


def trace(graph: fx.Graph, samples: list[Rows]) -> Trace:
    found = Trace()
    with torch.inference_mode():
        runs = [_Run(graph, rows, found) for rows in samples]
    if any(run.overwrote_ids for run in runs):
        return Trace()
    for node in graph.nodes:
        if node.target in BAGS:
            seen = [bags for run in runs if (bags := run.bags(node))]
            if len(seen) > 1 and all(run.pools(node, seen[0]) for run in runs):
                found.bags[node] = seen[0]
    return found


class _Run:
    def __init__(self, graph: fx.Graph, rows: Rows, found: Trace) -> None:
        self._rows, self._found = rows, found
        self._owners = rows.features.repeat(rows.lengths)  # (ids,)
        self._first_elements = offsets_of(np.array([array[0].size for array in rows.dense], np.int64))
        self._values: dict[fx.Node, Any] = {}
        self._shadows: dict[fx.Node, Any] = {}
        self._from_ids: set[fx.Node] = set()  # depends on the values of ids, moved or not
        self._constants: list[fx.Node] = []
        self._hashes: list[fx.Node | None] = [None]
        self._altered: set[fx.Node] = set()  # holds ids that were cast on the way
        self.overwrote_ids = False
        for node in graph.nodes:
            if node.op == "placeholder":
                self._start(node)
            elif node.op == "call_function":
                self._step(node)

    def bags(self, node: fx.Node) -> Bags | None:
        """What `node` would be pooling, to judge by its first id and weight."""
        ids, weights = self._tags(argument(node, "indices")), argument(node, "per_sample_weights")
        if not len(ids) or not _IDS <= ids[0] % _HASHED < _WEIGHTS:
            return None
        scales = self._tags(weights)
        table = (
            self._constants[(scales[0] - _CONSTANTS) >> 20]
            if len(scales) and _CONSTANTS <= scales[0] < _HASHED
            else None
        )
        feature = int(self._owners[ids[0] % _HASHED - _IDS])
        return Bags(feature, weights is not None, table, self._hashes[ids[0] // _HASHED])

    def pools(self, node: fx.Node, bags: Bags) -> bool:
        own = self._rows.index[:, bags.feature]
        positions, lengths = self._rows.positions(own), self._rows.lengths[own]
        offsets = offsets_of(lengths)[: len(own) + bool(argument(node, "include_last_offset"))]
        expected = {"indices": _IDS + positions + _HASHED * self._hashes.index(bags.hash)}
        if bags.position_weights:
            first = _CONSTANTS + (self._constants.index(bags.position_weights) << 20)
            expected["per_sample_weights"] = ranges(np.full(len(own), first), lengths)
        elif bags.weighted:
            expected["per_sample_weights"] = _WEIGHTS + positions
        return (
            self._values[argument(node, "indices")].shape == positions.shape
            and np.array_equal(self._values[argument(node, "offsets")], offsets)
            and all(np.array_equal(self._tags(argument(node, name)), tags) for name, tags in expected.items())
        )

    def _tags(self, node: fx.Node | None) -> Ints:
        return self._shadows[node].numpy().ravel() if node in self._shadows else np.empty(0, np.int64)

    def _start(self, node: fx.Node) -> None:
        if CONSTANT in node.meta:
            value = node.meta[CONSTANT]
            self._values[node] = value if isinstance(value, Tensor) else function_on(value, CPU)
            indexed = any(packet(user) in (aten.gather, aten.index, aten.index_select) for user in node.users)
            if indexed and value.dim() == 1 and value.is_floating_point() and len(value) < 1 << 20:
                self._shadows[node] = torch.arange(len(value)) + _CONSTANTS + (len(self._constants) << 20)
                self._constants.append(node)
            return
        feed, rows = node.meta[FEED], self._rows
        (array,) = lay_out([feed], rows)
        self._values[node] = torch.from_numpy(array)
        if feed.part in ("values", "weights"):
            tags = np.arange(len(rows.values)) + (_IDS if feed.part == "values" else _WEIGHTS)
            (shadow,) = lay_out([replace(feed, part="values", dtype="int64")], replace(rows, values=tags))
        elif feed.part == "dense" and array.dtype.kind in "iu":
            tags = np.arange(array[0].size) + _DENSE + self._first_elements[feed.features[0]]
            shadow = np.tile(tags, len(rows)).reshape(array.shape)
        else:
            return
        self._shadows[node] = torch.from_numpy(shadow)
        self._from_ids.add(node)

    def _step(self, node: fx.Node) -> None:
        target: Any = node.target
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._values.__getitem__)
        self._values[node] = target(*args, **kwargs)
        source: Any = node.args[0] if node.args else None
        if target is checked_ids:
            self._note(node, self._tags(source))
        if writes_in_place(target) and isinstance(source, fx.Node) and source in self._shadows:
            self.overwrote_ids |= len(source.users) > 1 or source.op != "placeholder"
        if target in SIZES:
            return
        if not self._found.mixed.isdisjoint(node.all_input_nodes):
            self._found.mixed.add(node)
        moves, shadow = self._move(node)
        if _has_tags(shadow):
            self._shadows[node] = shadow
            if _may_alter_large_ids(node) or not self._altered.isdisjoint(node.all_input_nodes):
                self._altered.add(node)
        if (not moves or node in self._shadows or node in self._found.mixed) and not self._from_ids.isdisjoint(
            node.all_input_nodes
        ):
            self._from_ids.add(node)

    def _move(self, node: fx.Node) -> tuple[bool, Any]:
        """Whether `node` only moves tagged values, and if so its shadow."""
        target: Any = node.target
        if target in (*CASTS, *GUARDS):
            return node.args[0] in self._shadows, self._shadows.get(node.all_input_nodes[0])
        if target is aten.remainder.Scalar:
            return False, self._hashed(node)
        positions = _MOVES.get(packet(node), ()) if target is not aten.view.dtype else ()
        moved: list[fx.Node] = []
        fx.map_arg([arg for at, arg in enumerate(node.args) if at in positions], moved.append)
        steering = set(node.all_input_nodes) - set(moved)
        if self._shadows.keys().isdisjoint(moved) or not self._from_ids.isdisjoint(steering):
            return False, None
        if any(each not in self._shadows and self._values[each].numel() for each in moved):
            self._found.mixed.add(node)

        def shadow(each: fx.Node) -> Any:
            if each in steering:
                return self._values[each]
            return (
                self._shadows[each]
                if each in self._shadows
                else torch.zeros_like(self._values[each], dtype=torch.int64)
            )

        args, kwargs = fx.map_arg((node.args, node.kwargs), shadow)
        return True, target(*args, **kwargs)

    def _hashed(self, node: fx.Node) -> Tensor | None:
        source, modulus = node.all_input_nodes[0], node.args[1]
        self._hashes.append(node)
        if source not in self._shadows or source in self._altered or not isinstance(modulus, int) or modulus < 1:
            return None
        self._found.mixed.add(node)
        tags: Tensor = self._shadows[source]
        return torch.where((tags >= _IDS) & (tags < _WEIGHTS), tags + _HASHED * (len(self._hashes) - 1), 0)

    def _note(self, guard: fx.Node, tags: Ints) -> None:
        self._found.sparse[guard].update(self._owners[tags[(tags >= _IDS) & (tags < _WEIGHTS)] - _IDS].tolist())
        for element in np.unique(tags[(tags >= _DENSE) & (tags < _CONSTANTS)]) - _DENSE:
            feature = int(np.searchsorted(self._first_elements, element, "right")) - 1
            self._found.dense[guard].add((feature, int(element - self._first_elements[feature])))


def _may_alter_large_ids(node: fx.Node) -> bool:
    """Sample ids are small, and pass such a cast unchanged."""
    source = node.all_input_nodes[0] if node.target in CASTS else node
    return node.meta.get(DTYPE) not in (torch.int64, source.meta.get(DTYPE))


def _has_tags(shadow: Any) -> bool:
    if isinstance(shadow, list | tuple):
        return any(map(_has_tags, shadow))
    return isinstance(shadow, Tensor) and bool((shadow >= _IDS).any())
