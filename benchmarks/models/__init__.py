"""The eager models. A library's module has `build` and `arguments`, and is imported only when a model needs it."""

from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import nn

from benchmarks.workloads import Document, Shape


def build(shape: Shape) -> nn.Module:
    return _library(shape).build(shape)


def arguments(shape: Shape, document: Document) -> tuple[Any, ...]:
    return _library(shape).arguments(shape, document)


def scores(model: nn.Module, shape: Shape, document: Document) -> list[Any]:
    with torch.inference_mode():
        return model(*arguments(shape, document)).tolist()


def _library(shape: Shape) -> ModuleType:
    return import_module(f"{__name__}.{shape.library.removeprefix('torch-')}")
