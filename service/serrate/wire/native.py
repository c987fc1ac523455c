"""The extension's reader. It takes every valid request, and explains no mistake."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import msgspec

from serrate.core import extension
from serrate.core.bounds import ANY_ID, longest, max_length
from serrate.core.dense import DenseBlocks, layout_of
from serrate.core.items.stored import Items
from serrate.core.rows import Ints, Rows
from serrate.core.signature import DenseFeature, SparseFeature
from serrate.core.vocabulary import Vocabulary
from serrate.wire.bind import Binder, Bound
from serrate.wire.document import OPTIONS
from serrate.wire.items import RowItems
from serrate.wire.parse import SMALL_BODY
from serrate.wire.request import Encoding, JoinLimits
from serrate.wire.spec import InputSpec
from serrate.wire.tensors import Tensors
from serrate.wire.values import ValueRules
from serrate.wire.words import SURROGATE

JOINED_OPTIONS = "outputs", "top_k", "rank_by"
_MOST = 2**31  # the extension counts in 32 bits
_ADMITTERS: dict[str, Callable[[InputSpec, int], None]] = {
    "rows": InputSpec.admit_rows,
    "ids": InputSpec.admit_ids,
    "values": InputSpec.admit_values,
    "misplaced": InputSpec.admit_misplaced,
}
_PARSERS = {Encoding.JSON: msgspec.json.decode, Encoding.MSGPACK: msgspec.msgpack.decode}

Found: TypeAlias = tuple[Bound, dict[str, Any]]
"""A request's rows, and the fields that are Python's to read."""


class NativeReader:
    """A method gives None where Python must read the request. It raises only `TooLarge`."""

    def __init__(self, binder: Binder) -> None:
        self._spec = spec = binder.spec
        signature, items, places = spec.signature, spec.items, {name: at for at, name in enumerate(spec.features)}
        self._layout = layout = layout_of([(feature.shape, feature.array_dtype) for feature in signature.dense])
        blocks = [(members, layout.places[members[0]][1] is not None) for members in layout.members]
        self._has_free_widths = bool(signature.free_widths)
        self._reader = extension.native.Reader(
            {
                "features": [_described(binder.values[name], places) for name in places],
                "blocks": [([at], False) for at in range(len(signature.dense))] if signature.free_widths else blocks,
                "kjts": {name: {key: places[f.name] for key, f in kjt.items()} for name, kjt in spec.kjts.items()},
                "tensors": {
                    name: (places[slot.feature.name], slot.part or "")
                    for name, slot in Tensors(signature, spec.rules).inputs.items()
                },
                "options": OPTIONS,
                "items": items and _described_items(items, places),
                "may_retrieve": spec.may_retrieve,
                "ignores_unknown": spec.ignores_unknown,
                "max_depth": min(spec.limits.max_depth, 100),
                "max_ids": min(spec.limits.max_ids, _MOST),
                **{name: min(getattr(spec, name), _MOST) for name in ("most_rows", "most_cells", "most_values")},
            }
        )

    @staticmethod
    def suits(spec: InputSpec) -> bool:
        keys = [key for by_key in spec.kjts.values() for key in by_key]
        return not extension.MISSING and not SURROGATE.search("".join([*spec.features, *spec.kjts, *keys]))

    def read(self, body: bytes, encoding: Encoding) -> Found | None:
        """With the request's `OPTIONS`."""
        found = self._reader.read(body, encoding is Encoding.JSON)
        return self._bound(found, len(body), _PARSERS[encoding])

    def read_group(
        self, bodies: Sequence[bytes], encoding: Encoding, limits: JoinLimits
    ) -> tuple[list[tuple[list[int], Found]], list[tuple[int, Found | None]]]:
        """Joins those that agree in widths, shared features and options, and have no options but `JOINED_OPTIONS`.

        Gives each joined whole with the positions of its bodies, and then the others by position, as `read` would.
        """
        parts, alone = self._reader.read_group(bodies, encoding is Encoding.JSON, JOINED_OPTIONS, *limits)
        joined, parse = [], _PARSERS[encoding]
        for positions, counts, whole in parts:
            found = self._bound(whole, 0, parse, counts if len(counts) > 1 else None)
            assert found
            joined.append((positions, found))
        return joined, alone and [(at, self._bound(own, 0, parse)) for at, own in alone]

    def read_objects(self, document: object) -> Bound | None:
        return (found := self._bound(self._reader.read_objects(document), 0, None)) and found[0]

    def read_tensors(self, body: bytes, json_size: int, retrieves: bool = False) -> Found | None:
        """An Open Inference request, with its fields other than `inputs`."""
        return self._bound(self._reader.read_tensors(body, json_size, retrieves), len(body), msgspec.json.decode)

    def read_message(self, body: bytes, retrieves: bool = False) -> Found | None:
        """A ModelInferRequest. Under "" is the same message without its tensors."""
        return self._bound(self._reader.read_message(body, retrieves), len(body), bytes)

    def suspects(self, document: object) -> Ints | None:
        """The rows that hold every fault, if it can tell."""
        return self._reader.suspects(document)

    def _bound(
        self, found: tuple[Any, ...] | None, size: int, parse: Any, counts: list[int] | None = None
    ) -> Found | None:
        if found is None:
            return None
        if len(found) == 2:  # a count has passed its limit; in a small body, Python may find an earlier mistake
            if size > SMALL_BODY:
                _ADMITTERS[found[0]](self._spec, found[1])
            return None
        values, weights, lengths, features, index, blocks, shared, uses, had_unknown, retrieves, items, rest = found
        if counts and shared:  # such a feature's block comes with a row for each request
            blocks = [block if len(block) == len(index) else block.repeat(counts, 0) for block in blocks]
        dense = DenseBlocks.of(blocks) if self._has_free_widths else DenseBlocks(blocks, self._layout)
        rows = Rows(values, weights, lengths, features, index, dense, shared, requests=counts)
        return Bound(rows, uses, had_unknown, retrieves, items and RowItems(*items)), rest and {
            name: parse(rest[name]) for name in rest
        }


