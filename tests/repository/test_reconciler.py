"""The reconciler under a fake clock: single faults, and then random ones in any order."""

import os
import random
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save

from serrate.core.settings import Settings
from serrate.repository.deltas import open_layer
from serrate.repository.mapping import map_config, map_items
from serrate.repository.sources import SourceError
from serrate.repository.versions import Outcome
from serrate.serving.local import LocalModel, Predictor
from serrate.serving.opening import open_revision
from tests import exports
from tests.repository import ramps, simulation
from tests.repository.ramps import ITEMS, VOCABULARY
from tests.repository.simulation import DANGLING, MemorySource, Simulation

SCALES, POISON = (1.0, 2.0), 3.0
WORDS = ("5\n6\n7\n", "7\n6\n5\n")
SEEDS = int(os.environ.get("SERRATE_TEST_SEEDS", 40))


def whole(scale=1.0, words=WORDS[0], tag=1):
    return {
        "model.pt2": ramps.archive(scale).read_bytes(),
        "model.toml": VOCABULARY + ITEMS,
        "ids.txt": words,
        "items.parquet": ramps.items(item=[5], tags=[[tag]]),
    }


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return Settings(device="cpu", cache_dir=tmp_path_factory.mktemp("cache"), backend="eager")


@pytest.fixture
def start(settings, tmp_path, tmp_path_factory):
    def start(fault=lambda _: None, name=""):
        (copies := tmp_path_factory.getbasetemp() / "copies").mkdir(exist_ok=True)
        world = Simulation(MemorySource(copies, f"{tmp_path}{name}"), settings, fault)
        ship(world, 1, whole())
        world.settle()
        assert state(world) == (["1"], [])
        return world

    return start


def ship(world, version, files):
    for name, content in files.items():
        world.source.put(f"m/{version}/{name}", content)


def state(world):
    """The versions that every worker serves, and those that have problems."""
    first, second = (worker.serving for worker in world.workers.values())
    assert first == second
    return [version for _, version in first], [problem.version for problem in world.plan.problems]


def scale_of(revision):
    return next(
        each
        for each in (*SCALES, POISON)
        if ramps.archive(each).read_bytes() == Path(revision.archive.path).read_bytes()
    )


def test_an_attribute_keeps_its_type_until_the_files_say_otherwise(start):
    world, toml = start(), whole()["model.toml"] + '\nattributes = ["price"]'
    ship(world, "1", {"model.toml": toml, "items.parquet": ramps.items(item=[5], tags=[[1]], price=[2.5])})
    world.settle()
    (before,) = world.plan.serving
    ship(world, "1", {"items.parquet": ramps.items(item=[5], tags=[[1]], price=["ask"])})
    world.settle()
    assert list(world.plan.serving) == [before]
    assert "'price' is of type text, and has been of type number" in world.plan.problems[0].error
    ship(world, "1", {"model.toml": 'drops = ["items.price"]\n' + toml})
    world.settle()
    assert (before in world.plan.serving, world.plan.problems) == (False, ())


@pytest.mark.parametrize(
    ("change", "drops"),
    [
        ({"model.toml": ITEMS}, "rules"),
        ({"model.toml": VOCABULARY}, "items"),
        ({"model.toml": '[features.item]\nout_of_range = "modulo"\n' + ITEMS}, "features.item"),
        ({"ids.txt": "5\n6"}, "features.item"),
        ({"items.parquet": ramps.items(item=[5])}, "items.tags"),
    ],
)
@pytest.mark.parametrize("version", ["1", "2"])
def test_nothing_is_lost_until_the_files_say_that_it_is_meant(start, version, change, drops):
    world, files = start(), whole() | change
    (before,) = world.plan.serving
    ship(world, version, files)
    for _ in range(2):
        world.settle()
        assert (list(world.plan.serving), state(world)[1]) == ([before], [version])
        assert f'put drops = ["{drops}"] at the top of m/{version}/model.toml' in world.plan.problems[0].error
        world.restart()
    ship(world, version, {"model.toml": f'drops = ["{drops}"]\n' + files["model.toml"]})
    world.settle()
    assert state(world) == ([version], [])
    assert before not in world.plan.serving


