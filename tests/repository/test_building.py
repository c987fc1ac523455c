"""Revisions as `serrate.load` builds them: their names, their rules, and the deltas that they take."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import serrate
from serrate.core.cache.cache import Cache, cache_dir_of
from serrate.core.settings import Settings
from serrate.repository.mapping import map_config
from serrate.repository.steps import build_here
from tests import exports
from tests.repository.following import Following
from tests.repository.ramps import EXAMPLE, ITEMS, VOCABULARY, archive, delta, items, put, ramp

STORED = Path(__file__).parents[1] / "public/stored/shop"
SETTINGS = Settings(device="cpu")


def built(folder, files=None):
    return build_here(put(folder, files or {}) / "model.pt2", SETTINGS, Cache(cache_dir_of(SETTINGS)))


def score(folder, item):
    with serrate.load(folder / "model.pt2", device="cpu") as model:
        return model.predict(inputs={"item": [item]})["output"].item()


def test_a_revision_is_named_by_its_content_and_by_nothing_else(tmp_path):
    files = {
        "model.pt2": archive(),
        "model.toml": VOCABULARY + ITEMS,
        "ids.txt": "5\n6\n",
        "items.parquet": items(item=[5], tags=[[1]]),
        "deltas/1": delta({1: 7}),
    }
    edits = {
        "model.toml": VOCABULARY + 'out_of_range = "fallback"\n' + ITEMS,
        "ids.txt": "6\n5\n",
        "items.parquet": items(item=[5], tags=[[2]]),
        "deltas/1": delta({1: 8}),
        "model.pt2": archive(2.0),
    }
    first = built(tmp_path / "a", files).id
    assert built(tmp_path / "b", files | {"model.pt2": archive().read_bytes(), "README": ""}).id == first
    others = {built(tmp_path / str(at), files | dict([edit])).id for at, edit in enumerate(edits.items())}
    assert len(others - {first}) == len(edits)


def test_versions_share_a_vocabulary_which_travels_as_its_place(tmp_path):
    files = {"model.pt2": archive(), "model.toml": VOCABULARY, "ids.txt": "\n".join(map(str, range(100, 120)))}
    first, second = built(tmp_path / "a", files), built(tmp_path / "b", files)
    assert first.rules.entry == second.rules.entry
    words = map_config(second.rules).vocabularies["ids.txt", 10]
    assert bytes(words.table) not in pickle.dumps(words)
    assert pickle.loads(pickle.dumps(words)).find(119) == 19


@pytest.mark.parametrize("text", ["", " \n", "\ufeff", "\0" * 40, "# to do\n", "format = 1\n", 'batching = "never"'])
def test_a_file_beside_the_archive_never_takes_its_stored_rules_away_silently(tmp_path, text):
    with pytest.raises(serrate.ConfigError, match=r"model\.toml"):
        built(tmp_path, {"model.pt2": archive(rules=VOCABULARY), "model.toml": text})


@pytest.mark.parametrize(("drops", "expected"), [("rules", 10), ("items", 2)])
def test_a_file_that_only_drops_something_keeps_the_other_stored_rules(tmp_path, drops, expected):
    put(tmp_path, {"model.pt2": archive(rules=VOCABULARY), "model.toml": f'drops = ["{drops}"]'})
    assert score(tmp_path, 10) == expected


@pytest.mark.parametrize("name", ["Model.toml", "model.toml.txt", "model.TOML", "model.toml.toml", "model.tml"])
def test_rules_under_a_name_that_would_be_ignored_stop_the_load(tmp_path, name):
    with pytest.raises(serrate.ConfigError, match=f"{name} looks like rules.*move it to .*model.toml"):
        built(tmp_path, {"model.pt2": archive(), name: VOCABULARY})


def test_the_file_that_the_stored_rules_came_from_and_a_backup_are_no_strays(tmp_path):
    put(tmp_path, {"model.pt2": archive(rules=VOCABULARY), "Model.toml": VOCABULARY, "model.toml.bak": "[features]"})
    assert score(tmp_path, 10) == 2


def test_a_delta_needs_a_base(tmp_path):
    with pytest.raises(serrate.ExportError, match="give base="):
        serrate.export_delta(tmp_path / "deltas/1", {"e.weight": ([1], torch.ones(1, 4))})


def test_a_delta_is_for_the_weights_and_outlives_a_new_export_of_them(tmp_path, caplog):
    put(tmp_path, {"deltas/1": delta({2: 50}), "deltas/2": delta({2: 60}, scale=2.0), "deltas/3": delta({1: 70})})
    put(tmp_path, {"model.pt2": archive(rules=VOCABULARY)})
    assert (score(tmp_path, 10), score(tmp_path, 20)) == (50, 70)
    assert "deltas/2 is left out" in caplog.text


def test_a_delta_that_names_no_weights_never_reaches_a_new_export(tmp_path):
    model = exports.Model(lambda m, item: m.items(item).sum(1), items=torch.nn.Embedding(8, 4))
    shutil.copytree(STORED / "deltas", tmp_path / "deltas")
    (tmp_path / "deltas/001.safetensors").unlink()  # the other has only this table
    serrate.export(model, (torch.arange(3),), tmp_path / "model.pt2")
    assert score(tmp_path, 4) == pytest.approx(model(torch.tensor([4])).item())


@pytest.mark.parametrize("backend", ["eager", "native"])
def test_many_deltas_are_a_few_layers_that_hold_little_more_than_their_rows(tmp_path, backend):
    rows, rng, settings = 60_000, np.random.default_rng(0), Settings(device="cpu", backend=backend)
    model, most_layers, changed = ramp(rows=rows), 0, set()
    predictor = Following(exports.save(tmp_path / "model.pt2", model, EXAMPLE), settings)
    ids, tags = rng.integers(rows, size=2000), rng.integers(rows, size=(2000, 3))
    for number in range(40):
        name = ["e.weight", "t.weight"][number % 3 == 0]
        own = rng.choice(rows, 20_000 if number < 2 else rng.integers(0, 900), replace=False)
        model.get_parameter(name)[own] = new = torch.randn(len(own), 4)
        changed |= {(name, row) for row in own}
        serrate.export_delta(tmp_path / f"deltas/{number}", {name: (own, new)})
        assert not predictor.apply_deltas()
        revision = predictor.revision
        most_layers = max(most_layers, len(revision.deltas.layers))
        expected = model(torch.tensor(ids), torch.tensor(tags).ravel(), torch.arange(0, tags.size, 3))
        np.testing.assert_allclose(
            predictor.predict(inputs={"item": ids, "tags": tags})["output"], expected, 1e-5, 1e-5
        )
    assert 1 < most_layers <= 4
    assert sum(layer.size for layer in revision.deltas.layers) < 4 * 16 * len(changed)
    afresh = build_here(tmp_path / "model.pt2", settings, Cache(cache_dir_of(settings)))
    assert (afresh.id, len(afresh.deltas.layers)) == (revision.id, 1)
