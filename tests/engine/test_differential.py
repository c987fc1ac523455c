"""Random models on wild numbers, with each back end forced, against eager torch."""

import os

import numpy as np
import pytest
import torch

from serrate.compiler.reading.program import read_program
from serrate.core.collate import collate
from serrate.errors import LoadError
from serrate.graph.pt2.archive import open_archive
from serrate.graph.rounding import results_with_slack
from serrate.wire.decode import Decoder
from serrate.wire.request import Limits
from tests import exports
from tests.engine.random_models import RandomModel, inputs

FIRST, SEEDS = int(os.environ.get("SERRATE_TEST_FIRST_SEED", 0)), int(os.environ.get("SERRATE_TEST_SEEDS", 16))
NORM_OF_COSINES_NEAR_ONE = 758


def forced(path, backend):
    """None if the back end takes no part of the model."""
    try:
        return exports.load(path, backend=backend)
    except LoadError as error:
        if "can run none of it" not in str(error):
            raise
    return None


def rows_for(signature, given):
    document = {"inputs": {name: tensor.tolist() for name, tensor in given.items()}}
    return collate([Decoder(signature, Limits()).decode_document(document).rows], signature).rows


def slack_for(path, given):
    with open_archive(path, None) as archive:
        program = read_program(archive).program
        return results_with_slack(program, rows_for(program.signature, given)).slack


def assert_within(found, expected, slack, label):
    with np.errstate(invalid="ignore"):
        wrong = np.isfinite(slack) & ~(np.abs(found - expected) <= slack + 1e-30)
    assert not wrong.any(), f"{label}: {found[wrong][:3]} for {expected[wrong][:3]}, row {np.argwhere(wrong)[0]}"


@pytest.mark.parametrize("seed", sorted({*range(FIRST, FIRST + SEEDS), NORM_OF_COSINES_NEAR_ONE}))
def test_every_back_end_is_as_close_to_the_eager_model_as_rounding_explains(tmp_path, seed):
    compare(tmp_path, seed, ("eager", "native", "onnx"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("seed", range(FIRST, FIRST + SEEDS, 16))  # each takes a C++ compiler's time
def test_compiled_code_is_as_close_too(tmp_path, seed):
    compare(tmp_path, seed, ("inductor",))


def compare(tmp_path, seed, backends):
    model, given = RandomModel(seed), inputs(seed, 96)
    path = exports.save(tmp_path / "model.pt2", model, inputs(0, 5))
    with torch.no_grad():
        expected = {name: scores.numpy() for name, scores in model(**given).items()}
        tame = model(
            **{
                name: torch.rand(each.shape) if each.is_floating_point() else each % 2 + 1
                for name, each in given.items()
            }
        )
    if not all(scores.isfinite().all() for scores in tame.values()):
        pytest.skip("it has no finite scores even for small numbers, and is refused as a model that has diverged")
    slack = dict(zip(expected, slack_for(path, given), strict=True))
    for backend in backends:
        if not (loaded := forced(path, backend)):
            continue
        assert not [note.text for note in loaded.report.notes if note.warning], model.names
        for name, (found, _) in loaded.engine.score(rows_for(loaded.signature, given)).items():
            assert_within(found, expected[name], slack[name], f"{backend}, {name} of {model.names}")


@pytest.mark.parametrize("seed", range(0, 12, 2))
def test_the_slack_covers_float64_and_is_far_below_the_scores(tmp_path, seed):
    model, given = RandomModel(seed), inputs(seed, 96)
    given |= {"x": torch.randn(given["x"].shape), "y": torch.randn(given["y"].shape), "times": given["times"] % 1000}
    slack = slack_for(exports.save(tmp_path / "model.pt2", model, given), given)
    with torch.no_grad():
        single = model(**given)
        model.from_times = lambda times, convert=model.from_times: convert(times).double()
        double = model.double()(**given | {name: given[name].double() for name in "xy"})
    for (name, scores), own in zip(single.items(), slack, strict=True):
        assert_within(double[name].numpy(), scores.numpy(), own, name)
    assert (
        min(np.median(own / (scores.abs().numpy() + 1e-9)) for scores, own in zip(single.values(), slack, strict=True))
        < 1e-3
    )
