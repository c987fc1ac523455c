"""The parts of an archive's JSON that serrate reads, in torch's own field names. Other fields are ignored."""

from typing import Any, TypeAlias

import torch
from msgspec import Struct

from serrate.errors import LoadError

MAJOR_VERSION = 8
"""Torch raises it only for a change that older readers would misread."""

Union: TypeAlias = dict[str, Any]
"""One key, which names the kind of its value: `{"as_int": 3}`."""

_DTYPES = {
    1: torch.uint8,
    2: torch.int8,
    3: torch.int16,
    4: torch.int32,
    5: torch.int64,
    6: torch.float16,
    7: torch.float32,
    8: torch.float64,
    10: torch.complex64,
    11: torch.complex128,
    12: torch.bool,
    13: torch.bfloat16,
}


def dtype_of(code: int) -> torch.dtype:
    if code not in _DTYPES:
        raise LoadError(f"it uses a dtype that serrate lacks (torch's scalar type {code}): export it in a common one")
    return _DTYPES[code]


def unpack(union: Union) -> tuple[str, Any]:
    ((kind, value),) = union.items()
    return kind, value


class TensorMeta(Struct):
    dtype: int
    sizes: list[Union]
    device: dict[str, Any]
    strides: list[Union]
    storage_offset: Union


class NamedArgument(Struct):
    name: str
    arg: Union
    kind: int | None = None  # 2 is by keyword


class Node(Struct):
    target: str
    inputs: list[NamedArgument]
    outputs: list[Union]
    metadata: dict[str, str] = {}


class Graph(Struct):
    inputs: list[Union]
    outputs: list[Union]
    nodes: list[Node]
    tensor_values: dict[str, TensorMeta]


class GraphSignature(Struct):
    input_specs: list[Union]
    output_specs: list[Union]


class CallSignature(Struct):
    inputs: list[Union]
    in_spec: str
    out_spec: str
    forward_arg_names: list[str] | None = None


class ModuleCall(Struct):
    fqn: str
    signature: CallSignature | None = None


class NamedTuple(Struct):
    field_names: list[str]


class GraphModule(Struct):
    graph: Graph
    signature: GraphSignature
    module_call_graph: list[ModuleCall]
    treespec_namedtuple_fields: dict[str, NamedTuple] = {}

    def call(self, module: str) -> CallSignature | None:
        return next((call.signature for call in self.module_call_graph if call.fqn == module), None)


class Range(Struct):
    min_val: int | None = None
    max_val: int | None = None


class SchemaVersion(Struct):
    major: int
    minor: int


class Versioned(Struct):
    schema_version: SchemaVersion
    torch_version: str = "unknown"


class Export(Struct):
    graph_module: GraphModule
    range_constraints: dict[str, Range]
    torch_version: str = "unknown"
    guards_code: list[str] = []


class Payload(Struct):
    path_name: str
    use_pickle: bool = False
    tensor_meta: TensorMeta | None = None


class Payloads(Struct):
    config: dict[str, Payload]