def start_elsewhere(world):
    world.source.location += " on another host"
    world.restart()
    world.settle(20)


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_server_with_an_empty_cache_waits_for_the_rules_too(start, is_stored):
    world = start()
    if is_stored:
        world.source.remove("m/1")
        ship(world, 1, {"model.pt2": ramps.archive(rules=VOCABULARY).read_bytes()})
    ship(world, 2, {"model.pt2": whole()["model.pt2"]})
    start_elsewhere(world)
    assert state(world) == (["1"], ["2"])


def catalogue(keys, price="2.5"):
    rules = ITEMS.replace("parquet", "csv") + 'attributes = ["price"]'
    return {"model.toml": rules, "items.csv": "item,price\n" + "".join(f"{key},{price}\n" for key in keys)}


def vocabulary(words):
    return {"model.toml": VOCABULARY, "ids.txt": "\n".join(map(str, words))}


@pytest.mark.parametrize(
    ("old", "new", "drops"),
    [
        (whole(), whole() | {"model.toml": VOCABULARY}, "items"),
        (whole(), whole() | {"model.toml": '[features.item]\nout_of_range = "modulo"\n' + ITEMS}, "features.item"),
        (whole(), whole() | {"ids.txt": "5\n6"}, "features.item"),
        (whole(), whole() | {"items.parquet": ramps.items(item=[5])}, "items.tags"),
        (whole(), whole(2.0, WORDS[1], 2), None),
        (vocabulary(range(19)), vocabulary(range(50, 40, -1)), "features.item"),
        (vocabulary(range(19)), vocabulary(range(50, 32, -1)), None),
        (vocabulary(range(15)), vocabulary(range(50, 40, -1)), None),
        (catalogue(range(20)), catalogue(range(12)), "last_items"),
        (catalogue(range(18)), catalogue([19, 0, 1, 3, 4, 5]), "last_items"),
        (catalogue(range(20)), catalogue(range(0, 20, 2)), None),
        (catalogue(range(20)), catalogue([*range(10, 19), 3]), None),
        (catalogue(range(10)), catalogue([*range(5), 15]), None),
        (catalogue(range(9)), catalogue(range(9), "ask"), "items.price"),
    ],
)
def test_a_server_with_an_empty_cache_holds_back_what_the_others_do(start, old, new, drops):
    world, archive = start(), {"model.pt2": whole()["model.pt2"]}
    world.source.remove("m/1")
    ship(world, 1, archive | old)
    start_elsewhere(world)
    ship(world, 2, archive | new)
    world.settle()
    for _ in range(2):
        assert state(world) == ((["1"], ["2"]) if drops else (["2"], []))
        assert all(f'put drops = ["{drops}"]' in problem.error for problem in world.plan.problems)
        start_elsewhere(world)
    if drops:
        ship(world, 2, {"model.toml": f'drops = ["{drops}"]\n' + new["model.toml"]})
        world.settle()
        assert state(world) == (["2"], [])


@pytest.mark.parametrize("old", [catalogue(range(9), "ask"), {"model.toml": "["}, {"model.pt2": "junk"}])
def test_a_fault_in_the_version_before_it_holds_no_version_back(start, old):
    world, new = start(), {"model.pt2": whole()["model.pt2"]} | catalogue(range(9))
    ship(world, 1, new | old)
    ship(world, 2, new)
    start_elsewhere(world)
    assert state(world) == (["2"], [])


def test_an_upgrade_forgets_no_loss(start, monkeypatch):
    world = start()
    ship(world, 1, {"items.parquet": ramps.items(item=[5])})
    monkeypatch.setattr(simulation, "made_for", lambda _: "other code")
    world.restart()
    world.settle()
    assert (state(world), "the item column 'tags'" in world.plan.problems[0].error) == (([], ["1"]), True)


