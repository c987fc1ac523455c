"""Scores, deltas and retrieval with some of a model's tables on the GPU, and the others on the host."""

from dataclasses import replace

import pytest
import torch

from serrate.compiler.load import Outlook, load
from serrate.core.extension import NO_KERNELS
from serrate.core.settings import Settings
from serrate.engine.job import job_for
from serrate.engine.placement import ITEM_VALUES, Claims, Placement
from serrate.errors import LoadError
from tests.engine.retrieval.market import NextItem, Towers
from tests.engine.retrieval.test_exactness import assert_exact
from tests.exports import score
from tests.gpu import kinds
from tests.gpu.dlrm import dlrm
from tests.gpu.test_real_device import assert_near, check, device, has  # noqa: F401

pytestmark = pytest.mark.gpu


def with_room_for(monkeypatch, chosen):
    """`chosen` picks from the sorted names of all that may go on the GPU."""

    def within(self, *_, **__):
        placed.append(replace(self, on_gpu=frozenset(chosen(sorted(each.name for each in self.demands)))))
        return placed[-1]

    placed = []
    monkeypatch.setattr(Placement, "within", within)
    return placed


@pytest.mark.parametrize(
    ("build", "settings", "stage"),
    [
        (dlrm, {}, "triton and native lookup in a CUDA graph"),
        (dlrm, {"native": False, "table_dtype": "fp16", "tolerance": 2e-2}, "triton and eager lookup"),
        (kinds.bags, {}, "native lookup"),
        (kinds.shared_tower, {}, "native lookup"),
    ],
)
def test_every_level_gives_eager_scores(tmp_path, device, monkeypatch, build, settings, stage):  # noqa: F811
    if NO_KERNELS and "native" in stage:
        pytest.skip(NO_KERNELS)
    with_room_for(monkeypatch, lambda names: names[1::2])
    stages = check(tmp_path, device, build, **settings)
    assert (has(stages, stage), has(stages, "triton")) == (True, True)


@pytest.mark.parametrize(
    ("kind", "on_gpu"),
    [(Towers, ["items.weight", ITEM_VALUES]), (Towers, ["history.weight", "tags.weight"]), (NextItem, [])],
)
def test_retrieval_follows_deltas_and_item_changes(tmp_path, monkeypatch, kind, on_gpu):
    placed = with_room_for(monkeypatch, lambda _: on_gpu)
    assert_exact(kind(), kind().export(tmp_path / "model.pt2"), tmp_path / "version", 1, 3, device="cuda")
    assert ITEM_VALUES in {each.name for each in placed[0].demands}


def test_layers_that_fit_only_without_the_old_version_wait_on_the_cpu(tmp_path, device, monkeypatch):  # noqa: F811
    kind, free = dlrm(), 256_000_100
    job = job_for(kind.save(tmp_path / "model.pt2"), Settings(**device))
    api = torch.get_device_module(load(job).opened.device)
    monkeypatch.setattr(api, "mem_get_info", lambda _: (free, 16 << 30))
    with pytest.raises(LoadError, match="has room for 100 B"):
        load(job)
    waiting = load(job, outlook=Outlook(claims=Claims(has_company=True)))
    assert (waiting.report.device, waiting.can_improve(Claims())) == ("cpu", False)
    assert "leave room for its layers" in waiting.report.warnings[-1]
    free = 8 << 30
    moved = load(job, outlook=Outlook(replaces=waiting.opened.placement))
    assert (moved.report.device != "cpu", moved.report.tables_on_host, moved.can_improve(Claims())) == (True, (), False)
    body, expected = kind.request(5, 0)
    for served in (waiting, moved):
        assert_near(score(served, body)[0]["output"], expected)
