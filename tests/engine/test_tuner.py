"""The tuner's policy, on back ends whose costs a fake clock tells."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch import nn

from serrate.engine.backends.eager import DeviceCopies, EagerBackend
from serrate.engine.device import CPU
from serrate.engine.document import Prepared
from serrate.engine.routing import Recipe, Router
from serrate.engine.tuner import Tuner
from serrate.engine.verifier import Verifier
from serrate.errors import LoadError
from tests.exports import Model, loaded


class Costly(EagerBackend):
    """A call takes `seconds(rows)` on the clock, and its results are off by `error(rows)`."""

    def __init__(self, name, clock, seconds, error=lambda _: 0, holds_gil=False):
        super().__init__(DeviceCopies(CPU))
        self.name, self.clock, self.seconds, self.error, self.holds_gil = name, clock, seconds, error, holds_gil

    def compile(self, stage):
        kernel = super().compile(stage)

        def run(x):
            self.clock[0] += self.seconds(len(x))
            return [result + self.error(len(x)) for result in kernel.run(x)]

        return replace(kernel, run=run, holds_gil=self.holds_gil)


@pytest.fixture(scope="module")
def tune(tmp_path_factory):
    """From the keywords of each back end, the one for batches of 1, 100 and 5,000 rows, and the failures."""
    model = Model(lambda m, x: m.head(x), head=nn.Linear(3, 1))
    entry = loaded(tmp_path_factory.mktemp("tuner"), model, {"x": torch.rand(4, 3)}).opened.entry
    prepared = Prepared.read(entry.document, entry.memory)

    def tune(timings=None, **backends):
        clock = [0.0]
        recipes = {name: Recipe([Costly(name, clock, **keywords)]) for name, keywords in backends.items()}
        eager = Recipe([EagerBackend(DeviceCopies(CPU))])
        verifier = Verifier(Router(prepared.programs[:1], recipes, CPU), eager, prepared.checks, 1e-4)
        verifier.clock = lambda: clock[0]
        tuning = Tuner(verifier).tune({} if timings is None else timings)
        return [tuning.choices[0][rows.bit_length()].recipe for rows in (1, 100, 5000)], set(tuning.failures)

    return tune


STEADY = {"seconds": lambda _: 30e-6}


def test_each_size_of_batch_gets_its_fastest_route(tune):
    assert tune(steady=STEADY, nimble={"seconds": lambda rows: rows * 1e-6}) == (["nimble", "steady", "steady"], set())


def test_a_route_that_is_disturbed_in_its_first_turns_at_each_size_still_wins(tune):
    runs = Counter()

    def disturbed(rows):
        runs[rows] += 1
        return 0.03 if runs[rows] <= 3 else 0.0125  # the first is for its scores

    assert tune(steady={"seconds": lambda _: 0.02}, quicker={"seconds": disturbed})[0] == ["quicker"] * 3


def test_timings_that_are_known_decide_and_the_scores_are_checked_all_the_same(tune):
    timings, slow = {}, {"seconds": lambda _: 1}
    assert tune(timings, steady=STEADY, nimble={"seconds": lambda _: 1e-6})[0] == ["nimble"] * 3
    assert tune(timings, steady=STEADY, nimble=slow)[0] == ["nimble"] * 3
    wrong = slow | {"error": lambda rows: rows > 300}
    assert tune(timings, steady=STEADY, nimble=wrong) == (["steady"] * 3, {"nimble"})


def test_a_rival_must_be_clearly_faster(tune):
    assert tune(steady=STEADY, alike={"seconds": lambda _: 29.9e-6})[0] == ["steady"] * 3


@pytest.mark.parametrize("error", [lambda _: 0.1, lambda _: 1 / 0])
def test_a_route_that_differs_or_raises_is_left_out_however_fast(tune, error):
    assert tune(steady=STEADY, wrong={"seconds": lambda _: 0, "error": error}) == (["steady"] * 3, {"wrong"})


def test_a_route_that_differs_only_in_large_batches_is_left_out_altogether(tune):
    wrong = {"seconds": lambda _: 0, "error": lambda rows: 0.1 * (rows > 300)}
    assert tune(steady=STEADY, wrong=wrong) == (["steady"] * 3, {"wrong"})


def test_a_route_that_holds_the_gil_takes_only_brief_batches(tune):
    slow, greedy = {"seconds": lambda rows: rows * 1e-4}, {"seconds": lambda rows: rows * 0.8e-4, "holds_gil": True}
    assert tune(slow=slow, greedy=greedy)[0] == ["greedy", "slow", "slow"]


def test_a_model_whose_fallback_differs_is_refused(tune):
    with pytest.raises(LoadError):
        tune(wrong=STEADY | {"error": lambda _: 0.1}, steady=STEADY)
