"""The features and batch sizes that an export's arguments imply."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import fx

from serrate.compiler.reading.sizes import SizeRange, example_of, read_size
from serrate.compiler.reading.trees import Member, members
from serrate.compiler.reading.widths import free_widths
from serrate.core.signature import DenseFeature, IdCount, Shapes, Signature, SparseFeature, Width
from serrate.errors import LoadError
from serrate.graph.inputs import InputSpec, Part
from serrate.graph.nodes import INPUT, WEIGHT, aten, placeholder
from serrate.graph.pt2 import schema

NAMING = "name a list's tensors f_values with f_offsets or f_lengths, and perhaps f_weights"
_WEIGHT_NAMES = {"parameter": "parameter_name", "buffer": "buffer_name", "tensor_constant": "tensor_constant_name"}


@dataclass(frozen=True)
class _Leaf:
    position: int  # among the graph's inputs
    sizes: tuple[SizeRange, ...]
    dtype: torch.dtype

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")


class Inputs:
    """Adds a placeholder to `graph` for each input. `signature` lacks what only the graph tells: id ranges, say."""

    def __init__(self, export: schema.Export, graph: fx.Graph) -> None:
        self._export, self._graph = export, graph
        self.nodes: list[fx.Node | None] = []
        self.warnings: list[str] = []
        self._sparse: list[SparseFeature] = []
        self._dense: list[DenseFeature] = []
        self._id_counts: list[IdCount] = []
        self._rows: dict[str, SizeRange] = {}  # what each argument says about the batch

        arguments = _with_plain_lists(self._arguments())
        self._example_rows = self._rows_in_example(arguments)
        tensors = {member.path: member.parts["values"].sizes for member in arguments if member.kind == "tensor"}
        lists = [leaf for member in arguments if member.kind != "tensor" for leaf in member.parts.values()]
        widths = free_widths(tensors, [size for leaf in lists for size in leaf.sizes], export.guards_code)
        uses = Counter(name for member in arguments for name in member.keys or [_short_name(member)])
        kjts = Counter(_short_name(member) for member in arguments if member.kind == "kjt")
        for member in arguments:
            short, full = _short_name(member), ".".join(map(str, member.path))
            if member.kind == "kjt":
                name = short if kjts[short] == 1 else full
                self._add_sparse(member, name, [key if uses[key] == 1 else f"{name}.{key}" for key in member.keys])
            elif member.kind == "jagged":
                self._add_sparse(member, full, [short if uses[short] == 1 else full])
            else:
                self._add_dense(member.parts["values"], short if uses[short] == 1 else full, widths.get(member.path))
        taken = {feature.name for feature in self._sparse} | {feature.name for feature in self._dense}
        sparse = tuple(_without_separator(feature, taken) for feature in self._sparse)
        self.signature = Signature(sparse, tuple(self._dense), shapes=self._shapes())

    def _arguments(self) -> list[Member[_Leaf]]:
        module = self._export.graph_module
        leaves: list[_Leaf | None] = []
        for position, spec in enumerate(module.signature.input_specs):
            kind, detail = schema.unpack(spec)
            self.nodes.append(None)
            if kind in _WEIGHT_NAMES:
                self.nodes[-1] = placeholder(self._graph, **{WEIGHT: detail[_WEIGHT_NAMES[kind]]})
            elif kind == "custom_obj":
                raise LoadError("it holds a TorchScript object, which is a pickle: export it with plain tensors only")
            elif kind == "user_input" and "as_tensor" in detail["arg"]:
                meta = module.graph.tensor_values[detail["arg"]["as_tensor"]["name"]]
                sizes = tuple(read_size(size, self._export.range_constraints) for size in meta.sizes)
                leaves.append(_Leaf(position, sizes, schema.dtype_of(meta.dtype)))
            elif kind == "constant_input" or "as_none" in detail["arg"]:
                leaves.append(None)
            else:
                raise LoadError(f"its input {detail['arg']!r:.80} is not a tensor: make it one with a row per entry")
        call = module.call("")
        if call is None:
            raise LoadError("it does not describe its arguments: export it again")
        names, found = call.forward_arg_names or [], []
        for member in members(call.in_spec, leaves, module.treespec_namedtuple_fields):
            _, first, *rest = member.path
            if isinstance(first, int):
                first = names[first] if first < len(names) else f"input_{first}"
            found.append(replace(member, path=(first, *rest)))
        if not found:
            raise LoadError("it takes no tensors, so there is nothing to score")
        return found

    def _rows_in_example(self, arguments: list[Member[_Leaf]]) -> int | None:
        """From whatever states it: offsets alone don't, as they may or may not have a last entry."""
        for member in arguments:
            leaf = member.parts.get("lengths" if member.kind == "jagged" else "values")
            if member.kind in ("jagged", "tensor") and leaf and leaf.sizes:
                return leaf.sizes[0].example
        graph = self._export.graph_module.graph
        results = [graph.tensor_values[out["as_tensor"]["name"]].sizes for out in graph.outputs if "as_tensor" in out]
        return next((example_of(sizes[0]) for sizes in results if sizes), None)

    def _add_dense(self, leaf: _Leaf, name: str, width: Width | None) -> None:
        if not leaf.sizes or leaf.dtype.is_complex:
            raise LoadError(f"its argument {name!r} has no batch dimension or is complex: give it a real entry per row")
        shape = tuple(size.example or size.min for size in leaf.sizes[1:])
        if not all(size.fixed for size in leaf.sizes[2 if width else 1 :]):
            served = ", ".join(map(str, ["any", *shape[1:]] if width else shape))
            self.warnings.append(f"{name!r} may vary in shape, but is served at the example's, [{served}]")
        self._rows[name] = leaf.sizes[0]
        self._add_input(leaf, "dense", (len(self._dense),))
        self._dense.append(DenseFeature(name, shape, leaf.dtype_name, width=width))

    def _add_sparse(self, member: Member[_Leaf], argument: str, names: list[str]) -> None:
        parts, keys = member.parts, len(names)
        values = parts["values"]
        if values.dtype not in (torch.int32, torch.int64) or len(values.sizes) != 1 or not keys:
            raise LoadError(
                f"{argument!r} holds {values.dtype_name} values, and serrate takes flat lists of integer ids"
            )
        features = tuple(range(len(self._sparse), len(self._sparse) + keys))
        for name, key in zip(names, member.keys or [None], strict=True):
            kjt = None if key is None else argument
            self._sparse.append(SparseFeature(name, None, "weights" in parts, values.dtype_name, kjt=kjt, key=key))
        count = values.sizes[0]
        if count.min or count.max is not None:
            self._id_counts.append(IdCount(argument, features, count.min, count.max))

        has_last = (
            member.kind == "kjt" or "offsets" not in parts or parts["offsets"].sizes[0].example != self._example_rows
        )
        for part, leaf in parts.items():
            self._add_input(leaf, "starts" if part == "offsets" and not has_last else cast(Part, part), features)
        if "inverse" in parts:
            self._rows[argument] = parts["inverse"].sizes[1]
        elif "lengths" in parts:
            self._rows[argument] = _per_key(parts["lengths"].sizes[0], 0, keys)
        elif "offsets" in parts:
            self._rows[argument] = _per_key(parts["offsets"].sizes[0], has_last, keys)
        else:
            raise LoadError(f"{argument!r} has neither lengths nor offsets: export it again")

    def _add_input(self, leaf: _Leaf, part: Part, features: tuple[int, ...]) -> None:
        ranks = leaf.sizes[1].example or 1 if part == "strides" else 1
        bfloat16 = leaf.dtype is torch.bfloat16
        spec = InputSpec(part, features, "float32" if bfloat16 else leaf.dtype_name, ranks)
        node = placeholder(self._graph, **{INPUT: spec})
        self.nodes[leaf.position] = self._graph.call_function(aten.to.dtype, (node, leaf.dtype)) if bfloat16 else node

    def _shapes(self) -> Shapes:
        sizes = self._rows.values()
        least = max(1, *(size.min for size in sizes))
        most = min((size.max for size in sizes if size.max is not None), default=None)
        if len({size.example for size in sizes} - {None}) > 1 or (most is not None and most < least):
            found = ", ".join(f"{name!r} {size.example}" for name, size in self._rows.items())
            raise LoadError(f"its arguments differ in rows ({found}): give each an entry per row, and {NAMING}")
        return Shapes(least, most, tuple(self._id_counts))


