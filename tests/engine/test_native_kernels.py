"""The native kernels, in each instruction set: layers against torch, and lookups against `ir/lookup.py`."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

from serrate.core import extension
from serrate.core.dense import DenseBlocks
from serrate.core.rows import Rows
from serrate.engine.backends.native.lookups import NativeLookups
from serrate.engine.backends.native.operators import RULES
from serrate.engine.backends.native.steps import StepWriter
from serrate.graph.lookup import Lookup, LookupGroup, Source, lookup
from serrate.graph.nodes import aten
from serrate.graph.private import parameters
from serrate.graph.tables.formats import FORMATS
from serrate.graph.tables.matrices import Matrix
from serrate.graph.tables.table import Table, first_rows

SIZES = [1, 2, 3, 5, 8, 13, 16, 31, 48, 64, 65, 131, 200]
EDGES = [0.0, -0.0, 1e-30, -1e-6, 0.3, -0.62, 0.63, 1, -1, 9, -20, 88, 89, -87, -100, -105, 1e30, -1e30]
NOT_FINITE = [math.inf, -math.inf, math.nan]


@pytest.fixture(params=[8, 16], ids=["AVX2", "AVX-512"], autouse=True)
def lanes(request):
    if not extension.native.use_lanes(request.param):
        pytest.skip("this processor lacks them")
    yield
    extension.native.use_lanes(16)


def run(write, *inputs):
    """`write` takes a writer and the inputs' places."""
    writer = StepWriter()
    places = [writer.input((1, *x.shape[1:]), at) for at, x in enumerate(inputs)]
    return torch.from_numpy(writer.finish([write(writer, *places)])(*[x.numpy() for x in inputs])[0])


def assert_as_torch(target, inputs, *rest, atol=1e-5):
    defaults = [each.default for each in parameters(target)[len(inputs) + len(rest) :]]
    expected = target(*inputs, *rest).float()
    found = run(lambda *given: RULES[target](*given, *rest, *defaults), *inputs).reshape(expected.shape)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=atol, equal_nan=True)


def normal(rng, *shape):
    return torch.from_numpy(rng.normal(size=shape).astype(np.float32))


@pytest.mark.parametrize(
    "name",
    [
        "abs",
        "sqrt",
        "rsqrt",
        "exp",
        "log",
        "log1p",
        "sigmoid",
        "tanh",
        "relu",
        "leaky_relu",
        "silu",
        "neg",
        "reciprocal",
        "square",
        "hardtanh",
    ],
)
def test_a_function_of_one_number_is_torchs_at_every_size_of_number(name):
    x = torch.cat([torch.tensor(EDGES + NOT_FINITE), torch.linspace(-30, 30, 1000)])[None]
    assert_as_torch(getattr(aten, name).default, [x], atol=1e-37)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_is_torchs(approximate):
    x = torch.cat([torch.tensor([*EDGES, math.nan]), torch.linspace(-9, 9, 1000)])[None]
    found = run(lambda *given: RULES[aten.gelu.default](*given, approximate), x)
    torch.testing.assert_close(found, functional.gelu(x, approximate=approximate), rtol=1e-5, atol=2e-6, equal_nan=True)


@pytest.mark.parametrize(
    "name", ["add", "sub", "rsub", "mul", "div", "maximum", "minimum", "eq", "ne", "lt", "le", "gt", "ge"]
)
def test_a_function_of_two_numbers_is_torchs_however_they_broadcast(name):
    rng, numbers = np.random.default_rng(0), torch.tensor(EDGES + NOT_FINITE)
    target = getattr(getattr(aten, name), "default" if name.endswith("imum") else "Tensor")
    assert_as_torch(target, [numbers[None, :, None], numbers[None, None]], atol=0)
    for _ in range(10):
        shape = rng.choice(SIZES[:8], 3)
        assert_as_torch(target, [normal(rng, 3, *np.where(rng.random(3) < 0.4, 1, shape)) for _ in range(2)])


@pytest.mark.parametrize("target", [aten.softmax.int, aten._safe_softmax.default])
@pytest.mark.parametrize("length", SIZES)
def test_softmax_is_torchs_where_lines_are_masked_or_not_finite(target, length):
    x = normal(np.random.default_rng(0), 3, 11, length) * 30 - 300
    x[0, 0], x[0, 1, ::2], x[0, 2, -1], x[0, 3, 0], x[0, 4], x[0, 5] = (
        -math.inf,
        -math.inf,
        math.nan,
        math.inf,
        -1e30,
        -math.inf,
    )
    x[0, 5, 0] = math.nan
    for dim in (1, 2):
        assert_as_torch(target, [x], dim)


