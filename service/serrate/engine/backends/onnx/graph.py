"""An ONNX graph under construction. Its values go by their names."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import fx

from serrate.core.rows import Array
from serrate.core.settings import Precision
from serrate.engine.backends import Unsupported
from serrate.engine.stage import is_fixed
from serrate.graph.nodes import WEIGHT, value

DTYPES = {"float32": 1, "int32": 6, "int64": 7, "bool": 9}
"""Those that a stage may hold, with ONNX's numbers for them."""
_OPSETS = {"": 21, "com.microsoft": 1}
_IR_VERSION = 10


class _Call(NamedTuple):
    operator: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: dict[str, Any]


def shape_of(node: fx.Node) -> list[int]:
    """With -1 for the one size that follows from the number of rows."""
    known = value(node)
    return [-1 if known.axis.batched and dim == known.axis.dim else size for dim, size in enumerate(known.shape)]


def dtype_of(node: fx.Node) -> str:
    """A size is a scalar of int64."""
    return value(node).dtype or "int64"


def product(sizes: Sequence[int]) -> int:
    return -1 if -1 in sizes else math.prod(sizes)


class OnnxGraph:
    """A `dry` one only tries out a translation, and so spends no time on the weights."""

    def __init__(self, weights: Mapping[fx.Node, Any], precision: Precision, dry: bool = False) -> None:
        self.precision, self.dry, self._weights = precision, dry, weights
        self.names: dict[fx.Node, Any] = {}
        """A list of them for an operator with several results. An input has its node's name."""
        self._calls: list[_Call] = []
        self._constants: dict[str, Array] = {}
        self._reshaped: dict[str, str] = {}

    def call(self, operator: str, *inputs: str, **attributes: Any) -> str:
        return self.several(1, operator, *inputs, **attributes)[0]

    def several(self, count: int, operator: str, *inputs: str, **attributes: Any) -> list[str]:
        """An operator of ONNX Runtime's own has its domain before its name."""
        outputs = [f"{len(self._calls)}/{at}" for at in range(count)]
        self._calls.append(_Call(operator, inputs, outputs, attributes))
        return outputs

    def constant(self, numbers: Any, dtype: str = "int64") -> str:
        self._constants[name := f"#{len(self._constants)}"] = np.asarray(numbers, dtype)
        return name

    def weight(self, node: fx.Node) -> Array:
        if WEIGHT not in node.meta:
            raise Unsupported("it has a weight that is computed")
        array: Array = np.broadcast_to(np.float32(1), value(node).shape) if self.dry else self._weights[node].numpy()
        return array

    def of(self, operand: Any, dtype: str | None = None) -> str:
        """A node's result or a plain number, as that dtype."""
        if not isinstance(operand, fx.Node):
            return self.constant(operand, dtype or "int64")
        if WEIGHT in operand.meta and operand not in self.names and not self.dry:
            self.names[operand] = self.constant(self.weight(operand), dtype_of(operand))
        name: str = self.names.get(operand, operand.name)
        return name if dtype in (None, dtype_of(operand)) else self.call("Cast", name, to=DTYPES[str(dtype)])

    def reshape(self, name: str, shape: Sequence[int]) -> str:
        source = self._reshaped.get(name, name)
        self._reshaped[result := self.call("Reshape", source, self.constant(shape))] = source
        return result

    def transpose(self, name: str, shape: Sequence[int], order: Sequence[int]) -> str:
        moved = [dim for dim in order if shape[dim] != 1]
        if moved == sorted(moved):
            return self.reshape(name, [shape[dim] for dim in order])
        return self.call("Transpose", name, perm=list(order))

    def sizes(self, sizes: Sequence[Any]) -> str:
        """A vector, from numbers and from nodes that give one."""
        if all(isinstance(size, int) for size in sizes):
            return self.constant(sizes)
        return self.call("Concat", *[self.reshape(self.of(size), [1]) for size in sizes], axis=0)

    def serialised(self, inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> bytes:
        """Without whatever the outputs don't need, inputs included."""
        from onnx import helper, numpy_helper  # a process that finds its stages in the cache never needs it

        results = [self.call("Identity", self.of(node)) for node in outputs]
        needed, calls = set(results), []
        for operator, sources, made, attributes in reversed(self._calls):
            if not needed.isdisjoint(made):
                needed.update(sources)
                domain, _, name = operator.rpartition(".")
                calls.append(helper.make_node(name, sources, made, domain=domain, **attributes))

        def declared(name: str, node: fx.Node) -> Any:
            """Any tensor may be an input for the sake of its size."""
            shape = [size if size >= 0 and is_fixed(node) else None for size in shape_of(node)]
            return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype_of(node))), shape)

        graph = helper.make_graph(
            calls[::-1],
            "stage",
            [declared(node.name, node) for node in inputs if node.name in needed],
            list(map(declared, results, outputs)),
            [numpy_helper.from_array(array, name) for name, array in self._constants.items() if name in needed],
        )
        opsets = [helper.make_opsetid(*each) for each in _OPSETS.items()]
        return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION).SerializeToString())
