"""Seeded groups of lookups and batches for them, and a way to run the Triton back end on them with no engine."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import fx

from serrate.core.dense import DenseBlocks
from serrate.core.rows import Rows
from serrate.core.signature import DenseFeature, Signature, SparseFeature
from serrate.engine.backends import Ragged
from serrate.engine.backends.eager import DeviceCopies
from serrate.engine.backends.triton.lookups import TritonLookups
from serrate.engine.stage import Stage
from serrate.graph.lookup import Lookup, LookupGroup, Source, lookup
from serrate.graph.program import Program
from serrate.graph.tables.formats import FORMATS
from serrate.graph.tables.matrices import Matrix
from serrate.graph.tables.table import Table, first_rows

LONGEST = 150
DENSE = [("int64", ()), ("int32", (3,)), ("int64", (1,)), ("float32", ()), ("uint8", ()), ("float64", (2, 2))]
HASHED = 2  # the list and the dense feature whose ids may be of any size and sign
SIGNATURE = Signature(
    sparse=tuple(SparseFeature(f"list{at}", 20, weighted=True) for at in range(3)),
    dense=tuple(DenseFeature(f"dense{at}", shape, dtype) for at, (dtype, shape) in enumerate(DENSE)),
    outputs=(),
)


class Variant(NamedTuple):
    """What decides the kernel that is compiled."""

    reads: str  # lists, padded, jagged or columns
    pooling: str
    width: int
    dtype: str = "float32"
    format: str = "exact"
    weights: str = ""  # request or position
    hashed: bool = False

    def __str__(self):
        return "-".join(str("hashed" if each is True else each) for each in self if each)


# Between them they take every branch of the kernel.
VARIANTS = [
    Variant("lists", "sum", 128),
    Variant("lists", "sum", 19, weights="request", hashed=True),
    Variant("lists", "sum", 24, "bfloat16", weights="position"),
    Variant("lists", "mean", 64, "float16"),
    Variant("lists", "max", 1),
    Variant("lists", "sum", 16, format="int4", weights="request"),
    Variant("columns", "mean", 136, format="int8", hashed=True),
    Variant("columns", "none", 7, format="int8"),
    Variant("padded", "none", 32, format="fp16", hashed=True),
    Variant("jagged", "none", 10, "bfloat16", "int4"),
]
# With so many rows before its tables, the numbers' offsets pass 2^31 and, in the last, so do the rows' own.
FAR = [(VARIANTS[3], 1 << 25), (VARIANTS[6], 1 << 24), (Variant("lists", "sum", 1, format="fp16"), 1 << 31)]


def random_variant(rng, widths=(1, 2, 3, 8, 12, 19, 22, 48, 64, 128, 131, 264)):
    reads = str(rng.choice(["lists", "lists", "lists", "columns", "columns", "padded", "jagged"]))
    poolings = {"lists": ["sum", "sum", "mean", "max"], "columns": ["sum", "mean", "max", "none"]}
    pooling, width = str(rng.choice(poolings.get(reads, ["none"]))), int(rng.choice(widths))
    dtype = str(rng.choice(["float32", "float32", "float16", "bfloat16"]))
    held = str(rng.choice(["exact", "exact", "fp16", "int8", "int4"]))
    weights = str(rng.choice(["", "position", "request" if reads == "lists" else ""])) if pooling == "sum" else ""
    return Variant(reads, pooling, width + (held == "int4") * (width % 2), dtype, held, weights, rng.random() < 0.5)


def random_group(rng, variant, prefix=""):
    """A group, and the weights that it reads."""

    def maybe(number):
        return number if rng.random() < 0.5 else None

    def source(feature, column=None):
        return Source(feature, column, int(rng.integers(10)), int(rng.integers(1, 20)) if feature == HASHED else 0)

    features = [HASHED] * variant.hashed + rng.permutation(2).tolist()
    columns = [(at, column) for at, (_, shape) in enumerate(DENSE) for column in range(int(np.prod(shape)))]
    columns = [each for each in columns if each[0] != HASHED]
    lookups, weights = [], {}
    for feature in features[: 1 if variant.reads == "jagged" else 2]:
        name, sources = f"{prefix}table{feature}", [source(feature)]
        if variant.reads == "columns":
            picked = rng.integers(len(columns), size=rng.choice([0, 2, 6]))
            sources = [source(feature, 0), *[source(*columns[at]) for at in picked]]
        weights[name] = torch.from_numpy(rng.normal(size=(30, variant.width))).to(getattr(torch, variant.dtype))
        if variant.pooling == "max" and variant.format in ("exact", "fp16"):
            weights[name][::4, 0] = torch.nan  # torch keeps one only where it is a bag's first
        weights[f"{name}.positions"] = torch.from_numpy(rng.random(LONGEST, np.float32))
        spec = Lookup(Table(name, 30, variant.width, variant.dtype, variant.format), tuple(sources), variant.pooling)
        if variant.pooling != "none":
            positions = f"{name}.positions" if variant.weights == "position" else None
            spec = replace(spec, weighted=bool(variant.weights), position_weights=positions, skipped_row=maybe(12))
        if variant.reads == "padded":
            spec = replace(spec, pad_to=int(rng.integers(1, 5)), pad_row=maybe(int(rng.integers(2))))
        lookups.append(spec)
    return LookupGroup(tuple(lookups)), weights


def random_rows(rng, count, lengths=(0, 0, 1, 1, 2, 5, 9), longest=LONGEST):
    """Its bags lie in any order. Runs of rows share some of them, and one is long."""
    fresh = rng.random((count, 3)) < rng.choice([0.1, 0.6, 1], 3)
    fresh[:1] = True
    order = rng.permutation(fresh.sum())
    index = np.ascontiguousarray(order[fresh.T.cumsum() - 1].reshape(3, count).T)
    features = np.zeros(len(order), np.int64)
    features[index] = np.arange(3)
    lengths = rng.choice(lengths, len(order))
    lengths[:1] = longest
    hashed, ids = (features == HASHED).repeat(lengths), lengths.sum()
    values = np.where(hashed, rng.integers(-(1 << 63), 1 << 63, ids), rng.integers(20, size=ids))
    dense = [(rng.random((count, *shape)) * 19.9).astype(dtype) for dtype, shape in DENSE]
    dense[HASHED] = rng.integers(-(1 << 63), 1 << 63, (count, 1))
    return Rows(values, rng.random(ids, np.float32), lengths, features, index, DenseBlocks.of(dense))


def batches(rng):
    yield from (random_rows(rng, count) for count in (1, 3, 21))
    yield random_rows(rng, 2, lengths=[0], longest=0)
    yield random_rows(rng, 0)


def compiled(groups, weights, device, rows_before=0, signature=SIGNATURE):
    """The back end's kernel for a stage. Its tables start after `rows_before` rows, which are never written."""
    tables = list(dict.fromkeys(each.table for group in groups for each in group.lookups))
    matrices = {}
    for kind in {table.kind for table in tables}:
        held = torch.cat([FORMATS[kind.format].pack(weights[table.name]) for table in tables if table.kind == kind])
        data = torch.empty((rows_before + len(held), held.shape[1]), dtype=held.dtype, device=device)
        data[rows_before:] = held
        matrices[kind] = Matrix(data, kind)
    firsts = {name: rows_before + first for name, first in first_rows(tables).items()}
    backend, graph = TritonLookups(DeviceCopies(torch.device(device)), matrices, firsts), fx.Graph()
    nodes = tuple(graph.call_function(lookup, (group,)) for group in groups)
    assert not any(map(backend.refusal, nodes))
    return backend.compile(Stage(Program(graph, signature, weights, ()), nodes, nodes))


