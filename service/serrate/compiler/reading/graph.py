"""An archive's graph as a `torch.fx` graph.

fx turns a graph into Python source, so no text from the file may reach it except as a string literal: names are made
up here, operators come from `operators`, and keywords must be ones that the operator has.
"""

import inspect
import operator
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from typing import Any

import msgspec
import torch
from torch import fx

from serrate.compiler.reading.operators import Operators, refusal
from serrate.errors import LoadError
from serrate.graph.nodes import DTYPE, EFFECT, MODULE, RANK, WEIGHT, aten, nodes_in, placeholder
from serrate.graph.private import is_operator, parameters, writes_in_place
from serrate.graph.pt2 import schema
from serrate.graph.pt2.schema import Union, unpack
from serrate.graph.traits import Kind, trait_of

Lowering = Callable[["GraphReader", schema.Node], Any]

_SKIPPED = {"torch.ops.aten._assert_tensor_metadata.default"}  # it pins the device that the model was exported on
_IDENTITIES = {"torch.ops.aten.detach.default", "torch.ops.aten.detach_.default"}
_NO_GRAD = "torch.ops.higher_order.wrap_with_set_grad_enabled"
_AUTOCAST = "torch.ops.higher_order.wrap_with_autocast"
_BLOCKS = {_NO_GRAD: 1, _AUTOCAST: 4}  # whose bodies are inlined, with the position of that argument
_GROUP_SELECT = "torch.ops.fbgemm.group_index_select_dim0.default"
_MEMORY_FORMATS = {1: torch.contiguous_format, 2: torch.channels_last, 3: torch.channels_last_3d}
_LITERALS: dict[str, Any] = {
    "as_int": int,
    "as_ints": list[int],
    "as_int_lists": list[list[int]],
    "as_bool": bool,
    "as_bools": list[bool],
    "as_string": str,
    "as_strings": list[str],
}


