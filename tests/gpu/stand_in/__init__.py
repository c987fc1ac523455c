"""A stand-in for a GPU, which computes on the CPU and keeps CUDA's rules. Importing this makes `cuda` mean it.

    serrate serve MODEL --import tests.gpu.stand_in --device cuda

It can't be unregistered, so tests use it only in processes of their own. It shows nothing about speed, CUDA's
rounding, a real capture, or Inductor's code.
"""

from functools import partial

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from serrate.engine import device as _product
from serrate.engine.backends.triton import lookups
from tests.gpu import lookup_twin
from tests.gpu.stand_in import api, compiler, memory, streams, tensors
from tests.gpu.stand_in.streams import COUNTS
from tests.gpu.stand_in.tensors import launch

__all__ = ["COUNTS", "DEVICE", "api", "launch"]

_setup_privateuseone_for_python_backend(tensors.NAME, api)
DEVICE = torch.device(tensors.NAME, 0)
tensors.register()
memory.offer_pinning()
compiler.register()
torch._C._cuda_endAllocateToPool, torch._C._cuda_releasePool = streams.end_allocating_to, streams.release_pool


def _choose_device(name, *others, _real=_product.choose_device):
    return DEVICE if name in ("cuda", "cuda:0") else _real(name, *others)


_product.choose_device = _choose_device
torch.cuda.current_stream = api.current_stream  # which TorchRec waits on, for any tensor that `is_cuda`
lookups.launch, lookups.missing = partial(launch, lookup_twin.launch), lambda: None