def sent(given, device, id_capacity=4096, skew=0):
    """What a kernel's `read` gave, as its `run` gets it. Whatever is not live is garbage.

    Each tensor starts `skew` elements into its allocation.
    """

    def tensor(each):
        if isinstance(each, Ragged):
            live = np.concatenate([array.view(np.uint8) for array in each.arrays])
            each = np.full(id_capacity if each.capacity is None else each.capacity, -(1 << 61) - 1)
            each.view(np.uint8)[: len(live)] = live
        if not isinstance(each, np.ndarray):
            return each
        return torch.from_numpy(np.pad(each.ravel(), (skew, 0))).to(device)[skew:].view(each.shape)

    return list(map(tensor, given))


def assert_means_the_same(found, group, rows, weights):
    """As the operator, but for the order of a sum and, in a narrow dtype, one rounding."""
    dtype = getattr(torch, group.lookups[0].table.dtype)
    expected = lookup(group, rows, weights) if len(rows) else torch.empty(0, group.width, dtype=dtype)
    assert_close(found, expected)


def assert_close(found, expected):
    step = torch.finfo(expected.dtype).eps
    rtol, atol = max(2 * step, 1e-5), max(step / 8, 1e-4)
    torch.testing.assert_close(found.cpu(), expected, rtol=rtol, atol=atol, equal_nan=True)


def check(variant, rng, device, rows_before=0):
    group, weights = random_group(rng, variant)
    kernel = compiled([group], weights, device, rows_before)
    assert kernel.capturable == (variant.reads != "jagged")
    for rows in batches(rng):
        (found,) = kernel.run(*sent(kernel.read(rows), device, skew=1))
        assert_means_the_same(found, group, rows, weights)
