"""The msgspec types of the common spellings, generated from a `Signature`.

Fields stand in the model's order, sparse then dense, so that `astuple` gives a row or the columns in one step.
"""

import operator
from functools import reduce
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, defstruct

from serrate.signature import DenseFeature, Signature, SparseFeature
from serrate.wire.numbers import INTEGER_NAMES, PACKED_DTYPES
from serrate.wire.request import Encoding, Limits

ABSENT = ()
"""A field that was left out. It reads as an empty list, yet equals nothing that a body can hold."""


class Weighted(Struct, forbid_unknown_fields=True, gc=False):
    values: list[int]
    weights: list[float]


class Never:
    """The type of a field that must not be given: msgspec can make it from nothing in a body."""


def list_of(item: Any, **bounds: Any) -> Any:
    listed = list.__class_getitem__(item)
    return Annotated[listed, Meta(**bounds)] if bounds else listed


def one_of(*choices: Any) -> Any:
    return reduce(operator.or_, choices)


def features(signature: Signature, sparse: list[Any], dense: list[Any]) -> Any:
    """A struct with a field per feature. Raises `ValueError` on a name that msgspec can't match."""
    names = [feature.name for feature in signature.sparse] + [feature.name for feature in signature.dense]
    fields = [(f"f{i}", kind, ABSENT) for i, kind in enumerate(sparse + dense)]
    rename = {f"f{i}": name for i, name in enumerate(names)}
    return defstruct("Features", fields, rename=rename, forbid_unknown_fields=True, gc=False)


def record(name: str, **fields: Any) -> Any:
    """A struct whose fields are None where they are left out."""
    return defstruct(name, [(key, kind, None) for key, kind in fields.items()], forbid_unknown_fields=True, gc=False)


def sparse_cell(feature: SparseFeature) -> Any:
    return int | list[int] | Weighted | None if feature.weighted else int | list[int] | None


def dense_cell(feature: DenseFeature) -> Any:
    cell = {"f": float, "b": bool}.get(feature.array_dtype.kind, int)
    for depth, size in enumerate(reversed(feature.shape)):
        listed = list_of(cell, min_length=size, max_length=size)
        cell = one_of(listed, cell) if size == 1 and depth == 0 else listed
    return cell


def loose_row(signature: Signature) -> Any:
    """A row as a dict, whose cost follows the features that it has rather than those that it lacks."""
    cell = int | float | list[int | float | list[Any]] | None
    return dict.__class_getitem__((str, one_of(cell, Weighted) if signature.weighted else cell))


def dense_columns(signature: Signature) -> Any:
    """Checks the dense values of loose rows, given as a list per feature."""
    fields = [(f"f{i}", list_of(dense_cell(feature))) for i, feature in enumerate(signature.dense)]
    return defstruct("DenseColumns", fields, array_like=True)


def envelope(signature: Signature, limits: Limits, encoding: Encoding, loose_rows: bool) -> Any:
    def packed(dtypes: tuple[str, ...]) -> Any:
        fields: list[Any] = [("dtype", Literal[dtypes]), ("data", bytes), ("shape", list[int], None)]
        return defstruct("Packed", fields, forbid_unknown_fields=True, gc=False)

    integers: Any = list[int]
    floats: Any = list[float]
    sparse_cells = [sparse_cell(feature) for feature in signature.sparse]
    dense_cells = [dense_cell(feature) for feature in signature.dense]
    dense = [list_of(cell) for cell in dense_cells]
    # A union holds only one struct, so the same one is both a flat form and a packed column.
    packed_fields: dict[str, Any] = dict.fromkeys(("dtype", "data", "shape"), Never)
    if encoding is Encoding.MSGPACK:
        numbers = packed(tuple(PACKED_DTYPES))
        integers, floats = one_of(integers, packed(INTEGER_NAMES)), one_of(floats, numbers)
        dense = [one_of(column, numbers) for column in dense]
        packed_fields = {"dtype": Literal[INTEGER_NAMES], "data": bytes, "shape": list[int]}
    flat = record("Flat", values=integers, lengths=integers, offsets=integers, weights=floats, **packed_fields)
    row = features(signature, sparse_cells, dense_cells)
    return record(
        "Envelope",
        instances=list_of(loose_row(signature) if loose_rows else row, max_length=limits.max_rows),
        inputs=features(signature, [one_of(list_of(cell), flat) for cell in sparse_cells], dense),
        shared=row,
        rows=int,
        outputs=list[str],
        packed=bool,
    )
