"""The device's memory, pinned host memory, and what memory holds before anything is written to it."""

import os
import weakref
from functools import wraps

import numpy as np
import torch

_RUBBISH = 0x7B  # a huge number in every dtype, so it is a wrong score or a bad index
_pinned = {}  # the start of each pinned allocation, and its end
TOTAL = int(os.environ.get("STAND_IN_BYTES", 16 << 30))
_LEAST_COUNTED = 1 << 16
_allocated = {}  # by the id of its owner, the size of each allocation on the device


def free_bytes():
    return TOTAL - sum(_allocated.copy().values())


def allocate(owner, size):
    """They are taken for as long as `owner` lives."""
    if size >= _LEAST_COUNTED:
        if size > free_bytes():
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        _allocated[id(owner)] = size
        weakref.finalize(owner, _allocated.pop, id(owner))
    return owner


def spoil(tensor):
    """Fill its whole allocation with rubbish."""
    tensor.untyped_storage().fill_(1 if tensor.dtype is torch.bool else _RUBBISH)
    return tensor


def is_pinned(tensor, device=None):
    address = tensor.data_ptr()
    return tensor.is_cpu and any(start <= address < end for start, end in _pinned.copy().items())


def pinned_copy(tensor, device=None):
    block = np.empty(tensor.nbytes + 64, np.uint8)
    start = block.ctypes.data
    _pinned[start] = start + len(block)
    weakref.finalize(block, _pinned.pop, start)
    aligned = torch.from_numpy(block[-start % 64 :])[: tensor.nbytes]
    return aligned.view(tensor.dtype).view(tensor.shape).copy_(tensor)


def offer_pinning():
    """A build of torch without CUDA has no allocator of pinned memory."""

    def pinning(make, prepare):
        @wraps(make)
        def made(*arguments, pin_memory=False, **options):
            tensor = make(*arguments, **options)
            return pinned_copy(prepare(tensor)) if pin_memory else tensor

        return made

    torch.empty, torch.zeros = pinning(torch.empty, spoil), pinning(torch.zeros, lambda tensor: tensor)
    torch.Tensor.pin_memory, torch.Tensor.is_pinned = pinned_copy, is_pinned