def test_attention_gives_zeros_where_every_position_is_masked():
    rng, mask = np.random.default_rng(0), torch.zeros(3, 1, 1, 7)
    mask[0], mask[1, ..., 3:] = -math.inf, -math.inf
    inputs, attention = [normal(rng, 3, 2, 7, 8) for _ in range(3)], aten.scaled_dot_product_attention.default
    assert_as_torch(attention, [*inputs, mask])
    assert_as_torch(attention, inputs, None, 0.0, True)


def test_sums_and_norms_of_any_shape_are_torchs():
    rng = np.random.default_rng(0)
    for _ in range(25):
        x, dims = normal(rng, 3, *rng.choice(SIZES[:9], 3)), rng.permutation([1, 2, -1])[: rng.integers(1, 4)].tolist()
        assert_as_torch(aten.sum.dim_IntList, [x], dims, atol=1e-3)
        assert_as_torch(aten.mean.dim, [x], dims)
        assert_as_torch(aten.linalg_vector_norm.default, [x], 2, dims)
        assert_as_torch(aten.layer_norm.default, [x], x.shape[2:], *normal(rng, 2, *x.shape[2:]), atol=1e-3)
        assert_as_torch(aten.rms_norm.default, [x], x.shape[3:])
        assert_as_torch(aten.prelu.default, [x], normal(rng, x.shape[1]))


def test_any_part_of_a_product_within_a_row_is_right():
    rng = np.random.default_rng(0)
    for _ in range(80):
        m, k, n = rng.choice(SIZES[:11], 3)
        a, b = normal(rng, 3, rng.choice([1, 2]), m, k), normal(rng, 3, rng.choice([1, 2]), k, n)
        a[0, 0, 0, 0], b[0, 0, 0, 0] = 0, math.inf
        flips, part = rng.random(2) < 0.5, (..., slice(rng.integers(m), None), slice(None, None, rng.integers(1, 3)))

        def write(writer, *given, flips=flips, part=part):
            return writer.matmul(*[x.swapaxes(2, 3) if flip else x for x, flip in zip(given, flips, strict=True)])[part]

        found = run(write, *[x.mT if flip else x for x, flip in zip((a, b), flips, strict=True)])
        torch.testing.assert_close(
            found, (a[..., None] * b[:, :, None]).sum(3)[part], rtol=1e-4, atol=1e-4, equal_nan=True
        )


@pytest.mark.parametrize("equation", ["bnhd,bmhd->bhnm", "bhnm,bmhd->bnhd", "bij,bjk->bki", "bi,bj->bij", "bij,bij->b"])
def test_an_einsum_of_two_is_torchs(equation):
    rng = np.random.default_rng(0)
    inputs = [normal(rng, *[ord(name) % 7 + 2 for name in term]) for term in equation.split("->")[0].split(",")]
    found = run(lambda writer, *given: RULES[aten.einsum.default](writer, equation, given, None), *inputs)
    torch.testing.assert_close(found, torch.einsum(equation, *inputs))


def test_tensordot_with_a_weight_is_torchs():
    rng = np.random.default_rng(0)
    assert_as_torch(aten.tensordot.default, [normal(rng, 3, 4, 5)], normal(rng, 5, 6), [-1], [0])
    assert_as_torch(aten.tensordot.default, [normal(rng, 3, 4, 5)], normal(rng, 5, 2, 4), [1, 2], [2, 0])


@pytest.mark.parametrize("zeros", [0.0, 0.6, 1.0])
def test_a_linear_layer_of_any_shape_is_right_and_keeps_nan(zeros):
    rng = np.random.default_rng(0)
    for _ in range(80):
        rows, inputs, outputs = rng.choice(SIZES, 3)
        x, weight, bias = (
            normal(rng, rows, rng.choice([1, 3]), inputs),
            normal(rng, outputs, inputs),
            normal(rng, outputs),
        )
        x[rng.random(x.shape) < zeros] = 0
        x[-1, -1, -1] = rng.choice([0, *NOT_FINITE])
        found = run(lambda writer, x, weight=weight, bias=bias: writer.linear(x, weight, bias, True), x)
        torch.testing.assert_close(found, (x @ weight.T + bias).relu(), rtol=1e-4, atol=1e-4, equal_nan=True)


