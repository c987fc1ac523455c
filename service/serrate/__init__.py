"""An inference server for exported sparse PyTorch models."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from serrate.exporting.export import export

__all__ = ["export"]
__version__ = "0.1.0"

# These need torch, which takes seconds to import, so each is imported at its first use.
_HOMES = {"export": "serrate.exporting.export"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'serrate' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
