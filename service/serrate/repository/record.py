"""What last served from a source, kept in the cache, so that a restart with a broken file serves it again."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from serrate.core.digests import digest
from serrate.core.writing import replacing
from serrate.repository.plan import Routing
from serrate.repository.sources import Source

FORMAT = 1


class _Record(msgspec.Struct):
    format: int
    models: dict[str, Routing]


def read_record(cache_dir: Path, source: Source) -> dict[str, Routing]:
    """Empty where there is none that this release can read."""
    with suppress(OSError, msgspec.DecodeError):
        record = msgspec.json.decode(_path(cache_dir, source).read_bytes(), type=_Record)
        return record.models if record.format == FORMAT else {}
    return {}


def write_record(cache_dir: Path, source: Source, models: Mapping[str, Routing]) -> None:
    path = _path(cache_dir, source)
    with suppress(OSError):  # the cache has warned that it can't be written
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with replacing(path) as draft:
            draft.write_bytes(msgspec.json.encode(_Record(FORMAT, dict(models))))


def _path(cache_dir: Path, source: Source) -> Path:
    return cache_dir / "served" / f"{digest(source.location)}.json"