@pytest.mark.parametrize("place", ["m/model.toml", "m/2/rules.toml", "m/2/config/model.toml", "m/2/MODEL.TOML"])
def test_rules_in_a_place_that_would_be_ignored_hold_the_version_back(start, place):
    world = start()
    ship(world, 2, {"model.pt2": whole()["model.pt2"], "training.toml": "epochs = 3"})
    world.source.put(place, VOCABULARY)
    world.settle()
    assert f"{place} looks like rules" in world.plan.problems[0].error


def test_a_rollback_may_lack_what_the_newer_version_has(start):
    world = start()
    ship(world, 0, {"model.pt2": whole()["model.pt2"]})
    world.source.put("m/versions.toml", "pin = 0")
    world.settle()
    assert state(world) == (["0"], [])


@pytest.mark.parametrize("lacking", [{"model.toml": ITEMS}, {"items.parquet": ramps.items(item=[5])}])
def test_a_removal_does_not_roll_back_to_a_version_that_was_held_back(start, lacking):
    world = start()
    ship(world, 2, whole() | lacking)
    ship(world, 3, whole())
    world.settle()
    world.source.remove("m/3")
    world.settle()
    assert state(world) == (["1"], ["2"])


def applied(world):
    return [delta.name for revision in world.plan.serving for delta in revision.deltas.applied]


def test_deltas_that_come_faster_than_they_are_applied_still_serve(start):
    world = start()
    for number in range(12):
        ship(world, 1, {f"deltas/{number}": ramps.delta({1: number})})
        world.poll()
        for key in list(world.reconciler.builds):  # it was started before this poll's delta had come
            if world.reconciler.builds[key].started < world.now:
                world.build(key)
        world.work("a"), world.work("b")
    assert len(applied(world)) > 6


@pytest.mark.parametrize(
    ("broken", "left", "problems"),
    [
        ({"deltas/3": "junk"}, ["2"], 1),
        ({"deltas/README.md": "notes"}, ["2"], 0),
        ({"deltas/2": ramps.delta({1: 9}, scale=2.0), "deltas/3": ramps.delta({1: 3})}, ["3"], 1),
        ({"deltas/2": "junk"}, ["1", "2"], 1),
        ({"model.toml": "["}, ["1", "2"], 2),
    ],
)
def test_removing_a_delta_beside_a_broken_file_takes_effect_or_is_listed(start, broken, left, problems):
    world = start()
    ship(world, 1, {"model.toml": 'drops = ["old_deltas"]\n' + whole()["model.toml"]})
    ship(world, 1, {f"deltas/{number}": ramps.delta({1: number}) for number in (1, 2)})
    world.settle()
    ship(world, 1, broken)
    world.settle()
    world.source.remove("m/1/deltas/1")
    world.settle()
    assert (applied(world), len(world.plan.problems)) == (left, problems)


@pytest.mark.parametrize("mend", ["restore", "drop"])
def test_clearing_out_old_deltas_reverts_no_row_unless_that_is_meant(start, mend):
    def rows():
        return dict(contents_of(next(world.plan.serving))[3])

    world, files = start(), {f"deltas/{row}": ramps.delta({row: 100 + row}) for row in range(5)}
    ship(world, 1, files)
    world.settle()
    for newer in ("m/1/deltas/4", "m/1/deltas/2"):
        world.source.remove(newer)
        world.settle()
    assert (rows(), world.plan.problems) == ({0: 100, 1: 101, 3: 103}, ())
    world.source.remove("m/1/deltas/0")
    for _ in range(2):
        world.settle()
        assert rows() == {0: 100, 1: 101, 3: 103}
        assert "its oldest delta, 0, is gone" in world.plan.problems[0].error
        world.restart()
    meant = {"model.toml": 'drops = ["old_deltas"]\n' + whole()["model.toml"]}
    ship(world, 1, meant if mend == "drop" else {"deltas/0": files["deltas/0"]})
    world.settle()
    assert (rows(), world.plan.problems) == ({1: 101, 3: 103} | ({} if mend == "drop" else {0: 100}), ())


