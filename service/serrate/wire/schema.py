"""A model's requests and answers as JSON Schema, for OpenAPI 3.1, and an example request.

The schemas describe JSON bodies. What JSON Schema can't say, such as that columns have one height, is left out.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from serrate.core.bounds import (
    ANY_ID,
    Feature,
    dtype_range,
    from_zero,
    id_range,
    longest,
    max_length,
    overlap,
    ranges_of,
    wrap,
)
from serrate.core.items.stored import Items
from serrate.core.ranking import rankable_outputs
from serrate.core.rules import NO_RULES, FeatureRules, OutOfRange, Rules
from serrate.core.signature import DenseFeature, IdRange, Output, Signature, SparseFeature
from serrate.core.vocabulary import HEXADECIMAL
from serrate.wire.forms import SPAN_FIELDS
from serrate.wire.request import Limits
from serrate.wire.spec import takes_lists

Schema: TypeAlias = dict[str, Any]

NULL: Schema = {"type": "null"}
DECIMAL: Schema = {"type": "string", "pattern": "^-?[0-9]{1,20}$"}
HEX: Schema = {"type": "string", "pattern": f"^{HEXADECIMAL.pattern}$"}
COUNTS: Schema = {"type": "array", "items": {"anyOf": [{"type": "integer", "minimum": 0, "maximum": 2**62}, DECIMAL]}}
KEY: Schema = {"type": ["integer", "string"]}
ALL_ITEMS: Schema = {"const": "all"}
EXCLUDE: Schema = {"type": ["array", "null"], "items": KEY, "description": "The keys of items to leave out."}
TOP_K: Schema = {"type": "integer", "minimum": 1, "description": "Asks for only the best rows, best first."}
FILTER_VALUES: dict[str, Schema] = {
    "number": {"type": "number"},
    "boolean": {"type": "boolean"},
    "text": {"type": "string"},
    "time": {"type": "string", "description": "ISO 8601, in UTC unless it names a zone."},
    "null": {"type": ["number", "boolean", "string"]},
}
"""By the kind of a column of the stored items."""
ERROR_SCHEMA: Schema = {
    "type": "object",
    "properties": {
        "error": {"type": "string", "description": "What is wrong, and what to do."},
        "code": {"type": "string", "description": "The kind of error, for programs."},
        "path": {"type": "string", "description": "The place in the request, where there is one."},
    },
    "required": ["error", "code"],
}


def request_schema(
    signature: Signature, limits: Limits, rules: Rules | None = None, ignores: bool = False, items: Items | None = None
) -> Schema:
    """`ignores` is for a model that ignores unknown features, and `items` are those that it can rank."""
    rules, others = rules or {}, {"additionalProperties": ignores}
    cells = cells_of(signature, rules)
    stored = items.features if items else frozenset()
    cells |= {name: or_null(cells[name]) for name in stored}  # the row's item fills the gap
    columns = {name: array(cell, maxItems=limits.max_rows) for name, cell in cells.items()}
    for feature in signature.sparse:
        columns[feature.name] = any_of(columns[feature.name], flat_form([feature], rules), NULL)
    for dense in signature.dense:
        own = rules.get(dense.name, NO_RULES)
        flat = [flat_list_form(dense, own)] if takes_lists(dense, own) and len(dense.shape) == 1 else []
        columns[dense.name] = any_of(columns[dense.name], *flat, NULL)
    for argument in dict.fromkeys(feature.kjt for feature in signature.sparse if feature.kjt is not None):
        kjt = whole_kjt([feature for feature in signature.sparse if feature.kjt == argument], rules)
        columns[argument] = any_of(columns[argument], kjt) if argument in columns else kjt
    row, inputs = closed(cells) | others, closed(columns) | others
    filter = filter_schema(conditions_of(items, rules)) if items else NULL
    options = answer_options([output.name for output in signature.outputs], rankable_outputs(signature)) | {
        "shared": or_null(row | {"description": "Values that apply to every row. A feature stands in one place."}),
        "rows": or_null({"type": "integer", "minimum": 0, "maximum": limits.max_rows}),
        "filter": filter if stored else NULL,
        "items": NULL,
        "exclude": NULL,
    }
    instances = array(row, maxItems=limits.max_rows)
    forms = [
        {"title": "By row"} | closed({"instances": instances, "inputs": NULL} | options, "instances"),
        {"title": "By column"} | closed({"inputs": inputs, "instances": NULL} | options, "inputs"),
    ]
    if items and (items.outputs or rankable_outputs(signature)):
        user = closed({name: cell for name, cell in cells.items() if name not in stored}) | others
        fields = retrieval_fields(user, filter, *item_outputs(signature, items))
        forms.append({"title": "Retrieval"} | closed(fields | {"items": ALL_ITEMS, "top_k": TOP_K}, "items", "top_k"))
    return {
        "description": "A dense feature that no rule or stored item fills is required, in every row or in `shared`.",
        "oneOf": forms,
    }


def cells_of(signature: Signature, rules: Rules) -> dict[str, Schema]:
    """One row's value of each feature."""
    cells = {f.name: sparse_cell(f, rules.get(f.name, NO_RULES)) for f in signature.sparse}
    return cells | {f.name: dense_cell(f, rules.get(f.name, NO_RULES)) for f in signature.dense}


