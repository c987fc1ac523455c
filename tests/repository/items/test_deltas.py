"""Deltas, as a restart applies them."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import serrate
from serrate.core.settings import Settings
from serrate.graph.tables.formats import FORMATS
from serrate.serving.local import Predictor, open_local
from serrate.serving.opening import open_here
from tests import exports
from tests.exports import assert_close
from tests.repository.following import Following
from tests.repository.items import shop
from tests.repository.items.shop import ITEMS, USER, eager

KEYS = [item["item"] for item in ITEMS]
ROWS = torch.randn(2, 16, generator=torch.Generator().manual_seed(1))
DELTA = {
    "items.weight": ([3, 6], ROWS),
    "tags.weight": ([8], ROWS[:1]),
    "history.weight": (torch.tensor([2]), ROWS[1:]),
}


def updated(table_dtype="exact"):
    module = shop.model().requires_grad_(False)
    for name, (ids, rows) in DELTA.items():
        (weight := module.get_parameter(name))[ids] = rows
        weight.copy_(FORMATS[table_dtype].as_held(weight))
    return module


def assert_follows_a_delta(archive, folder, tolerance=1e-5, **options):
    def assert_scores(predictor, expected):
        assert_close(predictor.predict(shared=USER, inputs={"item": KEYS})["dot"], expected, tolerance)
        found = predictor.predict(shared=USER, items="all", top_k=len(KEYS), outputs=["dot"])
        assert_close(found["dot"], expected[list(map(KEYS.index, found["items"]))], tolerance)

    archive, settings = shop.write_shop(archive, folder), Settings(**options)
    predictor = Following(archive, settings)
    for number, delta in enumerate([{"items.weight": ([3, 9], ROWS.flip(0))}, DELTA]):
        serrate.export_delta(folder / f"deltas/{number}.safetensors", delta)
        predictor.rebuild()
    (folder / "deltas/0.safetensors").unlink()  # so row 9 is as it was exported again
    predictor.rebuild()
    expected = eager(module=updated(options.get("table_dtype", "exact")))["dot"]
    assert_scores(predictor, expected)
    assert_scores(Predictor(open_local(archive, settings)), expected)


@pytest.mark.parametrize(
    "options",
    [
        *({"backend": name} for name in ("eager", "native", "onnx")),
        *({"table_dtype": name} for name in ("int8", "int4")),
        {"table_dtype": "fp16", "tolerance": 1e-2},
    ],
    ids=str,
)
def test_deltas_reach_every_route_and_the_items_values_and_leave_the_cache_alone(archive, tmp_path, options):
    assert_follows_a_delta(archive, tmp_path / "with", device="cpu", **options)
    if "backend" in options:
        plain = open_local(shop.write_shop(archive, tmp_path / "without"), Settings(device="cpu", **options))
        assert_close(Predictor(plain).predict(shared=USER, inputs={"item": KEYS})["dot"], eager()["dot"])


@pytest.mark.gpu
@pytest.mark.parametrize("tables_on_host", [False, True])
def test_deltas_reach_a_gpu(archive, tmp_path, tables_on_host):
    assert_follows_a_delta(archive, tmp_path, device="cuda", tables_on_host=tables_on_host, batch_rows=64)


def test_a_model_can_be_tuned_again_after_a_delta(archive, tmp_path):
    archive = shop.write_shop(archive, tmp_path)
    serrate.export_delta(tmp_path / "deltas/1.safetensors", {"items.weight": (np.arange(50), np.ones((50, 16)))})
    opened = open_here(archive, Settings(device="cpu")).loaded.opened
    assert opened.tuned().routes


@pytest.mark.parametrize(
    ("delta", "cause"),
    [
        ({"item.weight": ([0], ROWS[:1])}, "no table 'item.weight'; did you mean 'items.weight'"),
        ({"items.weight": ([0], ROWS[:1, :3])}, "has width 16, and these rows have 3"),
        ({"tags.weight": ([9], ROWS[:1])}, "rows 0 to 8, and no row 9"),
        ({"tags.weight": ([0], ROWS[:1].double() * 1e300)}, "beyond its range"),
    ],
)
def test_a_delta_that_does_not_fit_names_the_cause(load, archive, tmp_path, delta, cause):
    serrate.export_delta(tmp_path / "deltas/1.safetensors", delta, base=archive)
    with pytest.raises(serrate.LoadError, match=cause):
        load()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-4], "cut short"),
        (lambda data: data[:-16] + bytes(16), "checksum"),
        (lambda _: b"", "cut short"),
    ],
)
def test_a_damaged_delta_names_the_cause(load, archive, tmp_path, damage, cause):
    path = serrate.export_delta(tmp_path / "deltas/1.safetensors", DELTA, base=archive)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(serrate.LoadError, match=cause):
        load()


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (([1, 1], ROWS), "given twice"),
        (([-1, 1], ROWS), "no row -1"),
        (([1], ROWS), "needs integer ids"),
        (([0.5, 1], ROWS), "needs integer ids"),
        (([4, 5], ROWS * math.nan), "row 4 of table 'a' holds NaN"),
    ],
)
def test_what_no_model_would_take_is_not_written(archive, tmp_path, rows, cause):
    with pytest.raises(serrate.ExportError, match=cause):
        serrate.export_delta(tmp_path / "delta", {"a": rows}, base=archive)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("forward", "options", "cause"),
    [
        (lambda m, a: (m.table(a) @ m.table.weight.T).softmax(1) @ m.table.weight, {}, "also reads it other"),
        (lambda m, a: m.table(a) + m.table.weight[0], {}, "also reads it other"),
        (lambda m, a: m.table(a) + m.table(torch.tensor([1])), {}, "also reads it other"),
        (lambda m, a: m.head(m.table(a)).amax(1), {}, "tied to the weight|also reads it other"),
        (lambda m, a: m.table(a), {"max_norm": 1.0}, "max_norm"),
    ],
)
def test_a_table_that_more_than_lookups_depend_on_takes_no_delta(tmp_path, forward, options, cause):
    module = exports.Model(forward, table=nn.Embedding(5, 16, **options), head=nn.Linear(16, 5))
    module.head.weight = module.table.weight if "tied" in cause else module.head.weight
    archive = exports.save(tmp_path / "a.pt2", module, {"a": torch.arange(3)})
    (table,) = open_here(archive, Settings(device="cpu")).info.report.tables
    serrate.export_delta(tmp_path / "a.deltas/1.safetensors", {table.name: ([0, 1], ROWS)})
    with pytest.raises(serrate.LoadError, match=cause):
        serrate.load(archive, device="cpu")
