"""A model's inference requests and responses as JSON Schema, and an example request. Binary tensors are left out."""

from collections.abc import Iterable, Sequence
from typing import Any

from serrate.core.items.stored import Items
from serrate.core.rules import Rules
from serrate.core.signature import Signature
from serrate.wire.oip.data import DATATYPES
from serrate.wire.oip.request import MOST_DIMENSIONS, MOST_SIZE, RANKING
from serrate.wire.schema import (
    ALL_ITEMS,
    EXCLUDE,
    NULL,
    TOP_K,
    Schema,
    any_of,
    array,
    closed,
    conditions_of,
    example_request,
    filter_schema,
    or_null,
    rank_by_schema,
)
from serrate.wire.tensors import Tensors

TEXT: Schema = {"type": "string"}
JSON_TEXT: Schema = {"type": "string", "contentMediaType": "application/json", "description": "The same, as JSON."}
SIZE: Schema = {"type": "integer", "minimum": 0, "maximum": MOST_SIZE}
TIMEOUT: Schema = {"type": "number", "minimum": 0, "description": "In microseconds, or 0 for no limit."}
SHAPE = array(SIZE, minItems=1, maxItems=MOST_DIMENSIONS)


def infer_request_schema(tensors: Tensors, rules: Rules | None = None, items: Items | None = None) -> Schema:
    """`items` are those that the model can rank."""
    conditions = conditions_of(items, rules or {}) if items else None
    outputs = [*tensors.outputs, *[tensors.indices] * bool(tensors.rankable), *[tensors.items] * bool(items)]
    rows = tensors_request_schema(tensors.inputs, outputs, tensors.rankable, conditions, retrieves=False)
    if not items:
        return rows
    outputs, rankable = [*(items.outputs or tensors.outputs), tensors.items], items.outputs or tensors.rankable
    retrieval = tensors_request_schema(tensors.inputs, outputs, rankable, conditions, retrieves=True)
    parameters = retrieval["properties"]["parameters"]["properties"] | {"items": ALL_ITEMS, "top_k": TOP_K}
    fields = retrieval["properties"] | {"parameters": _open(parameters, "items", "top_k")}
    return any_of(rows, _open(fields, "inputs", "parameters"))


def tensors_request_schema(
    inputs: Iterable[str],
    outputs: Iterable[str],
    rankable: Sequence[str],
    conditions: dict[str, Schema] | None,
    retrieves: bool,
) -> Schema:
    """`conditions` are a filter's, where there are items. A retrieval's user may need no tensor."""
    data = array({"type": ["number", "string", "boolean", "array"]}) | {"description": "Flat, or nested by shape."}
    tensor = {
        "name": {"enum": list(inputs)},
        "datatype": {"enum": list(DATATYPES)},
        "shape": SHAPE,
        "data": or_null(data),
        "parameters": _parameters(binary_data_size=or_null(SIZE)),
    }
    output = {
        "name": {"enum": list(outputs)},
        "parameters": _parameters(binary_data={"type": ["boolean", "null"]}),
    }
    ranking = dict.fromkeys(RANKING, NULL)
    if rankable:
        blend = JSON_TEXT | {"pattern": r"^\s*\{"}
        ranking |= {"top_k": or_null(TOP_K), "rank_by": any_of(rank_by_schema(rankable), blend)}
    if conditions:
        ranking["filter"] = any_of(filter_schema(conditions), JSON_TEXT)
    if retrieves:
        ranking |= {"items": or_null(ALL_ITEMS), "exclude": any_of(EXCLUDE, JSON_TEXT)}
    fields = {
        "id": or_null(TEXT),
        "inputs": array(_open(tensor, "name", "datatype", "shape"), minItems=0 if retrieves else 1),
        "outputs": or_null(array(_open(output, "name"))),
        "parameters": _parameters(binary_data_output={"type": "boolean"}, timeout=or_null(TIMEOUT), **ranking),
    }
    return _open(fields, "inputs")


def infer_response_schema(tensors: Tensors, has_items: bool = False) -> Schema:
    text = TEXT if tensors.has_text_keys else {"enum": ["NaN", "Infinity", "-Infinity"]}
    element, keys = any_of({"type": ["number", "boolean"]}, text), ["BYTES" if tensors.has_text_keys else "UINT64"]
    tensor = {
        "name": {"enum": [*tensors.outputs, tensors.indices, *[tensors.items] * has_items]},
        "datatype": {
            "enum": sorted({"INT64", *keys * has_items, *(slot.datatype for slot in tensors.outputs.values())})
        },
        "shape": SHAPE,
        "data": array(element),
    }
    fields = {"model_name": TEXT, "model_version": TEXT, "id": TEXT, "outputs": array(closed(tensor, *tensor))}
    return closed(fields, "model_name", "model_version", "outputs")


def example_infer_request(tensors: Tensors, signature: Signature, rules: Rules) -> dict[str, Any]:
    """The rows of `example_request`, in the tensors that the metadata lists."""
    return {"inputs": as_tensors(example_request(signature, rules)["instances"], tensors, tensors.listed_inputs())}


def as_tensors(
    rows: Sequence[dict[str, Any]], tensors: Tensors, entries: Iterable[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Each of those entries of the metadata, with its data from the rows."""
    inputs = []
    for listed in entries:
        feature, part = tensors.inputs[listed["name"]]
        data = [row[feature.name] for row in rows]
        if part is not None:
            bags = [cell if isinstance(cell, dict) else {"values": cell} for cell in data]
            data = [len(b["values"]) for b in bags] if part == "lengths" else [i for b in bags for i in b[part]]
        sizes = [len(data[0]) if size == -1 else size for size in listed["shape"][1:]]
        inputs.append(listed | {"shape": [len(data), *sizes], "data": data})
    return inputs


def _open(properties: dict[str, Schema], *required: str) -> Schema:
    return {"type": "object", "properties": properties, "required": list(required)}


def _parameters(**known: Schema) -> Schema:
    return {"type": ["object", "null"], "properties": known}
