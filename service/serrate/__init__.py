"""An inference server for exported sparse PyTorch models."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from serrate.errors import ConfigError, LoadError, RequestError, SerrateError

if TYPE_CHECKING:
    from serrate.exporting import ExportError, ExportWarning
    from serrate.exporting.delta import export_delta
    from serrate.exporting.export import export
    from serrate.serving.local import Predictor, load

__all__ = [
    "ConfigError",
    "ExportError",
    "ExportWarning",
    "LoadError",
    "Predictor",
    "RequestError",
    "SerrateError",
    "export",
    "export_delta",
    "load",
]
__version__ = "0.1.0"

# ONNX Runtime sends telemetry unless this is set before it is imported. Every process of serrate's passes here first.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# Each is imported at its first use, because torch takes seconds to import.
_HOMES = {
    "export": "serrate.exporting.export",
    "export_delta": "serrate.exporting.delta",
    "ExportError": "serrate.exporting",
    "ExportWarning": "serrate.exporting",
    "load": "serrate.serving.local",
    "Predictor": "serrate.serving.local",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'serrate' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
