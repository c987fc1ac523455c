"""A model's requests and answers as JSON Schema, for OpenAPI 3.1, and an example request.

The schemas describe JSON bodies. What JSON Schema can't say, such as that columns have one height, is left out.
"""

from typing import Any, TypeAlias

import numpy as np

from serrate.rules import NO_RULES, FeatureRules, OutOfRange, Rules
from serrate.signature import DenseFeature, Output, Signature, SparseFeature
from serrate.wire.assemble import id_range
from serrate.wire.request import Limits

Schema: TypeAlias = dict[str, Any]

NULL: Schema = {"type": "null"}
DECIMAL: Schema = {"type": "string", "pattern": "^-?[0-9]{1,20}$"}
COUNTS: Schema = {"type": "array", "items": {"anyOf": [{"type": "integer", "minimum": 0, "maximum": 2**62}, DECIMAL]}}
ERROR_SCHEMA: Schema = {
    "type": "object",
    "properties": {
        "error": {"type": "string", "description": "What is wrong, and what to do."},
        "code": {"type": "string", "description": "The kind of error, for programs."},
        "path": {"type": "string", "description": "The place in the request, where there is one."},
    },
    "required": ["error", "code"],
}


def request_schema(signature: Signature, limits: Limits, rules: Rules | None = None) -> Schema:
    rules = rules or {}
    cells = {f.name: sparse_cell(f, rules.get(f.name, NO_RULES)) for f in signature.sparse}
    cells |= {f.name: dense_cell(f, rules.get(f.name, NO_RULES)) for f in signature.dense}
    columns = {name: array(cell, maxItems=limits.max_rows) for name, cell in cells.items()}
    for feature in signature.sparse:
        columns[feature.name] = any_of(columns[feature.name], flat_form([feature], rules), NULL)
    for dense in signature.dense:
        columns[dense.name] = or_null(columns[dense.name])
    for argument in dict.fromkeys(feature.kjt for feature in signature.sparse if feature.kjt is not None):
        kjt = whole_kjt([feature for feature in signature.sparse if feature.kjt == argument], rules)
        columns[argument] = any_of(columns[argument], kjt) if argument in columns else kjt
    options = {
        "shared": closed(cells) | {"description": "Values that apply to every row. A feature stands in one place."},
        "rows": {"type": "integer", "minimum": 0, "maximum": limits.max_rows},
        "outputs": array({"enum": [output.name for output in signature.outputs]}, minItems=1),
        "packed": {"type": "boolean", "description": "Asks for packed outputs, in msgpack only."},
    }
    options = {name: or_null(schema) for name, schema in options.items()}  # null reads as left out
    instances = array(closed(cells), maxItems=limits.max_rows)
    return {
        "description": "A dense feature with no default is required, in every row or in `shared`.",
        "oneOf": [
            {"title": "By row"} | closed({"instances": instances, "inputs": NULL} | options, "instances"),
            {"title": "By column"} | closed({"inputs": closed(columns), "instances": NULL} | options, "inputs"),
        ],
    }


def response_schema(signature: Signature) -> Schema:
    outputs = closed({output.name: array(output_entry(output)) for output in signature.outputs})
    fields = {"model": {"type": "string"}, "version": {"type": "string"}, "outputs": outputs}
    return closed(fields, *fields)


def example_request(signature: Signature, rules: Rules | None = None) -> dict[str, Any]:
    """A small request that the model takes."""
    shapes, sparse, rules = signature.shapes, signature.sparse, rules or {}
    rows = 1 if shapes.rows_independent else max(1, shapes.min_rows)
    longest = [0 if f.ids == 0 else 2**62 if f.max_length is None else f.max_length for f in sparse]
    longest = [rules.get(f.name, NO_RULES).max_length or most for f, most in zip(sparse, longest, strict=True)]
    words = {name: next(iter(own.vocabulary or ["example"])) for name, own in rules.items() if own.takes_words}
    lengths = [[min(max(1, f.min_length), most) for f, most in zip(sparse, longest, strict=True)] for _ in range(rows)]
    for bound in shapes.id_counts:
        total = sum(row[f] for row in lengths for f in bound.features)
        wanted = total if shapes.rows_independent else max(total, bound.min)  # padding supplies the rest
        change = (wanted if bound.max is None else min(wanted, bound.max)) - total
        for row in lengths:
            for f in bound.features:
                length = min(max(row[f] + change, sparse[f].min_length), longest[f])
                change -= length - row[f]
                row[f] = length
    dense = {f.name: np.full(f.shape, words.get(f.name, example_number(f))).tolist() for f in signature.dense}
    return {
        "instances": [
            dense | {f.name: example_cell(f, length, words.get(f.name)) for f, length in zip(sparse, row, strict=True)}
            for row in lengths
        ]
    }