@pytest.mark.parametrize("has_rules", [True, False])
def test_a_log_that_never_lies_still_stops_no_start(start, has_rules):
    world = start()
    ship(world, 2, whole() if has_rules else {"model.pt2": whole()["model.pt2"]})
    world.source.put("new/1/model.pt2", whole()["model.pt2"])
    world.restart()
    for line in range(30):
        for folder in ("m/1", "m/2", "new/1"):
            world.source.put(f"{folder}/train.log", str(line))
        world.settle(1)
    assert (state(world), world.plan.starting) == ((["2"], ["1"]) if has_rules else (["1"], ["2", "1"]), False)
    assert "new/1/train.log keeps changing" in world.plan.problems[-1].error


def test_a_model_whose_link_dangles_serves_on_whatever_its_name(start):
    world = start()
    world.source.put("ranker.eu/1/model.pt2", whole()["model.pt2"])
    world.settle()
    world.source.remove("ranker.eu")
    world.source.put("ranker.eu", DANGLING)
    world.source.names = lambda folder, names=world.source.names: refuse(folder) or names(folder)
    world.settle()
    assert (list(world.plan.models), [problem.name for problem in world.plan.problems]) == (
        ["m", "ranker.eu"],
        ["ranker.eu"],
    )


def refuse(folder):
    if folder == "ranker.eu":
        raise SourceError("it is a link to nothing")


@pytest.mark.parametrize("how", ["pin", "removal"])
def test_a_rollback_waits_for_no_hung_build_of_any_model(start, how):
    world = start()
    ship(world, 2, whole())
    world.settle()
    for key in ("m/3/model.pt2", "other/3/model.pt2"):
        world.source.put(key, whole()["model.pt2"])
    world.settle(30, hung="3")
    assert len(world.reconciler.builds) == 2
    world.source.put("m/versions.toml", "pin = 1") if how == "pin" else world.source.remove("m/2")
    world.settle(hung="3")
    assert state(world) == (["1"], [])


def test_a_version_that_kills_a_worker_twice_is_set_aside_and_kills_no_other(start):
    def fault(revision):
        killed.extend([revision] * (revision.version == "2"))
        return "crash" if revision.version == "2" else None

    killed = []
    world = start(fault)
    survivor = world.workers["b"]
    ship(world, 2, whole(2.0))
    world.settle()
    world.poll(10_000)
    world.settle()
    assert (state(world), len(killed), world.workers["b"]) == ((["1"], ["2"]), 2, survivor)
    assert "killed by SIGSEGV" in world.plan.problems[0].error


@pytest.mark.parametrize(("status", "serves"), [(-11, "1"), (-9, "2")])
def test_one_that_crashes_while_it_serves_is_set_aside_but_not_for_being_killed(start, status, serves):
    world = start()
    ship(world, 2, whole(2.0))
    for _ in range(2):
        world.settle()
        world.kill("a", status)
    world.settle()
    assert state(world)[0] == [serves]


def test_a_build_that_crashes_is_tried_twice(start):
    world, tries = start(), 0
    ship(world, 2, whole(2.0))
    for _ in range(10):
        world.poll(200)
        if build := world.reconciler.builds.get(("m", "2")):
            world.reconciler.finish(build, Outcome(None, ("it crashed",), True, 120), world.now)
            tries += 1
    assert (tries, "set aside" in world.plan.problems[0].error) == (2, True)