def item_outputs(signature: Signature, items: Items) -> tuple[Sequence[str], Sequence[str]]:
    """The outputs that a retrieval can give, and those that it can rank by."""
    return items.outputs or [each.name for each in signature.outputs], items.outputs or rankable_outputs(signature)


def answer_options(outputs: Sequence[str], rankable: Sequence[str]) -> dict[str, Schema]:
    """The fields that say what to answer. Here as elsewhere, null reads as left out."""
    return {
        "outputs": or_null(array({"enum": list(outputs)}, minItems=1)),
        "packed": or_null({"type": "boolean", "description": "Asks for packed outputs, in msgpack only."}),
        "explain": or_null(
            {"type": "boolean", "description": "Adds `model_inputs`: each feature as the model got it."}
        ),
        "top_k": or_null(TOP_K) if rankable else NULL,
        "rank_by": rank_by_schema(rankable),
    }


def retrieval_fields(
    user: Schema, filter: Schema, outputs: Sequence[str], rankable: Sequence[str]
) -> dict[str, Schema]:
    """Those of a request whose rows the server finds."""
    fields = {
        "shared": or_null(user | {"description": "The user's features."}),
        "items": or_null(ALL_ITEMS),
        "filter": filter,
        "exclude": EXCLUDE,
    }
    return fields | answer_options(outputs, rankable) | dict.fromkeys(("instances", "inputs", "rows"), NULL)


def rank_by_schema(rankable: Sequence[str]) -> Schema:
    if not rankable:
        return NULL
    blend = closed({name: {"type": "number"} for name in rankable})
    blend |= {"minProperties": 1, "description": "Ranks by the weighted sum of these outputs."}
    blend["not"] = {"additionalProperties": {"const": 0}}  # some weight must count
    return any_of({"enum": list(rankable)}, blend, NULL)


def filter_schema(conditions: dict[str, Schema]) -> Schema:
    return or_null(closed(conditions) | {"description": "Only the items that pass every condition are ranked."})


def conditions_of(items: Items, rules: Rules) -> dict[str, Schema]:
    """What a filter may say of each column."""
    has_text_keys = items.is_declared and rules.get(items.key, NO_RULES).takes_words
    key = condition({"type": "string"} if has_text_keys else integer(*ANY_ID), not has_text_keys)
    kinds = items.kinds.items()
    return {name: condition(FILTER_VALUES[kind], kind not in ("text", "boolean")) for name, kind in kinds} | {
        items.key: key
    }


def condition(value: Schema, has_order: bool) -> Schema:
    end = or_null(value) if has_order else NULL
    tests = closed({"min": end, "max": end, "not": any_of(value, array(value), NULL)}) | {"minProperties": 1}
    return any_of(value, array(value), tests)


def response_schema(signature: Signature, items: Items | None = None) -> Schema:
    """A retrieval over the columns of an output has one number of it for each item."""
    outputs = {output.name: array(output_entry(output)) for output in signature.outputs}
    outputs |= {name: any_of(outputs[name], scores) for name, scores in column_scores(signature, items).items()}
    keys = array(or_null(KEY)) | {"description": "The key of each row's item, or null where a row has no one key."}
    return answer_schema(signature, outputs, {"indices": array({"type": "integer"}), "items": keys})


def column_scores(signature: Signature, items: Items | None) -> dict[str, Schema]:
    """A next-item model's outputs, as a retrieval gives them."""
    names = items.outputs if items else ()
    return {each.name: array(output_entry(replace(each, shape=()))) for each in signature.outputs if each.name in names}


def answer_schema(signature: Signature, outputs: dict[str, Schema], which: dict[str, Schema], *required: str) -> Schema:
    """`which` has the fields that say which rows were picked."""
    fields = {"model": {"type": "string"}, "version": {"type": "string"}, "outputs": closed(outputs)}
    inputs = closed({name: {"type": "array"} for name in signature.features})
    return closed(fields | which | {"model_inputs": inputs}, *fields, *required)


