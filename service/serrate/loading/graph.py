"""An archive's graph as a `torch.fx` graph.

fx turns a graph into Python source, so no text from the file may reach it except as a string literal: names are made
up here, operators come from `operators`, and keywords must be ones that the operator has.
"""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import msgspec
import torch
from torch import fx

from serrate.engine.device import CPU
from serrate.engine.private import is_operator, parameters
from serrate.errors import LoadError
from serrate.loading import schema
from serrate.loading.nodes import CONSTANT, DTYPE, SHAPE, placeholder
from serrate.loading.operators import Operators, refusal
from serrate.loading.schema import Union, unpack

Lowering = Callable[["GraphReader", schema.Node], Any]

_SKIPPED = {"torch.ops.aten._assert_tensor_metadata.default"}  # it pins the device that the model was exported on
_IDENTITIES = {"torch.ops.aten.detach.default", "torch.ops.aten.detach_.default"}
_NO_GRAD = "torch.ops.higher_order.wrap_with_set_grad_enabled"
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
    """Adds one serialized graph's nodes to `graph`. `values` maps the file's names to nodes."""

    def __init__(self, graph: fx.Graph, source: schema.Graph, lowerings: dict[str, Lowering]) -> None:
        self.graph, self.source, self._lowerings = graph, source, lowerings
        self.values: dict[str, Any] = {}

    def read(self, inputs: list[Any], operators: Operators) -> list[Any]:
        """Add the nodes, given a value for each of the graph's inputs, and return its outputs."""
        self._operators = operators
        known = (*self._lowerings, *_SKIPPED, *_IDENTITIES, _NO_GRAD)
        if unknown := [n.target for n in self.source.nodes if n.target not in known and not operators.find(n.target)]:
            raise LoadError(refusal(unknown))
        for name, value in zip(self.source.inputs, inputs, strict=True):
            self._bind(name, value)
        for node in self.source.nodes:
            if node.target not in _SKIPPED:
                self._add(node)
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
                return CPU  # probing happens there; an engine puts its own in place of it
            case "as_graph":
                return placeholder(self.graph, **{CONSTANT: self._branch(value)})
            case _ if kind in _LITERALS:
                return msgspec.convert(value, _LITERALS[kind])
        raise LoadError(f"its graph has an argument of the kind {kind!r}, which serrate does not read")

    def _add(self, node: schema.Node) -> None:
        unpacked = len(node.outputs) > 1
        if node.target in self._lowerings:
            result = self._lowerings[node.target](self, node)
        elif node.target in _IDENTITIES:
            result = self.value(node.inputs[0].arg)
        elif node.target == _NO_GRAD:
            body = msgspec.convert(node.inputs[1].arg["as_graph"]["graph"], schema.Graph)
            operands = [self.value(operand.arg) for operand in node.inputs[2:]]
            result, unpacked = GraphReader(self.graph, body, self._lowerings).read(operands, self._operators), True
        else:
            result = self._call(node)
            result.meta["effect"] = not node.outputs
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
        return self.graph.call_function(target, tuple(args), given)

    def _branch(self, argument: dict[str, Any]) -> fx.Graph:
        graph, source = fx.Graph(), msgspec.convert(argument["graph"], schema.Graph)
        inputs = [graph.placeholder(f"x{position}") for position in range(len(source.inputs))]
        graph.output(tuple(GraphReader(graph, source, {}).read(inputs, self._operators)))
        if any(CONSTANT in node.meta for node in graph.nodes):
            raise LoadError("it nests conditions or autocast blocks, which serrate does not run: export it without")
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
            result.meta[SHAPE] = tuple(size.get("as_int") for size in meta.sizes)
            result.meta[DTYPE] = schema.dtype_of(meta.dtype)
            self.values[value["name"]] = result
        elif kind.startswith("as_sym_") and "as_name" in value:
            self.values[value["as_name"]] = result
