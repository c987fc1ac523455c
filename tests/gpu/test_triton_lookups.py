"""The Triton lookups against `graph/lookup.py`: with the kernel's twin, under the interpreter, and on a GPU."""

import importlib.util
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import fx

from serrate.core.dense import DenseBlocks
from serrate.core.signature import DenseFeature, Width
from serrate.engine.backends import Ragged
from serrate.engine.backends.triton import lookups
from serrate.engine.cuda_graphs import GraphPool
from serrate.graph.lookup import Lookup, LookupGroup, Source, lookup
from serrate.graph.tables.table import Table
from tests.gpu import lookup_twin
from tests.gpu.lookup_cases import (
    FAR,
    SIGNATURE,
    VARIANTS,
    Variant,
    assert_means_the_same,
    check,
    compiled,
    random_group,
    random_rows,
    random_variant,
    sent,
)

ROOT = Path(__file__).resolve().parents[2]
TRITON = Path(sys.prefix, "triton")  # where `make test-slow` puts it


@pytest.fixture
def twin(monkeypatch):
    monkeypatch.setattr(lookups, "launch", lookup_twin.launch)


def stage_of(rng, variants):
    groups, weights = [], {}
    for at, variant in enumerate(variants):
        group, own = random_group(rng, variant, prefix=str(at))
        groups, weights = [*groups, group], weights | own
    return groups, weights


def test_any_group_of_lookups_gives_what_the_operator_means(twin):
    rng = np.random.default_rng(0)
    for variant in [*VARIANTS, *[random_variant(rng) for _ in range(100)]]:
        check(variant, rng, "cpu")


def test_a_stage_sends_the_batchs_own_arrays_once_and_launches_once_for_each_group(monkeypatch):
    rng, launches = np.random.default_rng(0), []
    monkeypatch.setattr(lookups, "launch", lambda *given: launches.append(lookup_twin.launch(*given)))
    groups, weights = stage_of(rng, [*VARIANTS, Variant("jagged", "none", 4)])
    kernel, rows = compiled(groups, weights, "cpu"), random_rows(rng, 9)
    given = kernel.read(rows)
    arrays = [array for each in given for array in (each.arrays if isinstance(each, Ragged) else [each])]
    own = [rows.values, rows.weights, rows.lengths, rows.index, *rows.dense.blocks]
    assert len({id(array) for array in arrays if np.size(array) > 1}) == sum(np.size(array) > 1 for array in arrays)
    assert {id(array) for array in arrays if np.size(array) > 1} <= set(map(id, own))
    for group, found in zip(groups, kernel.run(*sent(given, "cpu")), strict=True):
        assert_means_the_same(found, group, rows, weights)
    assert len(launches) == len(groups)


@pytest.mark.parametrize("width", [1, 4])
def test_a_feature_of_free_width_does_not_move_the_id_columns(twin, width):
    rng, weights = np.random.default_rng(0), {"a": torch.arange(60.0).view(30, 2)}
    free = DenseFeature("free", (1,), "int64", width=Width("w", 1, 9))
    signature = replace(SIGNATURE, dense=(free, DenseFeature("id", (), "int64")))
    group = LookupGroup((Lookup(Table("a", 30, 2, "float32"), (Source(1, 0),), "none"),))
    rows = replace(random_rows(rng, 3), dense=DenseBlocks.of([np.zeros((3, width), np.int64), np.array([4, 5, 6])]))
    kernel = compiled([group], weights, "cpu", signature=signature)
    assert torch.equal(kernel.run(*sent(kernel.read(rows), "cpu"))[0], weights["a"][4:7])


@pytest.mark.parametrize(("field", "wrong"), [("values", 1000), ("values", -1000), ("index", 1000), ("lengths", 5000)])
def test_the_twin_refuses_a_read_outside_a_tensor(twin, field, wrong):
    rng = np.random.default_rng(0)
    group, weights = random_group(rng, VARIANTS[0])
    kernel, rows = compiled([group], weights, "cpu"), random_rows(rng, 3, lengths=[1])
    getattr(rows, field)[:] = wrong
    with pytest.raises(IndexError):
        kernel.run(*sent(kernel.read(rows), "cpu"))


def test_float64_tables_and_other_operators_are_refused():
    backend, graph = lookups.TritonLookups(None, {}, {}), fx.Graph()
    group = LookupGroup((Lookup(Table("a", 3, 2, "float64"), (Source(0),), "sum"),))
    assert "float64" in backend.refusal(graph.call_function(lookup, (group,)))
    assert backend.refusal(graph.call_function(torch.relu))


def test_a_host_without_triton_is_told_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton.runtime", None)
    assert "imported" in lookups.missing.__wrapped__()


def with_triton(*arguments, **environment):
    if not TRITON.exists() and not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton, which `make test-slow` installs")
    path = os.pathsep.join([str(TRITON), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": path} | environment
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert not done.returncode, done.stdout[-300:] + done.stderr
    return done.stdout


@pytest.mark.slow
def test_a_host_without_a_c_compiler_is_told_so():
    code = f"from {lookups.__name__} import missing; print(missing())"
    assert "no-such-compiler" in with_triton("-c", code, CC="no-such-compiler")


@pytest.mark.slow
def test_under_the_interpreter_the_kernel_matches_the_operator_and_its_twin():
    with_triton("-m", "tests.gpu.with_triton", "interpreted", TRITON_INTERPRET="1")


@pytest.mark.slow
def test_the_kernel_compiles_once_for_any_batch_with_wide_loads_few_registers_and_no_spills(tmp_path):
    capabilities = "75", "80", "89", "90", "100"
    with_triton("-m", "tests.gpu.with_triton", "compiled", *capabilities, TRITON_CACHE_DIR=str(tmp_path))


@pytest.mark.gpu
def test_triton_is_usable_beside_a_gpu():
    assert lookups.missing() is None


@pytest.mark.gpu
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_on_a_gpu_the_kernel_matches_the_operator(gpu, variant):
    rng = np.random.default_rng(0)
    for _ in range(5):
        check(variant, rng, gpu)


@pytest.mark.gpu
@pytest.mark.parametrize(("variant", "rows_before"), FAR, ids=str)
def test_on_a_gpu_a_table_may_lie_past_32_bits(gpu, variant, rows_before):
    check(variant, np.random.default_rng(0), gpu, rows_before)
    torch.get_device_module(gpu).empty_cache()


@pytest.mark.gpu
@torch.inference_mode()
def test_a_captured_stage_replays_on_other_batches_of_its_size(gpu):
    rng = np.random.default_rng(0)
    groups, weights = stage_of(rng, [variant for variant in VARIANTS if variant.reads != "jagged"])
    kernel, pool = compiled(groups, weights, gpu), GraphPool(gpu)
    fixed = sent(kernel.read(random_rows(rng, 100)), gpu)
    kernel.run(*fixed)
    graph, results = pool.capture(lambda: kernel.run(*fixed))
    for rows in [random_rows(rng, 100) for _ in range(3)]:
        for place, fresh in zip(fixed, sent(kernel.read(rows), gpu), strict=True):
            place.copy_(fresh)
        graph.replay()
        for group, found in zip(groups, results, strict=True):
            assert_means_the_same(found, group, rows, weights)