@pytest.mark.parametrize("fault", ["hang", "fail"])
def test_a_version_that_a_worker_cannot_open_is_a_problem_while_deltas_go_on(start, fault):
    world = start(lambda revision: fault if revision.version == "2" else None)
    ship(world, 2, whole(2.0))
    ship(world, 1, {"deltas/1": ramps.delta({1: 9})})
    world.settle()
    assert [len(revision.deltas.applied) for revision in world.plan.serving] == [1]
    world.poll(400)
    world.settle()
    assert state(world) == (["1"], ["2"])


def test_an_entry_that_is_removed_serves_on_and_is_built_again(start):
    world = start()
    (before,) = world.plan.serving
    shutil.rmtree((entry := before.items.entry.open()).folder)
    world.reconciler.entry_lost(entry.ref)
    world.poll()
    assert list(world.plan.serving) == [before]
    world.settle()
    (after,) = world.plan.serving
    assert (after.id, after != before) == (before.id, True)


def test_a_delta_that_names_no_weights_stays_with_those_that_it_was_first_seen_with(start, tmp_path):
    world = start()
    old = {"e.weight:ids": np.array([0]), "e.weight:rows": np.ones((1, 4)), "format": np.ones(1, np.uint64)}
    for version, scale, applied in (("2", 4.0, 1), ("3", 5.0, 0)):
        archive = exports.save(tmp_path / "model.pt2", ramps.ramp(scale), ramps.EXAMPLE)
        ship(world, version, whole() | {"model.pt2": archive.read_bytes(), "deltas/1": save(old)})
        for _ in range(2):
            world.settle()
            assert [(each.version, len(each.deltas.applied)) for each in world.plan.serving] == [(version, applied)]
            world.restart()


@pytest.mark.parametrize("shards", [None, 2])
def test_tables_that_go_to_shards_need_no_room_beside_the_version_that_serves(start, settings, shards):
    world = start()
    (serves,) = world.plan.serving
    world.reconciler._settings, world.reconciler._room = replace(settings, shards=shards), 2 * serves.weight_bytes
    ship(world, 2, whole())
    world.settle(hung="2")
    assert bool(world.reconciler.why_no_room(world.reconciler.builds["m", "2"])) == (not shards)


def pipeline(*stages):
    return "".join(f'[[stage]]\nmodel = "m"\ntop_k = 5\n{stage}\n' for stage in stages)


def serving(world):
    """Each model's version that has the traffic, and the problems."""
    shares = {name: each.version for name, own in world.plan.models.items() for each, share in own.shares if share}
    return shares, [(problem.name, problem.version) for problem in world.plan.problems]


def test_a_pipeline_that_ends_early_waits_until_that_is_meant(start):
    world = start()
    world.source.put("home/1/pipeline.toml", pipeline("", ""))
    world.settle()
    world.source.put("home/2/pipeline.toml", pipeline(""))
    world.settle()
    for _ in range(2):
        assert serving(world) == ({"m": "1", "home": "1"}, [("home", "2")])
        start_elsewhere(world)
    world.source.put("home/2/pipeline.toml", 'drops = ["stages"]\n' + pipeline(""))
    world.settle()
    assert serving(world) == ({"m": "1", "home": "2"}, [])


@pytest.fixture(scope="module")
def renamed(tmp_path_factory):
    """The same model, with its output called `click`."""
    module = ramps.ramp()
    model = exports.Model(
        lambda m, item, tags_values, tags_offsets: {"click": m.inner(item, tags_values, tags_offsets)}, inner=module
    )
    return exports.save(tmp_path_factory.mktemp("renamed") / "model.pt2", model, ramps.EXAMPLE).read_bytes()


