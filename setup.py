"""Builds `serrate._native`. Where that fails, as without a C++ compiler, serrate installs and runs without it."""

from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

NATIVE = Path("service/native")

ParallelCompile().install()
setup(
    ext_modules=[
        Pybind11Extension(
            "serrate._native",
            sorted(map(str, NATIVE.glob("*.cpp"))),
            depends=sorted(map(str, NATIVE.glob("*.h"))),
            cxx_std=17,
            extra_compile_args=["-O3", "-ffp-contract=fast"],
            optional=True,
        )
    ]
)
