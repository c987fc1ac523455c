import pytest

from serrate.engine.fallbacks import FallbackChain
from serrate.errors import DeviceLost, LoadError

RUNGS = ["eager", "triton", "cuda graphs"]


class Notes(dict):
    read_note, write_note = dict.get, dict.__setitem__


def faulting(culprit):
    def trial(level, _dropped):
        if level == culprit:
            raise DeviceLost("an illegal memory access")

    return trial


def test_a_level_that_fails_is_left_out_of_the_trials_above_it():
    seen = {}

    def trial(level, dropped):
        seen[level] = list(dropped)
        return "it gave other scores" if level == "triton" else None

    assert FallbackChain(Notes(), "cuda:0", RUNGS).probe(trial, {}) == {"triton": "it gave other scores"}
    assert seen == {"eager": [], "triton": [], "cuda graphs": ["triton"]}


def test_a_level_that_faulted_is_left_out_by_the_next_start_on_that_device_for_an_hour():
    notes = Notes()
    with pytest.raises(DeviceLost):
        FallbackChain(notes, "cuda:0", RUNGS, lambda: 100).probe(faulting("triton"), {})
    again = FallbackChain(notes, "cuda:0", RUNGS, lambda: 160)
    assert list(again.probe(faulting("triton"), again.faulted())) == ["triton"]
    assert not FallbackChain(notes, "cuda:1", RUNGS, lambda: 160).faulted()
    assert not FallbackChain(notes, "cuda:0", RUNGS, lambda: 3800).faulted()


def test_faults_after_the_trials_take_the_rungs_off_from_the_top_and_then_refuse_the_model():
    chain = FallbackChain(Notes(), "cuda:0", RUNGS)
    for left_out in ([], ["cuda graphs"], ["triton", "cuda graphs"]):
        dropped = chain.faulted()
        assert list(dropped) == left_out
        with pytest.raises(DeviceLost), chain.on_top(dropped):
            raise DeviceLost("an illegal memory access")
    with pytest.raises(LoadError, match="faulted the device at an earlier start"):
        chain.faulted()
