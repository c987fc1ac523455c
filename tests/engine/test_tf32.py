import threading

import pytest
import torch

from serrate.engine.tf32 import with_tf32


def flag():
    return torch.backends.cuda.matmul.allow_tf32


def test_each_kernel_has_its_own_setting_throughout_while_other_threads_want_the_other():
    seen, start = {True: set(), False: set()}, threading.Barrier(4)

    def launch(allowed):
        seen[allowed].add(flag())
        torch.ones(64, 64) @ torch.ones(64, 64)  # which lets other threads run
        seen[allowed].add(flag())

    def serve(allowed):
        start.wait()
        for _ in range(500):
            with_tf32(allowed, launch)(allowed)

    threads = [threading.Thread(target=serve, args=[allowed]) for allowed in (True, False, True, False)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == {True: {True}, False: {False}}
    assert not flag()


def test_a_kernel_that_raises_leaves_float32_true():
    with pytest.raises(ZeroDivisionError):
        with_tf32(True, lambda: 1 / 0)()
    assert not flag()
    assert with_tf32(False, flag)() is False
