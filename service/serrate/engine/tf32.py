"""TF32 for some kernels, and true float32 for the others, although torch has one flag for the whole process.

The flag is read when a product is launched or captured. Replaying a CUDA graph does not depend on it.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


class _Flag:
    """Threads that want the same setting run together, and the others wait for them."""

    def __init__(self) -> None:
        self._queue, self._idle = threading.Lock(), threading.Condition()
        self._allowed, self._holders = False, 0

    def hold(self, allowed: bool) -> None:
        with self._queue, self._idle:  # whoever waits keeps later threads out, and so gets a turn
            while self._holders and self._allowed != allowed:
                self._idle.wait()
            if not self._holders:
                torch.backends.cuda.matmul.allow_tf32 = self._allowed = allowed
            self._holders += 1

    def release(self) -> None:
        with self._idle:
            self._holders -= 1
            if not self._holders:
                torch.backends.cuda.matmul.allow_tf32 = False
                self._idle.notify()


_FLAG = _Flag()


def with_tf32(allowed: bool, run: Callable[..., Result]) -> Callable[..., Result]:
    """`run`, with that setting for as long as it takes. Calls must not nest."""

    def held(*inputs: Any) -> Result:
        _FLAG.hold(allowed)
        try:
            return run(*inputs)
        finally:
            _FLAG.release()

    return held
