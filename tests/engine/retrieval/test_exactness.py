"""Retrieval, alone and batched, is a plain sort of the eager model's scores, whatever has happened to the items."""

import random

import pytest
import torch

import serrate
from serrate.core import extension
from serrate.core.collate import collate
from serrate.core.settings import Settings
from serrate.engine.retrieval import scan, values
from serrate.wire.encode import as_asked
from tests.engine.retrieval import market
from tests.engine.retrieval.market import IDS, VALUES, NextItem, Towers
from tests.repository.following import Following


def random_filter(rng, kind):
    filter = {}
    for column in rng.sample([kind.key, *kind.columns], rng.choice([0, 0, 1, 1, 2, 3])):
        values = VALUES.get(column, range(IDS))
        some = rng.sample(values, rng.randrange(min(len(values), 60)))
        tests = [rng.choice(values), some, {"not": some}, {"not": rng.choice(values)}]
        if column in ("rating", "price", "tags", kind.key):
            low, high = sorted(rng.choices(values, k=2))
            tests += {"min": low}, {"max": high + 0.5 * (column == "price")}, {"min": low, "max": high, "not": some}
        filter[column] = rng.choice(tests)
    return filter


def random_search(rng, kind):
    blend = {name: rng.choice([1, 5, -1, 0.5]) for name in rng.sample(kind.outputs, rng.randint(1, 2))}
    return {
        "shared": {"history": rng.choices(range(IDS), k=market.HISTORY)},
        "top_k": rng.choice([1, 5, 40, 1000]),
        "rank_by": rng.choice([kind.outputs[0], kind.outputs[0], rng.choice(kind.outputs), blend]),
        "filter": random_filter(rng, kind),
        "exclude": rng.sample(range(IDS), rng.choice([0, 3, 300])),
    }


def random_delta(rng, kind, items):
    """Makes its changes to the eager model and to `items`, which go by their keys in the order of ties."""
    tables, changed = {}, []
    for name in rng.sample(kind.tables, rng.randint(0, len(kind.tables))):
        weight = kind.module.get_parameter(name)
        ids = rng.sample(range(len(weight)), min(len(weight), rng.choice([1, 30, 600])))
        weight[ids] = rows = torch.tensor([rng.choices(range(-2, 3), k=market.WIDTH) for _ in ids]).float()
        tables[name] = ids, rows
    columns = rng.choice([kind.columns, rng.sample(kind.columns, 1)])
    pool = range(1, IDS) if columns == kind.columns else list(items)
    keys = rng.sample(pool, min(len(pool), rng.choice([0, 1, 20, 400])))
    for key in keys:
        changed.append({kind.key: key} | {column: market.random_cell(rng, column) for column in columns})
        items[key] = items.get(key, {}) | changed[-1]
    removed = [key for key in rng.sample(range(1, IDS), rng.choice([0, 2, 150])) if key not in keys]
    for key in removed:
        items.pop(key, None)
    return {"tables": tables, "items": market.as_table(changed) if changed else None, "remove": removed}


def answers(model, searches):
    """From one batch."""
    requests = [model.decoder.decode_objects(search | {"items": "all"}) for search in searches]
    users = collate([request.rows for request in requests], model.info.signature).rows
    found = model._engine.search(users, [request.rows.search for request in requests])
    for request, scores in zip(requests, found, strict=True):
        request.found(model.info.items, scores)
        scores, which = as_asked(scores, request)
        yield which["items"], {name: column.values.tolist() for name, column in scores.items()}


def assert_exact(kind, archive, folder, seed, steps=7, **options):
    rng, settings = random.Random(seed), Settings(**{"device": "cpu"} | options)
    keys = rng.sample(range(1, IDS), 500) if seed % 2 else range(1, 501)
    items = {key: market.random_item(rng, kind, key) for key in keys}
    following = Following(market.write_version(folder, archive, kind, list(items.values())), settings)
    for step in range(steps):
        model, searches = following.model, [random_search(rng, kind) for _ in range(12)]
        expected = [market.best(kind, items.values(), **search) for search in searches]
        assert list(answers(model, searches)) == expected
        assert [next(answers(model, [search])) for search in searches[:4]] == expected[:4]
        assert_plain_requests(rng, kind, following, items)
        serrate.export_delta(folder / f"deltas/{step}.safetensors", **random_delta(rng, kind, items))
        assert not (following.rebuild if step == 4 else following.apply_deltas)()


def assert_plain_requests(rng, kind, following, items):
    """Candidates by key or, for a next-item model, its whole outputs."""
    search = random_search(rng, kind)
    if isinstance(kind, NextItem):
        found = following.predict(instances=[search["shared"]])
        for name, scores in kind.module(torch.tensor([search["shared"]["history"]])).items():
            assert found[name].tolist() == scores.tolist()
        return
    del search["exclude"]
    sent = rng.choices(list(items), k=60)
    found = following.predict(inputs={"item": sent}, **search)
    keys, scores = market.best(kind, [items[key] for key in sent], **search)
    assert (found["items"].tolist(), [sent[at] for at in found["indices"]]) == (keys, keys)
    assert {name: found[name].tolist() for name in scores} == scores


@pytest.mark.parametrize("kind", [Towers, NextItem])
@pytest.mark.parametrize("seed", range(4))
def test_it_is_a_plain_sort_of_the_eager_models_scores(archives, tmp_path, monkeypatch, linear_scans, kind, seed):
    if seed < 3:  # so that a few hundred items take many chunks
        monkeypatch.setattr(scan, "_FIRST_ITEMS", 16)
        monkeypatch.setattr(scan, "_FIRST_SCORES", 16)
        monkeypatch.setattr(scan, "_CHUNK_ITEMS", 64)
        monkeypatch.setattr(values, "_LEAST_SKETCHED", 10)
    assert_exact(kind(), archives[kind], tmp_path, seed, native=seed != 2)
    assert bool(linear_scans) == (seed != 2 and not extension.NO_KERNELS)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [Towers, NextItem])
@pytest.mark.parametrize("tables_on_host", [False, True])
def test_it_is_so_on_a_gpu(archives, tmp_path, kind, tables_on_host):
    assert_exact(kind(), archives[kind], tmp_path, 1, 3, device="cuda", tables_on_host=tables_on_host, batch_rows=64)