@pytest.mark.parametrize(("version", "pin"), [("1", ""), ("1", "version = 1"), ("2", ""), ("2", "version = 2")])
def test_a_model_that_would_break_a_pipeline_waits_for_one_that_fits(start, renamed, version, pin):
    def run():
        for _ in range(15):
            world.settle(1)
            if not world.plan.starting:
                (feed,) = (each for each, share in world.plan.models["home"].shares if share)
                used = feed.stages[0].pinned or serving(world)[0]["m"]
                (model,) = (each for each in world.plan.serving if (each.name, each.version) == ("m", used))
                assert feed.stages[0].rank_by in model.ranks.outputs

    world = start()
    world.source.put("home/1/pipeline.toml", pipeline('rank_by = "output"\n' + pin * (version == "1")))
    world.settle()
    ship(world, version, whole() | {"model.pt2": renamed})
    for _ in range(2):
        run()
        assert serving(world) == ({"m": "1", "home": "1"}, [("m", version)])
        assert "would break version 1 of the pipeline 'home'" in world.plan.problems[0].error
        world.restart()
    run()
    world.source.put("home/2/pipeline.toml", pipeline(f'rank_by = "click"\n{pin}'))
    run()
    assert serving(world) == ({"m": version, "home": "2"}, [])


class Editor:
    """Changes the source at random, and remembers every state of it that was whole. It shares no code with serrate."""

    def __init__(self, world, rng):
        self.world, self.rng, self.newest, self.steps = world, rng, 1, 0
        self.meanings, self.pending = {}, []  # what each whole content stands for, and the writes still to come
        self.bases, self.logs = set(), set()
        for scale in (*SCALES, POISON):
            self.meanings[ramps.archive(scale).read_bytes()] = scale
        self.meanings |= {ramps.items(item=[5], tags=[[tag]]): tag for tag in (1, 2)}
        self.note()

    def edit(self):
        rng, source, version = self.rng, self.world.source, self.rng.randint(max(1, self.newest - 1), self.newest)
        files = whole(rng.choice([*SCALES, *SCALES, POISON]), rng.choice(WORDS), rng.choice([1, 2]))
        keys = [key for key in source.files if key.startswith(f"m/{version}/")]
        match rng.choice(
            ["ship", "go on", "go on", "go on", "file", "delta", "delta", "break", "remove", "policy", "down"]
        ):
            case "ship":
                self.newest += 1
                self.pending += rng.sample([(f"m/{self.newest}/{name}", data) for name, data in files.items()], 4)
            case "go on":
                for key, content in self.pending[:3]:
                    source.put(key, content)
                    self.note()
                del self.pending[:3]
            case "file":
                source.put(f"m/{version}/{(name := rng.choice(list(files)))}", files[name])
            case "delta":
                self.steps += rng.choice([3, 7, 7, -2])
                scale, row, score = rng.choice(SCALES), rng.randrange(3), 100 + rng.randrange(6)
                self.meanings[data := ramps.delta({row: score}, scale)] = scale, row, score
                source.put(f"m/{version}/deltas/step-{abs(self.steps)}", data)
            case "break" if keys:
                content = source.files[key := rng.choice(keys)][0] or b""
                half = b"5\n5" if key.endswith(".txt") else content[: 7 if key.endswith(".toml") else len(content) // 2]
                source.put(key, rng.choice([half, b"", DANGLING]))
            case "remove" if keys:
                source.remove(rng.choice([f"m/{version}", *keys, *keys]))
            case "policy":
                weights = f"weights = {{{version} = 1, {version + 1} = 1}}"
                text = rng.choice(
                    [f"pin = {version}", weights, f"shadow = {version}", "pin = ", "", "remove", "remove"]
                )
                source.remove("m/versions.toml") if text == "remove" else source.put("m/versions.toml", text)
            case "down":
                source.is_down = not source.is_down and rng.random() < 0.5
        self.note()

    def note(self):
        for version in self.world.source.names("m"):
            if base := self.base_of(version):
                self.bases.add((version, *base))
            for scale in SCALES:
                self.logs |= {(version, scale, rows) for rows in self.rows_of(version, scale)}

    def base_of(self, version):
        """Its scale, its words and its item's tag. A version with no rules file is whole too."""
        start = f"m/{version}/"
        files = {
            key.removeprefix(start): own[0] for key, own in self.world.source.files.items() if key.startswith(start)
        }
        if (scale := self.meanings.get(files.get("model.pt2"))) and "model.toml" not in files:
            return scale, None, None
        words, tag = (files.get("ids.txt") or b"").decode(), self.meanings.get(files.get("items.parquet"))
        is_whole = scale and files["model.toml"] == (VOCABULARY + ITEMS).encode() and words in WORDS and tag
        return (scale, words, tag) if is_whole else None

    def rows_of(self, version, scale):
        """The changed rows after none, one, two and so on of its deltas, as far as the first that is broken."""
        source, rows = self.world.source, {}
        yield frozenset()
        for name in sorted(source.names(f"m/{version}/deltas"), key=lambda name: int(name.partition("-")[2])):
            if not (meaning := self.meanings.get(source.files[f"m/{version}/deltas/{name}"][0])):
                return
            if meaning[0] == scale:
                rows[meaning[1]] = meaning[2]
            yield frozenset(rows.items())


def contents_of(revision):
    """As a worker would find them in the cache."""
    words = tag = None
    if revision.rules:
        words = "".join(f"{word}\n" for word in map_config(revision.rules).vocabularies["ids.txt", 10])
        table = map_items(revision.items.entry)
        (tag,) = table.ids_in(*(each[0] for each in table.spans(np.array([0]))))[0]
    rows = {}
    for changed in (changed for layer in revision.deltas.layers for changed in open_layer(layer).values()):
        rows |= dict(zip(changed.places.tolist(), changed.rows.view(np.float32).sum(1).tolist(), strict=True))
    return scale_of(revision), words, tag, frozenset(rows.items())


@pytest.mark.parametrize("seed", range(SEEDS))
def test_workers_serve_only_what_was_once_whole_and_converge(start, settings, seed):
    rng = random.Random(seed)
    world = start(lambda revision: "crash" if scale_of(revision) == POISON else None)
    editor, checked, main = Editor(world, rng), set(), next(world.plan.serving)
    shared = set()
    for _ in range(400):
        action = rng.choices(["edit", "poll", "build", "work", "kill", "restart"], [12, 30, 30, 30, 2, 1])[0]
        if action == "edit":
            editor.edit()
        elif action == "poll":
            world.poll(rng.choice([0.2, 1, 1, 1, 30, 200]))
        elif action == "build" and world.reconciler.builds:
            world.build(rng.choice(list(world.reconciler.builds)))
        elif action in ("work", "kill"):
            getattr(world, action)(rng.choice("ab"))
        elif action == "restart":
            world.restart()
        assert world.plan.models or world.plan.starting, "a model that has served never stops"
        for revision in {each for worker in world.workers.values() for each in worker.serving.values()} - checked:
            scale, words, tag, rows = contents_of(revision)
            assert (revision.version, scale, words, tag) in editor.bases
            assert (revision.version, scale, rows) in editor.logs
            checked.add(revision)
        if routing := world.plan.models.get("m"):
            latest = max(routing.shares, key=lambda pair: pair[1])[0]
            is_forward = int(latest.version) >= int(main.version) and latest.version not in shared - {main.version}
            assert latest.rules or not main.rules or not is_forward, "the rules were lost"
            main, shared = latest, {each.version for each, _ in routing.shares}

    source, version = world.source, str(editor.newest + 1)
    source.is_down = False
    source.remove("m/versions.toml")
    ship(world, version, whole(2.0, WORDS[1], 2) | {f"deltas/step-{n}": ramps.delta({2: n}, 2.0) for n in (9, 10)})
    world.settle(20)
    assert state(world) == ([version], [])
    if seed < 3:
        info, loaded, _ = open_revision(next(world.plan.serving), settings)
        assert Predictor(LocalModel(info, loaded.engine, settings)).predict(inputs={"item": [5]})["output"] == 2010