def test_a_sum_of_products_is_torchs_however_the_factors_broadcast():
    rng = np.random.default_rng(0)
    for _ in range(40):
        shape, dims = rng.choice(SIZES[:9], 3), rng.permutation([1, 2, 3])[: rng.integers(1, 3)].tolist()
        a, b, c = (normal(rng, 3, *np.where(rng.random(3) < 0.3, 1, shape)) for _ in range(3))
        found = run(lambda writer, a, b, dims=dims: writer.sum(writer.apply("mul", a, b), dims), a, b)
        torch.testing.assert_close(found, (a * b).sum(dims, keepdim=True), rtol=1e-4, atol=1e-4)
        found = run(lambda writer, a, b, c: writer.apply("add", c, writer.apply("mul", a, b)[..., ::-1]), a, b, c)
        torch.testing.assert_close(found, c + (a * b).flip(-1))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("candidates", [1, 20])
def test_a_layer_over_a_history_and_its_product_with_a_candidate_is_torchs(order, candidates):
    rng = np.random.default_rng(0)
    history, candidate, weight, bias = (normal(rng, *x) for x in ((5, 20, 6), (5, candidates, 6), (9, 12), (9,)))

    def write(writer, history, candidate):
        joined = np.concatenate([history, writer.apply("mul", candidate, history)][::order], -1)
        return writer.linear(joined, weight, bias, True)

    expected = functional.linear(torch.cat([history, candidate * history][::order], -1), weight, bias).relu()
    torch.testing.assert_close(run(write, history, candidate), expected)


def test_a_softmax_keeps_shares_that_are_subnormal():
    x = torch.tensor([[0.0, -80, -90, -95]])
    found = run(lambda writer, x: writer.softmax(x), x)
    torch.testing.assert_close(found.log(), x, rtol=1e-3, atol=0)


def random_group(rng, tables):
    """Lookups of one kind, of which each reads a list of its own or some of the columns of `random_rows`."""
    pooling, lists = str(rng.choice(["sum", "mean", "max", "none"])), rng.random() < 0.6
    weighted = lists and pooling == "sum" and rng.random() < 0.6
    pad_to = int(rng.integers(1, 9)) if lists and pooling == "none" and rng.random() < 0.7 else None

    def maybe(number):
        return number if rng.random() < 0.5 else None

    def source(feature, column):
        hashed = feature == 2  # its ids are of any size and sign
        return Source(feature, column, int(rng.integers(10)), int(rng.integers(1, 20)) if hashed else 0)

    def one(feature, table):
        columns = [(int(at), int(rng.integers(3 if at == 1 else 1))) for at in rng.integers(5, size=rng.integers(1, 5))]
        sources = [source(feature, None)] if lists else [source(*column) for column in columns]
        positions, skipped = maybe("positions") if weighted else None, None if pooling == "none" else maybe(12)
        return Lookup(table, tuple(sources), pooling, weighted, positions, skipped, pad_to, pad_to and maybe(0))

    lookups = [one(int(feature), table) for feature, table in zip(rng.permutation(3), tables, strict=False)]
    return LookupGroup(tuple(lookups[-1:] if lookups[0].jagged else lookups))


def random_rows(rng, count):
    features = np.concatenate([np.arange(3), rng.integers(3, size=2 * count)])
    lengths = rng.choice([0, 1, 2, 7, 2500], len(features), p=[0.3, 0.3, 0.2, 0.19, 0.01])
    hashed, ids = (features == 2).repeat(lengths), lengths.sum()
    values = np.where(hashed, rng.integers(-(1 << 62), 1 << 62, ids), rng.integers(20, size=ids))
    index = np.stack([rng.choice(np.flatnonzero(features == feature), count) for feature in range(3)], 1)
    dtypes = rng.choice(["int64", "int32", "uint8", "float32", "float64"], 5)
    dense = [(rng.random((count, 3) if at == 1 else count) * 20).astype(dtype) for at, dtype in enumerate(dtypes)]
    dense[2] = rng.integers(-(1 << 62), 1 << 62, (count, 1))
    return Rows(values, rng.random(ids, np.float32), lengths, features, index, DenseBlocks.of(dense))


