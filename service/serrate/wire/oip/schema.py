"""A model's inference requests and responses as JSON Schema, and an example request. Binary tensors are left out."""

from typing import Any

from serrate.core.rules import Rules
from serrate.core.signature import Signature
from serrate.wire.oip.data import DATATYPES
from serrate.wire.oip.request import MOST_DIMENSIONS, MOST_SIZE
from serrate.wire.schema import NULL, TOP_K, Schema, array, closed, example_request, or_null
from serrate.wire.tensors import Tensors

TEXT: Schema = {"type": "string"}
SIZE: Schema = {"type": "integer", "minimum": 0, "maximum": MOST_SIZE}
SHAPE = array(SIZE, minItems=1, maxItems=MOST_DIMENSIONS)


def infer_request_schema(tensors: Tensors) -> Schema:
    data = array({"type": ["number", "string", "boolean", "array"]}) | {"description": "Flat, or nested by shape."}
    tensor = {
        "name": {"enum": list(tensors.inputs)},
        "datatype": {"enum": list(DATATYPES)},
        "shape": SHAPE,
        "data": or_null(data),
        "parameters": _parameters(binary_data_size=or_null(SIZE)),
    }
    output = {
        "name": {"enum": list(tensors.outputs)},
        "parameters": _parameters(binary_data={"type": ["boolean", "null"]}),
    }
    ranking = {"top_k": TOP_K, "rank_by": {"enum": tensors.rankable}}
    ranking = {name: or_null(own) if tensors.rankable else NULL for name, own in ranking.items()}
    fields = {
        "id": or_null(TEXT),
        "inputs": array(_open(tensor, "name", "datatype", "shape"), minItems=1),
        "outputs": or_null(array(_open(output, "name"))),
        "parameters": _parameters(binary_data_output={"type": "boolean"}, **ranking),
    }
    return _open(fields, "inputs")


def infer_response_schema(tensors: Tensors) -> Schema:
    element = {"anyOf": [{"type": ["number", "boolean"]}, {"enum": ["NaN", "Infinity", "-Infinity"]}]}
    tensor = {
        "name": {"enum": [*tensors.outputs, tensors.indices]},
        "datatype": {"enum": sorted({"INT64", *(slot.datatype for slot in tensors.outputs.values())})},
        "shape": SHAPE,
        "data": array(element),
    }
    fields = {"model_name": TEXT, "model_version": TEXT, "id": TEXT, "outputs": array(closed(tensor, *tensor))}
    return closed(fields, "model_name", "model_version", "outputs")


def example_infer_request(tensors: Tensors, signature: Signature, rules: Rules) -> dict[str, Any]:
    """The rows of `example_request`, in the tensors that the metadata lists."""
    rows, inputs = example_request(signature, rules)["instances"], []
    for listed in tensors.listed_inputs():
        feature, part = tensors.inputs[listed["name"]]
        data = [row[feature.name] for row in rows]
        if part is not None:
            bags = [cell if isinstance(cell, dict) else {"values": cell} for cell in data]
            data = [len(b["values"]) for b in bags] if part == "lengths" else [i for b in bags for i in b[part]]
        sizes = [len(data[0]) if size == -1 else size for size in listed["shape"][1:]]
        inputs.append(listed | {"shape": [len(data), *sizes], "data": data})
    return {"inputs": inputs}


def _open(properties: dict[str, Schema], *required: str) -> Schema:
    return {"type": "object", "properties": properties, "required": list(required)}


def _parameters(**known: Schema) -> Schema:
    return {"type": ["object", "null"], "properties": known}
