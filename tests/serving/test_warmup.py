from serrate.core.profile import add_to_file
from serrate.core.settings import Settings
from serrate.serving.model import ModelInfo
from serrate.serving.warmup import profile_batches, warm_up
from tests.cli.replay.toy import SIGNATURE, recorded
from tests.serving.batching.toy import ToyStaged

INFO = ModelInfo("ads", "2", SIGNATURE, None)


def profile_of(rows):
    history = [60_000 + at for at in range(700)]
    return recorded([{"shared": {"history": history}, "instances": [{"item": 3, "price": [1, 1]}] * rows}])


def shipped(folder):
    return (str(path), path.read_bytes()) if (path := folder / "model.profile.json").exists() else None


class Engine:
    def __init__(self, in_flight=1, buckets=()):
        self.batches, self.in_flight, self.buckets = [], in_flight, buckets

    def prepare(self, rows):
        self.batches.append(rows)
        return ToyStaged(rows)

    def run(self, staged):
        staged.device_seconds = 0.02 + len(staged.rows) / 1e5


def test_the_warm_up_measures_each_bucket_by_the_devices_clock():
    buckets = 32, 40, 48, 56
    costs = warm_up(SIGNATURE, Engine(3, buckets))
    assert [costs.expect(bucket - 1, 0) for bucket in buckets[1:]] == [0.02 + bucket / 1e5 for bucket in buckets[1:]]


def test_the_warm_up_runs_batches_like_the_recorded_ones_up_to_a_full_one(tmp_path):
    add_to_file(tmp_path / "model.profile.json", profile_of(37))
    engine = Engine()
    typical, warnings = profile_batches(shipped(tmp_path), INFO, Settings(batch_rows=200))
    typical = list(typical)
    costs = warm_up(SIGNATURE, engine, typical)
    assert sorted({len(rows) for rows in typical}) == [37, 74, 148, 200]
    like = next(rows for rows in engine.batches if len(rows) == 37)
    assert (len(like.values), like.shared, warnings) == (737, {"history"}, [])
    assert all(60_000 <= value < 60_700 for value in like.values[:700])
    assert costs.predict(37, 37 * 701) < float("inf")


def test_the_recorded_profile_serves_unless_one_lies_beside_the_model(tmp_path):
    def first_batch():
        return len(next(iter(profile_batches(shipped(tmp_path), INFO, Settings(profile_dir=tmp_path / "live"))[0])))

    add_to_file(tmp_path / "live/ads.profile.json", profile_of(5))
    assert first_batch() == 5
    add_to_file(tmp_path / "model.profile.json", profile_of(9))
    assert first_batch() == 9
