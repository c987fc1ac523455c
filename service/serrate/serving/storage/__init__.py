"""A repository in object storage, mirrored into a folder of the cache that is then served as any other."""

import re
from pathlib import Path


def source_named(text: str) -> Path | str:
    """A URL stays a string."""
    return text if re.match(r"\w+://", text) else Path(text)
