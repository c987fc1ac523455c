"""The compiled extension, which is optional: without it serrate gives the same scores, more slowly."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["MISSING", "NO_KERNELS", "native"]

MISSING: str | None = None
"""Why there is none. Where this is set, `native` is not."""

if TYPE_CHECKING:
    import serrate._native as native
else:
    try:
        native = import_module("serrate._native")
    except ModuleNotFoundError:
        MISSING = "serrate was installed without its extension, which needs a C++ compiler"
    except ImportError as error:
        MISSING = f"serrate's extension can't be loaded: {error}"

NO_KERNELS = MISSING or (None if native.HAS_KERNELS else "this processor lacks AVX2 or FMA")
"""Why its kernels can't run. The decoder needs only the extension."""