class GraphReader:
    """Adds one serialized graph's nodes to `graph`. `values` maps the file's names to nodes.

    The branches of conditions go into `weights`. With `autocast`, the casts that it would make are written out.
    """

    def __init__(
        self,
        graph: fx.Graph,
        weights: dict[str, Any],
        source: schema.Graph,
        lowerings: dict[str, Lowering],
        autocast: bool = False,
    ) -> None:
        self.graph, self._weights, self.source, self._autocast = graph, weights, source, autocast
        self._lowerings = lowerings | {_GROUP_SELECT: _group_select}
        self.values: dict[str, Any] = {}

    def read(self, inputs: list[Any], operators: Operators) -> list[Any]:
        """Add the nodes, given a value for each of the graph's inputs, and return its outputs."""
        self._operators = operators
        known = (*self._lowerings, *_SKIPPED, *_IDENTITIES, *_BLOCKS)
        if unknown := [n.target for n in self.source.nodes if n.target not in known and not operators.find(n.target)]:
            raise LoadError(refusal(unknown))
        for name, value in zip(self.source.inputs, inputs, strict=True):
            self._bind(name, value)
        for node in self.source.nodes:
            if node.target not in _SKIPPED:
                before = next(iter(reversed(self.graph.nodes)), None)  # in torch 2.11 it is no iterator
                self._add(node)
                for added in takewhile(partial(operator.is_not, before), reversed(self.graph.nodes)):
                    added.meta.setdefault(MODULE, module_of(node))
        return [self.value(output) for output in self.source.outputs]

    def value(self, argument: Union) -> Any:
        kind, value = unpack(argument)
        match kind:
            case "as_none":
                return None
            case "as_tensor":
                return self.values[value["name"]]
            case "as_name":
                return self.values[value]
            case "as_tensors":
                return [self.values[tensor["name"]] for tensor in value]
            case "as_nested_tensors":
                return [self.value({"as_tensors": tensors}) for tensors in value]
            case "as_sym_int" | "as_sym_bool" | "as_sym_float" | "as_optional_tensor":
                return self.value(value)
            case "as_sym_ints" | "as_sym_bools" | "as_sym_floats" | "as_optional_tensors":
                return [self.value(item) for item in value]
            case "as_float":
                return float(value)
            case "as_floats":
                return [float(item) for item in value]
            case "as_scalar_type":
                return schema.dtype_of(value)
            case "as_memory_format":
                return _MEMORY_FORMATS.get(value, torch.preserve_format)
            case "as_layout" if value == 7:
                return torch.strided
            case "as_device":
                return torch.device("cpu")  # a back end puts its own in place of it
            case "as_graph":
                self._weights[name := f"#branch {len(self._weights)}"] = self._branch(value)
                return placeholder(self.graph, **{WEIGHT: name})
            case _ if kind in _LITERALS:
                return msgspec.convert(value, _LITERALS[kind])
        raise LoadError(f"its graph has an argument of the kind {kind!r}, which serrate does not read")

    def _add(self, node: schema.Node) -> None:
        unpacked = len(node.outputs) > 1
        if node.target in self._lowerings:
            result = self._lowerings[node.target](self, node)
        elif node.target in _IDENTITIES:
            result = self.value(node.inputs[0].arg)
        elif at := _BLOCKS.get(node.target):
            body = msgspec.convert(node.inputs[at].arg["as_graph"]["graph"], schema.Graph)
            autocast = self.value(node.inputs[2].arg) if node.target == _AUTOCAST else self._autocast
            inner = GraphReader(self.graph, self._weights, body, self._lowerings, autocast)
            result, unpacked = inner.read([self.value(n.arg) for n in node.inputs[at + 1 :]], self._operators), True
        else:
            result = self._call(node)
            result.meta[EFFECT] = not node.outputs
            unpacked |= node.target.startswith("torch.ops.higher_order.")
        for position, output in enumerate(node.outputs):
            self._bind(output, self._item(result, position) if unpacked else result)

    def _call(self, node: schema.Node) -> fx.Node:
        target = self._operators.find(node.target)
        assert target is not None
        if is_operator(target):
            given = {argument.name: self.value(argument.arg) for argument in node.inputs}
            positional = [parameter for parameter in parameters(target) if not parameter.keyword_only]
            while positional and positional[-1].name not in given:
                positional.pop()
            args = [given.pop(parameter.name, parameter.default) for parameter in positional]
            allowed = {parameter.name for parameter in parameters(target)}
        else:
            args = [self.value(argument.arg) for argument in node.inputs if argument.kind != 2]
            given = {argument.name: self.value(argument.arg) for argument in node.inputs if argument.kind == 2}
            allowed = set(inspect.signature(target).parameters) if given else set()
        if extra := given.keys() - allowed:
            raise LoadError(f"it passes {min(extra)[:80]!r} to {node.target}, which has no such argument here")
        if self._autocast and (dtype := self._autocast_dtype(node, target, nodes_in(args))):
            args = list(fx.map_arg(args, partial(self._cast, dtype)))
        return self.graph.call_function(target, tuple(args), given)

    def _autocast_dtype(self, node: schema.Node, target: Any, operands: list[fx.Node]) -> torch.dtype | None:
        """The archive states each result's dtype under the rules of the device that it was exported for."""
        trait, result = trait_of(target), next(iter(node.outputs), {}).get("as_tensor")
        if not result or not operands or not trait or trait.kind is Kind.CAST or writes_in_place(target):
            return None
        dtype, first = schema.dtype_of(self.source.tensor_values[result["name"]].dtype), operands[0].meta.get(DTYPE)
        changed = first is not None and first.is_floating_point and first is not dtype
        return dtype if dtype.is_floating_point and (changed or trait.kind is Kind.PRODUCT) else None

    def _cast(self, dtype: torch.dtype, node: fx.Node) -> fx.Node:
        own = node.meta.get(DTYPE)
        wanted = own is not None and own.is_floating_point and own is not dtype
        return self.graph.call_function(aten.to.dtype, (node, dtype)) if wanted else node

    def _branch(self, argument: dict[str, Any]) -> fx.Graph:
        graph, source = fx.Graph(), msgspec.convert(argument["graph"], schema.Graph)
        inputs = [graph.placeholder(f"x{position}") for position in range(len(source.inputs))]
        graph.output(tuple(GraphReader(graph, {}, source, {}, self._autocast).read(inputs, self._operators)))
        if any(WEIGHT in node.meta for node in graph.nodes):
            raise LoadError("it nests conditions, which serrate does not run: export it without")
        return graph

    def _item(self, result: Any, position: int) -> Any:
        if isinstance(result, list):
            return result[position]
        return self.graph.call_function(operator.getitem, (result, position))

    def _bind(self, name: Union, result: Any) -> None:
        kind, value = unpack(name)
        if kind == "as_tensors":
            for position, tensor in enumerate(value):
                self._bind({"as_tensor": tensor}, self._item(result, position))
        elif kind == "as_tensor":
            meta = self.source.tensor_values[value["name"]]
            result.meta[RANK] = len(meta.sizes)
            result.meta[DTYPE] = schema.dtype_of(meta.dtype)
            self.values[value["name"]] = result
        elif kind.startswith("as_sym_") and "as_name" in value:
            self.values[value["as_name"]] = result


def module_of(node: schema.Node) -> str:
    """The path of the innermost module that the node was called from."""
    innermost = node.metadata.get("nn_module_stack", "").rpartition(";")[2].split(",")
    return innermost[1].partition("@")[0] if len(innermost) > 1 else ""


def _group_select(reader: GraphReader, node: schema.Node) -> list[fx.Node]:
    """With which TorchRec gives each row of a variable batch its pooled vectors."""
    pairs = zip(*(reader.value(given.arg) for given in node.inputs), strict=True)
    return [reader.graph.call_function(aten.index_select.default, (tensor, 0, index)) for tensor, index in pairs]
