"""Arrow tables in and out. pyarrow is an extra, so import these modules only after `require_arrow`."""

from importlib.util import find_spec

from serrate.errors import ConfigError


def require_arrow(use: str) -> None:
    if find_spec("pyarrow") is None:
        raise ConfigError(f"{use} needs pyarrow: in serrate's folder, run pip install '.[arrow]'")