def pooling_of(group, tables, weights, threads=1):
    kind = tables[0].kind
    matrix = Matrix(torch.cat([FORMATS[kind.format].pack(weights[table.name]) for table in tables]), kind)
    return NativeLookups({kind: matrix}, first_rows(tables), threads).pooling(group, weights)


@pytest.mark.parametrize(
    ("dtype", "held"),
    [
        ("float32", "exact"),
        ("float16", "exact"),
        ("bfloat16", "exact"),
        ("float32", "fp16"),
        ("float32", "int8"),
        ("float32", "int4"),
    ],
)
def test_any_group_of_lookups_gives_what_the_operator_means(dtype, held):
    rng = np.random.default_rng(0)
    for _ in range(80):
        width = int(rng.choice([2, 8, 16, 22, 48, 64, 128, 254, 384] + [1, 19] * (held != "int4")))
        tables = [Table(name, 30, width, dtype, held) for name in "ab"]
        weights = {name: normal(rng, 30, width).to(getattr(torch, dtype)) for name in "ab"}
        weights["positions"] = normal(rng, 2500)
        group, rows = random_group(rng, tables), random_rows(rng, int(rng.choice([1, 2, 30])))
        wide = LookupGroup(tuple(replace(each, table=replace(each.table, dtype="float64")) for each in group.lookups))
        expected, pool = lookup(wide, rows, weights).numpy(), pooling_of(group, tables, weights)
        into = np.full(expected.shape, np.nan, np.float32)
        assert pool(rows, into) is into
        np.testing.assert_array_equal(pool(rows), into)
        np.testing.assert_allclose(into, expected, rtol=1e-4, atol=1e-3 if rows.lengths.max() > 100 else 1e-5)


def test_threads_that_share_a_batch_give_what_one_gives_and_pass_its_errors_on():
    rng, tables = np.random.default_rng(0), [Table(name, 30, 256, "float32") for name in "ab"]
    weights = {"a": normal(rng, 30, 256), "b": normal(rng, 30, 256), "positions": normal(rng, 2500)}
    cases = [(random_group(rng, tables), random_rows(rng, int(rng.choice([3, 1100, 2500])))) for _ in range(24)]

    def compare(group, rows):
        rows = replace(rows, lengths=rows.lengths.clip(max=7)) if group.lookups[0].jagged else rows
        rows = replace(rows, values=rows.values % 20)
        one, many = (pooling_of(group, tables, weights, threads)(rows) for threads in (1, 9))
        np.testing.assert_array_equal(one, many)

    with ThreadPoolExecutor(3) as models:
        list(models.map(compare, *zip(*cases, strict=True)))
    assert [name.read_text() for name in Path("/proc/self/task").glob("*/comm")].count("serrate-crew\n") >= 8
    pool = pooling_of(LookupGroup((Lookup(tables[0], (Source(0),), "sum"),)), tables, weights, 4)
    ids = np.where(np.arange(4000) == 3000, 30, 1)
    with pytest.raises(IndexError, match="outside its table"):
        pool(Rows(ids, None, np.ones(4000, int), np.zeros(4000, int), np.arange(4000)[:, None], DenseBlocks.of(())))


@pytest.mark.parametrize(
    ("values", "lengths", "index"), [([3], [1], 0), ([-1], [1], 0), ([0], [2], 0), ([0], [-1], 0), ([0], [1], 1)]
)
def test_a_lookup_never_reads_outside_its_arrays(values, lengths, index):
    table = Table("a", 3, 2, "float32")
    pool = pooling_of(LookupGroup((Lookup(table, (Source(0),), "sum"),)), [table], {"a": torch.ones(3, 2)})
    with pytest.raises(IndexError):
        pool(Rows(np.array(values), None, np.array(lengths), np.array([0]), np.array([[index]]), DenseBlocks.of(())))


@pytest.mark.parametrize("into", [np.zeros(3, np.float32), np.zeros(2), np.zeros(4, np.float32)[::2]])
def test_a_lookup_writes_only_into_a_buffer_that_fits(into):
    table = Table("a", 3, 2, "float32")
    pool = pooling_of(LookupGroup((Lookup(table, (Source(0),), "sum"),)), [table], {"a": torch.ones(3, 2)})
    with pytest.raises(ValueError, match="buffer"):
        pool(Rows(np.array([1]), None, np.array([1]), np.array([0]), np.array([[0]]), DenseBlocks.of(())), into)