def _per_key(size: SizeRange, extra: int, keys: int) -> SizeRange:
    most, example = (None if n is None else (n - extra) // keys for n in (size.max, size.example))
    return SizeRange(-((extra - size.min) // keys), most, example)


def _short_name(member: Member[_Leaf]) -> str:
    """The innermost key or argument name, and the positions after it."""
    start = max(at for at, label in enumerate(member.path) if isinstance(label, str))
    return "_".join(map(str, member.path[start:]))


def _without_separator(feature: SparseFeature, taken: set[str]) -> SparseFeature:
    """Merlin puts two underscores before `values`, so its list `item` would be called `item_`."""
    name = feature.name.removesuffix("_")
    return feature if feature.kjt or not name or name in taken else replace(feature, name=name)


def _with_plain_lists(arguments: list[Member[_Leaf]]) -> list[Member[_Leaf]]:
    """Gathers `f_values` and its fellow tensors into one jagged member `f`."""
    tensors = {member.path: member for member in arguments if member.kind == "tensor"}
    lists = {}
    used: set[tuple[str | int, ...]] = set()
    for *parent, name in tensors:
        if isinstance(name, str) and name.endswith("_values"):
            stem = name.removesuffix("_values")
            paths = {part: (*parent, f"{stem}_{part}") for part in ("values", "weights", "lengths", "offsets")}
            parts = {part: tensors[path].parts["values"] for part, path in paths.items() if path in tensors}
            if "lengths" in parts or "offsets" in parts:
                lists[paths["values"]] = Member((*parent, stem), "jagged", parts)
                used.update(paths.values())
    return [lists.get(member.path, member) for member in arguments if member.path in lists or member.path not in used]