def example_request(signature: Signature, rules: Rules | None = None) -> dict[str, Any]:
    """A small request that the model takes."""
    shapes, sparse, rules = signature.shapes, signature.sparse, rules or {}
    rows = 1 if shapes.rows_independent else max(1, shapes.min_rows)
    caps = [2**62 if most is None else most for most in map(max_length, sparse)]
    caps = [rules.get(f.name, NO_RULES).max_length or most for f, most in zip(sparse, caps, strict=True)]
    lengths = [[min(max(1, f.min_length), most) for f, most in zip(sparse, caps, strict=True)] for _ in range(rows)]
    for bound in shapes.id_counts:
        total = sum(row[f] for row in lengths for f in bound.features)
        wanted = total if shapes.rows_independent else max(total, bound.min)  # padding supplies the rest
        change = (wanted if bound.max is None else min(wanted, bound.max)) - total
        for row in lengths:
            for f in bound.features:
                length = min(max(row[f] + change, sparse[f].min_length), caps[f])
                change -= length - row[f]
                row[f] = length
    sent = [f for f in signature.dense if rules.get(f.name, NO_RULES).length_of is None]
    dense = {f.name: example_dense(f, rules.get(f.name, NO_RULES)) for f in sent}
    return {
        "instances": [
            dense | {f.name: example_cell(f, n, rules.get(f.name, NO_RULES)) for f, n in zip(sparse, row, strict=True)}
            for row in lengths
        ]
    }


def as_sent(ids: list[Any], feature: Feature, rules: FeatureRules) -> list[Any]:
    """What a caller sends for whole rows of `ids`, or in their place."""
    if rules.hash:
        return ["example"] * len(ids)
    if (words := rules.vocabulary) is not None:  # the first that all columns take or, failing that, the nearest to it
        ranges = [from_zero(own or ANY_ID) for own in ranges_of(feature)]
        places = [min(max(own.min for own in ranges), ranges[at % len(ranges)].max) for at in range(len(ids))]
        ids = [words.word(place if 0 <= place < len(words) else 0) for place in places]
    return [f"{number % 2**64:x}" for number in ids] if rules.base == 16 else ids


def example_dense(feature: DenseFeature, rules: FeatureRules) -> Any:
    kind = feature.array_dtype.kind
    number, plain = {"f": (float, 0.5), "b": (bool, True)}.get(kind, (int, 1))
    numbers = [number(min(max(1, ids.min), ids.max)) if ids else plain for ids in ranges_of(feature)]
    numbers = [each if rules.min is None else max(each, number(rules.min)) for each in numbers]
    numbers = [each if rules.max is None else min(each, number(rules.max)) for each in numbers]
    return np.array(as_sent(numbers, feature, rules), object).reshape(feature.shape).tolist()


def example_cell(feature: SparseFeature, length: int, rules: FeatureRules) -> Any:
    numbers = [wrap(i + 1, from_zero(id_range(feature))) for i in range(length)]
    ids = as_sent(numbers, feature, rules)
    return {"values": ids, "weights": [1.0] * length} if feature.weighted else ids


def array(items: Schema, **bounds: int) -> Schema:
    return {"type": "array", "items": items, **bounds}


def any_of(*choices: Schema) -> Schema:
    return {"anyOf": list(choices)}


def any_distinct(choices: Sequence[Schema]) -> Schema:
    distinct = [choice for at, choice in enumerate(choices) if choice not in choices[:at]]
    return distinct[0] if len(distinct) == 1 else any_of(*distinct)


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


def one_id(ids: IdRange, rules: FeatureRules) -> Schema:
    if rules.takes_words:
        return any_of(HEX if rules.base == 16 else {"type": "string"})
    return integer(*(ids if rules.out_of_range is OutOfRange.REJECT and not rules.base else ANY_ID))


def truncated(ids: IdRange) -> Schema:
    """The bounds of the numbers that are in the range once their fraction is cut off."""
    low = {"minimum": ids.min} if ids.min > 0 else {"exclusiveMinimum": ids.min - 1}
    return low | ({"maximum": ids.max} if ids.max < 0 else {"exclusiveMaximum": ids.max + 1})


def sparse_cell(feature: SparseFeature, rules: FeatureRules) -> Schema:
    bounds = {"minItems": feature.min_length} if feature.min_length else {}
    if feature.max_length is not None and not rules.max_length and rules.out_of_range is not OutOfRange.DROP:
        bounds["maxItems"] = feature.max_length
    one = one_id(id_range(feature), rules)
    ids = array(one, **bounds)
    weights = or_null(array(number("float32"))) if feature.weighted else NULL
    choices = [ids, closed({"values": ids, "weights": weights}, "values")]
    if feature.min_length <= 1 and feature.max_length != 0:
        choices += one["anyOf"]
    return any_of(*choices) if feature.min_length else any_of(*choices, NULL)