def example_number(feature: DenseFeature) -> float:
    if feature.ids is not None:
        return min(1, feature.ids - 1)
    return {"f": 0.5, "b": True}.get(feature.array_dtype.kind, 1)


def example_cell(feature: SparseFeature, length: int, word: str | None) -> Any:
    ids = [word or (i + 1) % (id_range(feature)[1] + 1) for i in range(length)]
    return {"values": ids, "weights": [1.0] * length} if feature.weighted else ids


def array(items: Schema, **bounds: int) -> Schema:
    return {"type": "array", "items": items, **bounds}


def any_of(*choices: Schema) -> Schema:
    return {"anyOf": list(choices)}


def or_null(schema: Schema) -> Schema:
    return any_of(schema, NULL)


def closed(properties: dict[str, Any], *required: str) -> Schema:
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return schema | {"required": list(required)} if required else schema


def integer(least: int, most: int) -> Schema:
    """An id in either spelling. Where all 64 bits are free, so are unsigned hashes."""
    most = 2**64 - 1 if least == -(2**63) else most
    return any_of({"type": "integer", "minimum": least, "maximum": most}, DECIMAL)


def number(dtype: str) -> Schema:
    if dtype == "float64":
        return {"type": "number"}
    most = 2.0**128 - 2.0**120 if dtype == "bfloat16" else float(np.finfo(dtype).max)
    return {"type": "number", "minimum": -most, "maximum": most}


def one_id(feature: SparseFeature, rules: FeatureRules) -> Schema:
    if rules.takes_words:
        return any_of({"type": "string"})
    return integer(*id_range(feature)) if rules.out_of_range is OutOfRange.REJECT else integer(-(2**63), 2**63 - 1)


def sparse_cell(feature: SparseFeature, rules: FeatureRules) -> Schema:
    bounds = {"minItems": feature.min_length} if feature.min_length else {}
    if feature.max_length is not None and not rules.max_length and rules.out_of_range is not OutOfRange.DROP:
        bounds["maxItems"] = feature.max_length
    one = one_id(feature, rules)
    ids = array(one, **bounds)
    weights = or_null(array(number("float32"))) if feature.weighted else NULL
    choices = [ids, closed({"values": ids, "weights": weights}, "values")]
    if feature.min_length <= 1 and feature.max_length != 0:
        choices += one["anyOf"]
    return any_of(*choices) if feature.min_length else any_of(*choices, NULL)


def dense_cell(feature: DenseFeature, rules: FeatureRules) -> Schema:
    kind = feature.array_dtype.kind
    if kind == "f":
        cell = number(feature.dtype)
    elif kind == "b":
        cell = any_of({"type": "boolean"}, integer(0, 1))
    else:
        cell = one_id(SparseFeature(feature.name, feature.ids, dtype=feature.dtype), rules)
    if rules.default is not None:
        cell = any_of(cell, NULL)
    bare: Schema | None = cell
    for size in reversed(feature.shape):
        cell, bare = array(cell, minItems=size, maxItems=size), bare if size == 1 else None
        cell = any_of(cell, bare) if bare else cell
    return cell if rules.default is None else any_of(cell, NULL)


def flat_form(features: list[SparseFeature], rules: Rules, **more: Schema) -> Schema:
    # What lies in holes and in a KJT's padding is not checked, so `values` has no range.
    value = integer(-(2**63), 2**63 - 1)
    if any(rules.get(feature.name, NO_RULES).takes_words for feature in features):
        value = any_of(value, {"type": "string"})
    weights = or_null(array({"type": "number"})) if any(feature.weighted for feature in features) else NULL
    fields = {"values": array(value), "lengths": or_null(COUNTS), "offsets": or_null(COUNTS), "weights": weights}
    spans = [{"required": [name], "properties": {name: {"type": "array"}}} for name in ("lengths", "offsets")]
    return closed(fields | more, "values") | any_of(*spans)


def whole_kjt(features: list[SparseFeature], rules: Rules) -> Schema:
    keys = array({"enum": [f.name if f.key is None else f.key for f in features]}) | {"uniqueItems": True}
    per_key = or_null(array(COUNTS))
    form = flat_form(features, rules, keys=keys, stride_per_key_per_rank=per_key, inverse_indices=per_key)
    return form | {"title": "KeyedJaggedTensor", "required": ["keys", "values"]}


def output_entry(output: Output) -> Schema:
    entry: Schema = {"type": "boolean" if output.dtype == "bool" else "integer"}
    if "float" in output.dtype:
        entry = {"type": ["number", "null"]}
    for size in reversed(output.shape):
        entry = array(entry, minItems=size, maxItems=size)
    return array(entry) if output.jagged else entry
