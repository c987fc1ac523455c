"""Checks of the real kernel that need Triton but no GPU. Each runs in a process of its own.

Triton chooses its interpreter when it is imported, and torch behaves differently where it finds Triton.
"""

import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from serrate.engine.backends.triton import kernels, lookups
from tests.gpu import lookup_cases, lookup_twin
from tests.gpu.lookup_cases import VARIANTS, Variant


def interpreted():
    """The kernel gives what the operator means, and its twin gives the same."""
    real, rng, launched = lookups.launch, np.random.default_rng(0), []

    def both(group, ids, out):
        twins = torch.empty_like(out)
        lookup_twin.launch(group, ids, twins)
        real(group, ids, out.fill_(torch.nan))
        lookup_cases.assert_close(out, twins)
        launched.append(group.kind)

    lookups.launch = both
    for variant in [*VARIANTS, *[lookup_cases.random_variant(rng) for _ in range(12)]]:
        print(variant, flush=True)
        launched.clear()
        lookup_cases.check(variant, rng, "cpu")
        assert launched
    for variant, rows_before in lookup_cases.FAR:
        print(variant, "after", rows_before, flush=True)
        lookup_cases.check(variant, rng, "cpu", rows_before)


def compiled(*capabilities):
    for capability in map(int, capabilities):
        compiled_for(capability)


def compiled_for(capability):
    """Through Triton's own launch path, up to the launch, so that it is specialised as on a GPU."""
    target, rng, made = GPUTarget("cuda", capability, 32), np.random.default_rng(0), set()
    driver = SimpleNamespace(get_current_stream=lambda _: 0, get_current_target=lambda: target)
    driver.get_current_device = lambda: capability  # Triton keeps a target for each device
    triton.runtime.driver.set_active(driver)

    def compile_only(group, ids, out):
        grid, arguments = lookups.launch_arguments(group, ids, out)
        made.add(kernels.lookup_kernel.warmup(grid=grid, **arguments))

    lookups.launch = compile_only
    for variant in [*VARIANTS, Variant("columns", "sum", 8, "float16", weights="position", hashed=True)]:
        print(variant, "for", capability, flush=True)
        group, weights = lookup_cases.random_group(rng, variant)
        kernel = lookup_cases.compiled([group], weights, "cpu")
        for count in (1, 2, 16, 17):
            kernel.run(*lookup_cases.sent(kernel.read(lookup_cases.random_rows(rng, count)), "cpu", skew=count % 2))
        assert len(made) == 1, "a batch's size or address caused a compilation"
        built = made.pop()
        assert f".target sm_{capability}" in built.asm["ptx"]
        assert_lean(built, variant)


def assert_lean(kernel, variant):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    assert re.search(r"STACK:0 .*LOCAL:0 ", usage), f"it spills registers: {usage}"
    registers = int(re.search(r"REG:(\d+)", usage)[1])
    assert kernel.metadata.num_warps > 1, "a multiprocessor holds only half as many blocks as warps"
    assert registers <= (96 if variant.hashed else 64 if variant == VARIANTS[0] else 80), (
        f"too few warps fit, with {registers} registers a thread"
    )
    if variant.width % 8 == 0:
        # 16 bytes of floats at a time, and 8 or more quantised numbers, which for int4 are one word.
        loads = set(re.findall(r"ld\.global\.(\S+)", kernel.asm["ptx"]))
        wanted = {"int8": {"v2.b32", "v4.b32"}, "int4": {"b32", "v2.b32"}}.get(variant.format, {"v4.b32"})
        assert loads & wanted, loads
        assert not loads & {"b8", "b16"}, loads


if __name__ == "__main__":
    {"interpreted": interpreted, "compiled": compiled}[sys.argv[1]](*sys.argv[2:])