def dense_cell(feature: DenseFeature, rules: FeatureRules) -> Schema:
    ranges = ranges_of(feature) or (None,)
    values = {ids: dense_value(feature, ids, rules) for ids in set(ranges)}
    if takes_lists(feature, rules):
        cell = list_cell(feature, rules, [values[ids] for ids in ranges])
    else:
        cell = nested([values[ids] for ids in ranges], feature.shape)
    if rules.length_of is not None:
        return or_null(cell) | {"description": f"Leave it out: it is filled with the length of `{rules.length_of}`."}
    return cell if rules.default is None else any_of(cell, NULL)


def list_cell(feature: DenseFeature, rules: FeatureRules, values: list[Schema]) -> Schema:
    """`values` has a schema for each column. Which one an item lands in depends on the list's length."""
    size, most = max(1, len(values) // max(1, feature.shape[0])), longest(feature, rules)
    choices = [list({repr(value): value for value in values[column::size]}.values()) for column in range(size)]
    item = nested([own[0] if len(own) == 1 else any_of(*own) for own in choices], feature.shape[1:])
    least = feature.width.min if feature.width and not rules.pad else 0
    any_length = rules.keep or most is None or rules.out_of_range is OutOfRange.DROP or rules.aligned_with
    cell = array(item, minItems=least) | ({} if any_length else {"maxItems": most or 0})
    notes = [f"A short list is padded on the {rules.pad} with {rules.pad_id}."] if rules.pad else []
    notes += [f"Of a long one, the {rules.keep} {most} items stay."] if rules.keep else []
    cell |= {"description": " ".join(notes) or "All the rows of a request have the same length."}
    return any_of(cell, item) if least <= 1 and set(feature.shape[1:]) <= {1} else cell


def dense_value(feature: DenseFeature, ids: IdRange | None, rules: FeatureRules) -> Schema:
    kind, valid = feature.array_dtype.kind, overlap(ids, dtype_range(feature.dtype))
    if kind == "f":
        bounded = ids and rules.out_of_range is OutOfRange.REJECT
        value = {"type": "number"} | truncated(valid) if bounded else number(feature.dtype)
    elif kind == "b":
        value = any_of({"type": "boolean"}, integer(*valid))
    else:
        value = one_id(valid, rules) if ids or rules.takes_words or rules.base else integer(*valid)
    if limits := {key: end for key, end in (("minimum", rules.min), ("maximum", rules.max)) if end is not None}:
        value = {"allOf": [value, limits]}
    return value if rules.default is None else any_of(value, NULL)


def nested(values: Sequence[Schema], shape: tuple[int, ...]) -> Schema:
    """Lists of that shape, from a schema for each value in them. A bare value may stand for lists of one."""
    if not shape:
        return values[0]
    size, step = shape[0], max(1, len(values) // max(1, shape[0]))
    parts = [values[start : start + step] for start in range(0, len(values), step)]
    if parts.count(parts[0]) == len(parts):
        items: Schema = {"items": nested(parts[0], shape[1:])}
    else:
        items = {"prefixItems": [nested(part, shape[1:]) for part in parts]}
    lists = {"type": "array", **items, "minItems": size, "maxItems": size}
    return any_of(lists, values[0]) if set(shape) == {1} else lists


def flat_form(features: list[SparseFeature], rules: Rules, **more: Schema) -> Schema:
    # What lies in holes and in a KJT's padding is not checked, so `values` has no range.
    value = integer(-(2**63), 2**63 - 1)
    if any(rules.get(feature.name, NO_RULES).takes_words for feature in features):
        value = any_of(value, {"type": "string"})
    weights = or_null(array({"type": "number"})) if any(feature.weighted for feature in features) else NULL
    fields = {"values": array(value), "lengths": or_null(COUNTS), "offsets": or_null(COUNTS), "weights": weights}
    spans = [{"required": [name], "properties": {name: {"type": "array"}}} for name in ("lengths", "offsets")]
    return closed(fields | more, "values") | any_of(*spans)


def flat_list_form(feature: DenseFeature, rules: FeatureRules) -> Schema:
    form = flat_form([], {}, values=array(dense_value(feature, None, rules)))
    return form | {"properties": {field: form["properties"][field] for field in SPAN_FIELDS}}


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
        entry = array(entry) if size < 0 else array(entry, minItems=size, maxItems=size)
    return array(entry) if output.jagged else entry
