"""Holds the stand-in to the rules that no planted fault reaches. `test_stand_in.py` runs it as a program."""

import pytest
import torch

from tests.gpu.stand_in import COUNTS, DEVICE, api


def captured(work, pool=None, stream=None):
    graph = api.CUDAGraph()
    with api.stream(stream or api.Stream(DEVICE)):
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            return graph, work()
        finally:
            graph.capture_end()


def copies_happen_only_when_waited_for():
    sent, received = torch.zeros(2, pin_memory=True), torch.zeros(2, pin_memory=True)
    with COUNTS.during() as counted:
        received.copy_(sent.fill_(1).to(DEVICE, non_blocking=True), non_blocking=True)
        done = api.current_stream().record_event()
        sent.fill_(2)
        assert (done.query(), received.tolist()) == (False, [0, 0])
        done.synchronize()
    assert received.tolist() == [2, 2]
    assert counted == {"copies_in": 1, "copies_out": 1, "waits": 1, "spins": 1}


def streams_are_ordered_only_by_events():
    x, side = torch.zeros(1, device=DEVICE), api.Stream(DEVICE)
    with api.stream(side):
        x.copy_(torch.ones(1).pin_memory(), non_blocking=True)
    assert x.tolist() == [0]
    api.current_stream().wait_stream(side)
    assert x.tolist() == [1]


def a_result_holds_from_its_replay_to_the_next_of_its_pool():
    x, pool = torch.ones(1, device=DEVICE), api.graph_pool_handle()
    (first, _), (second, result) = captured(lambda: x + 1, pool), captured(lambda: x * 3, pool)
    assert result.tolist() != [3]
    x.fill_(2)
    second.replay()
    assert result.tolist() == [6]
    first.replay()
    assert result.tolist() != [6]


def what_waits_runs_but_is_not_captured():
    x = torch.arange(3, device=DEVICE)
    for work in (lambda: x.sum().item(), lambda: x[x > 0], lambda: x.repeat_interleave(x), lambda: x[torch.arange(2)]):
        work()
        with pytest.raises(RuntimeError, match="when stream is capturing"):
            captured(work)


def operators_with_no_cuda_kernel_are_refused():
    ids = torch.ones(2, 2, dtype=torch.int64, device=DEVICE)
    for work in (lambda: ids @ ids, lambda: torch.histogram(ids.float(), 2)):
        with pytest.raises(NotImplementedError):
            work()


def a_graph_loses_a_workspace_that_another_pool_made_on_its_stream():
    x, stream = torch.ones(2, 2, device=DEVICE), api.Stream(DEVICE)
    first, second = (captured(lambda: x @ x, stream=stream)[0] for _ in range(2))
    assert all(reference() for reference in second.borrowed)
    del first
    assert not all(reference() for reference in second.borrowed)


def a_graph_of_freed_memory_faults_the_device_for_good():
    graph, _ = captured(torch.ones(1, device=DEVICE).neg)
    for work in (graph.replay, api.synchronize, lambda: torch.ones(1, device=DEVICE)):
        with pytest.raises(RuntimeError, match="freed"):
            work()


if __name__ == "__main__":
    copies_happen_only_when_waited_for()
    streams_are_ordered_only_by_events()
    a_result_holds_from_its_replay_to_the_next_of_its_pool()
    what_waits_runs_but_is_not_captured()
    operators_with_no_cuda_kernel_are_refused()
    a_graph_loses_a_workspace_that_another_pool_made_on_its_stream()
    a_graph_of_freed_memory_faults_the_device_for_good()