def _described(values: ValueRules, places: dict[str, int]) -> dict[str, Any]:
    """As `service/native/model.h` has a feature."""
    feature, rules = values.feature, values.rules
    kind = "hash" if rules.hash else "vocabulary"
    described: dict[str, Any] = {
        "name": feature.name,
        "dtype": feature.dtype,
        "columns": [
            (bool(ids), *valid, cycle.min, _size(*cycle), hashes.min, _size(*hashes), fallback)
            for ids, valid, cycle, hashes, fallback in values.columns
        ],
        "spelling": rules.hash or ("hexadecimal" if rules.base == 16 else "text" if rules.takes_words else "integer"),
        "policy": rules.out_of_range.value,
        "uses": [(feature.name, rule) for rule in (kind, rules.out_of_range.value, "default", "pad", "max_length")],
        "keep": rules.keep or "",
        "has_limits": rules.min is not None or rules.max is not None,
        **({} if rules.vocabulary is None else _words(rules.vocabulary)),
    }
    if isinstance(feature, SparseFeature):
        most = max_length(feature)
        lengths = feature.min_length, _MOST if most is None else most, rules.max_length or _MOST
        return described | {"weighted": feature.weighted, "lengths": lengths}
    most = longest(feature, rules) if feature.shape else 1
    return described | {
        "shape": feature.shape,
        "lengths": (0, _MOST if most is None else most, _MOST if most is None or not rules.keep else most),
        "width": feature.width and (feature.width.symbol, feature.width.min, feature.width.step),
        "pad": rules.pad or "",
        "pad_id": _number(values, feature, rules.pad_id),
        "default": [_number(values, feature, number) for number in rules.default or ()],
        "limits": [_number(values, feature, limit) for limit in values.limits],
        "length_of": None if rules.length_of is None else places[rules.length_of],
        "aligned_with": places[rules.aligned_with] if rules.aligned_with else None,
    }


def _described_items(items: Items, places: dict[str, int]) -> dict[str, Any]:
    """The extension knows a feature by its place."""
    first, pairs = items.files[0], zip(items.files, items.starts.tolist(), strict=False)
    return {
        "key": places[items.key],
        "stand_in": items.stand_in,
        "sparse": [places[name] for name in first.header.sparse],
        "dense": [(places[name], at) for name, at in zip(first.header.dense, first.record_offsets, strict=True)],
        "alive": items.alive,
        "tables": [table.described() | _words(table.positions) | {"start": start} for table, start in pairs][::-1],
    }


def _words(vocabulary: Vocabulary) -> dict[str, Any]:
    return {"vocabulary": vocabulary.table, "look_up": vocabulary.find_in_any_form}


def _size(least: int, most: int) -> int:
    """0 stands for 2^64."""
    return max(1, most - least + 1) % 2**64


def _number(values: ValueRules, feature: DenseFeature, number: float) -> float:
    """A float, or the 64 bits of an integer. An infinite limit becomes the end of those."""
    if values.is_float:
        return values.held(number) if math.isfinite(number) else number
    least, most = (0, 2**64 - 1) if feature.dtype == "uint64" else ANY_ID
    return int(min(max(number, least), most)) % 2**64
