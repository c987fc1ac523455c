"""The nesting of a call's arguments and results, read without TorchRec or any other library's types."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from serrate.graph.pt2.schema import NamedTuple

T = TypeVar("T")
Kind = Literal["tensor", "kjt", "jagged", "keyed"]
_KINDS: dict[str, Kind] = {"KeyedJaggedTensor": "kjt", "JaggedTensor": "jagged", "KeyedTensor": "keyed"}
_PARTS = ("values", "weights", "lengths", "offsets", "strides", "inverse")


@dataclass(frozen=True)
class Member(Generic[T]):
    """A tensor, or one of TorchRec's types, somewhere in a nest of tuples, lists, dicts and dataclasses."""

    path: tuple[str | int, ...]
    kind: Kind
    parts: dict[str, T]
    """Its leaves that are not None, by the names in `_PARTS`. A plain tensor has only `values`."""
    keys: tuple[str, ...] = ()
    widths: tuple[int, ...] = ()


def members(spec: str, leaves: list[T | None], tuples: Mapping[str, NamedTuple]) -> list[Member[T]]:
    """Match a serialized tree spec with its flat `leaves`."""
    return list(_walk(json.loads(spec)[1], (), iter(leaves), tuples))


def _walk(
    spec: dict[str, Any], path: tuple[str | int, ...], leaves: Iterator[T | None], tuples: Mapping[str, NamedTuple]
) -> Iterator[Member[T]]:
    name, children = spec["type"], spec["children_spec"]
    kind = "tensor" if name is None else _KINDS.get(name.rpartition(".")[2])
    if kind is None:
        for label, child in zip(_labels(spec, tuples), children, strict=True):
            yield from _walk(child, (*path, label), leaves, tuples)
        return
    parts = {part: leaf for part in _PARTS[: len(children) or 1] if (leaf := next(leaves)) is not None}
    if "values" in parts:
        context = json.loads(spec["context"]) if kind in ("kjt", "keyed") else []
        keys, widths = context if kind == "keyed" else (context, [])
        yield Member(path, kind, parts, tuple(keys), tuple(widths))


def _labels(spec: dict[str, Any], tuples: Mapping[str, NamedTuple]) -> list[Any]:
    """A container's keys or field names where it has them, and otherwise positions."""
    context, count = spec["context"], len(spec["children_spec"])
    if spec["type"] == "collections.namedtuple":
        context = tuples[context].field_names if context in tuples else None
    elif isinstance(context, str):
        context = json.loads(context)
    if isinstance(context, dict):
        context = context.get("dict_context")  # a defaultdict
    if isinstance(context, list) and context and isinstance(context[0], list):
        context = context[0]  # a dataclass: its fields, then those that are None
    named = isinstance(context, list) and len(context) == count
    return [str(label) for label in context] if named else list(range(count))
